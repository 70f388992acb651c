"""A `cuda:0` for a CPU-only build of torch, on which the CUDA branches of any code run with the CPU's arithmetic.

`tests/gpu/README.md` says what it can and cannot show.
"""

import ctypes
import importlib.util
import os
import sys

from tests.gpu.simulated import build

# Inductor's kernels can run in Triton's interpreter too, but take so long that they must be asked for.
WITH_INDUCTOR = os.environ.get("HF_PRETRAIN_SIMULATE_INDUCTOR") == "1"


def is_active():
    return "tests.gpu.simulated.runtime" in sys.modules


def activate():
    """Give this process the device. Call it before torch is imported."""
    if is_active():
        return
    if reason := build.why_unavailable():
        raise RuntimeError(reason)
    if "torch" in sys.modules:
        raise RuntimeError("The simulated device must be activated before torch is imported.")

    os.environ["TRITON_INTERPRET"] = "1"
    ctypes.CDLL(build.TORCH / "lib" / "libtorch_global_deps.so", ctypes.RTLD_GLOBAL)
    ctypes.CDLL(build.TORCH / "lib" / "libtorch_cpu.so")  # First, so that it chooses the C++ runtime.
    ctypes.CDLL(build.shared_library())

    from tests.gpu.simulated import runtime

    runtime.install()

    from tests.gpu.simulated import attention, kernels

    kernels.install()
    attention.install()
    if importlib.util.find_spec("triton"):
        from tests.gpu.simulated import triton_interpreter

        triton_interpreter.install()
    if WITH_INDUCTOR:
        from tests.gpu.simulated import inductor

        inductor.install()
