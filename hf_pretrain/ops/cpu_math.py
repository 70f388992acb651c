"""Shared parts of the numba kernels: the compiler's settings, and a vectorized dot product and exponential.

Importing this loads numba, so only the kernel modules do, and they are imported on first use.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from numba.extending import intrinsic
from numpy import float32, ndarray

from hf_pretrain.errors import notify_once

T = TypeVar("T")

# Fused multiply-adds only: the rest of fastmath would lose NaNs and reorder sums whose order matters.
_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy", "nogil": True}

ZERO, ONE = float32(0), float32(1)
_LOG2_E = float32(np.log2(np.e))
_ROUNDER = float32(1.5 * 2**23 + 127)  # adding it rounds to an integer, and leaves a biased exponent in the low bits
# A minimax fit of 2**r for |r| <= 1/2, to within an fp32 ulp or so.
_C1, _C2, _C3, _C4, _C5 = map(float32, (0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727))
_NEGLIGIBLE = float32(-60)  # flushing here keeps products of weights and gradients clear of slow subnormals

inline = numba.njit(forceinline=True, **_OPTIONS)
reordering = numba.njit(forceinline=True, fastmath={"contract", "reassoc"}, error_model="numpy")  # Vectorizes a sum.


def kernel(function: Callable[..., T]) -> Callable[..., T]:
    """Decorate a numba kernel. It compiles on first call, and is cached beside the source or in the user's cache."""
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # neither is writable
        notify_once("The CPU kernels compile on every run. Set NUMBA_CACHE_DIR to a writable folder to keep them.")
        return numba.njit(**_OPTIONS)(function)


@reordering
def dot(x: ndarray, y: ndarray) -> float32:
    total = ZERO
    for n in range(len(x)):
        total += x[n] * y[n]
    return total


@intrinsic
def _low_bits_as_exponent(typing_context: Any, x: Any) -> Any:
    """Return the float32 whose exponent field holds the low bits of `x`: 2**n, for `x = n + _ROUNDER`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        int32 = context.get_value_type(numba.int32)
        shifted = builder.shl(builder.bitcast(arguments[0], int32), int32(23))
        return builder.bitcast(shifted, arguments[0].type)

    return numba.float32(numba.float32), generate


@inline
def exp_of_negative(x: float32) -> float32:
    """Compute exp(x) for x <= 0, as 2**n * 2**r. `math.exp` is a scalar call, which would stop vectorization."""
    rounded = x * _LOG2_E + _ROUNDER
    r = x * _LOG2_E - (rounded - _ROUNDER)
    polynomial = (ONE + r * _C1) + r * r * ((_C2 + r * _C3) + r * r * (_C4 + r * _C5))
    return ZERO if x < _NEGLIGIBLE else polynomial * _low_bits_as_exponent(rounded)
