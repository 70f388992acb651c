"""Saves the casts that autocast would repeat for every sampled token on a GPU. Neither changes a result."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hf_pretrain.ops.precision import product_dtype
from hf_pretrain.trainers.decoder_paths.probe import swapped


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
