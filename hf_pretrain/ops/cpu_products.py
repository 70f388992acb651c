"""fp32 matrix products through oneDNN, on the CPUs where PyTorch's own leave half of each vector unit idle.

PyTorch multiplies with MKL, which uses AVX-512 only on Intel's processors. oneDNN, which it also ships, uses it on
AMD's. It compiles a kernel for each new shape, in about a millisecond, so it pays only for large or repeated products.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hf_pretrain.ops.cpu_memory import on_huge_pages

_FEWEST_MULTIPLICATIONS = 2**27
# Sampling takes a few rows through a layer again and again, which pays for a kernel if the layer is large.
_FEWEST_SAMPLED_ROWS, _SMALLEST_SAMPLED_WEIGHT = 4, 2**19
_LARGEST_WHOLE_GRADIENT = 2**22  # Beyond this, as in an output layer, it is computed in blocks of a quarter the size.

Product = Callable[[Tensor, Tensor], Tensor]


def choose_product(multiplications: int) -> Product:
    """A `torch.mm` for CPU tensors in fp32, given the work that products of the same few shapes will do."""
    return _onednn_product if multiplications >= _FEWEST_MULTIPLICATIONS and onednn_is_faster() else torch.mm


def faster_linear_layers(hidden: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Inside, `F.linear` takes the faster product, so modules are still called as they are and adapters still apply."""
    suits = hidden.is_cpu and onednn_is_faster() and not torch.is_autocast_enabled("cpu")
    return _FasterLinear() if suits else contextlib.nullcontext()


def linear(values: Tensor, weight: Tensor, bias: Tensor | None = None, *, transposed: bool = False) -> Tensor:
    """`F.linear` for where `onednn_is_faster`. A `transposed` weight is (inputs, outputs), as GPT-2 stores it."""

    def right() -> Tensor:
        return weight.view_as(weight) if transposed else weight.T

    if not _suits(values, weight, bias):
        return F.linear(values, weight.T if transposed else weight, bias)
    factors = values.flatten(0, -2), right(), bias
    output = _opaque_product(*factors) if torch.compiler.is_compiling() else _Linear.apply(*factors, right)
    return output.unflatten(0, values.shape[:-1])


def onednn_is_faster() -> bool:
    return _has_amd_avx512() and bool(torch.backends.mkldnn.enabled)


@functools.cache
def _has_amd_avx512() -> bool:
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    has_onednn = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return has_onednn and "AMD" in name and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _onednn_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """The operator that torch.compile emits. The public way to oneDNN copies all three matrices."""
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, weight, bias, "none", [], "")


class _FasterLinear(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and len(args) == 3 and _suits(*args):
            return linear(*args)
        return function(*args, **kwargs or {})


def _suits(values: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    tensors = (values, weight) if bias is None else (values, weight, bias)
    if not all(type(each) in (Tensor, nn.Parameter) and each.dtype == torch.float32 for each in tensors):
        return False
    if values.ndim < 2 or not values.is_cpu or torch.is_autocast_enabled("cpu"):
        return False
    rows = math.prod(values.shape[:-1])
    if rows >= _FEWEST_SAMPLED_ROWS and weight.numel() >= _SMALLEST_SAMPLED_WEIGHT:
        return True
    return rows * weight.numel() >= _FEWEST_MULTIPLICATIONS


class _Linear(torch.autograd.Function):
    """ZeRO-2 needs gradients in one order on all processes, so this takes a view of the weight, as `F.linear` does.

    ZeRO-3 replaces the weight's data before the backward pass, which therefore makes that view anew.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, right: Tensor, bias: Tensor | None, right_now: Callable[[], Tensor]) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None)
        ctx.right_now = right_now
        return _onednn_product(rows, right, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        product = torch.mm if torch.is_grad_enabled() else _onednn_product  # Which has no derivative of its own.
        return *_gradients(product, grad, ctx.saved_tensors[0], ctx.right_now(), ctx.needs_input_grad), None


def _gradients(
    product: Product, grad: Tensor, rows: Tensor, right: Tensor, wanted: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    of_right = None
    if wanted[1]:  # Laid out like the weight, or autograd would copy it.
        of_right = _over_rows(product, rows, grad) if right.is_contiguous() else _over_rows(product, grad, rows).T
    return product(grad, right.T) if wanted[0] else None, of_right, grad.sum(0) if wanted[2] else None


def _over_rows(product: Product, first: Tensor, second: Tensor) -> Tensor:
    """`first.T @ second`. The left factor gets copied, so that is the narrower one."""
    if first.shape[1] <= second.shape[1]:
        return product(first.T, second)
    shape = first.shape[1], second.shape[1]
    if math.prod(shape) <= _LARGEST_WHOLE_GRADIENT or product is not _onednn_product:
        return product(second.T, first).T.contiguous()
    result, step = on_huge_pages(first.new_empty(shape)), max(_LARGEST_WHOLE_GRADIENT // 4 // shape[1], 1)
    for block, factor in zip(result.split(step), first.T.split(step), strict=True):
        block.copy_(product(factor, second))
    return result


@torch.library.custom_op("hf_pretrain::product", mutates_args=())
def _opaque_product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """For the compiler, whose own rules for oneDNN's operator are written for inference."""
    return _onednn_product(left, right, bias)


def _opaque_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right = ctx.saved_tensors
    return _gradients(functools.partial(_opaque_product, bias=None), grad, left, right, ctx.needs_input_grad)


_opaque_product.register_fake(lambda left, right, bias: left.new_empty(left.shape[0], right.shape[1]))
_opaque_product.register_autograd(
    _opaque_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:2])
)
