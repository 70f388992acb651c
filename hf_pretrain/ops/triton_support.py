"""Whether Triton can run kernels on a device, found out once."""

import functools

import torch

from hf_pretrain.errors import notify_once


def can_use_triton(device: torch.device, operation: str) -> bool:
    """Whether `operation` can run its Triton kernel on `device`. If a GPU cannot, a notice says why."""
    if device.type != "cuda":
        return False
    if reason := _fallback_reason(device):
        notify_once(f"Plain PyTorch runs {operation}, which is slower: {reason}.")
    return reason is None


@functools.cache
def _fallback_reason(device: torch.device) -> str | None:
    """Launch a trivial kernel. Its failure is the machine's, whereas a real kernel's is a bug and must be raised."""
    try:
        from hf_pretrain.ops.triton_common import write_zero
    except ImportError:
        return "triton is not installed (pip install 'hf_pretrain[triton]')"
    cell = torch.empty(1, device=device)
    try:
        with torch.cuda.device_of(cell):
            write_zero[(1,)](cell)
    except Exception as error:  # No C compiler, no Python headers, a GPU that is too old: each has its own type.
        return f"Triton cannot build kernels here ({type(error).__name__}: {error})"
    return None
