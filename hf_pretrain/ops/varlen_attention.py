"""PyTorch's variable-length FlashAttention: one call for all the concatenated sequences of a batch.

The public `varlen_attn` has no dropout, and takes the longest length as a Python number, on which the compiler would
specialize. So this calls the ATen operator beneath it, inside an operator of our own that reads the lengths itself.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_pretrain.ops.devices import upload

_HEAD_MULTIPLE = 8
_MAX_HEAD_SIZE = 256


class Offsets:
    """Sequence boundaries as the kernel takes them. Make them outside compiled code, once for a batch.

    Attributes:
        bounds: (sequences + 1,) on the device: where each sequence starts, and where the last one ends.
        longest: (1,) on the host: the greatest length, which sizes the kernel's grid.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device | str) -> None:
        self.bounds = upload(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32), device)
        self.longest = torch.tensor([max(lengths, default=0)])
        torch._dynamo.maybe_mark_dynamic(self.bounds, 0)


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Offsets,
    key_offsets: Offsets,
    *,
    causal: bool,
    scale: float,
    dropout: float = 0.0,
    window: int | None = None,
) -> Tensor:
    """Attend within each sequence. Ask `varlen_fallback_reason` first.

    Args:
        query: (queries, heads, head size), in bf16 or fp16.
        key: (keys, heads, head size), or with fewer heads, each of which serves consecutive heads of the query.
        value: Like the key, with any head size.
        window: With `causal`, a token sees this many tokens, itself included.

    Returns:
        (queries, heads, the value's head size).
    """
    size = _padded_size(max(query.shape[-1], value.shape[-1]))
    states = [_pad_head(tensor, size) for tensor in (query, key, value)]
    bounds = query_offsets.bounds.to(query.device), key_offsets.bounds.to(query.device)
    output, _, _ = _call(*states, *bounds, query_offsets.longest, key_offsets.longest, dropout, causal, scale, window)
    return output[..., : value.shape[-1]]


def varlen_fallback_reason(query: Tensor, value: Tensor | None = None, dropout: float = 0.0) -> str | None:
    """Return why the kernel cannot take these CUDA tensors, or None if it can."""
    size = _padded_size(max(query.shape[-1], 0 if value is None else value.shape[-1]))
    if query.dtype not in (torch.float16, torch.bfloat16):
        return "needs bf16 or fp16"
    if size > _MAX_HEAD_SIZE:
        return f"takes heads of at most {_MAX_HEAD_SIZE}"
    return _device_fallback_reason(query.device, size > 192 and (dropout > 0 or size <= 224))


@torch.compiler.assume_constant_result
def _device_fallback_reason(device: torch.device, needs_much_shared_memory: bool) -> str | None:
    """Return why this GPU cannot run the kernel, or None if it can."""
    major, minor = torch.cuda.get_device_capability(device)
    if not torch.backends.cuda.is_flash_attention_available() or major < 8:
        return "needs FlashAttention, and an Ampere GPU or later"
    if needs_much_shared_memory and (major, minor) != (8, 0) and major not in (9, 10):
        return "has no backward pass for heads of this size on this GPU"
    return None


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep SDPA from choosing cuDNN, which builds a plan, for up to a second, for each shape that it meets."""
    cuda = torch.backends.cuda
    enabled = cuda.cudnn_sdp_enabled()
    has_other_choice = cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.math_sdp_enabled()
    cuda.enable_cudnn_sdp(enabled and not has_other_choice)
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(enabled)


def _padded_size(size: int) -> int:
    return -(-size // _HEAD_MULTIPLE) * _HEAD_MULTIPLE


def _pad_head(tensor: Tensor, size: int) -> Tensor:
    """Pad the head size to `size` with zeros, which change no score and add only zero columns to the output."""
    return tensor if tensor.shape[-1] == size else F.pad(tensor, (0, size - tensor.shape[-1]))


def _aligned(tensor: Tensor) -> Tensor:
    """Copy the tensor unless it is aligned to 16 bytes, which the kernel assumes without checking."""
    *outer, last = tensor.stride()
    is_aligned = last == 1 and not any(step % _HEAD_MULTIPLE for step in (*outer, tensor.storage_offset()))
    return tensor if is_aligned else tensor.clone(memory_format=torch.contiguous_format)


def _kernel_options(scale: float, window: int | None) -> dict[str, Any]:
    if window is None:
        return {"scale": scale}
    return {"scale": scale, "window_size_left": window - 1, "window_size_right": 0}


# A CUDA graph would replay the grid of the batch that it recorded.
@torch.library.custom_op(
    "hf_pretrain::varlen_attention",
    mutates_args=(),
    tags=(torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe),
)
def _forward(
    query: Tensor, key: Tensor, value: Tensor, query_bounds: Tensor, key_bounds: Tensor, longest_query: Tensor,
    longest_key: Tensor, dropout: float, causal: bool, scale: float, window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Return the output, each query's log-sum-exp (heads, queries), and the generator state for dropout."""
    sequences = query_bounds, key_bounds, int(longest_query), int(longest_key)
    output, logsumexp, rng_state, _, _ = torch.ops.aten._flash_attention_forward(
        *map(_aligned, (query, key, value)), *sequences, dropout, causal, False, **_kernel_options(scale, window)
    )  # The False is `return_debug_mask`.
    return output.contiguous(), logsumexp, rng_state


@torch.library.custom_op("hf_pretrain::varlen_attention_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _gradients(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, query_bounds: Tensor, key_bounds: Tensor,
    longest_query: Tensor, longest_key: Tensor, output: Tensor, logsumexp: Tensor, rng_state: Tensor, dropout: float,
    causal: bool, scale: float, window: int | None,
) -> list[Tensor]:  # fmt: skip
    """Return the gradients of query, key and value."""
    states = map(_aligned, (grad, query, key, value, output))
    sequences = query_bounds, key_bounds, int(longest_query), int(longest_key)
    unused = rng_state.new_empty(0)
    gradients = torch.ops.aten._flash_attention_backward(
        *states, logsumexp, *sequences, dropout, causal, rng_state, unused, **_kernel_options(scale, window)
    )
    return [gradient.contiguous() for gradient in gradients]


@_forward.register_fake
def _forward_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    logsumexp = query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)
    return query.new_empty(query.shape), logsumexp, query.new_empty(2, dtype=torch.uint64)


@_gradients.register_fake
def _gradient_shapes(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (query, key, value)]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:7], *output)
    ctx.options = inputs[7:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    return *_gradients(grad, *ctx.saved_tensors, *ctx.options), *[None] * 8


_forward.register_autograd(_backward, setup_context=_save_for_backward)

# ROCm's kernels give the log-sum-exp and the generator's state other shapes, so there they run between graphs.
_call = torch.compiler.disable(_forward) if torch.version.hip else _forward
