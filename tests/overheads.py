"""Cuts work that the libraries repeat in every run, and that no test is about."""

import dataclasses
import functools
import importlib.metadata
from unittest import mock

import numpy as np


def remember_package_metadata():
    """accelerate parses DeepSpeed's metadata each time that it asks whether DeepSpeed is installed."""
    importlib.metadata.metadata = functools.cache(importlib.metadata.metadata)


def speed_up_tritons_interpreter():
    from triton.runtime import interpreter

    run = interpreter.InterpretedFunction.run

    @functools.wraps(run)
    def launch(*args, **kwargs):
        with _patching_once(), np.errstate(all="ignore"):  # A card overflows in silence, as in masked lanes.
            return run(*args, **kwargs)

    interpreter.InterpretedFunction.run = launch
    # Each sum or product of integers is repeated in 64 bits, for an assertion that only Triton's debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    # Each look-up of a NumPy dtype builds the whole table.
    look_up = interpreter._get_np_dtype
    remembered = functools.cache(look_up)
    interpreter._get_np_dtype = lambda dtype: look_up(dtype) if dtype.scalar.is_ptr() else remembered(dtype.scalar)


def _patching_once():
    """The interpreter patches all of `tl` anew at each call of a jitted function, which takes most of its time."""
    import triton.language as tl
    from triton.runtime import interpreter

    patch, scopes = interpreter._patch_lang, {}

    @functools.cache
    def patch_once(function):
        modules = frozenset(value for value in function.__globals__.values() if value is tl or value is tl.core)
        if modules not in scopes:
            scopes[modules] = patch(function)
            # Triton 3.6 takes `int` of an array for a loop's bound, which NumPy refuses since 2.4.
            scopes[modules].set_attr(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
        return scopes[modules]

    return mock.patch.object(interpreter, "_patch_lang", patch_once)
