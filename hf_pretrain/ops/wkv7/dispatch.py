"""The public `wkv7`: check the arguments, pick a back end, and bring the tensors into the form that it takes."""

import importlib.util
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.nn import functional as F
from torch.utils.weak import WeakIdKeyDictionary

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.models.plain_wkv7 import chunked_wkv7, default_states, plain_wkv7, state_dtype, zero_padding
from hf_pretrain.ops.checks import check_backend, check_tensors
from hf_pretrain.ops.devices import can_use_triton, host_copy, matmul_dtype
from hf_pretrain.ops.wkv7.custom_op import HEAD_MULTIPLE, fused_wkv7

BACKENDS = ("auto", "reference", "chunked", "cpu", "fla")
_VECTORS = ("receptance", "log_decay", "key", "value", "alpha", "beta")
_KERNEL_FOR_DEVICE = {"cpu": "cpu", "cuda": "fla"}
_HAS_FLA = importlib.util.find_spec("fla") is not None
_FLA_MAX_HEAD_SIZE = 256

_host_resets = WeakIdKeyDictionary()  # Each `reset` on a GPU, with its version counter and its copy on the host.


def wkv7(
    receptance: Tensor,
    log_decay: Tensor,
    key: Tensor,
    value: Tensor,
    alpha: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    reset: Tensor | None = None,
    start_state: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Compute RWKV-7's attention. Each head keeps a matrix S, and each token updates it and then reads it:

        S <- S diag(exp(log_decay)) + (S alpha) beta^T + value key^T        output = S receptance

    Args:
        receptance, log_decay, key, value, alpha, beta: (batch, time, heads, head size). `log_decay` is in [-1, 0].
            In RWKV-7, `alpha` is minus a unit vector, and `beta` is that vector times a rate in (0, 1).
        state: (batch, heads, head size, head size), indexed (value, key), to continue from. It is not modified.
        mask: (batch, time) booleans, false for padding, which outputs 0 and leaves the state as it is.
        reset: (batch, time) booleans, true to return to `start_state` before a token, even a padded one.
        start_state: (heads, head size, head size), where documents start, and `state`'s default. Zero if not given.
        backend: "auto", "reference", "chunked", "cpu" or "fla".

    Returns:
        The output, shaped and typed like `value`, and the new state, in fp32.
    """
    if key.dim() != 4:
        raise InputError(f"wkv7: key must be (batch, time, heads, head size), but its shape is {tuple(key.shape)}.")
    batch, time, heads, size = key.shape
    tokens = receptance, log_decay, key, value, alpha, beta
    vectors = {name: (x, key.shape) for name, x in zip(_VECTORS, tokens, strict=True)}
    states = {"state": (state, (batch, heads, size, size)), "start_state": (start_state, (heads, size, size))}
    flags = {"mask": (mask, (batch, time)), "reset": (reset, (batch, time))}
    check_tensors("wkv7", key, {**vectors, **states, **flags})

    dtype = state_dtype(*tokens)
    if key.is_cuda and dtype == torch.float32:
        dtype = matmul_dtype(value)
    has_tangent = any(x is not None and unpack_dual(x).tangent is not None for x in (*tokens, state, start_state))
    if backend == "auto" and time <= 1 and not key.is_cpu:
        backend = "reference"  # A step of generation, which is a few small kernels and never waits for the device.
    wide = True if size > _FLA_MAX_HEAD_SIZE else False  # noqa: SIM210 (only a branch makes a symbolic size constant)
    backend = _resolve_backend(backend, key.device, dtype, wide, has_tangent)
    if backend in ("reference", "chunked") or key.numel() == 0:
        plain = chunked_wkv7 if backend == "chunked" else plain_wkv7
        return plain(*tokens, state, mask=mask, reset=reset, start_state=start_state)

    operands = receptance.to(dtype), log_decay.float(), *(x.to(dtype) for x in (key, value, alpha, beta))
    output, state = _run_kernel(
        backend,
        zero_padding(mask, *operands),
        default_states(state, start_state, key, torch.float32),
        None if reset is None else _on_host(reset),
    )
    return output.to(value.dtype), state


def _run_kernel(
    backend: str, tokens: Sequence[Tensor], states: Sequence[Tensor], reset: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Run a kernel, with the heads widened by zeros if it cannot take their size."""
    size = tokens[0].shape[-1]
    extra = -size % HEAD_MULTIPLE
    if not extra:
        output, state, _ = fused_wkv7([*tokens, *states], reset, backend)
        return output, state
    inputs = [F.pad(x, (0, extra)) for x in tokens] + [F.pad(x, (0, extra, 0, extra)) for x in states]
    output, state, _ = fused_wkv7(inputs, reset, backend)
    return output[..., :size].contiguous(), state[..., :size, :size].contiguous()


def _on_host(reset: Tensor) -> Tensor:
    """Return `reset` on the host. Layers that share the tensor wait for the device only once."""
    if reset.is_cpu or torch.compiler.is_compiling() or reset.is_inference():
        return reset.cpu()
    if _host_resets.get(reset, [None])[0] != reset._version:
        _host_resets[reset] = reset._version, host_copy(reset)
    return _host_resets[reset][1]


# torch.compile runs this while tracing instead of tracing it, so the notice does not break the graph.
@torch.compiler.assume_constant_result
def _resolve_backend(backend: str, device: torch.device, dtype: torch.dtype, wide: bool, has_tangent: bool) -> str:
    """Return the back end to run. "auto" falls back with a notice, and a named kernel that cannot run is an error."""
    check_backend("wkv7", backend, BACKENDS)
    if backend in ("reference", "chunked"):
        return backend

    kernel = _KERNEL_FOR_DEVICE.get(device.type) if backend == "auto" else backend
    if kernel is None:
        reason = f"there is no kernel for {device.type} tensors"
    elif kernel != _KERNEL_FOR_DEVICE.get(device.type):
        reason = f"the tensors are on {device}"
    elif dtype == torch.float64:
        reason = "the kernels do not compute in fp64"
    elif has_tangent:  # a custom operator would silently drop it
        reason = "the kernels have no forward-mode derivative"
    elif kernel == "cpu":
        return kernel
    elif not _HAS_FLA:
        reason = "fla-core is not installed (pip install 'hf_pretrain[fla]')"
    elif wide:
        reason = f"fla's kernels take heads of up to {_FLA_MAX_HEAD_SIZE} channels"
    elif backend == "auto" and dtype == torch.float32:
        reason = "fla's kernels would round fp32 to TF32; they run in bf16 and fp16"
    else:
        return kernel if backend == "fla" or can_use_triton(device, "RWKV-7's recurrence") else "chunked"

    if backend != "auto":
        raise InputError(f"wkv7: cannot use backend={backend!r}: {reason}.")
    notify_once(f"RWKV-7's recurrence is using its slower, chunked PyTorch form: {reason}.")
    return "chunked"
