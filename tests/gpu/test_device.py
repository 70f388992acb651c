"""What the simulated device must share with a card. On a card, these tests show that it does."""

import copy
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.gpu import simulated
from tests.ops.wkv.definition import relative_error
from tests.trainers.decoders import decoder

only_simulated = pytest.mark.skipif(not simulated.is_active(), reason="a card accepts this, and computes nonsense")


def heads(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True)


def offsets(lengths, dtype=torch.int32):
    return torch.tensor([0, *accumulate(lengths)], dtype=dtype, device="cuda")


def flash(query, key, value, queries, keys, dropout=0.0, causal=False, **options):
    layout = offsets(queries), offsets(keys), max(queries), max(keys)
    return torch.ops.aten._flash_attention_forward(query, key, value, *layout, dropout, causal, False, **options)


def assert_same_attention(attend, attend_on_cpu, inputs):
    exact_inputs = [x.detach().cpu().double().requires_grad_() for x in inputs]
    actual, expected = attend(*inputs), attend_on_cpu(*exact_inputs)
    grad = torch.randn_like(actual)
    results = [actual, *torch.autograd.grad(actual, inputs, grad)]
    exact = [expected, *torch.autograd.grad(expected, exact_inputs, grad.cpu().double())]
    assert max(relative_error(x.cpu().double(), y) for x, y in zip(results, exact, strict=True)) < 1e-2


@pytest.mark.parametrize(
    ("queries", "keys", "causal", "left", "right"),
    [
        ([5, 0, 9, 0], [5, 0, 9, 0], True, None, None),
        ([5, 9], [5, 9], True, 2, 0),
        ([5, 9], [5, 9], False, 1, 3),
        ([2, 4, 3], [6, 2, 0], True, None, None),
        ([2, 4], [6, 3], False, None, None),
    ],
)
def test_flash_attention_is_masked_attention(queries, keys, causal, left, right):
    blocks = []
    for rows, columns in zip(queries, keys, strict=True):
        block, diagonal = torch.ones(rows, columns), columns - rows
        if causal or right is not None:
            block = block.tril(diagonal + (right or 0))
        blocks.append(block if left is None else block.triu(diagonal - left))
    visible = torch.block_diag(*blocks).bool()

    def masked(*inputs):
        inputs = [x.transpose(0, 1) for x in inputs]
        return F.scaled_dot_product_attention(*inputs, visible, scale=0.3, enable_gqa=True).transpose(0, 1)

    options = {"causal": causal, "scale": 0.3, "window_size_left": left, "window_size_right": right}
    inputs = heads(sum(queries), 4, 8), heads(sum(keys), 2, 8), heads(sum(keys), 2, 8)
    assert_same_attention(lambda *inputs: flash(*inputs, queries, keys, **options)[0], masked, inputs)


def test_flash_attention_returns_what_its_meta_function_promises():
    inputs = [heads(6, 2, 8), heads(6, 1, 8), heads(6, 1, 8), offsets([2, 4]), offsets([2, 4])]
    actual, promised = (
        torch.ops.aten._flash_attention_forward(*(x.to(device) for x in inputs), 4, 4, 0.1, True, False)
        for device in ("cuda", "meta")
    )
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in promised]


def test_flash_attention_drops_the_same_weights_in_both_passes():
    # With equal scores and one-hot values, the output is the matrix of weights that were kept.
    zeros = torch.zeros(64, 1, 64, dtype=torch.half, device="cuda")
    value = torch.eye(64, dtype=torch.half, device="cuda")[:, None].requires_grad_()
    first, second = (flash(zeros, zeros, value, [64], [64], dropout=0.25)[0] for _ in range(2))
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.04)
    assert first.max().item() == pytest.approx(1 / 64 / 0.75, rel=1e-2)
    assert not torch.equal(first, second)
    torch.testing.assert_close(torch.autograd.grad(first, value, value)[0][:, 0], first[:, 0].T)


@pytest.mark.parametrize(
    ("query", "key", "dtype"),
    [((4, 2, 8), (4, 2, 8), torch.float32), ((4, 2, 12), (4, 2, 12), torch.half), ((4, 3, 8), (4, 2, 8), torch.half)],
)
def test_flash_attention_checks_its_inputs(query, key, dtype):
    with pytest.raises(RuntimeError, match=r"fp16 and bf16|multiple of 8|must divide"):
        flash(heads(*query, dtype=dtype), heads(*key, dtype=dtype), heads(*key, dtype=dtype), [4], [4])


