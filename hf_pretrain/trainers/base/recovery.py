"""Stopping early, on all processes at once: with a checkpoint at a signal, and without one when numbers go bad."""

import itertools
import math
from pathlib import Path
from typing import Any, NoReturn

import torch
from transformers import TrainerControl
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import TrainOutput

from hf_pretrain.distributed.signals import StopRequest
from hf_pretrain.errors import TrainingDiverged, TrainingInterrupted, notify_once
from hf_pretrain.ops.transfers import upload
from hf_pretrain.trainers.base.resuming import Resuming

_MOST_SKIPPED_STEPS = 40  # By then fp16's loss scale has been halved to nothing.


class Recovery(Resuming):
    control: TrainerControl

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stop_request = StopRequest()
        self._losses: list[torch.Tensor] = []
        self._bad_steps = self._checked_step = 0
        if self.pop_callback(JITCheckpointCallback):
            notify_once("enable_jit_checkpoint is not needed: SIGTERM always saves at the end of the step.")

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self._losses, self._bad_steps, self._checked_step = [], 0, 0
        with self._stop_request.listening(), self._explaining_a_failed_write(Path(self.args.output_dir)):
            return super().train(*args, **kwargs)

    def _largest_on_any_process(self, *values: int) -> list[int]:
        if self.args.world_size == 1:
            return list(values)
        return self.accelerator.gather(upload(torch.tensor([values]), self.args.device)).amax(0).tolist()

    # Signals

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Trainer calls this after each step and each epoch."""
        (signal,) = self._largest_on_any_process(self._stop_request.signal)
        stopping = signal and self.state.global_step < self.state.max_steps and not self._epoch_end_comes_next()
        self._checked_step = self.state.global_step
        if stopping and self.args.metric_for_best_model is None:  # A scheduler kills what is slow to stop.
            self.control.should_evaluate = False
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if stopping:
            self._stop(signal)

    def _epoch_end_comes_next(self) -> bool:
        """A resumed run would begin with the next epoch, and never evaluate this one."""
        return float(self.state.epoch).is_integer() and self._checked_step != self.state.global_step

    def _stop(self, signal: int) -> NoReturn:
        if self._saved_step != self.state.global_step:
            self._save_checkpoint(self.model_wrapped, self._trial)
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)
        self._rotate()
        self.accelerator.wait_for_everyone()  # A launcher kills the others as soon as one process exits.
        self.is_in_train = False
        notify_once(f"Interrupted after step {self.state.global_step}, and saved in {self._newest_checkpoint}.")
        raise TrainingInterrupted(128 + signal)

    # Numbers that are not finite. Trainer would log the loss as 0, go on, and save bad weights over good ones.

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        loss = super().training_step(*args, **kwargs)
        self._losses.append(loss)
        return loss

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        """The last hook before the optimizer's step."""
        norm = super()._get_grad_norm(*args, **kwargs)
        figures = self._read_figures(sum(self._losses), 0.0 if norm is None else norm)
        self._losses = []
        bad = {name: value for name, value in figures if not math.isfinite(value)}
        self._bad_steps = self._bad_steps + 1 if bad else 0
        if not bad:
            self._rotate()
        elif not self._skips_bad_steps() or self._bad_steps >= _MOST_SKIPPED_STEPS:
            name = "loss" if "loss" in bad else "gradient norm"
            self._diverged(f"The {name} is {bad[name]}", in_progress=True)
        return norm

    def _read_figures(self, loss: Any, norm: Any) -> list[tuple[str, float]]:
        """Every process's loss and gradient norm, in the one read of a step that waits for the device."""
        figures = [torch.as_tensor(figure).detach().float().reshape(()) for figure in (loss, norm)]
        # A norm over sharded gradients is a DTensor.
        figures = [figure.full_tensor() if hasattr(figure, "full_tensor") else figure for figure in figures]
        both = torch.stack([upload(figure, self.args.device) for figure in figures])
        values = (self.accelerator.gather(both) if self.args.world_size > 1 else both).tolist()
        return list(zip(itertools.cycle(("loss", "gradient norm")), values))

    def _skips_bad_steps(self) -> bool:
        if self.is_deepspeed_enabled:
            return self.model_wrapped.fp16_enabled()
        return self.accelerator.scaler is not None and self.accelerator.scaler.is_enabled()

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._require_finite_weights()
        super()._save_checkpoint(*args, **kwargs)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self._require_finite_weights()
        return super()._finalize_training(*args, **kwargs)

    def _require_finite_weights(self) -> None:
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        shards = [getattr(weight, "ds_tensor", getattr(weight, "_local_tensor", weight)) for weight in trained]
        ends = [end.to(self.args.device) for shard in shards if shard.numel() for end in shard.detach().aminmax()]
        finite = not ends or bool(torch.stack(ends).isfinite().all())
        if any(self._largest_on_any_process(int(not finite))):
            self._diverged("Some weights are not finite", in_progress=False)

    def _diverged(self, what: str, in_progress: bool) -> NoReturn:
        cure = "Lower learning_rate"
        if self._newest_checkpoint and in_progress and self._saved_step == self.state.global_step:
            cure += f", and name a checkpoint before {self._newest_checkpoint} in resume_from_checkpoint"
        elif self._newest_checkpoint:
            cure += f", and resume from {self._newest_checkpoint}"
        raise TrainingDiverged(f"{what} at step {self.state.global_step + in_progress}. {cure}.")
