"""Attention for one new token in each row, through transformers' attention interface."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface

from hf_pretrain.fastpaths.probe import FallbackNeeded

IMPLEMENTATION = "one_token"
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")  # A short trial would not show that a cap was left out.


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor,
    dropout: float = 0.0, scaling: float | None = None, **options: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """Attend from `query` (rows, heads, 1, head size). Return (rows, 1, heads, head size), and no weights.

    The heads that share a key head take the place of a sequence of queries, so no key is repeated or read twice.
    """
    for name in _UNSUPPORTED:
        if options.get(name) is not None:
            raise FallbackNeeded(f"passes {name} to its attention")
    rows, heads, _, size = query.shape
    packed = rows, key.shape[1], heads // key.shape[1]
    if attention_mask.shape[1] > 1:  # A bias for each head, such as ALiBi's.
        attention_mask = attention_mask.reshape(*packed, -1)
    output = F.scaled_dot_product_attention(query.reshape(*packed, size), key, value, attention_mask, scale=scaling)
    return output.reshape(rows, 1, heads, -1), None


AttentionInterface.register(IMPLEMENTATION, _attention)
