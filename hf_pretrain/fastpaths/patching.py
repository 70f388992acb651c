"""The faster CPU products in a stock model's linear layers. They are still called as modules, so hooks apply."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_pretrain.ops.cpu_products import linear, onednn_is_faster


def _linear(self: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, self.weight, self.bias)


def _conv1d(self: Conv1D, x: Tensor) -> Tensor:
    return linear(x, self.weight, self.bias, transposed=True)


_FASTER: dict[Any, Any] = {nn.Linear.forward: _linear, Conv1D.forward: _conv1d}


@contextmanager
def faster_products(model: nn.Module) -> Iterator[None]:
    """Checkpointed layers must run again as they first ran, so for them this has to last through the backward pass."""
    with ExitStack() as stack:
        if onednn_is_faster() and next(model.parameters()).is_cpu:
            for module in model.modules():
                if (forward := _FASTER.get(type(module).forward)) and "forward" not in vars(module):
                    stack.enter_context(swapped(module, "forward", MethodType(forward, module)))
        yield


# Changes one module's forward pass for a while, beneath its hooks, so that sharded weights are still gathered.


_NARROWEST_WORTH_IT = 256  # Beneath this width, switching the layers costs more than the products gain.


def run_inside(wrapper: nn.Module, model: nn.Module, work: Callable[[], Any]) -> Any:
    """Runs `work` as the model's forward pass. DDP and DeepSpeed attend only to what happens within one."""
    if wrapper is model:
        return work()
    own_forward = model.forward

    def forward(*_: Any) -> Any:
        with swapped(model, "forward", own_forward):
            return work()

    with swapped(model, "forward", forward):
        return wrapper(None)  # DDP needs at least one argument.


def faster_forward(model: PreTrainedModel) -> contextlib.AbstractContextManager[None]:
    """The faster CPU products. Not for checkpointed layers, whose second pass would run outside, and must match."""
    recomputes = model.is_activation_checkpointing and torch.is_grad_enabled()
    is_narrow = getattr(model.config.get_text_config(), "hidden_size", _NARROWEST_WORTH_IT) < _NARROWEST_WORTH_IT
    return contextlib.nullcontext() if recomputes or is_narrow else faster_products(model)


@contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of one object for a while. Its `__dict__` is put back, whatever a property made of the name."""
    before, absent = dict(vars(owner)), object()
    setattr(owner, name, value)
    changed = [key for key, now in vars(owner).items() if before.get(key, absent) is not now]
    try:
        yield
    finally:
        for key in changed:
            if key in before:
                vars(owner)[key] = before[key]
            else:
                del vars(owner)[key]
