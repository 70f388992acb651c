"""RWKV's token mixes, sigmoid gate and squared ReLU in Triton: one launch each, forward and backward.

Tensors are contiguous. No kernel reads what it writes, no two programs write one element, and offsets have 64 bits.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_pretrain.ops.triton_common import load_float, store_float

MAX_MIXES = 3
_TOKENS, _CHANNELS = tl.constexpr(32), tl.constexpr(64)  # A mixing program's tile.
_ELEMENTS = tl.constexpr(2048)  # A pointwise program's share.
_WARPS = 8


class FusedMixes(torch.autograd.Function):
    """Blends `hidden` (batch, time, channels) with its predecessors by each mix, and writes the results in `dtype`."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, carried: Tensor | None, reset: Tensor | None, dtype: torch.dtype, *mixes: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(hidden, carried, reset, *mixes)
        outputs = tuple(hidden.new_empty(hidden.shape, dtype=dtype) for _ in mixes)
        _launch_mixes(mix_forward, hidden, carried, reset, *_padded(mixes), *_padded(outputs))
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, carried, reset, *mixes = ctx.saved_tensors
        batch, time, channels = hidden.shape
        grad_hidden = hidden.new_empty(hidden.shape)
        # Each program leaves a partial sum, because atomics are not deterministic.
        sums = hidden.new_empty(len(mixes), triton.cdiv(batch * time, _TOKENS.value), channels, dtype=torch.float32)
        per_mix = *_padded(mixes), *_padded(grads), *_padded(sums.unbind())
        _launch_mixes(mix_backward, hidden, carried, reset, *per_mix, grad_hidden)

        grad_carried = None
        if ctx.needs_input_grad[1]:
            grad_carried = torch.stack([grad[:, :1] * (1 - mix) for grad, mix in zip(grads, mixes, strict=True)]).sum(0)
            if reset is not None:
                grad_carried = grad_carried.masked_fill(reset[:, :1, None], 0)
        grad_mixes = [total.view_as(mix) for total, mix in zip(sums.sum(1), mixes, strict=True)]
        return grad_hidden, grad_carried, None, None, *grad_mixes


class FusedGate(torch.autograd.Function):
    """Computes `sigmoid(gate) * values`, for tensors of one shape."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(gate, values)
        output = values.new_empty(values.shape, dtype=torch.promote_types(gate.dtype, values.dtype))
        _launch_pointwise(gate_forward, gate, values, output)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, values = ctx.saved_tensors
        gradients = gate.new_empty(gate.shape), values.new_empty(values.shape)
        _launch_pointwise(gate_backward, gate, values, grad, *gradients)
        return gradients


class FusedSquaredRelu(torch.autograd.Function):
    """Computes `relu(values) ** 2`."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        output = values.new_empty(values.shape)
        _launch_pointwise(squared_relu_forward, values, output)
        ctx.save_for_backward(output)  # The next layer keeps it anyway.
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        grad_values = grad.new_empty(grad.shape)
        _launch_pointwise(squared_relu_backward, *ctx.saved_tensors, grad, grad_values)
        return grad_values


def _padded(tensors: Any) -> list[Tensor | None]:
    """Pad a list with None to `MAX_MIXES` entries, since a kernel has a fixed number of arguments."""
    return [*tensors, *[None] * (MAX_MIXES - len(tensors))]


def _launch_mixes(
    kernel: triton.JITFunction, hidden: Tensor, carried: Tensor | None, reset: Tensor | None, *others: Tensor | None
) -> None:
    batch, time, channels = hidden.shape
    tensors = hidden, carried, None if reset is None else reset.view(torch.uint8), *others
    pointers = [None if tensor is None else tensor.contiguous() for tensor in tensors]
    grid = triton.cdiv(batch * time, _TOKENS.value), triton.cdiv(channels, _CHANNELS.value)
    with torch.cuda.device_of(hidden):
        kernel[grid](*pointers, batch * time, time, WIDTH=channels, num_warps=_WARPS)


def _launch_pointwise(kernel: triton.JITFunction, *tensors: Tensor) -> None:
    size = tensors[0].numel()
    with torch.cuda.device_of(tensors[0]):
        grid = (triton.cdiv(size, _ELEMENTS.value),)
        kernel[grid](*(tensor.contiguous() for tensor in tensors), size, num_warps=_WARPS)


