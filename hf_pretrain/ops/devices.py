"""Helpers for running on any device: asynchronous copies, waiting, autocast's dtype, and whether Triton works.

Reading a GPU tensor stalls the host until all queued work is done. A batch is made on the host, so anything derived
from its ids, labels or masks is computed there, from `host_copy`, and then sent with `upload`.
"""

import functools

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hf_pretrain.errors import notify_once

# Each uploaded tensor's source, and its version counter at the time, which any write in place advances.
_sources = WeakIdKeyDictionary()


def upload(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Copy `tensor` to `device`. From the host to a GPU, the copy is pinned and asynchronous."""
    device = torch.device(device)
    if not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device)
    if device.type == "cuda":
        uploaded = tensor.contiguous().pin_memory().to(device, non_blocking=True)
    else:
        uploaded = tensor.to(device)
    if not uploaded.is_inference():  # These have no version counter.
        _sources[uploaded] = tensor, uploaded._version
    return uploaded


def is_on_host(tensor: Tensor) -> bool:
    """Whether `host_copy` can answer without waiting for the device."""
    source, version = _sources.get(tensor, (None, None))
    return tensor.is_cpu or (source is not None and version == tensor._version)


def host_copy(tensor: Tensor) -> Tensor:
    """Return the tensor's values on the host. This waits for the device unless it came from `upload`, unchanged."""
    return _sources[tensor][0] if not tensor.is_cpu and is_on_host(tensor) else tensor.cpu()


def true_positions(mask: Tensor, device: torch.device) -> Tensor:
    """Return the indices, on `device`, where the flattened host `mask` is true.

    Indexing a GPU tensor with these does not stall the host, as indexing it with a mask would.
    """
    return upload(mask.flatten().nonzero().squeeze(1), device)


def wait_for_device(device: torch.device) -> None:
    """Block until the work queued on the accelerator is done, so that a timer includes it. Does nothing on a CPU."""
    if device.type != "cpu" and hasattr(torch, device.type):
        getattr(torch, device.type).synchronize()


def can_use_triton(device: torch.device, operation: str) -> bool:
    """Whether `operation` can run its Triton kernel on `device`. If a GPU cannot, a notice says why."""
    if device.type != "cuda":
        return False
    if reason := _triton_fallback_reason(device):
        notify_once(f"Plain PyTorch runs {operation}, which is slower: {reason}.")
    return reason is None


@functools.cache
def _triton_fallback_reason(device: torch.device) -> str | None:
    """Return why Triton cannot run on `device`, or None if it can.

    It tries a trivial kernel, so that a broken machine falls back while a bug in a real kernel still raises.
    """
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


def matmul_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype in which a matmul with `tensor` would run, under the current autocast setting."""
    device = tensor.device.type
    if torch.is_autocast_enabled(device) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return tensor.dtype
