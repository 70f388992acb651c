import pytest
import torch
from torch.testing import assert_close

from hf_pretrain.models.plain_rwkv7_heads import plain_read_out, plain_split_key
from hf_pretrain.ops import rwkv_elementwise
from hf_pretrain.ops.rwkv7_heads import read_out, split_key

STEPS = {"split_key": (split_key, plain_split_key, 2, 2, []), "read_out": (read_out, plain_read_out, 5, 3, [64e-5])}


@pytest.mark.parametrize("size", [5, 64])
@pytest.mark.parametrize("name", STEPS)
def test_a_kernel_equals_the_plain_step_on_any_number_of_threads(name, size, monkeypatch):
    monkeypatch.setattr(rwkv_elementwise, "_ELEMENTS_PER_THREAD", 1)
    fused, plain, activations, weights, more = STEPS[name]
    torch.manual_seed(0)
    inputs = [*torch.randn(activations, 37, 2, 3, size).transpose(1, 2), *torch.randn(weights, 3, size)]
    inputs[0][0, 0] = 0  # A head with no norm, and then one whose variance is below epsilon.
    inputs[0][0, 1] *= 0.01
    grads = torch.randn(3, 2, 37, 3, size)

    def run(step, dtype, threads=1):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        results = step(*leaves, *more)
        results = results if isinstance(results, tuple) else (results,)
        assert (type(results[0].grad_fn).__name__[0] == "_") == (step is fused)
        return *results, *torch.autograd.grad(results, leaves, list(grads[: len(results)].to(dtype)))

    actual = run(fused, torch.float32)
    assert_close(actual, run(plain, torch.float64), rtol=1e-4, atol=1e-4, check_dtype=False)
    assert_close(run(fused, torch.float32, threads=3), actual, rtol=0, atol=0)
