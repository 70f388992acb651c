"""Causal attention within concatenated documents, of which some begin as an earlier one does and leave that part out.

Each document's tokens attend to the keys of its prefix, gathered from where they stand, and to their own past. So
the cost is the sum over documents of own length x full length, and no mask spans two documents.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_pretrain.errors import notify_once
from hf_pretrain.ops.devices import matmul_dtype, upload
from hf_pretrain.ops.document_attention import (
    DocumentLayout,
    plain_document_attention,
    repeat_kv_heads,
    with_alibi_columns,
)
from hf_pretrain.ops.varlen_attention import Offsets, varlen_attention, varlen_fallback_reason, without_cudnn_attention

# Documents share an SDPA call if padding them to the longest adds at most this share, or this many tokens.
_PADDING_SHARE, _PADDING_TOKENS = 0.25, 16
_SKIPPED_BLOCK = 512  # A CPU's causal kernel skips hidden keys in blocks of this many.


class _Batches(NamedTuple):
    """The documents as padded batches, for SDPA."""

    shapes: list[tuple[int, int, int]]  # Each batch's documents, queries and keys.
    queries: Tensor  # The token at each place of all batches, as for `keys`.
    keys: Tensor
    places: Tensor  # (tokens,): each token's place among the queries.


class SharedPrefixLayout:
    """The lengths of concatenated documents, and where each finds its prefix. Make one per batch.

    Args:
        lengths: How many tokens of each document are in the row, at least 1.
        prefixes: How many tokens come before those, which are left out.
        sources: For each document, the index of one without a prefix that starts with the tokens left out.
    """

    def __init__(
        self, lengths: Sequence[int], prefixes: Sequence[int], sources: Sequence[int], device: torch.device | str
    ) -> None:
        self.lengths, self.prefixes, self.device = list(lengths), list(prefixes), device
        self._own, self._shared = torch.tensor(self.lengths), torch.tensor(self.prefixes)
        self._starts = self._own.cumsum(0) - self._own
        self._prefix_starts = self._starts[list(sources)]
        self.documents = DocumentLayout((self._own + self._shared).tolist(), device)
        """The layout of the documents in full."""

    @cached_property
    def in_full(self) -> tuple[Tensor, Tensor]:
        """The token at each place of the full documents, and the place there of each token."""
        full = self._own + self._shared
        document = torch.repeat_interleave(full)
        position = torch.arange(len(document)) - (full.cumsum(0) - full)[document]
        own = (position >= self._shared[document]).nonzero().squeeze(1)
        return upload(self._token_at(document, position), self.device), upload(own, self.device)

    @cached_property
    def kernel_offsets(self) -> Offsets:
        return Offsets(self.lengths, self.device)

    def _token_at(self, document: Tensor, position: Tensor) -> Tensor:
        """Return the token at a position of a full document. Past its end, that is its last token."""
        own = (position - self._shared[document]).minimum(self._own[document] - 1)
        return torch.where(own < 0, self._prefix_starts[document] + position, self._starts[document] + own)

    def _similar_documents(self) -> list[list[int]]:
        """Group the documents that have equally long prefixes and similar lengths, with the longest first in each."""
        by_prefix: dict[int, list[list[int]]] = defaultdict(list)
        for index in sorted(range(len(self.lengths)), key=lambda index: -self.lengths[index]):
            groups = by_prefix[self.prefixes[index]]
            longest = self.lengths[groups[-1][0]] if groups else 0
            if not groups or longest - self.lengths[index] > max(_PADDING_SHARE * longest, _PADDING_TOKENS):
                groups.append([])
            groups[-1].append(index)
        return list(itertools.chain(*by_prefix.values()))

    @cached_property
    def _batches(self) -> _Batches:
        shapes, queries, keys, real = [], [], [], []
        for members in self._similar_documents():
            prefix, longest = self.prefixes[members[0]], self.lengths[members[0]]
            # With queries for the prefix too, the kernel is plainly causal, and skips half of a long document's scores.
            first = 0 if longest > prefix + _SKIPPED_BLOCK else prefix
            documents, positions = torch.tensor(members)[:, None], torch.arange(prefix + longest)
            tokens = self._token_at(documents, positions)
            shapes.append((len(members), prefix + longest - first, prefix + longest))
            keys.append(tokens.flatten())
            queries.append(tokens[:, first:].flatten())
            real.append(((positions >= prefix) & (positions < prefix + self._own[documents]))[:, first:].flatten())
        all_queries, places = torch.cat(queries), torch.cat(real).nonzero().squeeze(1)
        indices = all_queries, torch.cat(keys), places[all_queries[places].argsort()]
        return _Batches(shapes, *(upload(each, self.device) for each in indices))


def shared_prefix_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: SharedPrefixLayout,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    alibi_slopes: Tensor | None = None,
    window: int | None = None,
) -> Tensor:
    """Attend from each token to its document's prefix, its earlier tokens and itself, as `document_attention` does."""
    dtype, scale = matmul_dtype(value), query.shape[-1] ** -0.5 if scale is None else scale
    query = query.to(dtype)
    if query.is_cuda:
        wide_query = query
        if alibi_slopes is not None:
            positions = layout.documents.positions[layout.in_full[1]]
            wide_query, wide_key = with_alibi_columns(query, key.to(dtype), positions, alibi_slopes / scale)
        reason = varlen_fallback_reason(wide_query, value, dropout)
        if reason is None:
            states = key if alibi_slopes is None else wide_key, value
            key, value = (_taken(each, layout.in_full[0] if any(layout.prefixes) else None, dtype) for each in states)
            # With more keys than queries, the kernel aligns the last query with the last key.
            offsets = layout.kernel_offsets, layout.documents.kernel_offsets
            return varlen_attention(
                wide_query, key, value, *offsets, causal=True, scale=scale, dropout=dropout, window=window
            )
        notify_once(f"Attention takes one call for each range of lengths: the variable-length kernel {reason}.")
        key, value = repeat_kv_heads(query, key, value)
    with without_cudnn_attention() if query.is_cuda else nullcontext():
        return _batched_attention(query, key, value, layout, scale, dropout, alibi_slopes, window)


