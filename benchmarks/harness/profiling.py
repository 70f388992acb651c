"""Where one lap of a side spends its time, by operator or by GPU kernel."""

import contextlib
import time
from collections import Counter, defaultdict
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.harness.memory import reuse_freed_memory
from benchmarks.harness.turns import Clock, Side
from benchmarks.timing import markdown_table

_ROWS = 25
_RESERVED = 2**32


def profile_lap(side: Side, device: str) -> str:
    """Runs the side in this process. An operator's time leaves out that of the operators it calls."""
    torch.manual_seed(0)
    clock = _ProfilingClock(device)
    with contextlib.suppress(_ProfiledError):
        side(clock)
    own_time = "self_device_time_total" if device == "cuda" else "self_cpu_time_total"
    events = [event for event in clock.profiler.key_averages() if event.device_type.name == "CPU"]
    spent = sorted(((getattr(event, own_time) / 1e6, event.key, event.count) for event in events), reverse=True)
    rest = spent[_ROWS:]
    lines = [
        *spent[:_ROWS],
        (sum(row[0] for row in rest), f"{len(rest)} other operators", sum(row[2] for row in rest)),
        (clock.seconds - sum(row[0] for row in spent), "outside operators", ""),
        (clock.seconds, "the whole step", ""),
    ]
    rows = [(name, f"{seconds * 1e3:,.1f} ms", f"{seconds / clock.seconds:.1%}", n) for seconds, name, n in lines]
    return markdown_table(["", "own time", "share", "calls"], rows)


def kernel_table(profiler: Any, lap_seconds: float) -> str:
    """A profiled lap's kernels. Shares are of a lap without the profiler, so the card idles for what they leave."""
    seconds: dict[str, float] = defaultdict(float)
    calls: Counter[str] = Counter()
    for event in profiler.profiler.kineto_results.events():  # `key_averages` would take longer than the benchmark.
        if event.device_type().name == "CUDA" and not event.is_user_annotation():
            seconds[event.name()] += event.duration_ns() / 1e9
            calls[event.name()] += 1
    names = sorted(seconds, key=seconds.__getitem__, reverse=True)[: 2 * _ROWS]
    lines = [
        *((name[:160], seconds[name], calls[name]) for name in names),
        ("all", sum(seconds.values()), calls.total()),
    ]
    rows = [(name, f"{spent * 1e3:,.1f} ms", f"{spent / lap_seconds:.1%}", n) for name, spent, n in lines]
    return markdown_table(["kernel", "time", "share", "calls"], rows)


class _ProfiledError(Exception):
    """Ends the side."""


class _ProfilingClock(Clock):
    def __init__(self, device: str) -> None:
        self._device, self._laps, self.notes = device, 0, {}
        self.profiler = profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device == "cuda")])

    def start(self, warm: bool = False) -> None:
        reuse_freed_memory(_RESERVED)

    def lap(self, seconds: float | None = None) -> None:
        self._laps += 1
        if self._laps == 2:
            self.profiler.start()
            self._started = time.perf_counter()
        elif self._laps == 3:
            self.seconds = self.now() - self._started
            self.profiler.stop()
            raise _ProfiledError
