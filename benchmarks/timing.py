"""What the benchmarks share: fair timing, a description of the machine, and a table to print."""

import importlib.metadata
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Timing:
    """Seconds per call."""

    median: float
    fastest: float
    slowest: float

    def __str__(self) -> str:
        scale, unit = (1, "s") if self.median >= 1 else (1e3, "ms")
        return f"{self.median * scale:.3g} {unit} ({self.fastest * scale:.3g} to {self.slowest * scale:.3g})"


def time_interleaved(
    candidates: Mapping[str, Callable[[], object]], *, repeats: int = 7, seconds_per_turn: float = 0.1
) -> dict[str, Timing]:
    """Time the candidates in turns, so that a change in the machine's load falls on all of them.

    Each is first called once, untimed. A turn calls it until `seconds_per_turn` have passed, and yields the mean.
    """
    for candidate in candidates.values():
        candidate()
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(repeats):
        for name, candidate in candidates.items():
            start, calls = _when_idle(), 0
            while calls == 0 or time.perf_counter() - start < seconds_per_turn:
                candidate()
                calls += 1
            samples[name].append((_when_idle() - start) / calls)
    return {name: Timing(statistics.median(times), min(times), max(times)) for name, times in samples.items()}


def describe_machine(packages: Iterable[str] = ("torch", "transformers", "numba", "triton")) -> str:
    """One line of hardware and versions, to stand beside every figure."""
    threads, vectors = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
    hardware = [f"{_processor()} ({vectors}), {threads} thread{'s' * (threads > 1)}"]
    if torch.cuda.is_available():
        hardware.append(torch.cuda.get_device_name())
    versions = [f"Python {platform.python_version()}", *map(_version, packages)]
    return "; ".join([*hardware, ", ".join(versions)])


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def _when_idle() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return name[1] if name else platform.processor() or platform.machine()


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"
