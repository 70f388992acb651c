"""What all benchmarks share: a description of the machine, and a table to print."""

import importlib.metadata
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path


def describe_machine(packages: Iterable[str] = ("torch", "transformers", "numba", "triton")) -> str:
    """One line of hardware and versions, to stand beside every figure."""
    import torch  # Here, because gpu_check prints its tables without it.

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


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return name[1] if name else platform.processor() or platform.machine()


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"
