"""An encoder's attention inside each of the sequences that lie end to end, for all of their tokens or only some."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_pretrain.errors import notify_once
from hf_pretrain.ops.blocked_attention import blocked_attention
from hf_pretrain.ops.document_attention import varlen_obstacle
from hf_pretrain.ops.dropout_pattern import DropoutPattern, suits_kernels
from hf_pretrain.ops.precision import product_dtype


class SequenceLayout:
    """The number of keys in each sequence, and of queries where only some of its tokens ask. Either may be 0."""

    def __init__(
        self, keys: Sequence[int], queries: Sequence[int] | None = None, device: torch.device | str = "cpu"
    ) -> None:
        self.keys, self.queries, self.device = list(keys), list(keys if queries is None else queries), device

    @cached_property
    def spans(self) -> list[tuple[slice, slice]]:
        """The queries and the keys of each sequence that has queries."""
        ends = (itertools.pairwise(itertools.accumulate(counts, initial=0)) for counts in (self.queries, self.keys))
        return [(slice(*queries), slice(*keys)) for queries, keys in zip(*ends, strict=True) if queries[0] < queries[1]]

    @cached_property
    def offsets(self) -> Tensor:
        """Where each sequence starts and the last one ends: a row for the queries, and one for the keys."""
        return F.pad(torch.tensor([self.queries, self.keys]).cumsum(1), (1, 0)).to(self.device, torch.int32)


@torch.compiler.disable
def bidirectional_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: SequenceLayout,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Each query attends to all the keys of its sequence.

    Args:
        query: (queries, heads, head size), and so is the result.
        key, value: (keys, heads, head size).
        scale: The factor on the scores. By default one over the root of the head size.
    """
    if (len(query), len(key), len(value)) != (sum(layout.queries), sum(layout.keys), sum(layout.keys)):
        raise ValueError(
            f"The layout has {sum(layout.queries)} queries and {sum(layout.keys)} keys, "
            f"but there are {len(query)} and {len(key)}."
        )
    if not layout.spans:  # Every parameter still needs its gradient of zero, which other processes wait for.
        return query + key[:0] + value[:0]
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    query, key, value = (tensor.to(product_dtype(value)) for tensor in (query, key, value))
    if suits_kernels(query, dropout):  # With dropout, PyTorch's CPU attention stores every score several times over.
        return blocked_attention(query, key, value, layout.spans, scale, _draw_pattern(query, key, dropout))
    if query.is_cuda:
        if (obstacle := varlen_obstacle(query, value, dropout, None)) is None:
            return _varlen_attention(query, key, value, layout, scale)
        notify_once(f"Attention takes one call for each sequence: the variable-length kernel {obstacle}.")
    return _separate_attention(query, key, value, layout, scale, dropout)


def plain_bidirectional_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: SequenceLayout,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """The reference, with a score for every pair. On a CPU it drops the same ones from the same generator state."""
    of_query, of_key = (torch.repeat_interleave(offsets.diff()) for offsets in layout.offsets)
    scores = torch.einsum("qhd,khd->hqk", query, key) * (query.shape[-1] ** -0.5 if scale is None else scale)
    weights = scores.masked_fill(of_query[:, None] != of_key, -math.inf).softmax(-1)
    if dropout:
        weights = weights * _draw_pattern(query, key, dropout).kept().to(query.device) / (1 - dropout)
    return torch.einsum("hqk,khd->qhd", weights, value)


def _draw_pattern(query: Tensor, key: Tensor, rate: float) -> DropoutPattern:
    return DropoutPattern.draw(len(query), len(key), rate, matrices=(query.shape[1],))


def _separate_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: SequenceLayout, scale: float, dropout: float
) -> Tensor:
    outputs = []
    for sequence in zip(query.split(layout.queries), key.split(layout.keys), value.split(layout.keys), strict=True):
        if len(sequence[0]):
            q, k, v = (tensor.transpose(0, 1)[None] for tensor in sequence)
            outputs.append(F.scaled_dot_product_attention(q, k, v, None, dropout, scale=scale)[0].transpose(0, 1))
    return torch.cat(outputs)


def _varlen_attention(query: Tensor, key: Tensor, value: Tensor, layout: SequenceLayout, scale: float) -> Tensor:
    from torch.nn.attention import varlen

    query_offsets, key_offsets = layout.offsets.to(query.device)
    longest = max(layout.queries), max(layout.keys)
    output = varlen.varlen_attn(query, key, value, query_offsets, key_offsets, *longest, scale=scale)
    assert isinstance(output, Tensor)
    return output
