"""`linear_cross_entropy` on the device, through its Triton kernel and without it."""

import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hf_pretrain import CausalLMTrainer
from hf_pretrain.ops import cross_entropy_triton, devices, linear_cross_entropy, triton_common
from hf_pretrain.ops.devices import upload
from hf_pretrain.ops.linear_cross_entropy import plain_linear_cross_entropy
from tests.gpu.observer import observe
from tests.gpu.training import COMPILE_BACKEND, assert_update_matches_cpu
from tests.ops.test_linear_cross_entropy import OPTIONS, problem, relative_error, results, with_added_logits
from tests.trainers.decoders import decoder, documents

EVERYTHING = OPTIONS[-1]


def on_device(inputs):
    return [x.detach().cuda().requires_grad_(x.requires_grad) for x in inputs]


def exact_results(function, inputs, **options):
    return results(function, [x.double() if x.is_floating_point() else x for x in inputs], **options)


def errors(actual, expected):
    return [relative_error(ours.cpu(), truth) for ours, truth in zip(actual, expected, strict=True)]


def assert_near_exact(inputs, chunk_size=None, **options):
    moved = on_device(inputs)
    with observe() as seen:
        actual = results(linear_cross_entropy, moved, chunk_size=chunk_size, **options)
    assert all(error < 5e-6 for error in errors(actual, exact_results(plain_linear_cross_entropy, inputs, **options)))
    assert not seen.waits
    return seen


@pytest.fixture
def untried_triton():
    devices._triton_fallback_reason.cache_clear()
    yield
    devices._triton_fallback_reason.cache_clear()


@pytest.mark.parametrize("options", [*OPTIONS, {"logit_cap": 1e4}], ids=str)
def test_equals_the_reference_in_one_launch_a_chunk(options):
    seen = assert_near_exact(problem(dtype=torch.float32), chunk_size=20, **options)
    assert seen.kernels["cross_entropy_rows"] == 2


@pytest.mark.parametrize("vocab", [2, 16, 2048, 4097, 9001])
def test_rows_of_any_length(vocab):
    hidden, weight, targets, bias = problem(vocab, torch.float32)
    targets[0, :2] = torch.tensor([0, vocab - 1])
    assert_near_exact((hidden[0, :5], weight, targets[0, :5], bias), **EVERYTHING)


def test_huge_logits_and_a_whole_tile_ruled_out():
    hidden, weight, targets, bias = problem(5000, torch.float32, size=30)
    bias.data[:4200] = -torch.inf
    assert_near_exact((hidden[0, :3], weight, targets[0, :3].clamp(min=4200), bias))


def test_the_first_of_equal_peaks_takes_the_z_loss():
    hidden, weight, targets, bias = problem(5000, torch.float32)
    weight.data[[7, 9, 4500]], bias.data[[7, 9, 4500]] = 0, 40
    assert_near_exact((hidden[0, :3], weight, targets[0, :3].clamp(min=0), bias), z_loss_weight=0.05)


@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
def test_half_precision_with_added_logits_is_as_close_to_exact_as_the_reference(dtype, autocast, options):
    inputs = problem(dtype=torch.float32 if autocast else dtype)
    inputs, ids = (*inputs, torch.randn(3, 11, 9).to(inputs[0]).requires_grad_()), torch.randint(6, (3, 11, 9))
    exact = exact_results(with_added_logits(plain_linear_cross_entropy, ids), inputs, **options)
    functions = [with_added_logits(each, ids.cuda()) for each in (linear_cross_entropy, plain_linear_cross_entropy)]
    with torch.autocast("cuda", dtype, enabled=autocast):
        fused = results(functions[0], on_device(inputs), chunk_size=20, **options)
        plain = results(functions[1], on_device(inputs), **options)
    assert [x.dtype for x in fused] == [x.dtype for x in plain]
    ours, theirs = errors(fused, exact), errors(plain, exact)
    assert all(error <= 1.5 * bound + 1e-6 for error, bound in zip(ours[:4], theirs[:4], strict=True))
    # The added values take their gradient from the logits' 16-bit one, which is one more rounding.
    assert ours[4] <= theirs[4] + torch.finfo(dtype).eps / 2


def test_fp16_keeps_small_probabilities_and_steep_gradients():
    inputs = _, _, targets, bias = problem(dtype=torch.float32, size=0.1)
    targets.masked_fill_(targets == 0, 1)
    bias.data[0] = -15  # A probability near 1e-8, which is 0 in fp16.
    with torch.autocast("cuda", torch.float16):
        actual = results(linear_cross_entropy, on_device(inputs))
    assert relative_error(actual[2][0].cpu(), results(plain_linear_cross_entropy, inputs)[2][0]) < 0.01

    bias.data[0] = 60_000
    with torch.autocast("cuda", torch.float16):
        actual = results(linear_cross_entropy, on_device(inputs), z_loss_weight=0.05)
    assert max(errors(actual, results(plain_linear_cross_entropy, inputs, z_loss_weight=0.05))) < 0.01


