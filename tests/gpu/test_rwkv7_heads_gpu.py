"""RWKV-7's Triton kernels for the steps on each head, against their plain versions."""

import pytest
import torch
from torch.testing import assert_close

from tests.gpu.observer import observe
from tests.gpu.test_rwkv_kernels import DTYPES, noise, results
from tests.ops.test_rwkv7_heads import STEPS
from tests.trainers.decoders import decoder


@pytest.mark.parametrize(("size", "dtype"), [*zip([5, 64, 16], DTYPES, strict=True)])
@pytest.mark.parametrize("name", STEPS)
def test_a_kernel_equals_the_plain_step_in_one_launch_each_way(name, size, dtype):
    torch.manual_seed(0)
    fused, plain, activations, weights, more = STEPS[name]
    inputs = [noise(2, 19, 3, size, dtype=dtype) for _ in range(activations)] + [noise(3, size) for _ in range(weights)]
    if dtype == torch.float32:  # A head with no norm, whose gradient would overflow fp16.
        inputs[0].data[0, 0] = 0

    def run(step, *tensors):
        outputs = step(*tensors, *more)
        return results([x.to(dtype) for x in (outputs if isinstance(outputs, tuple) else [outputs])], inputs)

    with observe() as seen:
        actual = run(fused, *inputs)
    assert seen.kernels[f"{name}_forward"] == seen.kernels[f"{name}_backward"] == 1
    tolerance = max(2 * torch.finfo(dtype).eps, 2e-5)
    assert_close(actual, run(plain, *(x.float() for x in inputs)), rtol=tolerance, atol=tolerance)


def test_the_model_has_the_cpus_gradients_with_packed_documents():
    ids, gradients = torch.arange(24).view(2, 12), []
    for device in "cpu", "cuda":
        model, tokens = decoder("rwkv7").to(device), ids.to(device)
        with observe() as seen:
            model(tokens, position_ids=tokens % 7, labels=tokens).loss.backward()
        gradients.append([weight.grad.cpu() for weight in model.parameters()])
    assert seen.kernels["read_out_backward"] == 2 and seen.kernels["mix_backward"] == 6
    assert_close(*gradients, rtol=1e-4, atol=1e-5)
