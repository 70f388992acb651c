"""Converts the linear layers' weights once for a round of sampling, where each token's matmuls would do it again.

The copies last for a `with` block, in which no gradient is computed and the weights must not change.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from hf_pretrain.fastpaths.patching import swapped
from hf_pretrain.ops.cpu_matmul import linear, onednn_is_faster
from hf_pretrain.ops.devices import matmul_dtype

_MIN_PACKED_WEIGHT = 2**16  # For a smaller one, oneDNN's overhead outweighs its gain.
_MAX_PACKED_ROWS = 256  # With more, the layout gains nothing.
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
                # As an attribute, and not in a closure, the copy is an input of the compiled blocks' shared graph.
                stack.enter_context(swapped(layer, "cast_weights", (weight.to(dtype), bias)))
                stack.enter_context(swapped(layer, "forward", MethodType(_cast_linear, layer)))
        for layer in model.modules():
            if isinstance(layer, nn.Linear) and hasattr(layer, "effective_weight"):  # Such as Baichuan2's NormHead.
                stack.enter_context(_effective_weight_fixed(layer))
        yield


@contextmanager
def weights_packed_once(model: nn.Module) -> Iterator[None]:
    """Run the linear layers that suit it as `_PackedLinear`."""
    with ExitStack() as stack:
        for layer, weight in _fp32_linear_layers(model):
            if _suits_packing(weight):
                stack.enter_context(swapped(layer, "forward", _PackedLinear([weight], [layer.bias])))
        yield


def joined_linear(layers: Sequence[Any], packs: bool) -> Callable[[Tensor], Tensor]:
    """Return a function that applies the layers to one input, and concatenates their outputs.

    It is one packed matmul where that is allowed and possible. Otherwise it calls the layers, which may have adapters.
    """
    if packs and all(type(layer) is nn.Linear and _suits_packing(layer.weight.data) for layer in layers):
        return _PackedLinear([layer.weight.data for layer in layers], [layer.bias for layer in layers])
    if len(layers) == 1:
        return layers[0].forward
    return lambda input: torch.cat([layer.forward(input) for layer in layers], -1)


class _PackedLinear:
    """Linear layers on one input, as one matmul with the weights in oneDNN's own layout, which is faster for few rows.

    The operators are those that torch.compile emits for frozen weights. The public API would copy at each call.
    """

    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> None:
        self._weights, self._biases = weights, biases
        self._packed: tuple[Tensor, Tensor | None] | None = None  # Made at the first call that gains from it.

    def __call__(self, input: Tensor) -> Tensor:
        if self._packed is None:
            # A prefill packs nothing, since the steps after it may use a joined copy of these weights.
            is_prefill = input.shape[1:-1].numel() > 1 or input.shape[0] > _MAX_PACKED_ROWS
            if is_prefill and len(self._weights) == 1:
                return (linear if onednn_is_faster() else F.linear)(input, self._weights[0], self._biases[0])
            weight = torch.cat(list(self._weights)) if len(self._weights) > 1 else self._weights[0].contiguous()
            biases = [bias for bias in self._biases if bias is not None]
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
            self._packed = packed, torch.cat(biases) if biases else None
        return torch.ops.mkldnn._linear_pointwise.default(input, *self._packed, "none", [], "")


def _suits_packing(weight: Tensor) -> bool:
    onednn = torch.backends.mkldnn
    has_onednn = onednn.is_available() and onednn.enabled and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    is_fp32 = type(weight) is Tensor and weight.is_cpu and matmul_dtype(weight) == torch.float32
    return bool(has_onednn) and is_fp32 and weight.numel() >= _MIN_PACKED_WEIGHT


def _fp32_linear_layers(model: nn.Module) -> Iterator[tuple[Any, Tensor]]:
    """Yield each ordinary linear layer whose forward is its own, and its weight as (outputs, inputs)."""
    for layer in model.modules():
        if type(layer) in (nn.Linear, Conv1D) and "forward" not in vars(layer):
            weight: Any = layer.weight
            if type(weight.data) is Tensor and weight.dtype == torch.float32:
                yield layer, weight.data if type(layer) is nn.Linear else weight.data.T


def _effective_weight_fixed(layer: Any) -> AbstractContextManager[None]:
    weight = layer.effective_weight().to(matmul_dtype(layer.weight))
    return swapped(layer, "effective_weight", lambda: weight)


def _cast_linear(self: Any, input: Tensor) -> Tensor:
    if torch.is_autocast_enabled(input.device.type):
        return F.linear(input, *self.cast_weights)
    return type(self).forward(self, input)  # The model wants this layer in fp32, as some want their routers.
