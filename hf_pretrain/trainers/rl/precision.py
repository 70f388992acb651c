"""Makes the policy's passes accurate in bf16 and fp16, and keeps their cache in that precision."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hf_pretrain.fastpaths.patching import swapped
from hf_pretrain.ops.devices import matmul_dtype


class CenteredLinear:
    """Replaces the forward pass of a linear output layer. Valid only while the layer's weights do not change.

    A model's logits may share a large offset (near -100 in GPT-2), at which bf16 has steps of 0.5. So the mean row of
    the weight is left out of the low-precision matmul, and its contribution is added back in fp32.
    """

    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer
        self._split_weight: tuple[Tensor, Tensor] | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        """Map hidden states (..., hidden) to fp32 logits (..., vocab)."""
        weight, bias = self._layer.weight, self._layer.bias
        if self._split_weight is None:
            mean = weight.detach().mean(0)
            self._split_weight = (weight - mean).to(matmul_dtype(weight)), mean.float()
        centered, mean = self._split_weight
        offset = (hidden.float() * mean).sum(-1, keepdim=True)
        return F.linear(hidden.to(centered.dtype), centered, bias) + offset


def accurate_head(model: PreTrainedModel) -> AbstractContextManager[None]:
    """Run the output layer as a `CenteredLinear` in low precision, unless its forward is already replaced."""
    head = model.get_output_embeddings()
    is_low_precision = matmul_dtype(model.get_input_embeddings().weight).itemsize < 4
    if is_low_precision and type(head) is nn.Linear and "forward" not in vars(head):
        return swapped(head, "forward", CenteredLinear(head))
    return nullcontext()


@contextmanager
def low_precision_cache(cache: DynamicCache) -> Iterator[None]:
    """Store keys and values in the dtype in which SDPA reads them. With fp32 weights, RoPE returns fp32 keys."""
    update = cache.update

    def cast_and_update(keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        layer = cache.layers[layer_idx]
        if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and layer.is_initialized:
            dtype = matmul_dtype(keys)
            layer.keys, layer.values = layer.keys.to(dtype), layer.values.to(dtype)
            keys, values = keys.to(dtype), values.to(dtype)
        return update(keys, values, layer_idx, *args, **kwargs)

    with swapped(cache, "update", cast_and_update):
        yield
