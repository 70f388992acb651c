"""Saves by the clock, beside those that `save_strategy` asks for."""

from time import monotonic
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_pretrain.distributed.processes import ProcessGroup
from hf_pretrain.trainers.base.loaders import ends_an_epoch


class SaveClock(TrainerCallback):
    """Asks for a checkpoint once `minutes` have passed, on any process's clock, since `restart`."""

    def __init__(self, minutes: float, processes: ProcessGroup) -> None:
        self._seconds, self._processes = minutes * 60, processes
        self.restart()

    def restart(self) -> None:
        self._due_at = monotonic() + self._seconds

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.restart()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        # A run that resumed from an epoch's last step would skip the epoch's evaluation, so that save comes after it.
        if not ends_an_epoch(state, kwargs["train_dataloader"]):
            self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._processes.largest(int(monotonic() >= self._due_at)):
            control.should_save = True
