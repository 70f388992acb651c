"""Compiles `device.cpp` against the installed torch, once for each version of either. Does not import torch."""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

SOURCE = Path(__file__).with_name("device.cpp")
CACHE = Path(__file__).parents[3] / "build" / "simulated-cuda"
TORCH = Path(importlib.util.find_spec("torch").origin).parent
COMPILER = os.environ.get("CXX", "c++")


def torch_has_gpu_support():
    return any((TORCH / "lib" / name).exists() for name in ("libtorch_cuda.so", "libtorch_hip.so"))


def why_unavailable():
    """Why the device cannot be built on this machine, or None."""
    if sys.platform != "linux":
        return "the simulated device needs Linux"
    if torch_has_gpu_support():
        return "the simulated device needs a CPU-only build of torch"
    if not shutil.which(COMPILER):
        return f"the simulated device needs a C++20 compiler, and {COMPILER} was not found"
    return None


def shared_library():
    """The path of the compiled library. A compiler error is raised, so that it cannot pass for a skipped test."""
    identity = SOURCE.read_bytes() + (TORCH / "version.py").read_bytes() + bytes(TORCH)
    library = CACHE / f"{hashlib.sha256(identity).hexdigest()[:16]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            unfinished = library.with_suffix(".partial")
            compiling = ["-std=c++20", "-fPIC", "-isystem", TORCH / "include"]
            compiling += ["-idirafter", Path(sys.prefix, "include")]  # Where conda keeps torch's headers.
            linking = ["-shared", f"-L{TORCH / 'lib'}", f"-Wl,-rpath,{TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
            command = [COMPILER, *compiling, SOURCE, *linking, "-o", unfinished]
            compiler = subprocess.run(command, capture_output=True, text=True)
            if compiler.returncode:
                raise RuntimeError(f"The simulated device did not compile:\n{compiler.stderr}")
            unfinished.replace(library)
    return library