class Operations(TorchDispatchMode):
    """Notes the name and the result of each operation that writes a tensor."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        name = op.overloadpacket.__name__
        if op.namespace == "aten" and not op.is_view and "empty" not in name and getattr(result, "is_cuda", False):
            self.seen.append((name, tuple(result.shape)))
        return result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_chunk_takes_three_matmuls_and_no_other_pass_over_logits_or_weight(dtype):
    inputs = on_device(problem(dtype=torch.float32)[:3])
    with Operations() as operations, torch.autocast("cuda", dtype):
        results(linear_cross_entropy, inputs, chunk_size=11)
    assert sum(name in ("mm", "addmm") for name, _ in operations.seen) == 9
    assert [name for name, shape in operations.seen if shape == (11, 37)] == ["mm"] * 3
    assert [name for name, shape in operations.seen if shape == (37, 8)] == ["_to_copy", "mm", "addmm", "addmm", "mul"]


def test_ignored_rows_are_skipped_where_the_host_knows_them():
    hidden, weight, targets, bias = inputs = problem(dtype=torch.float32)
    hidden, weight, bias = on_device([hidden, weight, bias])
    uploaded = hidden, weight, upload(targets, "cuda"), bias
    with observe() as seen:
        actual = results(linear_cross_entropy, uploaded, chunk_size=int((targets != -100).sum()))
    assert max(errors(actual, exact_results(plain_linear_cross_entropy, inputs))) < 5e-6
    assert seen.kernels["cross_entropy_rows"] == 1
    assert not seen.waits


@pytest.mark.parametrize("move", [upload, torch.Tensor.to])
def test_no_labels_give_zeros(move):
    hidden, weight, _, bias = on_device(problem(dtype=torch.float32))
    targets = move(torch.full((3, 11), -100), "cuda")
    assert not any(x.any() for x in results(linear_cross_entropy, (hidden, weight, targets, bias), **EVERYTHING))


@pytest.mark.parametrize("target", [37, -1, 2**32])
def test_a_target_outside_the_vocabulary_gives_nan(target):
    inputs = problem(dtype=torch.float32)
    inputs[2][0, 0] = target
    assert all(x.isnan().any() for x in results(linear_cross_entropy, on_device(inputs)))


def test_a_nan_logit_is_not_lost():
    inputs = problem(dtype=torch.float32)
    inputs[2].clamp_(max=35)
    inputs[3].data[36] = torch.nan
    with torch.no_grad():
        assert linear_cross_entropy(*on_device(inputs)).isnan()
        assert linear_cross_entropy(*on_device(inputs), logit_cap=3.0).isnan()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_compiles_to_one_graph_for_any_labels(dtype):
    compiled = torch.compile(linear_cross_entropy, backend=COMPILE_BACKEND, fullgraph=True)
    hidden, weight, _, bias = on_device(problem(dtype=torch.float32))
    with observe() as seen, torch.autocast("cuda", dtype):
        pairs = []
        for share in (0.0, 0.5):
            targets = upload(torch.randint(37, (3, 11)).masked_fill(torch.rand(3, 11) < share, -100), "cuda")
            inputs = hidden, weight, targets, bias
            pairs.append([results(each, inputs, **EVERYTHING) for each in (compiled, linear_cross_entropy)])
    assert (seen.graphs.total(), seen.waits) == (1, {})
    torch.testing.assert_close(*zip(*pairs, strict=True))


class Broken:
    def __getitem__(self, grid):
        raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize("reason", ["triton is not installed", "Failed to find C compiler"])
def test_plain_pytorch_takes_over_with_a_notice(reason, untried_triton, monkeypatch, caplog):
    if "installed" in reason:
        monkeypatch.setitem(sys.modules, triton_common.__name__, None)
    else:
        monkeypatch.setattr(triton_common, "write_zero", Broken())
    assert not assert_near_exact(problem(dtype=torch.float32), chunk_size=20, **EVERYTHING).kernels
    assert caplog.text.count(reason) == 1


def test_an_error_of_the_kernel_itself_is_raised(monkeypatch):
    monkeypatch.setattr(cross_entropy_triton, "cross_entropy_rows", Broken())
    with pytest.raises(RuntimeError, match="Failed"):
        linear_cross_entropy(*on_device(problem(dtype=torch.float32)))


@pytest.mark.parametrize(
    ("name", "changes"), [("gemma2", {"final_logit_softcapping": 2.0}), ("granite", {}), ("cohere", {})]
)
def test_models_that_cap_or_scale_their_logits_make_the_cpus_update(name, changes, tmp_path, caplog):
    def build(args):
        model = decoder(name, hidden_size=32, head_dim=8, **changes)
        return CausalLMTrainer(model, args, train_dataset=documents([9, 5, 2, 12] * 3), max_length=16)

    trained = assert_update_matches_cpu(build, tmp_path, bf16=True, max_steps=2)
    assert trained.steps[1].kernels["cross_entropy_rows"] == 1
    assert "full logits" not in caplog.text
