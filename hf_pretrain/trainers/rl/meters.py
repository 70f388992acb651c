"""Accumulates the metrics and timings of reinforcement learning between two logs."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_pretrain.distributed.processes import ProcessGroup
from hf_pretrain.ops.transfers import wait_for_device

PHASES = ("generate", "score", "reference", "update")  # The parts of a round that are timed.


class Meters(TrainerCallback):
    """Running means, maxima and phase timings.

    A metric with no new values since the last log keeps its value, so that every log has the reward and the KL.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.restore({})

    def add(self, count: float, **sums: Any) -> None:
        """Add to running means: each keyword is a sum over `count` items. Tensors are not read until `report`."""
        for name, value in sums.items():
            self._sums[name] += value
            self._counts[name] += count

    def add_peak(self, name: str, value: Any) -> None:
        """Add to a running maximum."""
        self._peaks[name].append(value)

    @contextlib.contextmanager
    def timing(self, phase: str, samples: float) -> Iterator[None]:
        """Time the block as one of `PHASES`, in which this many samples are processed."""
        self._finish_update()
        started = time.perf_counter()
        yield
        wait_for_device(self._device)
        self.add(samples, **{phase: time.perf_counter() - started})

    def start_update(self, samples: float) -> None:
        """Start timing an optimizer step. `samples` is its batch size over the times that a sample is trained on."""
        self._update = samples, time.perf_counter()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """Stop timing the step. Work still queued on a GPU counts towards the next, unless something else follows."""
        samples, started = self._update
        self.add(samples, update=time.perf_counter() - started)
        if control.should_log or control.should_evaluate or control.should_save:
            self._finish_update()

    def _finish_update(self) -> None:
        """Wait for the device, and count the wait as part of the last update."""
        started = time.perf_counter()
        wait_for_device(self._device)
        if "update" in self._sums:
            self._sums["update"] += time.perf_counter() - started

    def report(self, processes: ProcessGroup) -> dict[str, float]:
        """Return the metrics over all replicas, and start a new interval. Every process must call this."""
        pending = self.to_save()
        sums, peaks = pending["sums"], pending["peaks"]
        self.restore({"latest": self.latest})
        all_sums, all_peaks = zip(*processes.from_all_replicas([(sums, peaks)]), strict=True)

        seconds = {f"{phase}_seconds": 0.0 for phase in PHASES}
        for name in sums:
            total, count = map(sum, zip(*(each[name] for each in all_sums), strict=True))
            if name in PHASES:
                seconds[f"{name}_seconds"] = total / processes.replicas
                self.latest[f"{name}_samples_per_second"] = count * processes.replicas / max(total, 1e-9)
            else:
                self.latest[name] = total / count
        self.latest |= {name: max(each[name] for each in all_peaks) for name in peaks}
        rates = [self.latest.get(f"{phase}_samples_per_second", 0.0) for phase in PHASES]
        if all(rates):
            self.latest["samples_per_second"] = 1 / sum(1 / rate for rate in rates)
        return self.latest | seconds

    def to_save(self) -> dict[str, Any]:
        """Return the state as JSON data. It has the open interval too, so resuming does not change the next log."""
        return {
            "latest": self.latest,
            "sums": {name: (float(value), self._counts[name]) for name, value in self._sums.items()},
            "peaks": {name: max(map(float, values)) for name, values in self._peaks.items()},
        }

    def restore(self, saved: dict[str, Any]) -> None:
        """Replace the state with one from `to_save`. An empty dictionary resets it."""
        self.latest: dict[str, float] = saved.get("latest", {})
        self._sums: dict[str, Any] = defaultdict(float)
        self._counts: dict[str, float] = defaultdict(float)
        self._peaks: dict[str, list[Any]] = defaultdict(list)
        for name, (total, count) in saved.get("sums", {}).items():
            self.add(count, **{name: total})
        for name, peak in saved.get("peaks", {}).items():
            self.add_peak(name, peak)
