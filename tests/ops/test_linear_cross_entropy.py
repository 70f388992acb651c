import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from hf_pretrain.ops import chunked_cross_entropy, linear_cross_entropy, tiled_cross_entropy
from hf_pretrain.ops.linear_cross_entropy import plain_linear_cross_entropy, summed_cross_entropy
from tests.ops.onednn import force_onednn

OPTIONS = [
    {},
    {"label_smoothing": 0.1},
    {"z_loss_weight": 0.05},
    {"z_loss_weight": 0.05, "report_z_loss": False, "label_smoothing": 0.3},
    {"logit_scale": 0.25},
    {"logit_scale": 1.5, "logit_cap": 4.0, "z_loss_weight": 0.05, "label_smoothing": 0.1},
]


@pytest.fixture
def tiles(monkeypatch):
    matmuls = force_onednn(monkeypatch)
    monkeypatch.setattr(tiled_cross_entropy, "_MAX_TILE_WIDTH", 10)
    monkeypatch.setattr(chunked_cross_entropy, "_ELEMENTS_PER_BLOCK", 100)
    yield
    assert matmuls.called


def problem(vocab=37, dtype=torch.float64, size=1.0):
    torch.manual_seed(0)
    hidden, weight, bias = (size * torch.randn(shape, dtype=dtype) for shape in [(3, 11, 8), (vocab, 8), (vocab,)])
    targets = torch.randint(vocab, (3, 11)).masked_fill(torch.rand(3, 11) < 0.3, -100)
    return hidden.requires_grad_(), weight.requires_grad_(), targets, bias.requires_grad_()


def results(function, inputs, scale=0.7, **options):
    loss = function(*inputs, **options)
    return loss, *torch.autograd.grad(scale * loss, [x for x in inputs if x is not None and x.requires_grad])


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("chunk_size", [1, 7, None])
@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("options", OPTIONS)
def test_equals_the_reference(chunk_size, with_bias, options):
    inputs = problem()[: 3 + with_bias]
    torch.testing.assert_close(
        results(linear_cross_entropy, inputs, chunk_size=chunk_size, **options),
        results(plain_linear_cross_entropy, inputs, **options),
    )


@pytest.mark.parametrize("vocab", [37, 48])  # With rows that need padding, and rows that are aligned already.
def test_blocks_of_a_chunk_equal_the_reference(vocab, monkeypatch):
    monkeypatch.setattr(chunked_cross_entropy, "_CPU_LOGITS_PER_STEP", 3 * vocab)
    torch.testing.assert_close(
        results(linear_cross_entropy, problem(vocab), chunk_size=14, **OPTIONS[5]),
        results(plain_linear_cross_entropy, problem(vocab), **OPTIONS[5]),
    )


def with_added_logits(function, ids):
    """`function` with the values of a sparse term as a fifth input. Ids repeat within a position."""
    return lambda *inputs, **options: function(*inputs[:4], added_logits=(ids, inputs[4]), **options)


@pytest.mark.parametrize("options", [OPTIONS[0], OPTIONS[3], OPTIONS[5]])
def test_added_logits_equal_a_dense_term(options):
    def dense(hidden, weight, targets, bias, values, logit_scale=1.0, logit_cap=None, **options):
        term = (values[..., None] * torch.nn.functional.one_hot(ids, len(weight))).sum(2)
        logits = logit_scale * (hidden @ weight.T + bias + term)
        return summed_cross_entropy(
            logit_cap * (logits / logit_cap).tanh() if logit_cap else logits, targets, **options
        )

    inputs, ids = (*problem(), 3 * torch.randn(3, 11, 9).double().requires_grad_()), torch.randint(6, (3, 11, 9))
    expected = results(dense, inputs, **options)
    fused, plain = (with_added_logits(each, ids) for each in (linear_cross_entropy, plain_linear_cross_entropy))
    torch.testing.assert_close(results(fused, inputs, chunk_size=7, **options), expected)
    torch.testing.assert_close(results(plain, inputs, **options), expected)


@pytest.mark.parametrize(
    "options",
    [{"logit_cap": 0.0}, {"bias": torch.zeros(1)}, {"added_logits": (torch.zeros(3, 11, 2), torch.zeros(3, 11, 3))}],
)
def test_impossible_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        linear_cross_entropy(*problem()[:3], **options)


