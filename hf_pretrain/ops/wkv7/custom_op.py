"""The kernels as PyTorch operators, which autograd and `torch.compile` treat as single nodes.

`inputs` are the six vectors, the state and the start state. Padding is already zeroed, no size is 0, the head size is
a multiple of `HEAD_MULTIPLE`, and `reset` is on the host. The log decay and the states are fp32, and the other vectors
share a dtype, which is fp32 on a CPU.
"""

import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

HEAD_MULTIPLE = 16  # A SIMD vector of the CPU kernel, and the least that Triton multiplies.
_TAGS = [torch.Tag.cudagraph_unsafe]  # The launches depend on the values in `reset`.


@torch.library.custom_op("hf_pretrain::wkv7", mutates_args=(), tags=_TAGS)
def fused_wkv7(inputs: list[Tensor], reset: Tensor | None, backend: str) -> list[Tensor]:
    """Return the output, the new state, and what else the back end's backward pass needs."""
    return _load(backend).forward([x.contiguous() for x in inputs], reset)


@torch.library.custom_op("hf_pretrain::wkv7_backward", mutates_args=(), tags=_TAGS)
def fused_wkv7_backward(
    inputs: list[Tensor], reset: Tensor | None, saved: Tensor, grad_output: Tensor, grad_new_state: Tensor, backend: str
) -> list[Tensor]:
    """Return the gradients of `inputs`."""
    others = (x.contiguous() for x in (saved, grad_output, grad_new_state))
    return _load(backend).backward([x.contiguous() for x in inputs], reset, *others)


@fused_wkv7.register_fake
def _results_like(inputs: list[Tensor], reset: Tensor | None, backend: str) -> list[Tensor]:
    *_, value, _, _, state, _ = inputs
    saved = value.new_empty(value.shape if backend == "cpu" else 0)
    return [value.new_empty(value.shape), state.new_empty(state.shape), saved]


@fused_wkv7_backward.register_fake
def _gradients_like(inputs: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, reset, ctx.backend = inputs
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)  # or every backward would fill a tensor like `saved` with zeros
    ctx.save_for_backward(*tensors, reset, output[2])


def _backward(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
    *inputs, reset, saved = ctx.saved_tensors
    *_, value, _, _, state, _ = inputs
    grad_output, grad_new_state, _ = gradients
    if grad_output is None:
        grad_output = torch.zeros_like(value)
    if grad_new_state is None:
        grad_new_state = torch.zeros_like(state)
    return fused_wkv7_backward(inputs, reset, saved, grad_output, grad_new_state, ctx.backend), None, None


fused_wkv7.register_autograd(_backward, setup_context=_save_for_backward)


def _load(backend: str) -> ModuleType:
    """Import a back end on first use, because numba and fla are slow to load."""
    return importlib.import_module(f"hf_pretrain.ops.wkv7.{backend}_backend")
