"""CausalLMTrainer with each kind of decoder preset, on a CUDA device."""

import time
from unittest.mock import Mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch._dynamo.backends.common import aot_autograd
from transformers import TrainerCallback
from transformers.models.llama import modeling_llama

from hf_pretrain import CausalLMTrainer
from tests.gpu.training import NEGLIGIBLE_DROPOUT, SWEEP, assert_resume_is_exact, assert_update_matches_cpu, train
from tests.sweeps import covering
from tests.trainers.decoders import decoder, documents

LAYERS = 2
DOCUMENTS = documents([9, 2, 13, 5, 1, 7, 3, 24, 11, 4, 17, 6, 8, 20, 10, 12] * 3)
# The model, changes to its config, and changes to the arguments.
KINDS = {
    "grouped-heads": ("llama", {}, {}),
    "dropout": ("open-llama", {"attention_dropout_prob": 0.1, "hidden_dropout_prob": 0.1}, {}),
    "alibi": ("baichuan-13b", {}, {}),
    "norm-head": ("baichuan2-7b", {}, {}),
    "window": ("mistral", {}, {}),
    "lora": ("llama", {}, {}),
    "checkpointing": ("open-llama", {"attention_dropout_prob": 0.1}, {"activation_checkpointing": True}),
}


def builder(kind, drops=True, **options):
    """A function from arguments to a trainer. Without `drops`, dropout takes its path and drops nothing."""
    name, changes, _ = KINDS.get(kind, (kind, {}, {}))
    changes = {key: value if drops else NEGLIGIBLE_DROPOUT for key, value in changes.items()}

    def build(args):
        model = decoder(name, noise=0.1, hidden_size=32, **changes)
        if kind == "lora":
            model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"], r=2, init_lora_weights=False))
        return CausalLMTrainer(model, args, train_dataset=DOCUMENTS, max_length=24, **options)

    return build


def assert_on_the_fast_kernels(step, passes=1):
    assert step.kernels["flash_forward"] == step.attention_calls == passes * LAYERS
    assert step.kernels["flash_backward"] == LAYERS
    assert not step.uploads


@pytest.mark.parametrize(("kind", "precision"), covering(KINDS, ["bf16", "fp16"], sweep=SWEEP))
def test_the_update_is_the_cpus_from_one_attention_call_a_layer(kind, precision, tmp_path, caplog):
    settings = KINDS[kind][2] | {precision: True, "max_steps": 2}
    step = assert_update_matches_cpu(builder(kind, drops=False), tmp_path, **settings).steps[-1]
    assert_on_the_fast_kernels(step, passes=1 + (kind == "checkpointing"))
    assert step.reads.total() <= 4, step.reads
    assert not [message for message in caplog.messages if "Attention" in message or "full logits" in message]


@pytest.mark.parametrize(("kind", "precision"), covering(KINDS, ["fp16", "bf16"], sweep=SWEEP))
def test_a_resume_is_exact(kind, precision, tmp_path):
    assert_resume_is_exact(builder(kind), tmp_path, stop=1, **KINDS[kind][2], **{precision: True})


@pytest.mark.parametrize("kind", ["dropout", "alibi"])
def test_fp32_takes_one_call_of_one_shape(kind, tmp_path):
    steps = assert_update_matches_cpu(builder(kind, drops=False), tmp_path, max_steps=3).steps[1:]
    assert [step.attention_calls for step in steps] == [LAYERS] * 2
    assert len((steps[0] + steps[1]).sdpa) == 1


@pytest.mark.parametrize(("filters", "reads"), [(True, 9), (False, 1)])
def test_accumulation_adds_no_wait_of_ours(filters, reads, tmp_path):
    settings = {"max_steps": 2, "gradient_accumulation_steps": 4, "logging_nan_inf_filter": filters}
    step = train(builder("llama"), tmp_path, bf16=True, max_grad_norm=1, **settings).steps[-1]
    assert step.waits.total() == reads, step.waits


def pad(examples):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(example["input_ids"]) for example in examples], True, 0, "left")
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}


@pytest.mark.parametrize(("name", "options"), [("roberta", {}), ("stablelm", {"data_collator": pad})])
def test_shapes_that_change_are_kept_from_cudnn(name, options, tmp_path):
    settings = {"max_steps": 2, "activation_checkpointing": True}
    first, second = assert_update_matches_cpu(builder(name, **options), tmp_path, bf16=True, **settings).steps
    assert second.kernels["sdpa"] > 0
    assert not (first + second).cudnn_shapes


def test_rows_that_are_not_split_into_documents_take_causal_sdpa(tmp_path):
    build = builder("llama", isolate_documents=False)
    step = assert_update_matches_cpu(build, tmp_path, bf16=True, max_steps=2).steps[-1]
    assert step.kernels["sdpa"] == step.attention_calls == LAYERS
    assert len(step.cudnn_shapes) == 1