@only_simulated
def test_flash_attention_refuses_what_a_card_gets_silently_wrong():
    x = heads(4, 2, 8)
    with pytest.raises(RuntimeError, match="alibi_slopes"):
        flash(x, x, x, [4], [4], alibi_slopes=torch.ones(2, device="cuda"))
    with pytest.raises(RuntimeError, match="number of tokens"):
        flash(x, x, x, [3], [3])
    with pytest.raises(RuntimeError, match="longer than max_seqlen"):
        torch.ops.aten._flash_attention_forward(x, x, x, offsets([4]), offsets([4]), 2, 2, 0.0, True, False)


@pytest.mark.parametrize(
    ("backend", "key_heads", "masked"),
    [
        (SDPBackend.CUDNN_ATTENTION, 2, True),
        (SDPBackend.FLASH_ATTENTION, 2, False),
        (SDPBackend.EFFICIENT_ATTENTION, 4, True),
    ],
)
def test_sdpas_kernels_equal_the_cpus(backend, key_heads, masked):
    mask = (torch.rand(2, 1, 16, 16) < 0.5) | torch.eye(16, dtype=torch.bool)

    def attend(*inputs):
        visible = mask.to(inputs[0].device) if masked else None
        with sdpa_kernel(backend if inputs[0].is_cuda else SDPBackend.MATH):
            return F.scaled_dot_product_attention(*inputs, visible, is_causal=not masked, enable_gqa=key_heads != 4)

    assert_same_attention(attend, attend, [heads(2, count, 16, 64) for count in (4, key_heads, key_heads)])


def test_16_bit_matmuls_can_accumulate_in_fp32():
    left, right = heads(4, 8).detach(), heads(8, 16).detach()
    total = torch.mm(left, right, out_dtype=torch.float32)
    torch.addmm(total, left, right, out_dtype=torch.float32, alpha=2, out=total)
    torch.testing.assert_close(total.cpu(), 3 * left.cpu().float() @ right.cpu().float())


def test_devices_cannot_be_mixed():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(2, device="cuda", generator=torch.Generator())
    assert (torch.ones(2, device="cuda") + torch.tensor(1)).tolist() == [2, 2]


def test_the_device_has_generators_of_its_own():
    torch.manual_seed(1)
    cpu_state = torch.get_rng_state()
    first, second = torch.rand(4, device="cuda"), torch.rand(4, device="cuda")
    assert torch.equal(torch.get_rng_state(), cpu_state)
    assert not torch.equal(first, second)
    assert torch.equal(torch.rand(4, device="cuda", generator=torch.Generator("cuda").manual_seed(1)), first)


def test_tensors_can_be_resized_copied_and_stored(tmp_path):
    values = torch.arange(6, out=torch.empty(0, dtype=torch.long, device="cuda"))
    torch.save(values[2:], tmp_path / "values.pt")
    for copied in (copy.deepcopy(values[2:]), torch.load(tmp_path / "values.pt")):
        assert copied.is_cuda and copied.data_ptr() != values[2:].data_ptr()
        assert copied.tolist() == [2, 3, 4, 5]


def test_peak_memory_outlasts_its_tensor():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.empty(2**20, dtype=torch.uint8, device="cuda")
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (before, before + 2**20)


@triton.jit
def scaled_square(source, target, SIZE: tl.constexpr):
    x = tl.load(source + tl.arange(0, SIZE))
    tl.store(target + tl.arange(0, SIZE), tl.where(x > 0, x * x, -x).to(tl.float32) * 1.1)


def test_triton_computes_and_rounds_in_bf16():
    source = heads(64).detach()
    target = torch.empty_like(source)
    scaled_square[(1,)](source, target, 64)
    assert torch.equal(target, (torch.where(source > 0, source * source, -source).float() * 1.1).bfloat16())
    with pytest.raises(ValueError, match="cpu tensor"):
        scaled_square[(1,)](source.cpu(), target, 64)


@pytest.mark.parametrize("name", ["mixtral", "hybrid"])
def test_experts_and_convolutions_give_the_cpus_gradients(name):
    gradients = []
    for device in ("cpu", "cuda"):
        model, ids = decoder(name).to(device), torch.arange(8, device=device)[None]
        model(ids, labels=ids).loss.backward()
        gradients.append(model.get_input_embeddings().weight.grad.cpu())
    assert relative_error(*gradients) < 1e-3
