"""Triton without a GPU. Its interpreter and its compiler cannot share a process, so each runs in its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hf_pretrain.ops import wkv
from tests.ops.wkv.definition import random_inputs, relative_error, results_and_gradients
from tests.sweeps import further

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is published for Linux only")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
HERE = Path(__file__).parent


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=HERE.parents[2], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_interpreted_kernels_pass_the_back_end_tests():
    report = python("-m", "pytest", "-v", "-pno:cacheprovider", HERE / "test_wkv_backends.py", TRITON_INTERPRET="1")
    assert "[triton-cpu] PASSED" in report


@pytest.mark.parametrize("target", ["sm_90", "gfx942", *further("sm_80")])
def test_kernels_compile_without_spills(target, tmp_path):
    report = python("-m", "tests.ops.wkv.compile_triton", target, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    launches = json.loads(report)
    assert len({launch["kernel"] for launch in launches}) == 6
    assert [launch for launch in launches if launch["spilled"] or launch["uses_fp64"]] == []


@needs_gpu
@pytest.mark.parametrize("shape", [(4, 1025, 520), (70_000, 2, 3), (1, 2**20 + 17, 2)], ids=str)
def test_large_grids_match_the_cpu_and_repeat_exactly(shape):
    inputs = random_inputs(*shape, state=True, mask=True, reset=True)
    expected = results_and_gradients(wkv, inputs)
    last_gpu = torch.cuda.device_count() - 1  # not the current device, where there are several
    first, second = (results_and_gradients(wkv, {k: x.cuda(last_gpu) for k, x in inputs.items()}) for _ in range(2))
    for name, actual in first.items():
        assert torch.equal(actual, second[name]), name
        assert relative_error(actual.cpu(), expected[name]) < 1e-4, name


@needs_gpu
def test_offsets_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB of free GPU memory")
    parameter = torch.zeros(1024, device="cuda")
    tokens = torch.randn(2049, 1024, 1024, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    results = []
    for rows in (tokens, tokens[-1:]):
        output, _ = wkv(parameter, parameter, rows, rows.detach())
        results.append((output[-1].detach(), torch.autograd.grad(output, rows, output)[0][-1]))
    torch.testing.assert_close(*results, rtol=0, atol=0)