@pytest.mark.parametrize("kind", ["alibi", "lora", "checkpointing"])
def test_compiled_blocks_share_one_graph_for_all_documents(kind, tmp_path, caplog):
    settings = KINDS[kind][2] | {"bf16": True, "torch_compile": True, "max_steps": 4}
    first, *later = assert_update_matches_cpu(builder(kind, drops=False), tmp_path, **settings).steps
    # Under LoRA, the first block's input needs no gradient.
    assert first.graphs.total() == 1 + (kind == "lora")
    assert not first.graph_breaks
    for step in later:
        assert not (step.graphs or step.graph_breaks or step.recompiles)
        assert_on_the_fast_kernels(step, passes=1 + (kind == "checkpointing"))
    assert "torch_compile" not in caplog.text


def test_a_router_loss_comes_out_of_compiled_blocks_whole(tmp_path):
    def build(args):
        model = decoder("mixtral", noise=0.1, hidden_size=32, output_router_logits=True, router_aux_loss_coef=1.0)
        return CausalLMTrainer(model, args, train_dataset=DOCUMENTS, max_length=24)

    settings = {"bf16": True, "activation_checkpointing": True, "max_steps": 2}
    expected = train(build, tmp_path, **settings).update
    compiled = train(build, tmp_path, torch_compile=True, **settings)
    seen = compiled.steps[0] + compiled.steps[1]
    assert (seen.graphs.total(), dict(seen.graph_breaks)) == (1, {})
    for name in filter(lambda name: name.endswith("gate.weight"), expected):
        assert (compiled.update[name] - expected[name]).norm() < 0.2 * expected[name].norm()


def test_compiled_checkpointing_repeats_its_dropout(tmp_path):
    settings = {"bf16": True, "torch_compile": True}
    kept = train(builder("dropout"), tmp_path, **settings).update
    recomputed = train(builder("dropout"), tmp_path, activation_checkpointing=True, **settings).update
    for name, update in kept.items():
        assert (recomputed[name] - update).norm() < 1e-2 * update.norm()


@pytest.mark.parametrize("stage", ["fw_compiler", "bw_compiler"])
def test_a_compiler_that_fails_gives_a_notice_and_an_uncompiled_run(stage, tmp_path, caplog, monkeypatch):
    compilers = {"fw_compiler": lambda graph, inputs: graph, stage: Mock(side_effect=OSError("no C compiler"))}
    backend, compile = aot_autograd(**compilers), torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=backend))
    settings = {"bf16": True, "torch_compile": True, "activation_checkpointing": True, "max_steps": 2}
    assert_update_matches_cpu(builder("llama"), tmp_path, **settings)
    assert caplog.text.count("goes on uncompiled: OSError: no C compiler") == 1


@pytest.mark.parametrize(
    ("kind", "rotates"), [("llama", True), ("dropout", True), ("norm-head", True), ("alibi", False)]
)
def test_ligers_layers_run_beside_our_attention_and_loss(kind, rotates, tmp_path, caplog, monkeypatch):
    for name in ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP"):  # Liger replaces these for good, for a Llama.
        monkeypatch.setattr(modeling_llama, name, getattr(modeling_llama, name))
    settings = {"bf16": True, "use_liger_kernel": True, "max_steps": 2, "per_device_train_batch_size": 1}
    step = assert_update_matches_cpu(builder(kind, drops=False), tmp_path, **settings).steps[-1]
    assert_on_the_fast_kernels(step)

    def launches(word):
        return sum(count for name, count in step.kernels.items() if word in name)

    assert launches("rms_norm") == 2 * (2 * LAYERS + 1)
    assert launches("swiglu") == 2 * LAYERS
    assert launches("rope") == 2 * LAYERS * rotates
    assert "full logits" not in caplog.text


def test_liger_says_when_it_has_no_kernels_for_a_model(tmp_path, caplog):
    train(builder("phi"), tmp_path, bf16=True, use_liger_kernel=True)
    assert "Liger has no kernels for phi" in caplog.text


def test_a_broken_kernel_is_an_error_and_not_a_slower_run(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "hf_pretrain.ops.varlen_attention._gradients", Mock(side_effect=RuntimeError("no kernel image"))
    )
    with pytest.raises(RuntimeError, match="no kernel image"):
        train(builder("llama"), tmp_path, bf16=True)


def test_throughput_includes_what_the_device_still_has_to_do(tmp_path, monkeypatch):
    """On a clock that only the device's queue moves, where each optimizer step queues two seconds."""
    clock = {"now": 0.0, "queued": 0.0}

    class SlowOptimizer(TrainerCallback):
        def on_optimizer_step(self, *args, **kwargs):
            clock["queued"] += 2

    monkeypatch.setattr(time, "perf_counter", lambda: clock["now"])
    monkeypatch.setattr(
        torch.cuda, "synchronize", lambda *_: clock.update(now=clock["now"] + clock["queued"], queued=0)
    )
    build = builder("llama", callbacks=[SlowOptimizer()])
    entry = train(build, tmp_path, bf16=True, logging_strategy="steps", logging_steps=1).trainer.state.log_history[0]
    assert entry["tokens_per_second"] == entry["num_input_tokens_seen"] / 2
