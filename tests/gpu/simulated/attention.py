"""CUDA's fused attention operators, written out: variable-length flash attention, and the three behind SDPA.

These are kernels, so they take and return CPU tensors, and draw from the device's generator.
"""

import functools
from dataclasses import dataclass
from itertools import pairwise

import torch

from tests.gpu.simulated.kernels import register

aten = torch.ops.aten


@dataclass
class Attention:
    """Softmax attention in float64. Tensors are (..., heads, tokens, head size), and keys may have fewer heads."""

    scale: float | None
    dropout: float
    seed: int
    bias: torch.Tensor | None = None
    # Query i sees the keys from i + diagonal - left to i + diagonal + right. A negative extent is no limit.
    left: int = -1
    right: int = -1
    diagonal: int = 0

    def forward(self, query, key, value):
        """The output, and each query's log-sum-exp, which is infinite for a query that sees no key."""
        query, key, value = _widened(query, key, value)
        scores = self._scores(query, key)
        logsumexp = scores.logsumexp(-1).nan_to_num(nan=torch.nan, neginf=torch.inf)
        weights = (scores - logsumexp[..., None]).exp()
        return (weights * self._dropout_factors(weights)) @ value, logsumexp.float()

    def backward(self, grad, query, key, value, output, logsumexp):
        """The gradients of query, key, value and scores. Like the real kernels, it trusts the forward's results."""
        key_heads = key.shape[-3]
        grad, (query, key, value) = grad.double(), _widened(query, key, value)
        weights = (self._scores(query, key) - logsumexp[..., None]).exp()
        factors = self._dropout_factors(weights)
        grad_scores = weights * (grad @ value.mT * factors - (grad * output).sum(-1, keepdim=True))
        grad_query = grad_scores @ key * self._scale(query)
        grad_key = grad_scores.mT @ query * self._scale(query)
        grad_value = (weights * factors).mT @ grad
        return grad_query, _sum_groups(grad_key, key_heads), _sum_groups(grad_value, key_heads), grad_scores

    def _scale(self, query):
        return query.shape[-1] ** -0.5 if self.scale is None else self.scale

    def _scores(self, query, key):
        scores = query @ key.mT * self._scale(query)
        if self.bias is not None:
            scores += self.bias
        ahead = torch.arange(key.shape[-2]) - torch.arange(query.shape[-2])[:, None] - self.diagonal
        if self.left >= 0:
            scores.masked_fill_(ahead < -self.left, -torch.inf)
        if self.right >= 0:
            scores.masked_fill_(ahead > self.right, -torch.inf)
        return scores

    def _dropout_factors(self, weights):
        if not self.dropout:
            return 1.0
        draws = torch.rand(weights.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(self.seed))
        return (draws >= self.dropout) / (1 - self.dropout)


def _widened(query, key, value):
    group = query.shape[-3] // key.shape[-3]
    return query.double(), key.double().repeat_interleave(group, -3), value.double().repeat_interleave(group, -3)


