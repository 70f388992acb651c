"""A SIMD vector of 16 floats for numba, with `+`, `-` and `*`.

LLVM vectorizes only innermost loops, and keeps their operands in memory. With this type a kernel can loop over a
matrix's rows while its sums stay in registers. LLVM splits a vector into the registers that the machine has.

An `offset` counts elements from the start of a contiguous fp32 array of any shape. No bounds are checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

LANES = 16  # A cache line.

_INT32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


class VectorType(types.Type):
    """numba's type for a vector."""


_VECTOR = VectorType("float32x16")
register_model(VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _FLOATS))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Return a pointer to the element that the first two arguments, an array and an offset, stand for."""
    return builder.gep(context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]])


@intrinsic
def zeros(typing_context: Any) -> Any:
    """Return a vector of zeros."""
    return _VECTOR(), lambda *_: _FLOATS(None)


@intrinsic
def load(typing_context: Any, array: Any, offset: Any) -> Any:
    """Return the 16 elements from `offset` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        return builder.load(builder.bitcast(address, _FLOATS.as_pointer()), align=4)

    return _VECTOR(array, types.intp), generate


@intrinsic
def splat(typing_context: Any, array: Any, offset: Any) -> Any:
    """Return the element at `offset`, in every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        element = builder.load(_address(context, builder, signature, arguments))
        first = builder.insert_element(_FLOATS(None), element, _INT32(0))
        return builder.shuffle_vector(first, first, ir.VectorType(_INT32, LANES)(None))

    return _VECTOR(array, types.intp), generate


@intrinsic
def store(typing_context: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write `vector` to the 16 elements from `offset` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments)
        builder.store(arguments[2], builder.bitcast(address, _FLOATS.as_pointer()), align=4)

    return types.void(array, types.intp, _VECTOR), generate


@intrinsic
def prefetch(typing_context: Any, array: Any, offset: Any) -> Any:
    """Start fetching the cache line at `offset`, which may lie outside the array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, arguments), ir.IntType(8).as_pointer())
        function_type = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=function_type)
        builder.call(function, [address, _INT32(0), _INT32(3), _INT32(1)])  # to read, into every level, as data

    return types.void(array, types.intp), generate


def _define(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    @intrinsic
    def apply(typing_context: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=["contract"])  # which allows fused multiply-adds

        return _VECTOR(_VECTOR, _VECTOR), generate

    @overload(operation)
    def on_vectors(left, right):  # type: ignore[no-untyped-def]  # numba compares its signature with the lambda's
        return (lambda left, right: apply(left, right)) if left == right == _VECTOR else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
