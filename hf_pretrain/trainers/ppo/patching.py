"""Changes one module's forward pass for a while, beneath its hooks, so that sharded weights are still gathered."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn


@contextlib.contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    earlier = vars(module).get("forward")  # accelerate keeps its own wrappers here.
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if earlier is not None:
            module.forward = earlier


def run_inside(wrapper: nn.Module, model: nn.Module, work: Callable[[], Any]) -> Any:
    """Runs `work` as the model's forward pass. DDP and DeepSpeed attend only to what happens within one."""
    if wrapper is model:
        return work()
    own_forward = model.forward

    def forward(*_: Any) -> Any:
        with forward_replaced(model, own_forward):
            return work()

    with forward_replaced(model, forward):
        return wrapper(None)  # DDP needs at least one argument.
