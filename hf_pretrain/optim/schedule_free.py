"""Schedule-free optimizers, which take gradients at one set of weights and are evaluated at another, their average.

`optimizer.eval()` and `optimizer.train()` turn the model's weights into one set or the other. Trainer calls them around
evaluation, but saves whichever set it finds, and under DeepSpeed its calls do not reach the model.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from hf_pretrain.distributed.engine import Engine
from hf_pretrain.optim.settings import innermost


class WeightSwitch:
    """Switches a model between its training and evaluation weights. With any other optimizer it does nothing.

    Each method takes the trainer's optimizer, which may be None or inside accelerate's and DeepSpeed's wrappers.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._is_training = False

    def start(self, optimizer: Any) -> None:
        """Prepare a new or newly loaded optimizer."""
        self._is_training = False
        if inner := _schedule_free(optimizer):
            self._engine.step_groups_once(inner)

    def use_training_weights(self, optimizer: Any) -> None:
        if not self._is_training and (inner := _schedule_free(optimizer)):
            with self._engine.master_weights(inner):
                inner.train()
        self._is_training = True

    def use_evaluation_weights(self, optimizer: Any) -> None:
        self._is_training = False
        if inner := _schedule_free(optimizer):
            with self._engine.master_weights(inner):
                inner.eval()

    @contextlib.contextmanager
    def evaluation_weights(self, optimizer: Any) -> Iterator[bool]:
        """Use the evaluation weights inside the block, and yield whether they differ from the present ones.

        Those come back from a copy. Switching back would round them, and a run would depend on when it was saved.
        """
        inner = _schedule_free(optimizer)
        if inner is None:
            yield False
            return
        with self._engine.master_weights(inner) as weights:
            copies = [weight.to("cpu", copy=True) for weight in weights]
            inner.eval()
        changed = any(not torch.equal(weight.cpu(), copy) for weight, copy in zip(weights, copies, strict=True))
        self._is_training = False
        try:
            yield changed
        finally:
            with self._engine.master_weights(inner) as weights:
                if changed:
                    inner.train()
                    for weight, copy in zip(weights, copies, strict=True):
                        weight.copy_(copy)


def _schedule_free(optimizer: Any) -> Any:
    """Return the optimizer inside any wrappers, or None if it has no `train` and `eval` modes."""
    optimizer = innermost(optimizer)
    has_modes = callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))
    return optimizer if has_modes else None
