"""Non-causal attention within each of several concatenated sequences, with all tokens as queries or only some."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_pretrain.errors import notify_once
from hf_pretrain.ops.cpu_runtime import run_in_parallel
from hf_pretrain.ops.devices import matmul_dtype, true_positions, upload
from hf_pretrain.ops.dropout import DropoutPattern, can_use_cpu_dropout
from hf_pretrain.ops.varlen_attention import Offsets, varlen_attention, varlen_fallback_reason, without_cudnn_attention

_MASK_ALIGNMENT = 16  # SDPA copies a mask unless its row length is a multiple of this.

Spans = Sequence[tuple[slice, slice]]


class SequenceLayout:
    """The lengths of concatenated sequences. A length may be 0.

    Args:
        keys: The number of tokens in each sequence.
        queries: The number of those tokens that are queries. By default all of them.
    """

    def __init__(
        self, keys: Sequence[int], queries: Sequence[int] | None = None, device: torch.device | str = "cpu"
    ) -> None:
        self.keys, self.queries, self.device = list(keys), list(keys if queries is None else queries), device
        self._gpu_kernels: dict[type, Callable[..., Tensor]] = {}

    @cached_property
    def spans(self) -> list[tuple[slice, slice]]:
        """The slice of queries and the slice of keys for each sequence that has queries."""
        queries = itertools.pairwise(itertools.accumulate(self.queries, initial=0))
        keys = itertools.pairwise(itertools.accumulate(self.keys, initial=0))
        return [(slice(*q), slice(*k)) for q, k in zip(queries, keys, strict=True) if q[0] < q[1]]

    @cached_property
    def offsets(self) -> Tensor:
        """(2, sequences + 1) int32: the cumulative query lengths, and the cumulative key lengths."""
        return upload(F.pad(torch.tensor([self.queries, self.keys]).cumsum(1), (1, 0)).int(), self.device)

    def gpu_attention(self, like: Tensor, dropout: float = 0.0) -> Callable[..., Tensor]:
        """Return `attend(query, key, value, scale=, dropout=)`, which is one kernel call that the compiler can trace.

        Call this outside compiled code, for a layout that has queries, and `attend` under `without_cudnn_attention`.

        Args:
            like: Has the queries' device and head size, and the dtype in which attention runs.
        """
        if reason := varlen_fallback_reason(like, dropout=dropout):
            notify_once(f"Attention runs on padded sequences, which is slower: the variable-length kernel {reason}.")
        kernel = _PaddedAttention if reason else _VarlenAttention
        if kernel not in self._gpu_kernels:
            self._gpu_kernels[kernel] = kernel(self, like.device)
        return self._gpu_kernels[kernel]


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
    """Attend from each query to all the keys of its sequence.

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
    query, key, value = (tensor.to(matmul_dtype(value)) for tensor in (query, key, value))
    # With dropout, PyTorch's CPU attention stores every score several times over.
    if can_use_cpu_dropout(query, dropout):
        return blocked_attention(query, key, value, layout.spans, scale, _draw_pattern(query, key, dropout))
    if query.is_cuda:
        with without_cudnn_attention():
            return layout.gpu_attention(query, dropout)(query, key, value, scale=scale, dropout=dropout)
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
    """The reference, which scores every pair. On a CPU it drops the same weights, given the same generator state."""
    query_sequence, key_sequence = (torch.repeat_interleave(offsets.diff()) for offsets in layout.offsets)
    scores = torch.einsum("qhd,khd->hqk", query, key) * (query.shape[-1] ** -0.5 if scale is None else scale)
    weights = scores.masked_fill(query_sequence[:, None] != key_sequence, -math.inf).softmax(-1)
    if dropout:
        weights = weights * _draw_pattern(query, key, dropout).kept().to(query.device) / (1 - dropout)
    return torch.einsum("hqk,khd->qhd", weights, value)


def _draw_pattern(query: Tensor, key: Tensor, rate: float) -> DropoutPattern:
    return DropoutPattern.draw(len(query), len(key), rate, matrices=(query.shape[1],))


def _separate_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: SequenceLayout, scale: float, dropout: float
) -> Tensor:
    """Attend with one SDPA call for each sequence."""
    outputs = []
    for sequence in zip(query.split(layout.queries), key.split(layout.keys), value.split(layout.keys), strict=True):
        if len(sequence[0]):
            q, k, v = (tensor.transpose(0, 1)[None] for tensor in sequence)
            outputs.append(F.scaled_dot_product_attention(q, k, v, None, dropout, scale=scale)[0].transpose(0, 1))
    return torch.cat(outputs)


