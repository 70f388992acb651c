"""Loads and stores shared by the Triton kernels, which compute in fp32 whatever the tensors' dtype."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def load_float(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load as fp32, with zeros where `mask` is false."""
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def store_float(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Store fp32 values, rounded to the nearest number of the tensor's dtype."""
    if _INTERPRETED and pointers.dtype.element_ty == tl.bfloat16:
        # A GPU rounds to even by itself. The interpreter drops the low bits, which would bias every result.
        bits = values.to(tl.uint32, bitcast=True)
        kept = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        values = tl.where(tl.abs(values) < float("inf"), (kept << 16).to(tl.float32, bitcast=True), values)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)


@triton.jit
def write_zero(cell: tl.tensor) -> None:
    """A trivial kernel, launched to find out whether Triton works on this machine."""
    tl.store(cell, 0.0)
