import importlib
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from hf_pretrain.ops import cpu_math, cpu_runtime, wkv
from hf_pretrain.ops.wkv import cpu_kernels
from tests.ops.wkv.definition import assert_matches_definition, random_inputs, results_and_gradients


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=["openmp", "python"])
def pool(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(cpu_runtime, "_omp_parallel", None)


def test_long_sequence():
    inputs = random_inputs(1, 1025, 3, state=True)
    inputs["time_decay"] = torch.tensor([-12.0, -7, -3])
    assert_matches_definition(wkv, inputs)


def test_exponential_is_accurate_to_fp32():
    x = np.linspace(-60, 0, 20_001, dtype=np.float32)
    actual = np.array([cpu_math.exp_of_negative(element) for element in x])
    assert (abs(actual / np.exp(x.astype(np.float64)) - 1) < 2.5e-7 + 1e-7 * abs(x)).all()
    assert actual[-1] == 1


@pytest.mark.parametrize("shape", [(1, 700, 203), (5, 300, 70)], ids=str)
def test_thread_count_changes_no_bit(shape, pool, set_threads):
    inputs = random_inputs(*shape, state=True, mask=True, reset=True)
    set_threads(1)
    expected = results_and_gradients(wkv, inputs)
    set_threads(3)
    torch.testing.assert_close(results_and_gradients(wkv, inputs), expected, rtol=0, atol=0)
    assert torch.get_num_threads() == 3


def test_an_error_in_a_thread_reaches_the_caller(pool):
    with pytest.raises(ZeroDivisionError):
        cpu_runtime.run_in_parallel(lambda index: 1 / index, 2)


def test_calls_from_several_threads(set_threads):
    set_threads(2)
    inputs = random_inputs(2, 300, 128)
    with ThreadPoolExecutor(3) as callers:
        first, *others = callers.map(lambda _: wkv(**inputs)[0], range(6))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_forked_data_loader_workers(set_threads):
    set_threads(2)
    inputs = random_inputs(2, 300, 128)
    expected, _ = wkv(**inputs)
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=lambda _: wkv(**inputs)[0], multiprocessing_context="fork", timeout=60
    )
    assert torch.equal(next(iter(loader)), expected)
    assert torch.equal(wkv(**inputs)[0], expected)


def test_a_second_run_compiles_nothing():
    results_and_gradients(wkv, random_inputs(1, 2, 3))
    script = """
import sys, torch
from hf_pretrain.ops import wkv
assert "numba" not in sys.modules and "hf_pretrain.ops.wkv.triton_backend" not in sys.modules
x = torch.zeros(1, 2, 3, requires_grad=True)
wkv(x[0, 0], x[0, 0], x, x)[0].sum().backward()
from hf_pretrain.ops.wkv.cpu_kernels import backward, forward
assert all(kernel.stats.cache_hits and not kernel.stats.cache_misses for kernel in (forward, backward))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_read_only_install_keeps_kernels_in_the_users_cache(tmp_path, monkeypatch):
    source = tmp_path / "installed.py"
    source.write_text("def add_one(x):\n    return x + 1\n")
    (tmp_path / "__pycache__").touch()  # Nobody can write into a file, whereas root ignores permissions.
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    first, second = (cpu_math.kernel(importlib.import_module("installed").add_one) for _ in range(2))
    assert first(1) == second(1) == 2
    assert second.stats.cache_hits and not second.stats.cache_misses
    assert list((tmp_path / "home").rglob("*.nbc"))


def test_no_writable_cache_folder(monkeypatch, caplog):
    def refuse(*args, **kwargs):
        raise PermissionError

    monkeypatch.setattr(os, "makedirs", refuse)
    assert cpu_math.kernel(lambda x: x + 1)(1) == 2
    assert "NUMBA_CACHE_DIR" in caplog.text


@pytest.mark.parametrize("name", ["forward", "backward"])
def test_the_inner_loop_is_vectorised(name):
    """An innocent `if` is enough to lose this, and most of the speed with it. Each main loop has the only division."""
    results_and_gradients(wkv, random_inputs(1, 2, 3))
    cached = getattr(cpu_kernels, name)
    fresh = cpu_math.inline(cached.py_func)  # cached code cannot be inspected
    fresh.compile(cached.signatures[0])
    assert re.search(r"fdiv \w* <[\w ]+ x float>", fresh.inspect_llvm(cached.signatures[0]))
