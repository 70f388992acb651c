"""The C runtime under the CPU kernels: OpenMP's threads and glibc's allocator."""

import ctypes
import mmap
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

_MMAP_THRESHOLD = 2**25  # From this size on, glibc maps fresh pages for every allocation.
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_malloc_trim = getattr(_libc, "malloc_trim", None)

_Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# What `#pragma omp parallel` compiles to. Looking it up through PyTorch's library finds the runtime that PyTorch uses.
_omp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _omp_parallel is not None:
    _omp_parallel.argtypes = [_Worker, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    _omp_parallel.restype = None


def run_in_parallel(task: Callable[[int], None], count: int) -> None:
    """Call `task(0)` to `task(count - 1)` on up to `count` of PyTorch's OpenMP threads. Tasks should release the GIL.

    Those threads spin for a while after every matmul, so a second pool would compete with them for the cores. numba's
    pool can also abort in a forked process, or when two threads call it at once.
    """
    if count == 1:
        task(0)
    elif _omp_parallel is None:
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(task, range(count)))
    else:
        pending = iter(list(range(count)))  # shared, since OpenMP may grant fewer threads than asked
        errors: list[BaseException] = []

        def work(_: int | None) -> None:
            try:
                for index in pending:
                    task(index)
            except BaseException as error:  # ctypes would print it and carry on
                errors.append(error)

        _omp_parallel(_Worker(work), None, count, 0)
        if errors:
            raise errors[0]


def on_huge_pages(empty: Tensor) -> Tensor:
    """Ask Linux to back a large, unwritten CPU tensor with huge pages, and return the tensor.

    Writing it then takes one page fault per 2 MiB instead of one per 4 KiB.
    """
    if _libc is not None and empty.is_cpu and empty.nbytes >= _MMAP_THRESHOLD:
        skipped = -empty.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(empty.data_ptr() + skipped), ctypes.c_size_t(empty.nbytes - skipped)
        _libc.madvise(start, size, mmap.MADV_HUGEPAGE)  # Only advice, so a refusal does no harm.
    return empty


def release_freed_memory() -> None:
    """Return the free blocks in glibc's heap to the system. Does nothing with another allocator.

    Tensors under 32 MiB live in that heap, which reuses their aligned blocks poorly, and so grows from step to step.
    """
    if _malloc_trim is not None:
        _malloc_trim(ctypes.c_size_t(0))
