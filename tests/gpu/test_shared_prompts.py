"""One pass over a group's prompt, and logits in chunks, on a CUDA device."""

import pytest
import torch

from hf_pretrain.ops.shared_prefix_attention import (
    SharedPrefixLayout,
    plain_shared_prefix_attention,
    shared_prefix_attention,
)
from hf_pretrain.trainers.rl.rollouts import RolloutBatch
from tests.gpu.observer import observe
from tests.ops.test_shared_prefix_attention import DOCUMENTS
from tests.trainers.decoders import decoder
from tests.trainers.rl.test_passes import (
    DISTRIBUTION,
    few_logits,  # noqa: F401
    plain_logprobs,
    probed,
    rollouts_for,
    with_gradient,
)

SLOPES = torch.tensor([0.5, 0.25, 0.1, 0.01])
ONLY_ON_A_CARD = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="its kernels take long to interpret")


@pytest.mark.parametrize(
    ("dtype", "window", "alibi"),
    [(torch.bfloat16, None, False), (torch.half, 5, False), (torch.half, None, True), (torch.float, 5, True)],
)
def test_attention_equals_the_plain_one(dtype, window, alibi):
    states = [torch.randn(91, heads, 16).to(dtype) for heads in (4, 2, 2)]
    upstream = torch.randn(91, 4, 16).to(dtype)

    def results(attend, device, dtype):
        inputs = [each.to(device, dtype).requires_grad_() for each in states]
        layout, slopes = SharedPrefixLayout(*DOCUMENTS, device), SLOPES.to(device) if alibi else None
        output = attend(*inputs, layout, window=window, alibi_slopes=slopes)
        return [output, *torch.autograd.grad(output, inputs, upstream.to(device, dtype))]

    with observe() as seen:
        on_device = results(shared_prefix_attention, "cuda", dtype)
    assert seen.kernels["flash_forward"] == (dtype != torch.float)
    for actual, exact in zip(on_device, results(plain_shared_prefix_attention, "cpu", torch.double), strict=True):
        assert (actual.cpu().double() - exact).norm() < {torch.bfloat16: 1e-2}.get(dtype, 2e-3) * exact.norm()


@pytest.mark.parametrize(
    ("name", "chunked"), [("llama", False), ("llama", True), pytest.param("rwkv7", False, marks=ONLY_ON_A_CARD)]
)
def test_a_pass_gives_the_cpus_gradient_and_never_waits(name, chunked, request):
    if chunked:
        request.getfixturevalue("few_logits")
    model, rollouts = decoder(name, noise=0.1), rollouts_for()
    expected = with_gradient(model, plain_logprobs(model, rollouts))
    batch = RolloutBatch.of(rollouts, torch.device("cuda"))
    with torch.autocast("cuda", torch.half):
        policy = probed(model.to("cuda"), needs_reference=False)
    with observe() as seen, torch.autocast("cuda", torch.half):
        logprobs, _ = policy.logprobs_and_values(model, batch, DISTRIBUTION)
    assert policy.shares_prompts
    assert not seen.reads
    assert not seen.uploads
    assert seen.kernels["flash_forward"] == (2 if name == "llama" else 0)
    for actual, plain in zip(with_gradient(model, logprobs), expected, strict=True):
        assert (actual - plain).norm() < 0.02 * plain.norm()
