"""Attention with dropout on a CPU, in fp32, a block of queries at a time.

A block's scores fit in a core's cache. One pass over them does the softmax and the dropout.
The backward pass computes them again, which takes seven matrix products in place of six and stores no score.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hf_pretrain.ops.cpu_products import Product, choose_product
from hf_pretrain.ops.cpu_threads import run_in_parallel
from hf_pretrain.ops.dropout_pattern import DropoutPattern

_SCORES_PER_BLOCK = 2**17
_FEWEST_QUERIES_PER_BLOCK = 128  # With fewer, the products spend their time on reading the keys.
_PRODUCTS = 7

Spans = Sequence[tuple[slice, slice]]


def blocked_attention(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float, pattern: DropoutPattern
) -> Tensor:
    """Tensors are (tokens, heads, head size). `spans` has each sequence's queries and keys."""
    return _BlockedAttention.apply(query, key, value, spans, scale, pattern).to(query.dtype)


class _BlockedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float, pattern: DropoutPattern
    ) -> Tensor:
        from hf_pretrain.ops.dropout_kernels import scores_to_weights

        q, k, v = (tensor.detach().float() for tensor in (query, key, value))
        output = q.new_empty(*q.shape[:2], v.shape[2])
        peaks, totals = q.new_empty(2, q.shape[1], len(q))
        row_seeds, column_seeds = pattern.row_seeds.numpy(), pattern.column_seeds.numpy()

        def attend(head: int, keys: slice, blocks: list[slice], product: Product) -> None:
            own_keys, own_values = (k[keys, head] * scale).contiguous(), v[keys, head].contiguous()
            for rows in blocks:
                scores = product(q[rows, head], own_keys.T)
                seeds = row_seeds[head, rows], column_seeds[head, keys], pattern.threshold
                scores_to_weights(scores.numpy(), *seeds, peaks[head, rows].numpy(), totals[head, rows].numpy())
                output[rows, head] = product(scores, own_values)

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
        # Dividing here, and not in the blocks, spares a division for each score.
        grad = grad_output / (totals.T[..., None] * (1 - pattern.rate))
        means = ((grad_output * output).sum(-1).T / totals).contiguous()
        grad_q, grad_k, grad_v = q.new_empty(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
        row_seeds, column_seeds = pattern.row_seeds.numpy(), pattern.column_seeds.numpy()

        def attend(head: int, keys: slice, blocks: list[slice], product: Product) -> None:
            own_keys, own_values = (k[keys, head] * scale).contiguous(), v[keys, head].contiguous()
            # Transposed, so that a block of scores is never the factor that has to be.
            to_keys, to_values = k.new_zeros(own_keys.T.shape), v.new_zeros(own_values.T.shape)
            for rows in blocks:
                own_queries, own_grad = q[rows, head], grad[rows, head]
                scores, grad_scores = product(own_queries, own_keys.T), product(own_grad, own_values.T)
                seeds = row_seeds[head, rows], column_seeds[head, keys], pattern.threshold
                statistics = peaks[head, rows].numpy(), means[head, rows].numpy()
                scores_to_gradients(scores.numpy(), grad_scores.numpy(), *seeds, *statistics)
                to_values += product(own_grad.T, scores)
                to_keys += product(own_queries.T, grad_scores)
                grad_q[rows, head] = product(grad_scores, own_keys)
            grad_k[keys, head], grad_v[keys, head] = to_keys.T * scale, to_values.T

        _for_each_head(attend, ctx.spans, *q.shape[1:])
        return grad_q, grad_k, grad_v, None, None, None


def _for_each_head(
    attend: Callable[[int, slice, list[slice], Product], None], spans: Spans, heads: int, head_size: int
) -> None:
    """Threads take the heads of all sequences, the largest first. Each head is written by one thread alone."""
    largest_first = sorted(spans, key=lambda span: _size(span[0]) * _size(span[1]), reverse=True)
    pending = iter([(head, queries, keys) for queries, keys in largest_first for head in range(heads)])

    def work(_: int) -> None:
        # Other threads do not inherit the caller's modes, so every thread sets the same ones.
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for head, queries, keys in pending:
                product = choose_product(_PRODUCTS * heads * _size(queries) * _size(keys) * head_size)
                attend(head, keys, _blocks(queries, keys), product)

    run_in_parallel(work, min(torch.get_num_threads(), len(spans) * heads))


def _blocks(queries: slice, keys: slice) -> list[slice]:
    """Of nearly one size, so that the last is no sliver."""
    most = max(_SCORES_PER_BLOCK // _size(keys), _FEWEST_QUERIES_PER_BLOCK)
    step = math.ceil(_size(queries) / math.ceil(_size(queries) / most))
    return [slice(start, min(start + step, queries.stop)) for start in range(queries.start, queries.stop, step)]


def _size(span: slice) -> int:
    return span.stop - span.start
