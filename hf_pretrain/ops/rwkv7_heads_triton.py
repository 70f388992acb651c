"""RWKV-7's steps on each head, in Triton, with the arguments of the numba kernels in `rwkv7_heads_kernels`.

A program takes one head of `TOKENS_PER_SUM` tokens. Going backward, it writes its own rows of `sums`, because atomics
are not deterministic.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_pretrain.models.plain_rwkv7_heads import SMALLEST_NORM
from hf_pretrain.ops.rwkv_elementwise import TOKENS_PER_SUM
from hf_pretrain.ops.triton_common import load_float, store_float

_TOKENS, _SMALLEST_NORM = tl.constexpr(TOKENS_PER_SUM), tl.constexpr(SMALLEST_NORM)
_WARPS = 8


def launch(kernel: triton.JITFunction, *arguments: Any) -> None:
    """Run a kernel whose first argument is (batch, time, heads, head size)."""
    batch, time, heads, size = arguments[0].shape
    given = [each.contiguous() if isinstance(each, Tensor) else each for each in arguments]
    with torch.cuda.device_of(given[0]):
        kernel[triton.cdiv(batch * time, TOKENS_PER_SUM), heads](
            *given, batch * time, WIDTH=heads * size, SIZE=size, BLOCK=triton.next_power_of_2(size), num_warps=_WARPS
        )


@triton.jit
def _locate(tokens: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """Return the tile's offsets and which of them exist, and the same for one row of weights."""
    token = tl.program_id(0).to(tl.int64) * _TOKENS + tl.arange(0, _TOKENS)[:, None]
    place = tl.arange(0, BLOCK)[None, :]
    channel, in_head = tl.program_id(1) * SIZE + place, place < SIZE
    return token * WIDTH + channel, (token < tokens) & in_head, channel, in_head


@triton.jit
def _head_sum(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def _store_sum(pointers: tl.tensor, x: tl.tensor, in_head: tl.tensor) -> None:
    tl.store(pointers, tl.sum(x, 0, keep_dims=True), in_head)


@triton.jit
def _standardize(x: tl.tensor, inside: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """Return `x` with mean 0 and variance 1, and the factor that scaled it."""
    centered = tl.where(inside, x - _head_sum(x) / SIZE, 0.0)
    scale = tl.rsqrt(_head_sum(centered * centered) / SIZE + eps)
    return centered * scale, scale


@triton.jit(do_not_specialize=["tokens"])
def split_key_forward(
    key: tl.tensor, rate: tl.tensor, weights: tl.tensor, written: tl.tensor, alpha: tl.tensor, beta: tl.tensor,
    tokens: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    offset, inside, channel, in_head = _locate(tokens, WIDTH, SIZE, BLOCK)
    k, a = load_float(key + offset, inside), load_float(rate + offset, inside)
    removal = k * load_float(weights + channel, in_head)
    removal /= tl.maximum(tl.sqrt(_head_sum(removal * removal)), _SMALLEST_NORM)
    store_float(written + offset, k * (1 + (a - 1) * load_float(weights + WIDTH + channel, in_head)), inside)
    store_float(alpha + offset, -removal, inside)
    store_float(beta + offset, removal * a, inside)


@triton.jit(do_not_specialize=["tokens"])
def split_key_backward(
    key: tl.tensor, rate: tl.tensor, weights: tl.tensor,
    grad_written: tl.tensor, grad_alpha: tl.tensor, grad_beta: tl.tensor,
    grad_key: tl.tensor, grad_rate: tl.tensor, sums: tl.tensor,
    tokens: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    offset, inside, channel, in_head = _locate(tokens, WIDTH, SIZE, BLOCK)
    k, a = load_float(key + offset, inside), load_float(rate + offset, inside)
    removal_scale, rate_share = load_float(weights + channel, in_head), load_float(weights + WIDTH + channel, in_head)
    from_written, from_beta = load_float(grad_written + offset, inside), load_float(grad_beta + offset, inside)
    removal = k * removal_scale
    norm = tl.sqrt(_head_sum(removal * removal))
    scale = 1 / tl.maximum(norm, _SMALLEST_NORM)
    removal *= scale
    grad = from_beta * a - load_float(grad_alpha + offset, inside)
    along = tl.where(norm < _SMALLEST_NORM, 0.0, _head_sum(grad * removal))
    grad = scale * (grad - along * removal)  # Now that of the vector before it was normalized.

    store_float(grad_key + offset, from_written * (1 + (a - 1) * rate_share) + grad * removal_scale, inside)
    store_float(grad_rate + offset, from_written * k * rate_share + from_beta * removal, inside)
    own = sums + tl.program_id(0).to(tl.int64) * 2 * WIDTH + channel
    _store_sum(own, grad * k, in_head)
    _store_sum(own + WIDTH, from_written * k * (a - 1), in_head)


@triton.jit(do_not_specialize=["tokens"])
def read_out_forward(
    output: tl.tensor, receptance: tl.tensor, key: tl.tensor, value: tl.tensor, gate: tl.tensor,
    weights: tl.tensor, result: tl.tensor, eps: tl.tensor,
    tokens: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    offset, inside, channel, in_head = _locate(tokens, WIDTH, SIZE, BLOCK)
    normal, _ = _standardize(load_float(output + offset, inside), inside, eps, SIZE)
    pairs = load_float(receptance + offset, inside) * load_float(key + offset, inside)
    match = _head_sum(pairs * load_float(weights + 2 * WIDTH + channel, in_head))
    ungated = normal * load_float(weights + channel, in_head) + load_float(weights + WIDTH + channel, in_head)
    ungated += match * load_float(value + offset, inside)
    store_float(result + offset, ungated * load_float(gate + offset, inside), inside)


@triton.jit(do_not_specialize=["tokens"])
def read_out_backward(
    output: tl.tensor, receptance: tl.tensor, key: tl.tensor, value: tl.tensor, gate: tl.tensor,
    weights: tl.tensor, grad_result: tl.tensor, grad_output: tl.tensor, grad_receptance: tl.tensor, grad_key: tl.tensor,
    grad_value: tl.tensor, grad_gate: tl.tensor, sums: tl.tensor, eps: tl.tensor,
    tokens: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    offset, inside, channel, in_head = _locate(tokens, WIDTH, SIZE, BLOCK)
    weight, bonus = load_float(weights + channel, in_head), load_float(weights + 2 * WIDTH + channel, in_head)
    normal, scale = _standardize(load_float(output + offset, inside), inside, eps, SIZE)
    r, k = load_float(receptance + offset, inside), load_float(key + offset, inside)
    v, grad = load_float(value + offset, inside), load_float(grad_result + offset, inside)
    match = _head_sum(r * k * bonus)
    ungated = normal * weight + load_float(weights + WIDTH + channel, in_head) + match * v
    store_float(grad_gate + offset, ungated * grad, inside)

    grad *= load_float(gate + offset, inside)
    grad_match = _head_sum(grad * v)
    store_float(grad_value + offset, match * grad, inside)
    store_float(grad_receptance + offset, grad_match * k * bonus, inside)
    store_float(grad_key + offset, grad_match * r * bonus, inside)
    own = sums + tl.program_id(0).to(tl.int64) * 3 * WIDTH + channel
    _store_sum(own, grad * normal, in_head)
    _store_sum(own + WIDTH, grad, in_head)
    _store_sum(own + 2 * WIDTH, grad_match * r * k, in_head)

    grad *= weight
    grad -= (_head_sum(grad) + _head_sum(grad * normal) * normal) / SIZE
    store_float(grad_output + offset, scale * grad, inside)
