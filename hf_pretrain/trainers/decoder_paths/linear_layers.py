"""The faster CPU products in a stock model's linear layers. They are still called as modules, so hooks apply."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_pretrain.ops.cpu_products import linear, onednn_is_faster
from hf_pretrain.trainers.decoder_paths.probe import swapped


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
