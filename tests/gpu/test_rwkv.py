"""`CausalLMTrainer` with RWKV-4 on the device."""

import pytest
import torch

from hf_pretrain import CausalLMTrainer
from hf_pretrain.models.token_layout import TokenLayout
from tests.gpu.observer import observe
from tests.gpu.training import COMPILE_BACKEND, assert_resume_is_exact, assert_update_matches_cpu
from tests.trainers.decoders import decoder, documents

# The interpreter takes about a second for each WKV layer, so a model has only one.
MODELS = {
    "plain": {"num_hidden_layers": 1},
    "head_qk": {"num_hidden_layers": 1, "head_qk_dim": 8, "l2_wrap": True, "context_length": 6},
    "ffn_pre": {"num_hidden_layers": 2, "ffn_pre": True},
}


def builder(name):
    def build(args):
        model = decoder("rwkv", **MODELS[name])
        return CausalLMTrainer(model, args, train_dataset=documents([9, 5, 2, 12] * 6), max_length=16)

    return build


@pytest.mark.parametrize(
    ("name", "precision", "checkpointing"),
    [("plain", "bf16", True), ("head_qk", "bf16", False), ("head_qk", "fp16", False), ("ffn_pre", "fp16", False)],
)
def test_a_step_makes_the_cpus_update_on_the_fused_kernels(name, precision, checkpointing, tmp_path, caplog):
    settings = {precision: True, "activation_checkpointing": checkpointing, "max_steps": 2}
    step = assert_update_matches_cpu(builder(name), tmp_path, **settings).steps[1]

    ffn_pre = name == "ffn_pre"
    calls = {"mix": 4 if ffn_pre else 2, "gate": 4 if ffn_pre else 2, "squared_relu": 3 if ffn_pre else 1}
    passes = 1 + checkpointing
    expected = {"cross_entropy_rows": 1} | dict.fromkeys(("summarise", "chain", "replay"), passes + 1)
    for kernel, count in calls.items():
        expected |= {f"{kernel}_forward": passes * count, f"{kernel}_backward": count}
    assert step.kernels == expected
    assert "full logits" not in caplog.text
    assert step.reads.total() <= 4
    assert not [place for place in step.waits if place.startswith(("models/", "ops/", "wkv/", "backward"))]


def test_a_resume_is_exact(tmp_path):
    assert_resume_is_exact(builder("head_qk"), tmp_path, stop=1, fp16=True)


def test_a_block_compiles_to_one_graph_for_any_documents():
    block = decoder("rwkv", num_hidden_layers=1).rwkv.blocks[0].cuda()
    compiled = torch.compile(block.forward, backend=COMPILE_BACKEND, fullgraph=True)
    stream = torch.randn(1, 16, 16).cuda().requires_grad_()
    layouts = [TokenLayout.of(stream, None, torch.arange(16).cuda()[None] % length) for length in (5, 9)]

    def gradients(forward, layout):
        with torch.autocast("cuda", torch.bfloat16):
            loss = forward(stream, layout=layout)[0].square().sum()
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, [stream, *block.parameters()])])

    with observe() as seen:
        actual = [gradients(compiled, layout) for layout in layouts][-1]
    assert (seen.graphs.total(), seen.kernels["replay"], seen.waits) == (1, 4, {})
    expected = gradients(block.forward, layouts[-1])
    assert (actual - expected).norm() < 0.02 * expected.norm()
