"""Attention with dropout on a CPU, in fp32, a block of queries at a time.

A block's scores fit in a core's cache. One pass over them does the softmax and the dropout.
The backward pass computes them again, which takes seven matmuls instead of six and stores no score.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hf_pretrain.ops.cpu_matmul import Matmul, choose_matmul
from hf_pretrain.ops.cpu_runtime import run_in_parallel
from hf_pretrain.ops.dropout import DropoutPattern

_SCORES_PER_BLOCK = 2**17
_MIN_QUERIES_PER_BLOCK = 128  # With fewer, the matmuls spend most of their time reading the keys.
_MATMULS_PER_BLOCK = 7

Spans = Sequence[tuple[slice, slice]]


def blocked_attention(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float, pattern: DropoutPattern
) -> Tensor:
    """Attend within each sequence, with dropout by `pattern`.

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
        from hf_pretrain.ops.dropout_kernels import scores_to_weights

        q, k, v = (tensor.detach().float() for tensor in (query, key, value))
        output = q.new_empty(*q.shape[:2], v.shape[2])
        peaks, totals = q.new_empty(2, q.shape[1], len(q))
        row_seeds, column_seeds = pattern.row_seeds.numpy(), pattern.column_seeds.numpy()

        def attend(head: int, keys: slice, blocks: list[slice], matmul: Matmul) -> None:
            head_keys, head_values = (k[keys, head] * scale).contiguous(), v[keys, head].contiguous()
            for rows in blocks:
                scores = matmul(q[rows, head], head_keys.T)
                seeds = row_seeds[head, rows], column_seeds[head, keys], pattern.threshold
                scores_to_weights(scores.numpy(), *seeds, peaks[head, rows].numpy(), totals[head, rows].numpy())
                output[rows, head] = matmul(scores, head_values)

        _for_each_head(attend, spans, *q.shape[1:])
        output /= totals.T[..., None] * (1 - pattern.rate)
        ctx.save_for_backward(query, key, value, output, peaks, totals)
        ctx.spans, ctx.scale, ctx.pattern = spans, scale, pattern
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        from hf_pretrain.ops.dropout_kernels import scores_to_gradients

        q, k, v, output, peaks, totals = (tensor.detach().float() for tensor in ctx.saved_tensors)
        scale, pattern = ctx.scale, ctx.pattern
        # Dividing here instead of in the blocks saves a division for each score.
        grad = grad_output / (totals.T[..., None] * (1 - pattern.rate))
        means = ((grad_output * output).sum(-1).T / totals).contiguous()
        grad_q, grad_k, grad_v = q.new_empty(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
        row_seeds, column_seeds = pattern.row_seeds.numpy(), pattern.column_seeds.numpy()

        def attend(head: int, keys: slice, blocks: list[slice], matmul: Matmul) -> None:
            head_keys, head_values = (k[keys, head] * scale).contiguous(), v[keys, head].contiguous()
            # These sums are kept transposed, so that no block of scores has to be transposed and copied.
            grad_keys, grad_values = k.new_zeros(head_keys.T.shape), v.new_zeros(head_values.T.shape)
            for rows in blocks:
                block_queries, block_grad = q[rows, head], grad[rows, head]
                scores, grad_scores = matmul(block_queries, head_keys.T), matmul(block_grad, head_values.T)
                seeds = row_seeds[head, rows], column_seeds[head, keys], pattern.threshold
                statistics = peaks[head, rows].numpy(), means[head, rows].numpy()
                scores_to_gradients(scores.numpy(), grad_scores.numpy(), *seeds, *statistics)
                grad_values += matmul(block_grad.T, scores)
                grad_keys += matmul(block_queries.T, grad_scores)
                grad_q[rows, head] = matmul(grad_scores, head_keys)
            grad_k[keys, head], grad_v[keys, head] = grad_keys.T * scale, grad_values.T

        _for_each_head(attend, ctx.spans, *q.shape[1:])
        return grad_q, grad_k, grad_v, None, None, None


def _for_each_head(
    attend: Callable[[int, slice, list[slice], Matmul], None], spans: Spans, heads: int, head_size: int
) -> None:
    """Call `attend(head, keys, query blocks, matmul)` for each head of each sequence, on threads, largest first."""
    largest_first = sorted(spans, key=lambda span: _size(span[0]) * _size(span[1]), reverse=True)
    pending = iter([(head, queries, keys) for queries, keys in largest_first for head in range(heads)])

    def work(_: int) -> None:
        # Other threads do not inherit the caller's modes, so every thread sets the same ones.
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for head, queries, keys in pending:
                matmul = choose_matmul(_MATMULS_PER_BLOCK * heads * _size(queries) * _size(keys) * head_size)
                attend(head, keys, _blocks(queries, keys), matmul)

    run_in_parallel(work, min(torch.get_num_threads(), len(spans) * heads))


def _blocks(queries: slice, keys: slice) -> list[slice]:
    """Split the queries into blocks of nearly equal size, whose scores fit in the cache."""
    max_queries = max(_SCORES_PER_BLOCK // _size(keys), _MIN_QUERIES_PER_BLOCK)
    step = math.ceil(_size(queries) / math.ceil(_size(queries) / max_queries))
    return [slice(start, min(start + step, queries.stop)) for start in range(queries.start, queries.stop, step)]


def _size(span: slice) -> int:
    return span.stop - span.start
