"""The steps on each head before and after RWKV-7's recurrence, each in one pass over memory.

They are Triton kernels on a GPU, and numba kernels for large fp32 tensors on a CPU. Everything else goes to the plain
versions, which document the arguments, and which `torch.compile` fuses by itself.
"""

from typing import Any

import torch
from torch import Tensor

from hf_pretrain.models.plain_rwkv7_heads import plain_read_out, plain_split_key
from hf_pretrain.ops.rwkv_elementwise import TOKENS_PER_SUM, can_use_numba, run_over_tokens, suit_triton

_LARGEST_TRITON_HEAD = 128  # A larger tile would not fit in registers.


def split_key(key: Tensor, rate: Tensor, removal_scale: Tensor, rate_share: Tensor) -> tuple[Tensor, ...]:
    """Compute `plain_split_key`."""
    if not _fit_kernels([key, rate], [removal_scale, rate_share]):
        return plain_split_key(key, rate, removal_scale, rate_share)
    # Stacking copies the weights. FSDP cannot free the memory of one that NumPy has seen.
    return _SplitKey.apply(key, rate, torch.stack([removal_scale, rate_share]))


def read_out(
    output: Tensor, receptance: Tensor, key: Tensor, value: Tensor, gate: Tensor,
    weight: Tensor, bias: Tensor, bonus: Tensor, eps: float,
) -> Tensor:  # fmt: skip
    """Compute `plain_read_out`."""
    if not _fit_kernels([output, receptance, key, value, gate], [weight, bias, bonus]):
        return plain_read_out(output, receptance, key, value, gate, weight, bias, bonus, eps)
    return _ReadOut.apply(eps, output, receptance, key, value, gate, torch.stack([weight, bias, bonus]))


def _fit_kernels(activations: list[Tensor], weights: list[Tensor]) -> bool:
    """Whether the kernels can take these tensors. They neither broadcast nor check bounds."""
    shape, tensors = activations[0].shape, activations + weights
    return (
        (can_use_numba(*tensors) or (shape[-1] <= _LARGEST_TRITON_HEAD and suit_triton(*tensors)))
        and len(shape) == 4
        and all(x.shape == shape for x in activations)
        and all(x.shape == shape[2:] for x in weights)
    )


class _SplitKey(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*inputs)
        results = _empty_like(*[inputs[0]] * 3)
        _launch("split_key_forward", *inputs, *results)
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return _gradients("split_key_backward", ctx.saved_tensors, grads)


class _ReadOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, eps: float, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.eps = eps
        (result,) = _empty_like(inputs[-2])  # The gate, which has the dtype of the matmuls.
        _launch("read_out_forward", *inputs, result, eps)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients("read_out_backward", ctx.saved_tensors, (grad,), ctx.eps)


def _gradients(name: str, inputs: tuple[Tensor, ...], grads: tuple[Tensor, ...], *more: float) -> tuple[Tensor, ...]:
    """Run a backward kernel, and return the gradients of `inputs`: the activations, and then the stacked weights."""
    *activations, weights = inputs
    results = _empty_like(*activations)
    runs = -(-inputs[0].shape[:2].numel() // TOKENS_PER_SUM)
    sums = weights.new_zeros(runs * len(weights), *weights.shape[1:], dtype=torch.float32)
    _launch(name, *inputs, *grads, *results, sums, *more)
    return *results, sums.view(runs, *weights.shape).sum(0)


def _empty_like(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in tensors)


def _launch(name: str, *arguments: Any) -> None:
    """Run the kernel `name` for the first argument's device. Triton is optional, and both are slow to load."""
    if arguments[0].is_cpu:
        from hf_pretrain.ops import rwkv7_heads_kernels

        run_over_tokens(getattr(rwkv7_heads_kernels, name), *arguments, trailing=2)
    else:
        from hf_pretrain.ops import rwkv7_heads_triton

        rwkv7_heads_triton.launch(getattr(rwkv7_heads_triton, name), *arguments)
