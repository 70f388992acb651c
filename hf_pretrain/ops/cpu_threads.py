"""Run GIL-free work on PyTorch's own OpenMP threads.

Those threads spin for a while after every matmul, so a second pool would fight them for the cores. numba's pool has
other troubles too: depending on what is installed, it aborts in a forked process or when two threads call it at once.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

_Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# What `#pragma omp parallel` compiles to. Looking it up through PyTorch's library finds the runtime that PyTorch uses.
_omp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _omp_parallel is not None:
    _omp_parallel.argtypes = [_Worker, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    _omp_parallel.restype = None


def run_in_parallel(task: Callable[[int], None], count: int) -> None:
    """Call `task(0)` to `task(count - 1)`, each once, on up to `count` threads."""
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
