"""Stopping and resuming."""

from pathlib import Path
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer_utils import TrainOutput, get_last_checkpoint

from hf_pretrain.data.rows import RowStream
from hf_pretrain.errors import InputError


class Recovery(Trainer):
    _stream: RowStream | None = None
    _checkpoint: str | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> TrainOutput:
        latest = resume_from_checkpoint is True
        self._checkpoint = get_last_checkpoint(self.args.output_dir) if latest else resume_from_checkpoint
        return super().train(resume_from_checkpoint or None, *args, **kwargs)

    def _save_rng_state(self, output_dir: str) -> None:
        """The one hook that every process runs before the trainer's state, which marks a checkpoint as whole."""
        super()._save_rng_state(output_dir)
        if self._stream is not None:
            self._stream.save(Path(output_dir))
            self.accelerator.wait_for_everyone()

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Trainer would log a NaN loss as 0, go on, and save NaN weights over the good ones."""
        loss = super().training_step(*args, **kwargs)
        if self.accelerator.mixed_precision != "fp16" and not loss.isfinite():  # In fp16 such a step is skipped.
            raise InputError(f"The loss is {loss.item()} at step {self.state.global_step + 1}. Lower learning_rate.")
        return loss
