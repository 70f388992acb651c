"""Lets Inductor generate its CUDA code for the simulated device, and run it in Triton's interpreter."""

from types import SimpleNamespace

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

_DRIVER = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda *args: 0,
    get_active_torch_device=lambda: torch.device("cuda", 0),
)


def install():
    # Worker processes would lack the device, and the rest would time kernels, or store or load their machine code.
    config.compile_threads = 1
    config.shape_padding = False
    config.use_static_cuda_launcher = False
    config.fx_graph_cache = False
    torch._functorch.config.enable_autograd_cache = False
    CachingAutotuner.precompile = lambda *args, **kwargs: None

    driver.set_active(_DRIVER)
    triton_helpers.set_driver_to_gpu = lambda: None
    CudaInterface.get_raw_stream = staticmethod(_DRIVER.get_current_stream)
    torch._C._dynamo.guards._empty_strided_cuda = lambda sizes, strides, dtype: torch.empty_strided(
        sizes, strides, dtype=dtype, device="cuda"
    )
