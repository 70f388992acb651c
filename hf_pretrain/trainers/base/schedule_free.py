"""Schedule-free optimizers, which take gradients at one set of weights and are evaluated at another, their average.

`optimizer.eval()` and `optimizer.train()` turn the model's weights into one set or the other. Trainer calls them around
evaluation, but saves whichever set it finds.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from hf_pretrain.distributed.master_weights import master_weights, step_each_group_once
from hf_pretrain.files.side_files import restore_side_file, write_side_file
from hf_pretrain.trainers.base.restoring import Restoring

TRAINING_WEIGHTS_NAME = "training_weights.safetensors"


class ScheduleFree(Restoring):
    """Every saved model, and the model after training, has the evaluation weights."""

    deepspeed: Any
    _trained_last = False

    @property
    def _schedule_free_optimizer(self) -> Any:
        """The optimizer inside accelerate's and DeepSpeed's wrappers, or None if it has no modes."""
        optimizer: Any = self.optimizer
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        has_modes = callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))
        return optimizer if has_modes else None

    def _use_evaluation_weights(self) -> None:
        self._trained_last = False
        if (optimizer := self._schedule_free_optimizer) is not None:
            with master_weights(optimizer, self.deepspeed):
                optimizer.eval()

    def _use_training_weights(self) -> None:
        """Trainer switches the mode too, but under DeepSpeed that would not reach the model."""
        if not self._trained_last and (optimizer := self._schedule_free_optimizer) is not None:
            with master_weights(optimizer, self.deepspeed):
                optimizer.train()
        self._trained_last = True

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        self._use_training_weights()
        return super().training_step(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        self._use_evaluation_weights()
        return super().evaluation_loop(*args, **kwargs)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self._trained_last = False
        prepared = super()._prepare_for_training(*args, **kwargs)
        if self.deepspeed is not None and (optimizer := self._schedule_free_optimizer) is not None:
            step_each_group_once(optimizer, self.deepspeed)
        return prepared

    def _finalize_training(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self._use_evaluation_weights()
        return super()._finalize_training(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self._schedule_free_optimizer is None:
            super().save_model(output_dir, _internal_call)
            return
        with self._evaluation_weights_for_a_while() as was_training:
            super().save_model(output_dir, _internal_call)
        engine_saves_them = self.is_deepspeed_enabled or self.is_fsdp_enabled
        if was_training and self._in_checkpoint and self.args.should_save and not engine_saves_them:
            write_side_file(Path(str(output_dir), TRAINING_WEIGHTS_NAME), self._trained_weights())

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        path = Path(resume_from_checkpoint, TRAINING_WEIGHTS_NAME)
        if path.is_file():
            restore_side_file(path, self._trained_weights())

    def _trained_weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self._saved_model.named_parameters() if weight.requires_grad}

    @contextlib.contextmanager
    def _evaluation_weights_for_a_while(self) -> Iterator[bool]:
        """Yields whether they differ from the present weights, which come back bit for bit.

        Switching there and back would round them, and a run would then depend on when it was saved.
        """
        optimizer = self._schedule_free_optimizer
        with master_weights(optimizer, self.deepspeed) as weights:
            copies = [weight.to("cpu", copy=True) for weight in weights]
            optimizer.eval()
        changed = any(not torch.equal(weight.cpu(), copy) for weight, copy in zip(weights, copies, strict=True))
        self._trained_last = False
        try:
            yield changed
        finally:
            with master_weights(optimizer, self.deepspeed) as weights:
                if changed:
                    optimizer.train()
                    for weight, copy in zip(weights, copies, strict=True):
                        weight.copy_(copy)
