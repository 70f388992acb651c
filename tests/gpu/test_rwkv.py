"""`CausalLMTrainer` with RWKV-4 on the device."""

import pytest

from hf_pretrain import CausalLMTrainer
from tests.gpu.training import assert_resume_is_exact, assert_update_matches_cpu
from tests.trainers.decoders import decoder, documents

# The interpreter is slow on WKV, so each model has only one such layer.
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
    [("plain", "bf16", True), ("head_qk", "fp16", False), ("ffn_pre", "fp16", False)],
)
def test_a_step_makes_the_cpus_update_on_the_fused_kernels(name, precision, checkpointing, tmp_path, caplog):
    settings = {precision: True, "activation_checkpointing": checkpointing, "max_steps": 2}
    step = assert_update_matches_cpu(builder(name), tmp_path, **settings).steps[1]

    ffn_pre = name == "ffn_pre"
    calls = {"mix": 4 if ffn_pre else 2, "gate": 4 if ffn_pre else 2, "squared_relu": 3 if ffn_pre else 1}
    passes = 1 + checkpointing
    expected = {"cross_entropy_rows": 1} | dict.fromkeys(("summarize", "chain", "replay"), passes + 1)
    for kernel, count in calls.items():
        expected |= {f"{kernel}_forward": passes * count, f"{kernel}_backward": count}
    assert step.kernels == expected
    assert "full logits" not in caplog.text
    assert step.reads.total() <= 4
    assert not [place for place in step.waits if place.startswith(("models/", "ops/", "wkv/", "backward"))]


def test_a_resume_is_exact(tmp_path):
    assert_resume_is_exact(builder("head_qk"), tmp_path, stop=1, fp16=True)


def test_compiled_blocks_have_no_graph_break_and_take_new_documents(tmp_path, caplog):
    settings = {"bf16": True, "torch_compile": True, "activation_checkpointing": True, "max_steps": 3}
    first, *later = assert_update_matches_cpu(builder("head_qk"), tmp_path, **settings).steps
    assert (first.graphs.total(), first.graph_breaks) == (1, {})
    for step in later:
        assert (step.graphs.total(), step.graph_breaks, step.recompiles) == (0, {}, {})
        assert (step.kernels["replay"], step.kernels["mix_forward"], step.kernels["cross_entropy_rows"]) == (3, 0, 1)
    assert "uncompiled" not in caplog.text
