"""Attention with dropout on a CPU, in fp32, a block of queries at a time.

A block's scores fit in a core's cache, in a buffer that is reused. One pass over them does the softmax and the dropout.
The backward pass computes them again, which takes seven matrix products in place of six and stores no score.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hf_pretrain.ops.cpu_threads import run_in_parallel
from hf_pretrain.ops.dropout_pattern import DropoutPattern

_SCORES_PER_BLOCK = 2**17
_FEWEST_QUERIES_PER_BLOCK = 128  # With fewer, the products spend their time on reading the keys.

Spans = Sequence[tuple[slice, slice]]
Blocks = Iterator[tuple[slice, Tensor]]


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

        def attend(head: int, keys: slice, blocks: Blocks) -> None:
            own_keys, own_values = k[keys, head].contiguous().T, v[keys, head].contiguous()
            for rows, (scores,) in blocks:
                scores.addmm_(q[rows, head], own_keys, beta=0, alpha=scale)
                seeds = row_seeds[head, rows], column_seeds[head, keys], pattern.threshold
                scores_to_weights(scores.numpy(), *seeds, peaks[head, rows].numpy(), totals[head, rows].numpy())
                torch.mm(scores, own_values, out=output[rows, head])

        _for_each_head(attend, spans, heads=q.shape[1], buffers=1)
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

        def attend(head: int, keys: slice, blocks: Blocks) -> None:
            own_keys, own_values = k[keys, head].contiguous(), v[keys, head].contiguous()
            to_keys, to_values = torch.zeros_like(own_keys), torch.zeros_like(own_values)
            for rows, (scores, grad_scores) in blocks:
                own_queries, own_grad = q[rows, head], grad[rows, head]
                scores.addmm_(own_queries, own_keys.T, beta=0, alpha=scale)
                torch.mm(own_grad, own_values.T, out=grad_scores)
                seeds = row_seeds[head, rows], column_seeds[head, keys], pattern.threshold
                statistics = peaks[head, rows].numpy(), means[head, rows].numpy()
                scores_to_gradients(scores.numpy(), grad_scores.numpy(), *seeds, *statistics)
                to_values.addmm_(scores.T, own_grad)
                to_keys.addmm_(grad_scores.T, own_queries, alpha=scale)
                grad_q[rows, head].addmm_(grad_scores, own_keys, beta=0, alpha=scale)
            grad_k[keys, head], grad_v[keys, head] = to_keys, to_values

        _for_each_head(attend, ctx.spans, heads=q.shape[1], buffers=2)
        return grad_q, grad_k, grad_v, None, None, None


def _for_each_head(attend: Callable[[int, slice, Blocks], None], spans: Spans, heads: int, buffers: int) -> None:
    """Threads take the heads of all sequences, the largest first. Each head is written by one thread alone."""
    largest_first = sorted(spans, key=lambda span: _size(span[0]) * _size(span[1]), reverse=True)
    pending = iter([(head, queries, keys) for queries, keys in largest_first for head in range(heads)])
    capacity = max(_queries_per_block(queries, keys) * _size(keys) for queries, keys in spans)

    def blocks(queries: slice, keys: slice, memory: Tensor) -> Blocks:
        step = _queries_per_block(queries, keys)
        for start in range(queries.start, queries.stop, step):
            rows = slice(start, min(start + step, queries.stop))
            yield rows, memory[:, : _size(rows) * _size(keys)].unflatten(1, (_size(rows), _size(keys)))

    def work(_: int) -> None:
        with torch.inference_mode():  # Other threads do not inherit the caller's mode, which may be this one.
            memory = torch.empty(buffers, capacity, dtype=torch.float32)
            for head, queries, keys in pending:
                attend(head, keys, blocks(queries, keys, memory))

    run_in_parallel(work, min(torch.get_num_threads(), len(spans) * heads))


def _queries_per_block(queries: slice, keys: slice) -> int:
    """Blocks of nearly one size, so that the last is no sliver."""
    most = max(_SCORES_PER_BLOCK // _size(keys), _FEWEST_QUERIES_PER_BLOCK)
    count = -(-_size(queries) // most)
    return -(-_size(queries) // count)


def _size(span: slice) -> int:
    return span.stop - span.start
