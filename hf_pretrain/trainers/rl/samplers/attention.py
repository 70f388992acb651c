"""Attention for one new token in each row, through transformers' attention interface."""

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
    members: Tensor  # (prompts,): one of each prompt's rows, or 0 if it has none left.

    @classmethod
    def of(cls, prompts: Sequence[int], count: int) -> "Seating":
        taken, members, seats = [0] * count, [0] * count, []
        for row, prompt in enumerate(prompts):
            seats.append(taken[prompt])
            taken[prompt] += 1
            members[prompt] = row
        return cls(torch.tensor(prompts), torch.tensor(seats), max(taken), torch.tensor(members))

    def keeping(self, rows: Tensor) -> "Seating":
        return self.of(self.prompts[rows].tolist(), len(self.members))

    def by_prompt(self, by_row: Tensor) -> Tensor:
        """(rows, heads, queries, ...) -> (prompts, heads, width * queries, ...), with zeros in the empty seats."""
        seated = by_row.new_zeros(self.members.shape[0], by_row.shape[1], self.width, *by_row.shape[2:])
        seated[self.prompts, :, self.seats] = by_row
        return seated.flatten(2, 3)

    def by_row(self, by_prompt: Tensor) -> Tensor:
        return torch.unflatten(by_prompt, 2, (self.width, -1))[self.prompts, :, self.seats]


class SplitStates(NamedTuple):
    """Keys or values, in the part that rows share and the part that each has to itself."""

    shared: Tensor  # (prompts, heads, prompt length, head size)
    own: Tensor  # (rows, heads, columns, head size)
    seating: Any


def attend(query: Tensor, key: Any, value: Any, mask: Tensor, scale: float | None) -> Tensor:
    """Attend from `query` (rows, heads, 1, head size) under an additive mask. Return (rows, 1, heads, head size).

    The heads that share a key head take the place of a sequence of queries, so no key is repeated or read twice.
    """
    rows, heads, _, size = query.shape
    key_heads = (key.own if isinstance(key, SplitStates) else key).shape[1]
    packed = rows, key_heads, heads // key_heads
    if mask.shape[1] > 1:  # A bias for each head.
        mask = mask.reshape(*packed, -1)
    function: Any = _split_attention if isinstance(key, SplitStates) else F.scaled_dot_product_attention
    return function(query.reshape(*packed, size), key, value, mask, scale=scale).reshape(rows, 1, heads, -1)


def _split_attention(query: Tensor, key: SplitStates, value: SplitStates, mask: Tensor, scale: float | None) -> Tensor:
    """Compute what SDPA would if each row had its own copy of the shared part, and read that part only once.

    The two parts are attended to apart, and mixed by their softmaxes' denominators, which only SDPA's kernel returns.
    """
    kernel, seating = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default, key.seating
    shared_mask, own_mask = mask.tensor_split([key.shared.shape[2]], -1)
    own, own_log_sum = kernel(query, key.own, value.own, attn_mask=own_mask, scale=scale)
    shared, shared_log_sum = kernel(
        seating.by_prompt(query), key.shared, value.shared, attn_mask=shared_mask[seating.members], scale=scale
    )
    share = (seating.by_row(shared_log_sum) - own_log_sum).sigmoid_()
    return own.lerp_(seating.by_row(shared), share.unsqueeze(-1))


def _attention(
    module: nn.Module, query: Tensor, key: Any, value: Any, attention_mask: Tensor,
    dropout: float = 0.0, scaling: float | None = None, **options: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """Run `attend` with the signature of transformers' attention interface."""
    for name in _UNSUPPORTED:
        if options.get(name) is not None:
            raise FallbackNeeded(f"passes {name} to its attention")
    return attend(query, key, value, attention_mask, scaling), None


AttentionInterface.register(IMPLEMENTATION, _attention)
