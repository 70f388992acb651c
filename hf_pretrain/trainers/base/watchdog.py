"""Skips a bad step, or ends a run early on all processes: at a signal, a failure or numbers that are not finite.

Trainer would log a loss of NaN as 0, go on, and save bad weights over good ones.
"""

import contextlib
import math
import statistics
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from hf_pretrain.all_processes import is_raised_everywhere
from hf_pretrain.distributed.engine import Engine
from hf_pretrain.distributed.shards import full_scalar, local_shard
from hf_pretrain.distributed.signals import StopRequest
from hf_pretrain.errors import InputError, TrainingDiverged, notify_once
from hf_pretrain.ops.devices import upload
from hf_pretrain.trainers.base.checkpointer import Checkpointer
from hf_pretrain.trainers.base.loaders import ends_an_epoch

_MOST_SKIPPED_STEPS = 40  # By then fp16's loss scale has been halved to nothing.
_RECENT_NORMS = 32  # A spike is measured against their median, so at most half as many are skipped at a lasting rise.
_FEWEST_NORMS = 8


class Watchdog:
    """Watches one call of `train`. Every process must call each method."""

    def __init__(self, trainer: Any, engine: Engine, checkpointer: Checkpointer) -> None:
        self._trainer, self._engine, self._checkpointer = trainer, engine, checkpointer
        self.stop_request = StopRequest()
        self.losses: list[torch.Tensor] = []
        """The losses of this step's micro-batches."""
        self.bad_steps = 0
        """How many steps in a row, up to the last, were skipped for a loss or gradient that was not finite."""
        self._fault = ""
        self._skipped = {"skipped_nonfinite": 0, "skipped_spikes": 0}
        self._norms: deque[float] = deque(maxlen=_RECENT_NORMS)
        self._unlogged_losses: list[float] = []
        self._polled_step = 0

    def signal_to_stop_for(self) -> int:
        """Return the signal that any process has received, if training should stop here. Otherwise return 0."""
        state, loader = self._trainer.state, self._trainer.callback_handler.train_dataloader
        signal = self._engine.processes.largest(self.stop_request.signal)
        # After an epoch's last step, Trainer asks again once it has evaluated the epoch, which a resumed run would not.
        epoch_end_comes_next = ends_an_epoch(state, loader) and self._polled_step != state.global_step
        self._polled_step = state.global_step
        return 0 if epoch_end_comes_next or state.global_step >= state.max_steps else signal

    def check_step(self, grad_norm: Any) -> Any:
        """Take the step, skip it or end the run, by every process's loss and gradient norm. Return the norm."""
        grad_norm = self._engine.step_if(self._accepts, grad_norm)
        may_skip = self._trainer.skip_nonfinite or self._engine.skips_bad_steps
        if self.bad_steps and (not may_skip or self.bad_steps >= _MOST_SKIPPED_STEPS):
            self._raise_diverged(self._fault, mid_step=True)
        return grad_norm

    def _accepts(self, grad_norm: Any) -> bool:
        """Whether the step should update the weights. This is the one read in a step that waits for the device."""
        device = self._trainer.args.device
        figures = [full_scalar(sum(self.losses)), full_scalar(0.0 if grad_norm is None else grad_norm)]
        self.losses = []
        both = torch.stack([upload(figure, device) for figure in figures])
        losses, norms = zip(*self._engine.processes.gather(both).tolist(), strict=True)
        self._unlogged_losses.append(sum(losses) / len(losses))
        for name, values in ("loss", losses), ("gradient norm", norms):
            if bad := [value for value in values if not math.isfinite(value)]:
                self.bad_steps, self._fault = self.bad_steps + 1, f"The {name} is {bad[-1]}"
                if self._trainer.skip_nonfinite:
                    self._count_skip("skipped_nonfinite", self._fault)
                # A loss scaler must see the overflow, to lower its scale. It then skips the step itself.
                return self._engine.skips_bad_steps and not all(map(math.isfinite, norms))
        self.bad_steps = 0
        return not self._is_spike(max(norms))

    def _is_spike(self, norm: float) -> bool:
        """Compare a norm with the recent ones, and add it to them. So a lasting rise becomes the new normal."""
        factor, recent = self._trainer.skip_spikes, self._norms
        median = statistics.median(recent) if factor and len(recent) >= _FEWEST_NORMS else math.inf
        if norm > 0:  # A step without labels says nothing about the usual size.
            recent.append(norm)
        if is_spike := bool(factor) and norm > factor * median:
            self._count_skip("skipped_spikes", f"The gradient norm is {norm / median:,.1f} times its recent median")
        return is_spike

    def _count_skip(self, kind: str, reason: str) -> None:
        self._skipped[kind] += 1
        notify_once(f"{reason} at step {self._trainer.state.global_step + 1}, so that step is skipped.")

    def report(self) -> dict[str, float]:
        """Return the run's counts of skipped steps for a log, and its loss if that was not finite in some step."""
        is_on = {"skipped_nonfinite": self._trainer.skip_nonfinite, "skipped_spikes": self._trainer.skip_spikes}
        figures: dict[str, float] = {kind: count for kind, count in self._skipped.items() if count or is_on[kind]}
        losses, self._unlogged_losses = self._unlogged_losses, []
        finite = list(filter(math.isfinite, losses))
        if len(finite) < len(losses):  # Trainer counts such a step as 0 if it is the first since a log.
            figures["loss"] = statistics.fmean(finite) if finite else math.nan
        return figures

    def to_record(self) -> dict[str, Any]:
        """Return what a checkpoint must record for a resumed run to skip the same steps."""
        return {"watchdog": {"bad_steps": self.bad_steps, "skipped": {**self._skipped}, "norms": [*self._norms]}}

    def restore(self, recorded: dict[str, Any]) -> None:
        """Go on from a checkpoint's settings, if they have what `to_record` gave."""
        if saved := recorded.get("watchdog"):
            self.bad_steps, self._skipped = saved["bad_steps"], {**saved["skipped"]}
            self._norms.extend(saved["norms"])

    @contextlib.contextmanager
    def saving_on_failure(self, save: Callable[[], None] | None) -> Iterator[None]:
        """If the block fails between two steps, call `save` and then raise, with the checkpoint's name.

        Saving takes every process, so nothing is saved for an error that the others may not have met.
        """
        trainer = self._trainer
        try:
            yield
        except Exception as error:
            together = self._engine.processes.size == 1 or is_raised_everywhere(error)
            if not (save and together and trainer.state.global_step) or trainer.state.is_hyper_param_search:
                raise
            try:
                save()
                outcome = f"The run is saved at step {trainer.state.global_step}, in {self._checkpointer.newest}."
            except Exception as failure:  # It must not hide the first.
                outcome = f"Step {trainer.state.global_step} could not be saved: {failure}"
            if isinstance(error, InputError):
                error.args = (f"{error} {outcome}",)
            else:
                error.add_note(outcome)
            raise

    def check_weights(self) -> None:
        device = self._trainer.args.device
        shards = [local_shard(weight) for weight in self._trainer.model.parameters() if weight.requires_grad]
        # A tensor is finite if its two extremes are, which takes no temporary of its size.
        extremes = [end.to(device) for shard in shards if shard.numel() for end in shard.detach().aminmax()]
        finite = not extremes or bool(torch.stack(extremes).isfinite().all())
        if self._engine.processes.largest(int(not finite)):
            self._raise_diverged("Some weights are not finite", mid_step=False)

    def _raise_diverged(self, what: str, mid_step: bool) -> NoReturn:
        self._checkpointer.wait()  # The advice depends on the save in flight.
        step, newest = self._trainer.state.global_step, self._checkpointer.newest
        cure = "Lower learning_rate"
        if newest and mid_step and self._checkpointer.saved_step == step:  # These very weights gave the bad step.
            cure += f", and name a checkpoint before {newest} in resume_from_checkpoint"
        elif newest:
            cure += f", and resume from {newest}"
        if mid_step and self.bad_steps >= _MOST_SKIPPED_STEPS:
            what = f"After {self.bad_steps - 1} skipped steps in a row, t{what[1:]}"
        elif mid_step:
            cure += ". If a batch is at fault, set skip_nonfinite to skip and count such steps"
        raise TrainingDiverged(f"{what} at step {step + mid_step}. {cure}.")