@triton.jit(do_not_specialize=["tokens", "time"])
def mix_forward(
    hidden: tl.tensor, carried: tl.tensor, reset: tl.tensor,
    mix_0: tl.tensor, mix_1: tl.tensor, mix_2: tl.tensor, output_0: tl.tensor, output_1: tl.tensor, output_2: tl.tensor,
    tokens: tl.tensor, time: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Write one tile of each blend."""
    token, channel, inside = _locate_tile(tokens, WIDTH)
    offset = token * WIDTH + channel
    previous = _load_previous(hidden, carried, reset, token, channel, tokens, time, WIDTH)
    change = load_float(hidden + offset, inside) - previous
    _store_blend(mix_0, output_0, previous, change, offset, channel, inside, WIDTH)
    if mix_1 is not None:
        _store_blend(mix_1, output_1, previous, change, offset, channel, inside, WIDTH)
    if mix_2 is not None:
        _store_blend(mix_2, output_2, previous, change, offset, channel, inside, WIDTH)


@triton.jit
def _store_blend(
    mixes: tl.tensor, output: tl.tensor, previous: tl.tensor, change: tl.tensor,
    offset: tl.tensor, channel: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    store_float(output + offset, previous + load_float(mixes + channel, channel < WIDTH) * change, inside)


@triton.jit(do_not_specialize=["tokens", "time"])
def mix_backward(
    hidden: tl.tensor, carried: tl.tensor, reset: tl.tensor,
    mix_0: tl.tensor, mix_1: tl.tensor, mix_2: tl.tensor, grad_0: tl.tensor, grad_1: tl.tensor, grad_2: tl.tensor,
    sums_0: tl.tensor, sums_1: tl.tensor, sums_2: tl.tensor, grad_hidden: tl.tensor,
    tokens: tl.tensor, time: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Write one tile's gradients. A token's comes from its own outputs and its successor's in the same document."""
    token, channel, inside = _locate_tile(tokens, WIDTH)
    offset = token * WIDTH + channel
    previous = _load_previous(hidden, carried, reset, token, channel, tokens, time, WIDTH)
    change = load_float(hidden + offset, inside) - previous
    has_successor = _continues(reset, token + 1, tokens) & ((token + 1) % time != 0)
    total = _blend_backward(mix_0, grad_0, sums_0, change, offset, channel, inside, has_successor, WIDTH)
    if mix_1 is not None:
        total += _blend_backward(mix_1, grad_1, sums_1, change, offset, channel, inside, has_successor, WIDTH)
    if mix_2 is not None:
        total += _blend_backward(mix_2, grad_2, sums_2, change, offset, channel, inside, has_successor, WIDTH)
    store_float(grad_hidden + offset, total, inside)


@triton.jit
def _blend_backward(
    mixes: tl.tensor, grads: tl.tensor, sums: tl.tensor, change: tl.tensor,
    offset: tl.tensor, channel: tl.tensor, inside: tl.tensor, has_successor: tl.tensor, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Store this tile's part of one mix's gradient, and return that blend's part of the tokens' gradient."""
    grad = load_float(grads + offset, inside)
    sum_at = tl.program_id(0).to(tl.int64) * WIDTH + channel
    tl.store(sums + sum_at, tl.sum(grad * change, 0, keep_dims=True), channel < WIDTH)
    mix = load_float(mixes + channel, channel < WIDTH)
    return mix * grad + (1 - mix) * load_float(grads + offset + WIDTH, inside & has_successor)


@triton.jit
def _locate_tile(tokens: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Return this program's flat token indices (a column), its channels (a row), and the mask of those in bounds."""
    token = tl.program_id(0).to(tl.int64) * _TOKENS + tl.arange(0, _TOKENS)[:, None]
    channel = tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS)[None, :]
    return token, channel, (token < tokens) & (channel < WIDTH)


@triton.jit
def _continues(reset: tl.tensor, token: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Whether the token exists and starts no document."""
    continues = token < tokens
    if reset is not None:
        continues = continues & (tl.load(reset + token, continues, other=0) == 0)
    return continues


@triton.jit
def _load_previous(
    hidden: tl.tensor, carried: tl.tensor, reset: tl.tensor, token: tl.tensor, channel: tl.tensor,
    tokens: tl.tensor, time: tl.tensor, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load each token's predecessor: the carried token at the start of a row, and zeros at the start of a document."""
    has_previous = _continues(reset, token, tokens) & (channel < WIDTH)
    previous = load_float(hidden + (token - 1) * WIDTH + channel, has_previous & (token % time != 0))
    if carried is not None:
        previous += load_float(carried + token // time * WIDTH + channel, has_previous & (token % time == 0))
    return previous


@triton.jit
def gate_forward(gates: tl.tensor, values: tl.tensor, output: tl.tensor, size: tl.tensor) -> None:
    at, inside = _locate_elements(size)
    store_float(output + at, tl.sigmoid(load_float(gates + at, inside)) * load_float(values + at, inside), inside)


@triton.jit
def gate_backward(
    gates: tl.tensor, values: tl.tensor, grads: tl.tensor, grad_gates: tl.tensor, grad_values: tl.tensor,
    size: tl.tensor,
) -> None:  # fmt: skip
    at, inside = _locate_elements(size)
    opening = tl.sigmoid(load_float(gates + at, inside))
    passed = load_float(grads + at, inside) * opening
    store_float(grad_gates + at, passed * (1 - opening) * load_float(values + at, inside), inside)
    store_float(grad_values + at, passed, inside)


@triton.jit
def squared_relu_forward(values: tl.tensor, output: tl.tensor, size: tl.tensor) -> None:
    at, inside = _locate_elements(size)
    value = load_float(values + at, inside)
    store_float(output + at, tl.where(value < 0, 0.0, value * value), inside)  # `tl.maximum` would hide a NaN.


@triton.jit
def squared_relu_backward(output: tl.tensor, grads: tl.tensor, grad_values: tl.tensor, size: tl.tensor) -> None:
    at, inside = _locate_elements(size)
    slope = 2 * tl.sqrt(load_float(output + at, inside))
    store_float(grad_values + at, slope * load_float(grads + at, inside), inside)


@triton.jit
def _locate_elements(size: tl.tensor) -> tl.tuple:
    at = tl.program_id(0).to(tl.int64) * _ELEMENTS + tl.arange(0, _ELEMENTS)
    return at, at < size
