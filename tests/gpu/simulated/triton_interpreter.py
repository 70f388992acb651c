"""Runs Triton kernels on the device's tensors, in Triton's interpreter, and fills that interpreter's gaps."""

import ast
import functools

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, ReduceOps, TensorHandle

from tests.gpu.simulated.kernels import host_view
from tests.overheads import speed_up_tritons_interpreter


def _on_host_views(run):
    @torch._disable_dynamo
    @functools.wraps(run)
    def launch(kernel, *args, **kwargs):
        return run(kernel, *map(_pointer, args), **{name: _pointer(value) for name, value in kwargs.items()})

    return launch


def _pointer(argument):
    if not isinstance(argument, torch.Tensor):
        return argument
    if not argument.is_cuda:
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    return host_view(argument)


# The interpreter keeps bf16 as its bits in uint16, which it would add as integers, and it converts by truncating.
def _is_bf16(value):
    return isinstance(value, TensorHandle) and value.data.dtype == np.uint16 and value.dtype.scalar == tl.bfloat16


def _widen(value):
    if not _is_bf16(value):
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _round_to_bf16(values):
    rounded = torch.tensor(np.array(values, dtype=np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _computing_in_fp32(operation):
    def compute(builder, *operands):
        result = operation(builder, *map(_widen, operands))
        is_arithmetic = result.data.dtype.kind == "f"  # A comparison gives booleans.
        return _round_to_bf16(result.data) if is_arithmetic and any(map(_is_bf16, operands)) else result

    return compute


def _install_bf16():
    cast, dot, total = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot, ReduceOps.sum

    def cast_with_rounding(builder, source, dtype):
        source = _widen(source)
        return _round_to_bf16(source.data) if dtype.scalar == tl.bfloat16 else cast(builder, source, dtype)

    def sum_in_fp32(reduction, values):
        if values.dtype == tl.bfloat16:
            return total(reduction, values.to(tl.float32)).to(tl.bfloat16)
        return total(reduction, values)

    for name in ("unary_op", "binary_op", "ternary_op"):
        setattr(InterpreterBuilder, name, _computing_in_fp32(getattr(InterpreterBuilder, name)))
    InterpreterBuilder.cast_impl = cast_with_rounding
    InterpreterBuilder.create_dot = lambda builder, *operands: dot(builder, *map(_widen, operands))
    InterpreterBuilder.get_bf16 = lambda builder, number: _round_to_bf16([number])
    ReduceOps.sum = sum_in_fp32


def _install_float_arguments():
    """A compiled kernel receives a Python float as an fp32 scalar, which has a tensor's methods."""
    convert = interpreter._implicit_cvt

    def convert_floats_too(argument):
        if isinstance(argument, float):
            return tl.tensor(TensorHandle(np.array([argument], dtype=np.float32), tl.float32), tl.float32)
        return convert(argument)

    interpreter._implicit_cvt = convert_floats_too


def _install_loop_counters():
    """In a compiled kernel, the counter of a `range` has a tensor's methods. Assigning it to itself makes it one."""

    def visit_for(transformer, loop):
        counter = ast.unparse(loop.target)
        if any(isinstance(node, ast.Attribute) and ast.unparse(node.value) == counter for node in ast.walk(loop)):
            loop.body.insert(0, ast.parse(f"{counter} = {counter}").body[0])
        return transformer.generic_visit(loop)

    interpreter.ASTTransformer.visit_For = visit_for


def _elementwise(function):
    return lambda x: tl.tensor(TensorHandle(function(x.handle.data), x.handle.dtype), x.type)


def install():
    speed_up_tritons_interpreter()
    InterpretedFunction.run = _on_host_views(InterpretedFunction.run)
    Autotuner._bench = lambda *args, **kwargs: [0.0, 0.0, 0.0]  # With nothing to time, the first configuration wins.
    _install_bf16()
    _install_float_arguments()
    _install_loop_counters()
    # The interpreter patches `tl` at each launch, which misses an alias made earlier, as fla's of `gather` is.
    tl.gather = lambda *args, **kwargs: tl.core.gather(*args, **kwargs, _semantic=interpreter.interpreter_semantic)
    # CUDA's maths library is machine code, of which the interpreter has only the names.
    libdevice.rsqrt = _elementwise(lambda x: 1 / np.sqrt(x))
    libdevice.erf = _elementwise(lambda x: torch.tensor(x).erf().numpy())
    for name in ("exp", "log", "log1p", "sqrt", "tanh"):
        setattr(libdevice, name, _elementwise(getattr(np, name)))
