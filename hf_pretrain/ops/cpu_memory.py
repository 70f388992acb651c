"""Keeps a process's memory near what its tensors need, and makes fresh memory cheaper."""

import ctypes
import mmap
import sys

from torch import Tensor

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_malloc_trim = getattr(_libc, "malloc_trim", None)
_ALWAYS_FRESH_BYTES = 2**25  # From this size on, glibc asks the system for every block anew.


def on_huge_pages(empty: Tensor) -> Tensor:
    """Ask Linux to back a large, unwritten CPU tensor with huge pages: one fault for 2 MiB, and not for each 4 KiB."""
    if _libc is not None and empty.is_cpu and empty.nbytes >= _ALWAYS_FRESH_BYTES:
        skipped = -empty.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(empty.data_ptr() + skipped), ctypes.c_size_t(empty.nbytes - skipped)
        _libc.madvise(start, size, mmap.MADV_HUGEPAGE)  # Only advice, so a refusal does no harm.
    return empty


def release_freed_memory() -> None:
    """Hand the holes in glibc's heap back to the system. Elsewhere it does nothing.

    Tensors under 32 MiB live in that heap, which reuses their aligned blocks poorly, and so grows from step to step.
    """
    if _malloc_trim is not None:
        _malloc_trim(ctypes.c_size_t(0))