class _VarlenAttention:
    """Attends with one call of variable-length FlashAttention, without padding."""

    def __init__(self, layout: SequenceLayout, device: torch.device) -> None:
        self.queries, self.keys = Offsets(layout.queries, device), Offsets(layout.keys, device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *, scale: float, dropout: float) -> Tensor:
        query, key, value = (tensor.to(matmul_dtype(value)) for tensor in (query, key, value))
        return varlen_attention(query, key, value, self.queries, self.keys, causal=False, scale=scale, dropout=dropout)


class _PaddedAttention:
    """Attends with one masked SDPA call, on a padded row for each sequence."""

    def __init__(self, layout: SequenceLayout, device: torch.device) -> None:
        query_rows, is_query = _padded_rows(layout.queries)
        key_rows, is_key = _padded_rows(layout.keys)
        is_key[:, 0] = True  # A softmax over no keys would be NaN. No query of such a row is real.
        self.query_rows, self.key_rows = upload(query_rows, device), upload(key_rows, device)
        self.is_key = upload(is_key, device)
        self.real_queries = true_positions(is_query, device)
        for tensor in self.query_rows, self.key_rows, self.is_key, self.real_queries:
            torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.ndim)))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *, scale: float, dropout: float) -> Tensor:
        def padded(tensor: Tensor, rows: Tensor) -> Tensor:
            return tensor.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2)

        q, k, v = padded(query, self.query_rows), padded(key, self.key_rows), padded(value, self.key_rows)
        output = F.scaled_dot_product_attention(q, k, v, self.is_key[:, None, None], dropout, scale=scale)
        return output.transpose(1, 2).flatten(0, 1).index_select(0, self.real_queries)


def _padded_rows(lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return token indices and a mask of real tokens, both (sequences, padded length). Padding repeats other tokens."""
    counts = torch.tensor(lengths)[:, None]
    columns = torch.arange(math.ceil(max(lengths) / _MASK_ALIGNMENT) * _MASK_ALIGNMENT)
    starts = counts.cumsum(0) - counts
    return (starts + columns) % sum(lengths), columns < counts


def blocked_attention(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float, pattern: DropoutPattern
) -> Tensor:
    """Attend within each sequence on a CPU, in fp32 and with dropout by `pattern`, a block of queries at a time.

    A block's scores fit in a core's cache, and one pass over them does the softmax and the dropout. The backward pass
    computes them again, which takes seven matmuls instead of six and stores no score.

    Args:
        query, key, value: (tokens, heads, head size). The result is shaped like the query.
        spans: The slice of queries and the slice of keys for each sequence.
    """
    return _BlockedAttention.apply(query, key, value, spans, scale, pattern).to(query.dtype)


class _BlockedAttention(torch.autograd.Function):
    """Saves each query's largest score (`peaks`) and softmax denominator (`totals`), to recompute the weights."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float, pattern: DropoutPattern
    ) -> Tensor:
        from hf_pretrain.ops.blocked_attention_kernels import attend

        output = torch.empty(*query.shape[:2], value.shape[2], dtype=torch.float32)
        peaks, totals = output.new_empty(2, query.shape[1], len(query))
        _for_each_head(attend, spans, scale, pattern, query, key, value, output, peaks, totals)
        ctx.save_for_backward(query, key, value, output, peaks, totals)
        ctx.settings = spans, scale, pattern
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        from hf_pretrain.ops.blocked_attention_kernels import attend_backward

        saved = ctx.saved_tensors
        gradients = [torch.zeros(tensor.shape, dtype=torch.float32) for tensor in saved[:3]]
        _for_each_head(attend_backward, *ctx.settings, *saved, grad_output, *gradients)
        return *gradients, None, None, None


def _for_each_head(
    kernel: Callable[..., None], spans: Spans, scale: float, pattern: DropoutPattern, *tensors: Tensor
) -> None:
    """Call a kernel for each head of each sequence, on threads, largest first. `tensors` are in the kernel's order."""
    query, key, value, output, peaks, totals, *gradients = (t.detach().float().contiguous().numpy() for t in tensors)
    row_seeds, column_seeds, heads = pattern.row_seeds.numpy(), pattern.column_seeds.numpy(), query.shape[1]
    largest_first = sorted(spans, key=lambda span: _size(span[0]) * _size(span[1]), reverse=True)
    pending = iter([(head, queries, keys) for queries, keys in largest_first for head in range(heads)])

    def work(_: int) -> None:
        for head, queries, keys in pending:
            inputs = query[queries], key[keys], value[keys], head, scale
            dropping = row_seeds[head, queries], column_seeds[head, keys], pattern.threshold, 1 / (1 - pattern.rate)
            results = output[queries], peaks[head, queries], totals[head, queries]
            grads = (each[span] for each, span in zip(gradients, (queries, queries, keys, keys), strict=False))
            kernel(*inputs, *dropping, *results, *grads)

    run_in_parallel(work, min(torch.get_num_threads(), len(spans) * heads))


def _size(span: slice) -> int:
    return span.stop - span.start