@pytest.mark.parametrize("frozen", [0, 1, 3])
def test_any_input_may_be_frozen(frozen):
    inputs = problem()
    inputs[frozen].requires_grad_(False)
    torch.testing.assert_close(results(linear_cross_entropy, inputs), results(plain_linear_cross_entropy, inputs))


def test_a_target_too_unlikely_for_fp32_has_its_finite_loss():
    inputs = problem(dtype=torch.float32, size=30)
    torch.testing.assert_close(linear_cross_entropy(*inputs), plain_linear_cross_entropy(*inputs))


def test_no_labels_give_zeros():
    hidden, weight, targets, bias = problem()
    assert not any(x.any() for x in results(linear_cross_entropy, (hidden, weight, targets.fill_(-100), bias)))


def test_backward_may_run_twice():
    hidden, *rest = problem()
    loss = 3 * linear_cross_entropy(hidden, *rest)
    (first,) = torch.autograd.grad(loss, hidden, retain_graph=True)
    assert torch.equal(first, torch.autograd.grad(loss, hidden)[0])


@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_close_to_exact_as_the_reference(dtype, autocast):
    inputs = problem(dtype=torch.float32 if autocast else dtype)
    exact = results(plain_linear_cross_entropy, [x.double() if x.is_floating_point() else x for x in inputs])
    with torch.autocast("cpu", dtype, enabled=autocast):
        fast, plain = results(linear_cross_entropy, inputs, chunk_size=5), results(plain_linear_cross_entropy, inputs)
    for ours, theirs, truth in zip(fast, plain, exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert relative_error(ours, truth) <= 1.5 * relative_error(theirs, truth) + 1e-6


def test_the_loss_scale_saves_small_probabilities_in_fp16():
    inputs = hidden, weight, targets, bias = problem(dtype=torch.float32, size=0.1)
    targets.masked_fill_(targets == 0, 1)
    bias.data[0] = -15  # A probability near 1e-8, which is 0 in fp16.
    exact = results(plain_linear_cross_entropy, inputs, scale=2**12)[2][0]
    with torch.autocast("cpu", torch.float16):
        loss = linear_cross_entropy(hidden, weight, targets, bias)
    (2**12 * loss).backward()
    assert relative_error(weight.grad[0], exact) < 0.01


@pytest.mark.parametrize(("training", "matmuls"), [(False, 1), (True, 2)])
def test_only_the_needed_products_are_taken_and_only_at_labels(training, matmuls):
    hidden, weight, targets, _ = problem()
    with torch.set_grad_enabled(training), FlopCounterMode(display=False) as counter:
        linear_cross_entropy(hidden, weight.detach(), targets)
    assert counter.get_total_flops() == matmuls * 2 * (targets != -100).sum() * weight.numel()


def test_targets_of_another_shape_are_refused():
    hidden, weight, targets, _ = problem()
    with pytest.raises(ValueError, match=r"shape \(3, 11\)"):
        linear_cross_entropy(hidden, weight, targets[:, 1:])


def assert_near_exact(inputs, chunk_size=None, **options):
    exact = [x.double() if x.is_floating_point() else x for x in inputs]
    fast = results(linear_cross_entropy, inputs, chunk_size=chunk_size, **options)
    for ours, truth in zip(fast, results(plain_linear_cross_entropy, exact, **options), strict=True):
        assert relative_error(ours, truth) < 2e-6


@pytest.mark.parametrize(("vocab", "chunk_size"), [(37, 1), (37, 7), (30, None), (4, None)])
@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("options", OPTIONS)
def test_tiles_equal_the_reference(vocab, chunk_size, with_bias, options, tiles):
    assert_near_exact(problem(vocab, torch.float32)[: 3 + with_bias], chunk_size, **options)


@pytest.mark.parametrize("frozen", [0, 1, 3])
def test_tiles_with_a_frozen_input_and_huge_logits(frozen, tiles):
    inputs = problem(dtype=torch.float32, size=30)
    inputs[frozen].requires_grad_(False)
    assert_near_exact(inputs)


def test_a_whole_tile_may_be_ruled_out(tiles):
    inputs = _, _, targets, bias = problem(dtype=torch.float32)
    targets.clamp_(max=19)
    bias.data[20:] = -torch.inf
    assert_near_exact(inputs)
