"""The kernels as PyTorch operators, which autograd and `torch.compile` treat as single nodes.

This file allocates every result, and a back end's `forward` and `backward` fill them in. Forward leaves a checkpoint
(numerator, denominator, anchor, age) at each end of each chunk of time, from which backward replays that chunk.
"""

import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

CHUNK = 16  # Tokens between checkpoints.

# What both passes read, all contiguous: decay and bonus (channels,), key and value (batch, time, channels), and mask
# and reset (batch, time) or None.
Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None]


@torch.library.custom_op("hf_pretrain::wkv", mutates_args=())
def fused_wkv(
    decay: Tensor, bonus: Tensor, key: Tensor, value: Tensor, state: Tensor,
    mask: Tensor | None, reset: Tensor | None, backend: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Return the output, the new state and the checkpoints. `decay`, `bonus` and `state` are fp32."""
    output, new_state, checkpoints = results = _allocate_results(decay, bonus, key, value, state)
    if key.numel() == 0:
        new_state.copy_(state)
        checkpoints.zero_()
    else:
        _load(backend).forward(_contiguous(decay, bonus, key, value, mask, reset), state.contiguous(), *results)
    return output, new_state, checkpoints


@torch.library.custom_op("hf_pretrain::wkv_backward", mutates_args=())
def fused_wkv_backward(
    decay: Tensor, bonus: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, reset: Tensor | None,
    checkpoints: Tensor, grad_output: Tensor, grad_new_state: Tensor, backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Return the gradients of `decay`, `bonus`, `key`, `value` and `state`."""
    grad_decay, grad_bonus, grad_key, grad_value, grad_state = gradients = _allocate_gradients(decay, bonus, key, value)
    if key.numel() == 0:
        return grad_decay.zero_(), grad_bonus.zero_(), grad_key, grad_value, grad_state.copy_(grad_new_state)
    inputs = _contiguous(decay, bonus, key, value, mask, reset)
    _load(backend).backward(inputs, *_contiguous(checkpoints, grad_output, grad_new_state), gradients)
    return gradients


@fused_wkv.register_fake
def _allocate_results(
    decay: Tensor, bonus: Tensor, key: Tensor, value: Tensor, state: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    batch, time, channels = key.shape
    checkpoints = state.new_empty(batch, (time + CHUNK - 1) // CHUNK + 1, 4, channels)
    return value.new_empty(value.shape), state.new_empty(state.shape), checkpoints


@fused_wkv_backward.register_fake
def _allocate_gradients(
    decay: Tensor, bonus: Tensor, key: Tensor, value: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    batch, _time, channels = key.shape
    grad_decay, grad_bonus, grad_key, grad_value = (each.new_empty(each.shape) for each in (decay, bonus, key, value))
    return grad_decay, grad_bonus, grad_key, grad_value, decay.new_empty(batch, 3, channels)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    decay, bonus, key, value, _state, mask, reset, ctx.backend = inputs
    checkpoints = output[2]
    ctx.mark_non_differentiable(checkpoints)
    ctx.set_materialize_grads(False)  # or every backward would fill a checkpoint-sized tensor with zeros
    ctx.save_for_backward(decay, bonus, key, value, mask, reset, checkpoints)


def _backward(ctx: Any, grad_output: Tensor | None, grad_new_state: Tensor | None, _: None) -> tuple[Any, ...]:
    decay, bonus, key, value, mask, reset, checkpoints = ctx.saved_tensors
    if grad_output is None:
        grad_output = torch.zeros_like(value)
    if grad_new_state is None:
        grad_new_state = decay.new_zeros(key.shape[0], 3, key.shape[2])
    gradients = fused_wkv_backward(
        decay, bonus, key, value, mask, reset, checkpoints, grad_output, grad_new_state, ctx.backend
    )
    return *gradients, None, None, None


fused_wkv.register_autograd(_backward, setup_context=_save_for_backward)


def _load(backend: str) -> ModuleType:
    """Import a back end on first use, because numba and triton are slow to load."""
    return importlib.import_module(f"hf_pretrain.ops.wkv.{backend}_backend")


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]
