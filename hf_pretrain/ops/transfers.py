"""Copies to a device that do not wait for it, and leave the values readable on the host.

Reading a GPU tensor stalls the host until all queued work is done. A batch is made on the host, so whatever follows
from its ids, labels or masks can be worked out there, from `host_copy`, and sent after it with `upload`.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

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
    """Where a mask on the host is true, once flattened. A GPU is indexed with these, since a mask makes it wait."""
    return upload(mask.flatten().nonzero().squeeze(1), device)


def wait_for_device(device: torch.device) -> None:
    """Block until the work queued on the accelerator is done, so that a timer includes it. Does nothing on a CPU."""
    if device.type != "cpu" and hasattr(torch, device.type):
        getattr(torch, device.type).synchronize()
