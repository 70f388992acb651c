"""This process's memory: resident on a CPU (Linux only), and held by tensors on a GPU."""

import ctypes
from pathlib import Path

import torch


def used_bytes(device: str = "cpu", peak: bool = False) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() if peak else torch.cuda.memory_allocated()
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmHWM" if peak else "VmRSS"].split()[0]) * 1024


def reuse_freed_memory(reserve: int = 0) -> None:
    """Stop glibc from handing freed blocks back to the system, as a GPU's allocator keeps them.

    Mapping them in again is slow on a virtual machine, and would count against whichever side allocates the most.

    Args:
        reserve: Bytes to map in now. A freed block does not always fit the next tensor, so the heap goes on growing.
    """
    trim_threshold, mmap_max, mallopt = -1, -4, ctypes.CDLL(None).mallopt
    mallopt(trim_threshold, -1)
    mallopt(mmap_max, 0)
    torch.zeros(reserve, dtype=torch.uint8)


def forget_peak(device: str = "cpu") -> None:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")
