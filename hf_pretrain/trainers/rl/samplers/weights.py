"""Converts the linear layers' weights once for a round of sampling, where each token's matmuls would do it again.

The copies last for a `with` block, in which no gradient is computed and the weights must not change.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from hf_pretrain.fastpaths.patching import swapped
from hf_pretrain.ops.devices import matmul_dtype

_MIN_PACKED_WEIGHT = 2**16  # For a smaller one, oneDNN's overhead outweighs its gain.
_MIN_PACKED_ROWS = 2  # A single row is bound by reading the weight, in any layout.
_TYPICAL_ROWS = 32  # A hint for the layout, which then serves any number.


@contextmanager
def weights_cast_once(model: nn.Module) -> Iterator[None]:
    """Give each linear layer a copy of its weights in autocast's dtype.

    Autocast keeps its own copies only of weights that train, and a compiled step would cast them all at every token.
    """
    with ExitStack() as stack:
        for layer, weight in _fp32_linear_layers(model):
            if (dtype := matmul_dtype(weight)) != weight.dtype:
                bias = None if layer.bias is None else layer.bias.to(dtype)
                stack.enter_context(_replaced(layer, _cast_linear, weight.to(dtype), bias))
        yield


@contextmanager
def weights_packed_once(model: nn.Module) -> Iterator[None]:
    """Give each linear layer a copy of its weight in oneDNN's own layout, on an x86 CPU. A matmul with few rows gains most.

    These are the operators that torch.compile emits for frozen weights. The public API would copy at each call.
    """
    onednn = torch.backends.mkldnn
    has_onednn = onednn.is_available() and onednn.enabled and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    with ExitStack() as stack:
        for layer, weight in _fp32_linear_layers(model) if has_onednn else ():
            if weight.is_cpu and weight.numel() >= _MIN_PACKED_WEIGHT and matmul_dtype(weight) == weight.dtype:
                packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
                stack.enter_context(_replaced(layer, _packed_linear, packed, layer.bias))
        yield


def _fp32_linear_layers(model: nn.Module) -> Iterator[tuple[Any, Tensor]]:
    """Yield each ordinary linear layer whose forward is its own, and its weight as (outputs, inputs)."""
    for layer in model.modules():
        if type(layer) in (nn.Linear, Conv1D) and "forward" not in vars(layer):
            weight: Any = layer.weight
            if type(weight.data) is Tensor and weight.dtype == torch.float32:
                yield layer, weight.data if type(layer) is nn.Linear else weight.data.T


@contextmanager
def _replaced(layer: nn.Module, forward: Callable[..., Tensor], weight: Tensor, bias: Tensor | None) -> Iterator[None]:
    # As an attribute of the layer, and not in a closure, the copy is an input of a compiled block's shared graph.
    with swapped(layer, "converted", (weight, bias)), swapped(layer, "forward", MethodType(forward, layer)):
        yield


def _cast_linear(self: Any, input: Tensor) -> Tensor:
    if torch.is_autocast_enabled(input.device.type):
        return F.linear(input, *self.converted)
    return type(self).forward(self, input)  # The model wants this layer in fp32, as some want their routers.


def _packed_linear(self: Any, input: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or input.numel() < _MIN_PACKED_ROWS * input.shape[-1]:
        return type(self).forward(self, input)
    return torch.ops.mkldnn._linear_pointwise.default(input, *self.converted, "none", [], "")
