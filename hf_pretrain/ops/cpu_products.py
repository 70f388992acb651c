"""fp32 matrix products through oneDNN, on the CPUs where PyTorch's own leave half of each vector unit idle.

PyTorch multiplies with MKL, which uses AVX-512 only on Intel's processors. oneDNN, which it also ships, uses it on
AMD's. It compiles a kernel for each new shape, in about a millisecond, so it pays only for large or repeated products.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_FEWEST_MULTIPLICATIONS = 2**27

Product = Callable[[Tensor, Tensor], Tensor]


def choose_product(multiplications: int) -> Product:
    """A `torch.mm` for CPU tensors in fp32, given the work that products of the same few shapes will do."""
    return _onednn_product if multiplications >= _FEWEST_MULTIPLICATIONS and _onednn_is_faster() else torch.mm


def faster_linear_layers(hidden: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Inside, `F.linear` takes the faster product, so modules are still called as they are and adapters still apply."""
    suits = hidden.is_cpu and _onednn_is_faster() and not torch.is_autocast_enabled("cpu")
    return _FasterLinear() if suits else contextlib.nullcontext()


def _onednn_is_faster() -> bool:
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
            values, weight, bias = args
            return _Linear.apply(values.flatten(0, -2), weight.T, bias, lambda: weight).unflatten(0, values.shape[:-1])
        return function(*args, **kwargs or {})


def _suits(values: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    tensors = (values, weight) if bias is None else (values, weight, bias)
    if not all(type(each) in (Tensor, nn.Parameter) and each.dtype == torch.float32 for each in tensors):
        return False
    return values.ndim > 1 and values.numel() * len(weight) >= _FEWEST_MULTIPLICATIONS


class _Linear(torch.autograd.Function):
    """ZeRO-2 needs gradients in one order on all processes, so this takes the weight transposed, as `F.linear` does.

    ZeRO-3 replaces the weight's data before the backward pass, which therefore reads the parameter and not that view.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, transposed: Tensor, bias: Tensor | None, weight: Callable[[], Tensor]
    ) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None)
        ctx.weight = weight
        return _onednn_product(rows, transposed, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows,) = ctx.saved_tensors
        of_rows, of_weight, of_bias, _ = ctx.needs_input_grad
        return (
            _onednn_product(grad, ctx.weight()) if of_rows else None,
            _weight_gradient(grad, rows).T if of_weight else None,
            grad.sum(0) if of_bias else None,
            None,
        )


def _weight_gradient(grad: Tensor, rows: Tensor) -> Tensor:
    """The left factor gets copied, so that is the narrower one."""
    if grad.shape[1] <= rows.shape[1]:
        return _onednn_product(grad.T, rows)
    return _onednn_product(rows.T, grad).T.contiguous()
