"""fp32 matmuls through oneDNN, on the CPUs where PyTorch's default uses only half of each vector unit.

PyTorch multiplies with MKL, which uses AVX-512 only on Intel's processors. oneDNN, which it also ships, uses it on
AMD's. It compiles a kernel for each new shape, in about a millisecond, so it pays only for large or repeated matmuls.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_pretrain.ops.cpu_runtime import on_huge_pages

_MIN_MULTIPLICATIONS = 2**27
# Sampling repeats one shape many times, so with a large weight even a few rows repay compiling a kernel.
_MIN_SAMPLED_ROWS, _MIN_SAMPLED_WEIGHT = 4, 2**19
_MAX_UNSPLIT_GRADIENT = 2**22  # A larger weight gradient is computed in blocks of a quarter of this size.

Matmul = Callable[[Tensor, Tensor], Tensor]


def choose_matmul(multiplications: int) -> Matmul:
    """Return the faster `mm` for fp32 CPU tensors, given the total multiplications in calls of similar shape."""
    return _onednn_matmul if multiplications >= _MIN_MULTIPLICATIONS and onednn_is_faster() else torch.mm


def linear(values: Tensor, weight: Tensor, bias: Tensor | None = None, *, transposed: bool = False) -> Tensor:
    """Compute `F.linear`, through oneDNN if the tensors qualify. Call it only where `onednn_is_faster()`.

    Args:
        values: (..., inputs).
        weight: (outputs, inputs), or (inputs, outputs) if `transposed`, as GPT-2 stores it.
    """

    def right() -> Tensor:
        return weight.view_as(weight) if transposed else weight.T

    if not _should_use_onednn(values, weight, bias):
        return F.linear(values, weight.T if transposed else weight, bias)
    factors = values.flatten(0, -2), right(), bias
    output = _opaque_matmul(*factors) if torch.compiler.is_compiling() else _Linear.apply(*factors, right)
    return output.unflatten(0, values.shape[:-1])


def onednn_is_faster() -> bool:
    """Whether this CPU multiplies fp32 matrices faster with oneDNN, and the user has not turned oneDNN off."""
    return _has_amd_avx512() and bool(torch.backends.mkldnn.enabled)


@functools.cache
def _has_amd_avx512() -> bool:
    """Whether this is an AMD CPU with AVX-512, and PyTorch has the oneDNN operator."""
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    has_onednn = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return has_onednn and "AMD" in name and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _onednn_matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `left @ right + bias` with the operator that torch.compile emits. The public API copies all three."""
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, weight, bias, "none", [], "")


def _should_use_onednn(values: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the tensors are plain fp32 CPU tensors outside autocast, and large enough to gain from oneDNN."""
    tensors = (values, weight) if bias is None else (values, weight, bias)
    if not all(type(each) in (Tensor, nn.Parameter) and each.dtype == torch.float32 for each in tensors):
        return False
    if values.ndim < 2 or not values.is_cpu or torch.is_autocast_enabled("cpu"):
        return False
    rows = math.prod(values.shape[:-1])
    if rows >= _MIN_SAMPLED_ROWS and weight.numel() >= _MIN_SAMPLED_WEIGHT:
        return True
    return rows * weight.numel() >= _MIN_MULTIPLICATIONS


class _Linear(torch.autograd.Function):
    """Autograd for `rows @ right + bias` through oneDNN, where `right` is a view of the weight.

    Taking a view, as `F.linear` does, keeps gradients in the same order on all processes, which ZeRO-2 needs. ZeRO-3
    replaces the weight's data before the backward pass, so that pass calls `make_right` for a fresh view.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, right: Tensor, bias: Tensor | None, make_right: Callable[[], Tensor]) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None)
        ctx.make_right = make_right
        return _onednn_matmul(rows, right, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        matmul = torch.mm if torch.is_grad_enabled() else _onednn_matmul  # oneDNN's has no derivative.
        return *_gradients(matmul, grad, ctx.saved_tensors[0], ctx.make_right(), ctx.needs_input_grad), None


def _gradients(
    matmul: Matmul, grad: Tensor, rows: Tensor, right: Tensor, wanted: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """Return the `wanted` gradients of `rows @ right + bias`, for `rows`, `right` and `bias`."""
    grad_right = None
    if wanted[1] and right.is_contiguous():  # It must have the weight's memory layout, or autograd would copy it.
        grad_right = _weight_gradient(matmul, rows, grad)
    elif wanted[1]:
        grad_right = _weight_gradient(matmul, grad, rows).T
    return matmul(grad, right.T) if wanted[0] else None, grad_right, grad.sum(0) if wanted[2] else None


def _weight_gradient(matmul: Matmul, first: Tensor, second: Tensor) -> Tensor:
    """Compute `first.T @ second`, contiguous. oneDNN copies its left factor, so the narrower one goes on the left."""
    if first.shape[1] <= second.shape[1]:
        return matmul(first.T, second)
    shape = first.shape[1], second.shape[1]
    if math.prod(shape) <= _MAX_UNSPLIT_GRADIENT or matmul is not _onednn_matmul:
        return matmul(second.T, first).T.contiguous()
    result, step = on_huge_pages(first.new_empty(shape)), max(_MAX_UNSPLIT_GRADIENT // 4 // shape[1], 1)
    for block, factor in zip(result.split(step), first.T.split(step), strict=True):
        block.copy_(matmul(factor, second))
    return result


@torch.library.custom_op("hf_pretrain::product", mutates_args=())
def _opaque_matmul(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """`_onednn_matmul` as a custom operator, since the compiler's own rules for oneDNN cover only inference."""
    return _onednn_matmul(left, right, bias)


def _opaque_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right = ctx.saved_tensors
    return _gradients(functools.partial(_opaque_matmul, bias=None), grad, left, right, ctx.needs_input_grad)


_opaque_matmul.register_fake(lambda left, right, bias: left.new_empty(left.shape[0], right.shape[1]))
_opaque_matmul.register_autograd(
    _opaque_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:2])
)
