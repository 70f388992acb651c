"""Ends a run early, on all processes at once: at a signal, or when its numbers stop being finite.

Trainer would log a loss of NaN as 0, go on, and save bad weights over good ones.
"""

import math
from typing import Any, NoReturn

import torch
from transformers import Trainer

from hf_pretrain.distributed.engine import Engine
from hf_pretrain.distributed.shards import full_scalar, local_shard
from hf_pretrain.distributed.signals import StopRequest
from hf_pretrain.errors import TrainingDiverged
from hf_pretrain.ops.devices import upload
from hf_pretrain.trainers.base.checkpointer import Checkpointer

_MOST_SKIPPED_STEPS = 40  # By then fp16's loss scale has been halved to nothing.


class Watchdog:
    """Watches one call of `train`. Every process must call each method."""

    def __init__(self, trainer: Trainer, engine: Engine, checkpointer: Checkpointer) -> None:
        self._trainer, self._engine, self._checkpointer = trainer, engine, checkpointer
        self.stop_request = StopRequest()
        self.losses: list[torch.Tensor] = []
        """The losses of this step's micro-batches."""
        self.bad_steps = 0
        """How many steps in a row, up to the last, were skipped for a loss or gradient that was not finite."""
        self._polled_step = 0

    def signal_to_stop_for(self) -> int:
        """Return the signal that any process has received, if training should stop here. Otherwise return 0."""
        state = self._trainer.state
        signal = self._engine.processes.largest(self.stop_request.signal)
        # After an epoch's last step, Trainer asks again once it has evaluated the epoch, which a resumed run would not.
        epoch_end_comes_next = float(state.epoch or 0).is_integer() and self._polled_step != state.global_step
        self._polled_step = state.global_step
        return 0 if epoch_end_comes_next or state.global_step >= state.max_steps else signal

    def check_step(self, grad_norm: Any) -> None:
        """Check every process's loss and gradient norm. This is the one read in a step that waits for the device."""
        device = self._trainer.args.device
        figures = [full_scalar(sum(self.losses)), full_scalar(0.0 if grad_norm is None else grad_norm)]
        self.losses = []
        both = torch.stack([upload(figure, device) for figure in figures])
        losses, norms = zip(*self._engine.processes.gather(both).tolist(), strict=True)
        for name, values in ("loss", losses), ("gradient norm", norms):
            if bad := [value for value in values if not math.isfinite(value)]:
                self.bad_steps += 1
                if not self._engine.skips_bad_steps or self.bad_steps >= _MOST_SKIPPED_STEPS:
                    self._raise_diverged(f"The {name} is {bad[-1]}", mid_step=True)
                return
        self.bad_steps = 0

    def check_weights(self) -> None:
        device = self._trainer.args.device
        shards = [local_shard(weight) for weight in self._trainer.model.parameters() if weight.requires_grad]
        # A tensor is finite if its two extremes are, which takes no temporary of its size.
        extremes = [end.to(device) for shard in shards if shard.numel() for end in shard.detach().aminmax()]
        finite = not extremes or bool(torch.stack(extremes).isfinite().all())
        if self._engine.processes.largest(int(not finite)):
            self._raise_diverged("Some weights are not finite", mid_step=False)

    def _raise_diverged(self, what: str, mid_step: bool) -> NoReturn:
        step, newest = self._trainer.state.global_step, self._checkpointer.newest
        cure = "Lower learning_rate"
        if newest and mid_step and self._checkpointer.saved_step == step:  # These very weights gave the bad step.
            cure += f", and name a checkpoint before {newest} in resume_from_checkpoint"
        elif newest:
            cure += f", and resume from {newest}"
        raise TrainingDiverged(f"{what} at step {step + mid_step}. {cure}.")