def plain_shared_prefix_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: SharedPrefixLayout, **options: Any
) -> Tensor:
    """The reference, which writes each document out in full."""
    tokens, own = layout.in_full
    return plain_document_attention(query[tokens], key[tokens], value[tokens], layout.documents, **options)[own]


def _taken(states: Tensor, tokens: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return the states of `tokens`, or all, in `dtype`. A prefix's gradients are summed in at least fp32."""
    if tokens is None:
        return states.to(dtype)
    wide = torch.promote_types(states.dtype, torch.float32) if states.requires_grad else dtype
    # On a GPU the gradient of `index_select` is summed in an order that varies, and on a CPU that of indexing.
    return (states.to(wide)[tokens] if states.is_cuda else states.to(wide).index_select(0, tokens)).to(dtype)


def _batched_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: SharedPrefixLayout, scale: float, dropout: float,
    slopes: Tensor | None, window: int | None,
) -> Tensor:  # fmt: skip
    """Attend with one SDPA call for each batch of similar documents. Their padding comes last, so none sees it."""
    shapes, queries, keys, places = layout._batches
    pieces = [query.index_select(0, queries).split([count * length for count, length, _ in shapes])]
    for states in key, value:
        pieces.append(_taken(states, keys, query.dtype).split([count * length for count, _, length in shapes]))
    options: dict[str, Any] = {"dropout_p": dropout, "scale": scale, "enable_gqa": query.shape[1] != key.shape[1]}
    outputs = []
    for (count, own, full), *batch in zip(shapes, *pieces, strict=True):
        q, k, v = (tensor.unflatten(0, (count, -1)).transpose(1, 2) for tensor in batch)
        if own == full <= (window or full) and slopes is None:
            output = F.scaled_dot_product_attention(q, k, v, is_causal=True, **options)
        else:
            bias = layout.documents.bias(slopes, window, full, q)[..., :own, :]
            output = F.scaled_dot_product_attention(q.flip(2), k, v, bias, **options).flip(2)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, places)
