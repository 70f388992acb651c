"""Compile the Triton kernels for one GPU without having it, and print each kernel's register use as JSON.

Run as `python -m tests.ops.wkv.compile_triton TARGET`. The kernels are reached through the back end's own launches, so
Triton sees the argument types, constants and options of a real run.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from hf_pretrain.models.plain_wkv import empty_state
from hf_pretrain.ops.wkv.custom_op import fused_wkv

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
# Every dtype with both flags, which takes the most registers, and sizes of 1 without them.
CASES = [
    (torch.float32, (2, 40, 48), True),
    (torch.bfloat16, (2, 40, 48), True),
    (torch.float16, (2, 40, 48), True),
    (torch.bfloat16, (1, 1, 1), False),
]


def resources(compiled):
    if "amdgcn" in compiled.asm:
        report = compiled.asm["amdgcn"]
        registers, spills = r"\.vgpr_count: +(\d+)", r"\.(?:[sv]gpr_spill_count|private_segment_fixed_size): +(\d+)"
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(compiled.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
            report = subprocess.check_output(command, text=True)
        registers, spills = r"REG:(\d+)", r"(?:STACK|LOCAL):(\d+)"
    return {
        "registers": int(re.search(registers, report)[1]),
        "spilled": max(int(count) for count in re.findall(spills, report)),
        "uses_fp64": "f64" in compiled.asm["ttir"],
        "vectorized": "ld.global.v4" in compiled.asm.get("ptx", ""),
    }


def compile_launches(target):
    """From here on a launch only compiles its kernel, and adds a record to the list that this returns."""
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)
    torch.version.hip = "6.0" if target.backend == "hip" else None
    launches = []

    def compile_only(kernel, grid):
        def launch(*arguments, **options):
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            launches.append({"kernel": f"{kernel.fn.__module__}.{kernel.fn.__name__}", **resources(compiled)})

        return launch

    triton.JITFunction.__getitem__ = compile_only
    return launches


def main(target):
    launches = compile_launches(target)
    for dtype, (batch, time, channels), with_flags in CASES:
        parameter, tokens = torch.zeros(channels), torch.zeros(batch, time, channels, dtype=dtype, requires_grad=True)
        flags = torch.ones(batch, time, dtype=torch.bool) if with_flags else None
        state = empty_state(batch, channels)
        fused_wkv(parameter, parameter, tokens, tokens, state, flags, flags, "triton")[0].sum().backward()
    print(json.dumps(launches))


if __name__ == "__main__":
    main(TARGETS[sys.argv[1]])
