"""Lets a trainer see a DeepSpeed step's gradient norm before the weights change, and skip the step.

accelerate takes the step inside `backward`, and DeepSpeed finds the norm and updates the weights in that one call.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn.utils import get_total_norm


def deferred(engine: Any) -> contextlib.AbstractContextManager[None]:
    """A context in which accelerate's `backward` leaves the step to `take_if`."""
    return _stepping_if(engine, lambda: False)


def take_if(engine: Any, accept: Callable[[Any], bool]) -> Any:
    """Take the step, and update the weights only if `accept` takes the gradient norm. Return that norm, or None.

    Only the innermost optimizer is held back, so DeepSpeed clears its buffers and moves the schedule on as ever.
    """
    outer = engine.optimizer
    if not hasattr(outer, "optimizer"):  # In fp32 without ZeRO, DeepSpeed does not wrap it, and reports no norm.
        accepted = accept(get_total_norm([weight.grad for weight in engine.parameters() if weight.grad is not None]))
        with _stepping_if(outer, lambda: accepted):
            engine.step()
        return None

    @functools.cache  # ZeRO steps one group at a time.
    def verdict() -> bool:
        return accept(_norm(outer))

    with contextlib.ExitStack() as stack:
        for inner in filter(None, [outer.optimizer, getattr(outer, "backup_optimizer", None)]):
            stack.enter_context(_stepping_if(inner, verdict))
        engine.step()
    verdict()  # After an overflow, DeepSpeed has skipped the step without asking.
    if getattr(outer, "overflow", False) and not engine.fp16_enabled() and engine.lr_scheduler is not None:
        engine.lr_scheduler.step()  # Only a step that the loss scaler skips holds the schedule back.
    return _norm(outer)


def _norm(optimizer: Any) -> float | None:
    """The norm of this step. After an overflow ZeRO-3 still has the last step's, and some stages mark NaN as -1."""
    norm = math.inf if getattr(optimizer, "overflow", False) else optimizer._global_grad_norm
    return None if norm is None else math.inf if norm < 0 else float(norm)


@contextlib.contextmanager
def _stepping_if(owner: Any, condition: Callable[[], bool]) -> Iterator[None]:
    """Inside, `owner.step` does nothing unless `condition` holds."""
    step, was_patched = owner.step, "step" in vars(owner)  # A scheduler patches its optimizer.
    owner.step = functools.wraps(step)(lambda *args, **kwargs: step(*args, **kwargs) if condition() else None)
    try:
        yield
    finally:
        if was_patched:
            owner.step = step
        else:
            del owner.step
