"""Adds up what happens between two logs."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_pretrain.distributed.processes import ProcessGroup

_PHASES = ("generate", "score", "reference", "update")


class Meters(TrainerCallback):
    """A figure with nothing new since the last log keeps its value, so that every log has the reward and the KL."""

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self._sums: dict[str, Any] = defaultdict(float)
        self._counts: dict[str, float] = defaultdict(float)
        self._peaks: dict[str, list[Any]] = defaultdict(list)

    def add(self, count: float, **sums: Any) -> None:
        """Parts of means. Tensors stay on their device until the report."""
        for name, value in sums.items():
            self._sums[name] += value
            self._counts[name] += count

    def add_peak(self, name: str, value: Any) -> None:
        self._peaks[name].append(value)

    @contextlib.contextmanager
    def timing(self, phase: str, samples: float) -> Iterator[None]:
        self._finish_update()
        started = time.perf_counter()
        yield
        _wait_for_device()
        self.add(samples, **{phase: time.perf_counter() - started})

    def start_update(self, samples: float) -> None:
        """`samples` is this step's share of the round, in which each is trained on several times."""
        self._update = samples, time.perf_counter()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """Work still queued on a GPU counts towards the next update, unless something else comes first."""
        samples, started = self._update
        self.add(samples, update=time.perf_counter() - started)
        if control.should_log or control.should_evaluate or control.should_save:
            self._finish_update()

    def _finish_update(self) -> None:
        """Wait for the device, and count the wait as part of the last update."""
        started = time.perf_counter()
        _wait_for_device()
        if "update" in self._sums:
            self._sums["update"] += time.perf_counter() - started

    def report(self, team: ProcessGroup) -> dict[str, float]:
        """Over all replicas. Every process must call it."""
        pending = self.to_save()
        sums, peaks = pending["sums"], pending["peaks"]
        self.restore({"latest": self.latest})
        all_sums, all_peaks = zip(*team.from_all_replicas([(sums, peaks)]), strict=True)

        seconds = {f"{phase}_seconds": 0.0 for phase in _PHASES}
        for name in sums:
            total, count = map(sum, zip(*(each[name] for each in all_sums), strict=True))
            if name in _PHASES:
                seconds[f"{name}_seconds"] = total / team.replicas
                self.latest[f"{name}_samples_per_second"] = count * team.replicas / max(total, 1e-9)
            else:
                self.latest[name] = total / count
        self.latest |= {name: max(each[name] for each in all_peaks) for name in peaks}
        if all(rates := [self.latest.get(f"{phase}_samples_per_second", 0.0) for phase in _PHASES]):
            self.latest["samples_per_second"] = 1 / sum(1 / rate for rate in rates)
        return self.latest | seconds

    def to_save(self) -> dict[str, Any]:
        """With what has been added since the last log, so that a resumed run's next log is the unbroken run's."""
        return {
            "latest": self.latest,
            "sums": {name: (float(value), self._counts[name]) for name, value in self._sums.items()},
            "peaks": {name: max(map(float, values)) for name, values in self._peaks.items()},
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.latest = saved.get("latest", {})
        for kept in (self._sums, self._counts, self._peaks):
            kept.clear()
        for name, (total, count) in saved.get("sums", {}).items():
            self.add(count, **{name: total})
        for name, peak in saved.get("peaks", {}).items():
            self.add_peak(name, peak)


def _wait_for_device() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


# To Trainer the rollout buffer is one endless epoch. To users an epoch is a pass over the prompts.


class Epochs(TrainerCallback):
    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, train_dataloader: Any, **_: Any
    ) -> None:
        state.epoch = train_dataloader.epoch
        if train_dataloader.has_ended_epoch and state.global_step < state.max_steps:  # Trainer ends the last itself.
            control.should_log |= args.logging_strategy == "epoch"
            control.should_evaluate |= args.eval_strategy == "epoch" and args.eval_delay <= state.epoch
            control.should_save |= args.save_strategy == "epoch"
