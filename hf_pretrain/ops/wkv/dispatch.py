"""The public `wkv`: check the arguments, then pick a back end."""

import importlib.util

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.models.plain_wkv import decay_per_token, empty_state, plain_wkv
from hf_pretrain.ops.checks import check_backend, check_tensors
from hf_pretrain.ops.wkv.custom_op import fused_wkv

BACKENDS = ("auto", "reference", "cpu", "triton")
_KERNEL_FOR_DEVICE = {"cpu": "cpu", "cuda": "triton"}
_REQUIREMENTS = {"cpu": ("numba", "pip install numba"), "triton": ("triton", "pip install 'hf_pretrain[triton]'")}
_INSTALLED = {backend for backend, (package, _) in _REQUIREMENTS.items() if importlib.util.find_spec(package)}


def wkv(
    time_decay: Tensor,
    time_first: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    reset: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Compute RWKV-4's attention: at each token, a mean of the values so far, weighted by their keys and distance.

    Args:
        time_decay: (channels,), as stored. Earlier weights shrink by `exp(-exp(time_decay))` a token.
        time_first: (channels,), the bonus that a token's key gets in its own output.
        key, value: (batch, time, channels).
        state: what an earlier call returned, to continue its sequences. It is not modified.
        mask: (batch, time) booleans, false for padding, which outputs 0 and does not age the state.
        reset: (batch, time) booleans, true to empty the state before a token, even a padded one.
        backend: "auto", "reference", "cpu" or "triton".

    Returns:
        The output, shaped and typed like `value`, and the new state, whose first dimension is the batch.
    """
    if key.dim() != 3:
        raise InputError(f"wkv: key must be (batch, time, channels), but its shape is {tuple(key.shape)}.")
    batch, time, channels = key.shape
    weights = {"time_decay": (time_decay, (channels,)), "time_first": (time_first, (channels,))}
    flags = {"mask": (mask, (batch, time)), "reset": (reset, (batch, time))}
    check_tensors("wkv", key, {"value": (value, key.shape), **weights, "state": (state, (batch, 3, channels)), **flags})

    floats = time_decay, time_first, key, value, state
    has_tangent = any(x is not None and unpack_dual(x).tangent is not None for x in floats)
    backend = _resolve_backend(backend, key.device, torch.float64 in (key.dtype, value.dtype), has_tangent)
    if backend == "reference":
        return plain_wkv(time_decay, time_first, key, value, state, mask=mask, reset=reset)
    state = empty_state(batch, channels, key.device) if state is None else state.float()
    decay, bonus = decay_per_token(time_decay.float()), time_first.float()
    output, state, _ = fused_wkv(decay, bonus, key, value, state, mask, reset, backend)
    return output, state


def choose_backend(device: torch.device) -> str:
    """Return the back end that "auto" uses for fp32, bf16 and fp16 tensors on `device`."""
    kernel = _KERNEL_FOR_DEVICE.get(device.type, "reference")
    return kernel if kernel in _INSTALLED else "reference"


# torch.compile runs this while tracing instead of tracing it, so the notice does not break the graph.
@torch.compiler.assume_constant_result
def _resolve_backend(backend: str, device: torch.device, fp64: bool, has_tangent: bool) -> str:
    """Return the back end to run. "auto" falls back with a notice, and a named kernel that cannot run is an error."""
    check_backend("wkv", backend, BACKENDS)
    if backend == "reference":
        return backend

    kernel = _KERNEL_FOR_DEVICE.get(device.type) if backend == "auto" else backend
    if kernel is None:
        reason = f"there is no kernel for {device.type} tensors"
    elif fp64:
        reason = "the kernels do not compute in fp64"
    elif has_tangent:  # a custom operator would silently drop it
        reason = "the kernels have no forward-mode derivative"
    elif kernel not in _INSTALLED:
        package, command = _REQUIREMENTS[kernel]
        reason = f"{package} is not installed ({command})"
    elif kernel != _KERNEL_FOR_DEVICE.get(device.type) and not (kernel == "triton" and _triton_is_interpreted()):
        reason = f"the tensors are on {device}"
    else:
        return kernel

    if backend != "auto":
        raise InputError(f"wkv: cannot use backend={backend!r}: {reason}.")
    notify_once(f"WKV is using its slow PyTorch loop: {reason}.")
    return "reference"


def _triton_is_interpreted() -> bool:
    import triton

    return triton.knobs.runtime.interpret
