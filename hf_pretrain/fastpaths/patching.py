"""Temporary changes to one model's modules, such as faster linear layers on a CPU.

Only a module's `forward` is replaced, so its hooks still run, and sharded weights are still gathered around it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_pretrain.distributed.shards import has_sharded_layers
from hf_pretrain.ops.cpu_matmul import linear, onednn_is_faster

_MIN_WIDTH = 256  # Below this width, patching the layers costs more than the matmuls gain.


@contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of one object for a `with` block.

    It restores the object's `__dict__`, so it also works for a property that stores the value under another name.
    """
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


def run_inside(wrapper: nn.Module, model: nn.Module, work: Callable[[], Any]) -> Any:
    """Run `work` as the forward pass of `model`, called through `wrapper`, and return its result.

    DDP, FSDP and DeepSpeed synchronize gradients and gather weights only for what happens inside that pass.
    """
    if wrapper is model and not has_sharded_layers(model):
        return work()
    own_forward = model.forward

    def forward(*_: Any) -> Any:
        with swapped(model, "forward", own_forward):
            return work()

    with swapped(model, "forward", forward):
        return wrapper(None)  # DDP needs at least one argument.


@contextmanager
def faster_matmuls(model: nn.Module) -> Iterator[None]:
    """Run the model's linear layers through oneDNN for a `with` block, on the CPUs where that is faster.

    Checkpointed layers must be recomputed as they first ran, so for them the block must include the recomputation.
    """
    replacements: dict[Any, Any] = {nn.Linear.forward: _linear, Conv1D.forward: _conv1d}
    with ExitStack() as stack:
        if onednn_is_faster() and next(model.parameters()).is_cpu:
            for module in model.modules():
                forward = replacements.get(type(module).forward)
                if forward and "forward" not in vars(module):
                    stack.enter_context(swapped(module, "forward", MethodType(forward, module)))
        yield


def faster_forward(model: PreTrainedModel) -> AbstractContextManager[None]:
    """Apply `faster_matmuls` around a forward pass alone. Skips a narrow model, and one that will recompute layers."""
    recomputes = model.is_activation_checkpointing and torch.is_grad_enabled()
    is_narrow = getattr(model.config.get_text_config(), "hidden_size", _MIN_WIDTH) < _MIN_WIDTH
    return nullcontext() if recomputes or is_narrow else faster_matmuls(model)


def _linear(self: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, self.weight, self.bias)


def _conv1d(self: Conv1D, x: Tensor) -> Tensor:
    return linear(x, self.weight, self.bias, transposed=True)
