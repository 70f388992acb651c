"""Attention for one new token in each row, through transformers' attention interface."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface

from hf_pretrain.fastpaths.probe import FallbackNeeded

IMPLEMENTATION = "one_token"
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")  # A short trial would not show that a cap was left out.


class Seating(NamedTuple):
    """Arranges rows by their prompts, so that a prompt's keys meet all of its rows' queries in one matmul."""

    prompts: Tensor  # (rows,): each row's prompt.
    seats: Tensor  # (rows,): its place among that prompt's rows.
    width: int  # The most rows that one prompt has.

    @classmethod
    def of(cls, prompts: Sequence[int]) -> "Seating":
        taken: Counter[int] = Counter()
        seats = []
        for prompt in prompts:
            seats.append(taken[prompt])
            taken[prompt] += 1
        return cls(torch.tensor(prompts), torch.tensor(seats), max(taken.values()))

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        """Multiply each row of `left` (rows, heads, m, k) by its prompt's part of `right` (prompts, heads, k, n)."""
        _, heads, m, k = left.shape
        seated = left.new_zeros(len(right), heads, self.width, m, k)
        seated[self.prompts, :, self.seats] = left
        return (seated.flatten(2, 3) @ right).unflatten(2, (self.width, m))[self.prompts, :, self.seats]


class SplitStates(NamedTuple):
    """Keys or values, in the part that rows share and the part that each has to itself."""

    shared: Tensor  # (prompts, heads, prompt length, head size)
    own: Tensor  # (rows, heads, columns, head size)
    seating: Any


def _attention(
    module: nn.Module, query: Tensor, key: Any, value: Any, attention_mask: Tensor,
    dropout: float = 0.0, scaling: float | None = None, **options: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """Attend from `query` (rows, heads, 1, head size). Return (rows, 1, heads, head size), and no weights.

    The heads that share a key head take the place of a sequence of queries, so no key is repeated or read twice.
    """
    for name in _UNSUPPORTED:
        if options.get(name) is not None:
            raise FallbackNeeded(f"passes {name} to its attention")
    rows, heads, _, size = query.shape
    key_heads = (key.own if isinstance(key, SplitStates) else key).shape[1]
    packed = rows, key_heads, heads // key_heads
    if attention_mask.shape[1] > 1:  # A bias for each head, such as ALiBi's.
        attention_mask = attention_mask.reshape(*packed, -1)
    attend: Any = _split_attention if isinstance(key, SplitStates) else F.scaled_dot_product_attention
    output = attend(query.reshape(*packed, size), key, value, attention_mask, scale=scaling)
    return output.reshape(rows, 1, heads, -1), None


def _split_attention(query: Tensor, key: SplitStates, value: SplitStates, mask: Tensor, scale: float | None) -> Tensor:
    """Compute what SDPA would if each row had its own copy of the shared part, and read that part only once."""
    query = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = torch.cat([key.seating.matmul(query, key.shared.mT), query @ key.own.mT], -1)
    shared, own = scores.add_(mask).softmax(-1).tensor_split([key.shared.shape[2]], -1)
    return value.seating.matmul(shared, value.shared).add_(own @ value.own)


AttentionInterface.register(IMPLEMENTATION, _attention)
