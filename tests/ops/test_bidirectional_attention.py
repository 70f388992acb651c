import pytest
import torch

from hf_pretrain.fastpaths.patching import faster_matmuls
from hf_pretrain.ops.bidirectional_attention import (
    SequenceLayout,
    bidirectional_attention,
    plain_bidirectional_attention,
)
from hf_pretrain.ops.dropout import DropoutPattern, dropout, plain_dropout
from tests.ops.onednn import force_onednn

LAYOUTS = {
    "all": SequenceLayout([7, 1, 0, 33]),
    "some": SequenceLayout([7, 4, 33], [2, 0, 5]),
    "blocks": SequenceLayout([401, 3]),
}


def problem(layout, spread=1):
    torch.manual_seed(0)
    return [spread * torch.randn(sum(counts), 3, 8) for counts in (layout.queries, layout.keys, layout.keys)]


def result_and_gradients(function, inputs, *arguments, **options):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    torch.manual_seed(1)
    output = function(*inputs, *arguments, **options)
    return output, *torch.autograd.grad(output, inputs, torch.randn(output.shape).to(output.dtype))


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    yield lambda: torch.set_num_threads(3)
    torch.set_num_threads(before)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("rate", "spread"), [(0, 1), (0.02, 1), (0.5, 1), (0.1, 6)])
def test_attention_equals_the_reference(layout, rate, spread):
    inputs, options = problem(layout, spread), {"dropout": rate, "scale": 0.4}
    actual = result_and_gradients(bidirectional_attention, inputs, layout, **options)
    expected = result_and_gradients(plain_bidirectional_attention, [t.double() for t in inputs], layout, **options)
    for ours, reference in zip(actual, expected, strict=True):
        assert (ours - reference).norm() / reference.norm() < 1e-6 * spread**2


@pytest.mark.parametrize(("head_size", "value_size"), [(16, 16), (64, 64), (21, 37)])
def test_lengths_and_head_sizes_around_the_kernels_tiles(head_size, value_size):
    layout = SequenceLayout([5, 6, 16, 17, 47, 48, 96, 97, 193])
    torch.manual_seed(0)
    inputs = [torch.randn(2, sum(layout.keys), size).transpose(0, 1) for size in (head_size, head_size, value_size)]
    actual = result_and_gradients(bidirectional_attention, inputs, layout, dropout=0.1)
    expected = result_and_gradients(plain_bidirectional_attention, [t.double() for t in inputs], layout, dropout=0.1)
    for ours, reference in zip(actual, expected, strict=True):
        assert (ours - reference).norm() / reference.norm() < 1e-6


def test_threads_change_nothing(three_threads):
    def run():
        attended = result_and_gradients(bidirectional_attention, problem(layout), layout, dropout=0.1)
        return *attended, *result_and_gradients(dropout, [torch.ones(1001, 400)], 0.1)

    layout = LAYOUTS["blocks"]
    alone = run()
    three_threads()
    torch.testing.assert_close(run(), alone, atol=2e-6, rtol=0)


def test_no_score_is_stored():
    layout, sizes = SequenceLayout([300]), []
    inputs = [tensor.requires_grad_() for tensor in problem(layout)]
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
        bidirectional_attention(*inputs, layout, dropout=0.1)
    assert max(sizes) == inputs[0].numel()


def test_without_queries_every_input_still_gets_a_gradient():
    layout = SequenceLayout([4, 2], [0, 0])
    output, _, *gradients = result_and_gradients(bidirectional_attention, problem(layout), layout, dropout=0.1)
    assert output.shape == (0, 3, 8)
    assert all(gradient.shape == (6, 3, 8) and not gradient.any() for gradient in gradients)


def test_a_score_that_is_not_a_number_shows():
    query, key, value = problem(layout := LAYOUTS["all"])
    key[0, 0, 0] = torch.nan
    assert bidirectional_attention(query, key, value, layout, dropout=0.1)[:7, 0].isnan().all()


@pytest.mark.parametrize(("width", "has_bias"), [(5, True), (40, False)])
def test_a_faster_linear_layer_equals_the_plain_one(width, has_bias, monkeypatch):
    def faster(values, weight, bias=None):
        with faster_matmuls(layer):
            return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, values)

    layer = torch.nn.Linear(17, width)
    matmuls = force_onednn(monkeypatch)
    inputs = [torch.randn(2, 33, 17), torch.randn(width, 17), torch.randn(width)][: 2 + has_bias]
    torch.testing.assert_close(*(result_and_gradients(each, inputs) for each in (faster, torch.nn.functional.linear)))
    assert matmuls.call_count == 3
    with torch.autocast("cpu"):
        assert faster(*inputs).dtype == torch.bfloat16
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    faster(*inputs)
    assert matmuls.call_count == 3


@pytest.mark.parametrize("shape", [(1, 37, 19), (1, 0, 8)])
def test_dropout_equals_the_reference(shape):
    values = [torch.randn(shape)]
    torch.testing.assert_close(*(result_and_gradients(each, values, 0.3) for each in (dropout, plain_dropout)))


@pytest.mark.parametrize("rate", [0.02, 0.1, 0.5])
def test_drops_look_independent(rate):
    torch.manual_seed(0)
    size = 1000
    scores = ((~DropoutPattern.draw(size, size, rate).kept()).float() - rate) / (rate * (1 - rate)) ** 0.5
    assert scores.mean().abs() < 4 / size
    for lines in scores, scores.T:
        assert lines.sum(1).var() / size == pytest.approx(1, abs=0.2)
        products = (lines @ lines.T)[~torch.eye(size, dtype=torch.bool)]  # Large where two lines drop alike.
        assert products.var() / size == pytest.approx(1, abs=0.05)
