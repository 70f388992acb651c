"""Keeps a process's memory near what its tensors need."""

import ctypes
import sys

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed_memory() -> None:
    """Hand the holes in glibc's heap back to the system. Elsewhere it does nothing.

    Tensors under 32 MiB live in that heap, which reuses their aligned blocks poorly, and so grows from step to step.
    """
    if _malloc_trim is not None:
        _malloc_trim(ctypes.c_size_t(0))