def _sum_groups(grad, heads):
    return grad.unflatten(-3, (heads, grad.shape[-3] // heads)).sum(-3)


def _draw_seed(dropout):
    return int(torch.randint(2**31, ())) if dropout else 0


def _flash_rng_state(seed):
    return torch.tensor([seed, 0], dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _check_flash_inputs(query, key, value, dropout):
    _require(query.dtype in (torch.half, torch.bfloat16), "FlashAttention only support fp16 and bf16 data type")
    _require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    _require(query.dim() == key.dim() == 3, "query and key must have shape (tokens, heads, head size)")
    _require(key.shape == value.shape and key.shape[2] == query.shape[2], "key or value has the wrong shape")
    _require(all(x.stride(-1) == 1 for x in (query, key, value)), "Input tensor must have contiguous last dimension")
    _require(query.shape[2] % 8 == 0 and query.shape[2] <= 256, "head size must be a multiple of 8, and at most 256")
    _require(query.shape[1] % key.shape[1] == 0, "Number of heads in key/value must divide number of heads in query")
    _require(0 <= dropout < 1, "dropout must be below 1")
    # The kernel loads 16 bytes at a time, and faults on a row that starts between two such addresses.
    offsets = [offset for x in (query, key, value) for offset in (x.storage_offset(), *x.stride()[:2])]
    _require(all(offset % 8 == 0 for offset in offsets), "misaligned address")


def _spans(offsets, tokens, longest):
    """Each sequence's slice. Also refuses the offsets on which a card would leave rows unwritten, without an error."""
    _require(offsets is not None, "Only the variable-length form of flash attention is simulated")
    _require(offsets.dtype == torch.int32 and offsets.is_contiguous(), "cu_seqlens must be contiguous int32")
    _require(1 < len(offsets) <= 65536, "the batch must have 1 to 65,535 sequences")
    _require(offsets[0] == 0 and offsets[-1] == tokens, "cu_seqlens must run from 0 to the number of tokens")
    _require(offsets.diff().min() >= 0, "cu_seqlens must not decrease")
    _require(offsets.diff().max() <= longest, "a sequence is longer than max_seqlen")
    return [slice(start, end) for start, end in pairwise(offsets.tolist())]


def _sequences(query, key, layout, dropout, causal, seed, scale=None, window_size_left=None, window_size_right=None):
    """For each sequence that has queries: their slice, the slice of its keys, and its `Attention`."""
    query_offsets, key_offsets, max_queries, max_keys = layout
    query_spans, key_spans = _spans(query_offsets, len(query), max_queries), _spans(key_offsets, len(key), max_keys)
    _require(len(query_spans) == len(key_spans), "cu_seqlens_q and cu_seqlens_k must have the same shape")
    left, right = (-1 if size is None else size for size in (window_size_left, window_size_right))
    for index, (queries, keys) in enumerate(zip(query_spans, key_spans, strict=True)):
        if queries.start < queries.stop:
            diagonal = (keys.stop - keys.start) - (queries.stop - queries.start)  # The last query meets the last key.
            yield queries, keys, Attention(scale, dropout, seed + index, None, left, 0 if causal else right, diagonal)


def _flash_forward(query, key, value, *args, alibi_slopes=None, **options):
    *layout, dropout, causal, _return_debug_mask = args
    _require(alibi_slopes is None, "The backward operator takes no alibi_slopes, so the gradients would be wrong")
    _check_flash_inputs(query, key, value, dropout)
    seed = _draw_seed(dropout)
    output = torch.empty_like(query)
    logsumexp = torch.empty(query.shape[1], len(query), dtype=torch.float32)
    q, k, v, out = (x.transpose(0, 1) for x in (query, key, value, output))
    for queries, keys, attention in _sequences(query, key, layout, dropout, causal, seed, **options):
        out[:, queries], logsumexp[:, queries] = attention.forward(q[:, queries], k[:, keys], v[:, keys])
    return output, logsumexp, *_flash_rng_state(seed), query.new_empty(0)


def _flash_backward(grad, query, key, value, output, logsumexp, *args, **options):
    *layout, dropout, causal, rng_state, _unused = args
    _check_flash_inputs(query, key, value, dropout)
    _require(grad.dtype == output.dtype == query.dtype, "query, out and dout must have the same dtype")
    grads = tuple(torch.zeros_like(x) for x in (query, key, value))
    do, q, k, v, out, dq, dk, dv = (x.transpose(0, 1) for x in (grad, query, key, value, output, *grads))
    for queries, keys, attention in _sequences(query, key, layout, dropout, causal, rng_state.tolist()[0], **options):
        dq[:, queries], dk[:, keys], dv[:, keys], _ = attention.backward(
            do[:, queries], q[:, queries], k[:, keys], v[:, keys], out[:, queries], logsumexp[:, queries]
        )
    return grads


def _by_name(op, args, kwargs):
    """SDPA's three kernels take the same things in different orders."""
    parameters = op._schema.arguments
    named = {parameter.name: parameter.default_value for parameter in parameters}
    return named | {parameter.name: arg for parameter, arg in zip(parameters, args, strict=False)} | kwargs


def _dense_attention(given, seed):
    right = 0 if given["is_causal"] else -1
    return Attention(given["scale"], given["dropout_p"], seed, given.get("attn_bias"), right=right)


def _laid_out_as_on_a_card(op, args, kwargs):
    """Zeros with the shapes, strides and dtypes of the operator's results, as its meta function gives them."""
    results = op(*(arg.to("meta") if isinstance(arg, torch.Tensor) else arg for arg in args), **kwargs)
    return [torch.zeros_like(x, device="cpu") if isinstance(x, torch.Tensor) else x for x in results]


def _sdpa_forward(op, seed_position, /, *args, **kwargs):
    given, results = _by_name(op, args, kwargs), _laid_out_as_on_a_card(op, args, kwargs)
    seed = _draw_seed(given["dropout_p"])
    results[0].copy_(_dense_attention(given, seed).forward(given["query"], given["key"], given["value"])[0])
    results[seed_position].fill_(seed)
    return tuple(results)


def _sdpa_backward(op, /, *args, **kwargs):
    given, results = _by_name(op, args, kwargs), _laid_out_as_on_a_card(op, args, kwargs)
    attention = _dense_attention(given, given["philox_seed"].flatten().tolist()[0])
    inputs = given["query"], given["key"], given["value"]
    for result, grad in zip(results, attention.backward(args[0], *inputs, *attention.forward(*inputs)), strict=False):
        if result is not None:
            result.copy_(grad.sum_to_size(result.shape))
    return tuple(results)


def install():
    register(aten._flash_attention_forward.default, _flash_forward)
    register(aten._flash_attention_backward.default, _flash_backward)
    for kernel, seed_position in (("cudnn", 6), ("flash", 6), ("efficient", 2)):
        forward = getattr(aten, f"_scaled_dot_product_{kernel}_attention").default
        backward = getattr(aten, f"_scaled_dot_product_{kernel}_attention_backward").default
        register(forward, functools.partial(_sdpa_forward, forward, seed_position))
        register(backward, functools.partial(_sdpa_backward, backward))
