"""Per-document attention on a CUDA device: one kernel call, with the reference's output and gradients."""

import pytest
import torch

from hf_pretrain.ops import DocumentLayout, document_attention
from hf_pretrain.ops.devices import host_copy, upload
from hf_pretrain.ops.document_attention import plain_document_attention
from tests.gpu.observer import observe

LENGTHS, ROW = [300, 1, 19, 7, 313], 320
SLOPES = torch.tensor([0.84, 0.3, 0.06, 0.004])
TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-4}
CASES = {
    "plain": {},
    "scale": {"scale": 0.3},
    "alibi": {"alibi_slopes": SLOPES},
    "window": {"window": 16},
    "alibi-window": {"alibi_slopes": SLOPES, "window": 16},
}


def states(dtype, lengths=LENGTHS, size=16, value_size=16):
    torch.manual_seed(0)
    shapes = (4, size), (2, size), (2, value_size)
    return [torch.randn(sum(lengths), *shape).to(dtype) for shape in shapes]


def results(attend, inputs, layout, **options):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    output = attend(*inputs, layout, **options)
    weights = torch.arange(output.numel(), device=output.device).view_as(output).sin()
    return output, *torch.autograd.grad((output * weights).sum(), inputs)


def assert_equals_the_reference(inputs, layout, **options):
    expected = results(
        plain_document_attention, [x.double() for x in inputs], DocumentLayout(layout.lengths), **options
    )
    options = {name: value.cuda() if torch.is_tensor(value) else value for name, value in options.items()}
    on_device = [tensor.cuda() for tensor in inputs]
    with observe() as seen:
        actual = results(document_attention, on_device, layout, **options)
    for ours, exact in zip(actual, expected, strict=True):
        assert (ours.cpu() - exact).norm() < TOLERANCES[inputs[0].dtype] * exact.norm()
    assert not seen.waits
    return seen


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_one_call_equals_the_reference(dtype, options, caplog):
    seen = assert_equals_the_reference(states(dtype), DocumentLayout(LENGTHS, "cuda", ROW), **options)
    assert seen.attention_calls == 1
    assert seen.kernels["flash_forward"] == seen.kernels["flash_backward"] == (dtype != torch.float32)
    assert ("needs bf16 or fp16" in caplog.text) == (dtype == torch.float32)


@pytest.mark.parametrize(("size", "value_size"), [(12, 12), (24, 16)])
def test_heads_of_any_size_reach_the_kernel(size, value_size):
    inputs = states(torch.bfloat16, size=size, value_size=value_size)
    assert assert_equals_the_reference(inputs, DocumentLayout(LENGTHS, "cuda")).kernels["flash_forward"] == 1


def test_whole_rows_of_one_shape_may_take_cudnn():
    layout = DocumentLayout([40, 40], "cuda", 40, whole_rows=True)
    seen = assert_equals_the_reference(states(torch.bfloat16, [40, 40]), layout)
    assert seen.kernels["sdpa"] == len(seen.cudnn_shapes) == 1


def test_without_rows_or_the_kernel_cudnn_meets_no_shape(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: False)
    seen = assert_equals_the_reference(states(torch.bfloat16), DocumentLayout(LENGTHS, "cuda"), window=16)
    assert seen.kernels["sdpa"] == len(LENGTHS)
    assert not seen.cudnn_shapes
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_the_backward_pass_drops_what_the_forward_pass_dropped():
    """The output is linear in the values, so their gradient gives it back only under the same dropout."""
    query, key, value = (tensor.cuda() for tensor in states(torch.float16))
    layout, value = DocumentLayout(LENGTHS, "cuda"), value.requires_grad_()
    output = document_attention(query, key, value, layout, dropout=0.5)
    (gradient,) = torch.autograd.grad(output, value, output.detach())
    energy = output.float().square().sum().item()
    assert (gradient.float() * value.float()).sum().item() == pytest.approx(energy, rel=1e-2)
    assert energy > 1.2 * document_attention(query, key, value, layout).float().square().sum().item()


def test_an_uploaded_tensor_is_read_from_the_host_until_it_changes():
    with observe() as seen:
        uploaded = upload(torch.arange(3), "cuda")
        assert host_copy(uploaded).tolist() == [0, 1, 2]
    assert not seen.waits
    uploaded[1:].add_(1)
    assert host_copy(uploaded).tolist() == [0, 2, 3]
