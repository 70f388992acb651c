"""The value head, and an output layer that stays accurate in low precision."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hf_pretrain.fastpaths.patching import swapped
from hf_pretrain.ops.precision import product_dtype


class ValueHead(nn.Module):
    """trlX's two layers. It starts at zero, so that the first advantages are the rewards and not noise."""

    def __init__(self, width: int, seed: int) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.hidden, self.output = nn.Linear(width, 2 * width), nn.Linear(2 * width, 1)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            hidden = hidden.to(next(self.parameters()).dtype)
            return self.output(self.hidden(hidden).relu()).squeeze(-1).float()


class CentredProduct:
    """Stands in for the forward pass of a linear output layer, for as long as its weights stay the same.

    A model's logits may share a large offset (near -100 in GPT-2), at which bf16 has steps of 0.5. So the mean row is
    taken out of the low-precision product, and its part is added back in fp32.
    """

    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer
        self._parts: tuple[Tensor, Tensor] | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        weight, bias = self._layer.weight, self._layer.bias
        if self._parts is None:
            mean = weight.detach().mean(0)
            self._parts = (weight - mean).to(product_dtype(weight)), mean.float()
        centred, mean = self._parts
        offset = (hidden.float() * mean).sum(-1, keepdim=True)
        return F.linear(hidden.to(centred.dtype), centred, bias) + offset


# Saves the casts that autocast would repeat for every sampled token on a GPU. Neither changes a result.


@contextmanager
def casting_frozen_weights_once(model: nn.Module) -> Iterator[None]:
    """Autocast keeps its copy of a weight only if that requires a gradient, so under `no_grad` all of them say so."""
    with ExitStack() as stack:
        if torch.is_autocast_enabled("cuda") and not torch.is_grad_enabled():
            for weight in model.parameters():
                if weight.is_cuda and weight.dtype == torch.float32 and not weight.requires_grad:
                    weight.requires_grad_(True)
                    stack.callback(weight.requires_grad_, False)
        yield


@contextmanager
def low_precision_cache(cache: DynamicCache) -> Iterator[None]:
    """Store keys and values in the dtype in which SDPA reads them. With fp32 weights, RoPE returns fp32 keys."""
    update = cache.update

    def cast_and_update(keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        layer = cache.layers[layer_idx]
        if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and layer.is_initialized:
            dtype = product_dtype(keys)
            layer.keys, layer.values = layer.keys.to(dtype), layer.values.to(dtype)
            keys, values = keys.to(dtype), values.to(dtype)
        return update(keys, values, layer_idx, *args, **kwargs)

    with swapped(cache, "update", cast_and_update):
        yield
