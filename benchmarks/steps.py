"""Measures the steps of a Trainer, each contender in a process of its own so that their memory is comparable."""

import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import PrinterCallback, Trainer, TrainerCallback

from benchmarks.timing import Timing

Result = TypeVar("Result")
BuildTrainer = Callable[[dict[str, Any]], Trainer]


@dataclass(frozen=True)
class Steps:
    time: Timing
    added_bytes: int
    """Peak resident memory in training, less that before it. It includes gradients and the optimizer's state."""
    losses: list[float]

    @property
    def memory(self) -> str:
        return f"{self.added_bytes / 2**20:,.0f} MiB"


def measure_steps(contenders: Mapping[str, BuildTrainer], *, steps: int, rounds: int) -> dict[str, Steps]:
    """Each contender makes a trainer from keywords for `TrainingArguments`. They take turns, on the CPU."""
    runs: dict[str, list[tuple[list[float], int, list[float]]]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, build in contenders.items():
            runs[name].append(in_new_process(_train, build, steps))
    results = {}
    for name, measured in runs.items():
        seconds = [step for run in measured for step in run[0]]
        timing = Timing(statistics.median(seconds), min(seconds), max(seconds))
        results[name] = Steps(timing, max(run[1] for run in measured), measured[0][2])
    return results


def in_new_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def resident_bytes(peak: bool = False) -> int:
    """Linux only."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmHWM" if peak else "VmRSS"].split()[0]) * 1024


def _train(build: BuildTrainer, steps: int) -> tuple[list[float], int, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        quiet = {"save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
        trainer = build({"output_dir": folder, "use_cpu": True, "max_steps": steps + 1, **quiet})
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(clock := _Clock())
        before = resident_bytes()
        Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    # From one step's end to the next, so loading counts and the first step, which warms up, does not.
    return [end - start for start, end in zip(clock.ends, clock.ends[1:], strict=False)], clock.peak - before, losses


class _Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.ends.append(time.perf_counter())
        self.peak = resident_bytes(peak=True)
