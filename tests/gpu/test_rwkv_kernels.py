"""RWKV's elementwise Triton kernels against their plain versions."""

import pytest
import torch
from torch.testing import assert_close

from hf_pretrain.models.plain_elementwise import plain_mix_tokens, plain_sigmoid_gate, plain_squared_relu
from hf_pretrain.models.token_layout import TokenLayout
from hf_pretrain.ops.rwkv_elementwise import mix_tokens, sigmoid_gate, squared_relu
from tests.gpu.observer import observe

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def noise(*shape, dtype=torch.float32):
    """A tensor that is not contiguous, on the device."""
    return torch.randn(shape[::-1]).to("cuda", dtype).permute(*reversed(range(len(shape)))).requires_grad_()


def results(outputs, inputs):
    generator = torch.Generator().manual_seed(0)
    directions = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in outputs]
    return [x.cpu() for x in (*outputs, *torch.autograd.grad(outputs, inputs, directions))]


@pytest.mark.parametrize(("shape", "count"), [((1, 1, 1), 1), ((5, 1, 19), 2), ((2, 32, 64), 2), ((3, 23, 70), 3)])
@pytest.mark.parametrize(("carries", "resets"), [(False, False), (False, True), (True, False), (True, True)])
def test_mixes_equal_the_reference_in_one_launch_each_way(shape, count, carries, resets):
    batch, time, channels = shape
    hidden, carried = noise(*shape), noise(batch, 1, channels) if carries else None
    mixes = [noise(1, 1, channels) for _ in range(count)]
    layout = TokenLayout.of(hidden, None, torch.randint(3, (batch, time)).cuda() if resets else None)

    def run(function):
        blends, last = function(hidden, carried, layout, mixes)
        return results([*blends, last], [hidden, *mixes, *[carried] * carries])

    with observe() as seen:
        actual = run(mix_tokens)
    assert seen.kernels["mix_forward"] == seen.kernels["mix_backward"] == 1
    assert_close(actual, run(plain_mix_tokens), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_mixes_are_written_in_the_dtype_of_the_matmuls(dtype):
    hidden, mixes = noise(2, 9, 19), [noise(1, 1, 19), noise(1, 1, 19)]
    layout = TokenLayout.of(hidden, None, torch.arange(9).cuda()[None] % 4)  # One row of positions, for both rows.
    with torch.autocast("cuda", dtype):
        actual = mix_tokens(hidden, None, layout, mixes)[0]
    expected = [blend.to(dtype) for blend in plain_mix_tokens(hidden, None, layout, mixes)[0]]
    assert_close(results(actual, [hidden, *mixes]), results(expected, [hidden, *mixes]))
    assert (actual[0] == expected[0]).float().mean() > 0.99  # Rounded, not truncated.


def test_padding_and_broadcasting_take_the_plain_mixes():
    hidden, mixes = noise(2, 9, 19), [noise(1, 1, 19)]
    padded, packed = (TokenLayout.of(hidden, mask, None) for mask in (torch.rand(2, 9).cuda() < 0.7, None))
    for arguments in [(hidden, None, padded, mixes), (hidden, None, packed, [noise(1, 1, 1)])]:
        assert_close(mix_tokens(*arguments), plain_mix_tokens(*arguments), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's numpy reports each overflow.
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("fused", "plain", "kernel", "arity"),
    [(sigmoid_gate, plain_sigmoid_gate, "gate", 2), (squared_relu, plain_squared_relu, "squared_relu", 1)],
)
def test_pointwise_kernels_equal_the_reference(fused, plain, kernel, arity, dtype):
    inputs = [noise(3, 37, 19, dtype=dtype) for _ in range(arity)]
    inputs[0].data[0, 0, :5] = torch.tensor([0, torch.nan, -torch.inf, 200, -200]).to(inputs[0])
    with observe() as seen:
        actual = results([fused(*inputs)], inputs)
    assert seen.kernels[f"{kernel}_forward"] == seen.kernels[f"{kernel}_backward"] == 1
    expected = results([plain(*(x.float() for x in inputs)).to(dtype)], inputs)
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
    assert_close(actual, expected, rtol=tolerance, atol=tolerance / 4, equal_nan=True)
