import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

from hf_pretrain.models.plain_elementwise import plain_mix_tokens, plain_squared_relu
from hf_pretrain.models.token_layout import TokenLayout
from hf_pretrain.ops import rwkv_elementwise
from hf_pretrain.ops.rwkv_elementwise import mix_tokens, squared_relu
from tests.trainers.decoders import decoder


@pytest.fixture(autouse=True)
def kernels_at_any_size(monkeypatch):
    monkeypatch.setattr(rwkv_elementwise, "_ELEMENTS_PER_THREAD", 1)
    torch.manual_seed(0)


def results(outputs, inputs):
    return outputs, torch.autograd.grad(sum(output.sin().sum() for output in outputs), inputs)


def mixing(batch, time, carries=True, positions=True, padded=False):
    """Runs a given `mix_tokens` on one random problem, whose tensors are not contiguous."""
    hidden, carried = (torch.randn(length, batch, 19, requires_grad=True).transpose(0, 1) for length in (time, 1))
    mixes = [torch.rand(1, 1, 19, requires_grad=True) for _ in range(2)]
    mask = torch.rand(batch, time) < 0.7 if padded else None
    layout = TokenLayout.of(hidden, mask, torch.randint(3, (batch, time)) if positions else None)

    def run(function):
        mixed, last = function(hidden, carried if carries else None, layout, mixes)
        return results([*mixed, last], [hidden, *mixes, *[carried] * carries])

    return run


@pytest.mark.parametrize(("batch", "time"), [(1, 1), (5, 1), (1, 32), (7, 23)])
@pytest.mark.parametrize("carries", [False, True])
@pytest.mark.parametrize(("positions", "padded"), [(False, False), (True, False), (True, True)])
def test_mixes_equal_the_reference(batch, time, carries, positions, padded):
    run = mixing(batch, time, carries, positions, padded)
    actual = run(mix_tokens)
    assert ("_Mix" in actual[0][0].grad_fn.name()) != padded
    assert_close(actual, run(plain_mix_tokens))


def test_mixes_do_not_depend_on_the_number_of_threads(monkeypatch):
    run = mixing(7, 23)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    expected = run(mix_tokens)
    for threads in (2, 9):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        assert_close(run(mix_tokens), expected, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_squared_relu_equals_the_reference(dtype):
    values = torch.randn(3, 37, 19, dtype=dtype)
    values[0, 0, :3] = torch.tensor([0, torch.nan, -torch.inf])
    values.requires_grad_()
    assert ("_SquaredRelu" in squared_relu(values).grad_fn.name()) == (dtype == torch.float32)
    assert_close(*(results([each(values)], values) for each in (squared_relu, plain_squared_relu)), equal_nan=True)


def test_a_tangent_is_not_dropped():
    values = torch.randn(2, 3, 4)
    with forward_ad.dual_level():
        output = squared_relu(forward_ad.make_dual(values, torch.ones_like(values)))
        assert_close(forward_ad.unpack_dual(output).tangent, 2 * values.relu())


@pytest.mark.parametrize("name", ["rwkv", "rwkv-options"])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_model_in_segments_equals_its_plain_self(name, autocast, monkeypatch):
    monkeypatch.setattr("hf_pretrain.models.rwkv4_layers.SEGMENT_ELEMENTS", 1)
    model, ids = decoder(name), torch.randint(50, (2, 150))

    def gradient():
        with torch.autocast("cpu", enabled=autocast):
            loss = model(ids, labels=ids, position_ids=torch.arange(150)[None] % 128).loss
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])

    actual = gradient()
    monkeypatch.setattr(rwkv_elementwise, "_HAS_NUMBA", False)
    expected = gradient()
    assert 0 < (actual - expected).norm() < (1e-2 if autocast else 1e-5) * expected.norm()
