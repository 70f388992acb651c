import re
from pathlib import Path

import pytest
from transformers import GPT2Config, LlamaConfig, MixtralConfig

from benchmarks.plan import planned_and_measured
from hf_pretrain import BaichuanConfig
from hf_pretrain.cli import main
from hf_pretrain.recipes.pretrain_baichuan import Options
from hf_pretrain.runs import parse_arguments
from hf_pretrain.runs.planning.reading import read_job


@pytest.fixture
def plan(capsys, tmp_path, monkeypatch):
    def run(arguments):
        main(["plan", *arguments.split()])
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


def row(printed, engine):
    return [float(size.replace(",", "")) for size in re.search(rf"(?m)^{engine} .*", printed)[0].split()[1:4]]


def test_memory_steps_and_flops_of_a_published_size(plan):
    printed = plan("baichuan-7b --devices 8 --device_memory 80GB --tokens 1.2T")
    parameters = 7_000_559_616
    assert f"{parameters:,} parameters" in printed
    bytes_per_parameter = {"ddp": (4, 8, 8), "zero1": (2, 6, 1.5), "zero2": (2, 0.5, 1.5), "zero3": (0.25, 0.5, 1.5)}
    bytes_per_parameter["fsdp"] = 0.5, 0.5, 1
    for engine, sizes in bytes_per_parameter.items():
        assert row(printed, engine) == pytest.approx([size * parameters / 2**30 for size in sizes], abs=0.005)
    per_token = 6 * (parameters - 64000 * 4096) + 6 * 32 * 4096 * 4096
    assert f"36,621,094 steps, 1,200,000,008,192 tokens, {1.2e12 * per_token:.3g} FLOPs" in printed


def test_the_advice_keeps_the_global_batch_and_is_made_of_real_flags(plan):
    flags = plan("open-llama-65b --devices 64 --device_memory 40").partition("Settings that fit: --deepspeed zero3")[2]
    _, args = parse_arguments(Options, recipe="x", default_config="baichuan-tiny", argv=flags.split())
    assert args.activation_checkpointing
    assert args.per_device_train_batch_size * args.gradient_accumulation_steps == 2 * 12
    assert "Nothing fits" in plan("open-llama-65b --device_memory 2")


def test_hybrid_fsdp_shards_over_one_machine(plan):
    assert "fsdp_hybrid" not in plan("lm-8b --devices 8")
    assert row(plan("lm-8b --devices 32"), "fsdp_hybrid") == row(plan("lm-8b --devices 8"), "fsdp")
    assert row(plan("lm-8b --devices 8 --devices_per_machine 4"), "fsdp_hybrid") == row(
        plan("lm-8b --devices 4"), "fsdp"
    )
    assert "Settings that fit: --fsdp hybrid_shard" in plan("lm-8b --devices 32 --optim muon")


def test_a_presets_activation_checkpointing_counts(plan):
    Path("mine.yaml").write_text("extends: baichuan-7b\nactivation_checkpointing: true\n")
    flags = "--devices 8 --per_device_train_batch_size 8"
    assert " yes " not in plan(f"baichuan-7b {flags}")
    assert re.search(
        r"(?ms)^zero2 [^\n]* yes .*Settings that fit: .*--activation_checkpointing", plan(f"mine.yaml {flags}")
    )


def test_a_model_needs_only_its_config_and_a_file_only_a_preset(plan):
    BaichuanConfig(hidden_size=64, num_attention_heads=2, max_position_embeddings=100).save_pretrained("model")
    assert "of 100 tokens = 400 tokens" in plan("model --devices 4")
    Path("mine.yaml").write_text("extends: baichuan-7b\nmax_length: 1e3\nmax_steps: 10\n")
    assert "10 steps, 10,000 tokens" in plan("mine.yaml")


def test_a_mixture_costs_only_its_active_experts(plan):
    def flops(active):
        MixtralConfig(num_experts_per_tok=active).save_pretrained("model")
        return float(re.search(r"tokens, (\S+) FLOPs", plan("model --max_length 1000"))[1])

    assert flops(4) - flops(2) == pytest.approx(6 * 1000 * 32 * 2 * 3 * 4096 * 14336, rel=0.02)


def test_muon_keeps_one_moment_of_the_hidden_matrices_and_is_sharded_only_by_fsdp(plan):
    printed, parameters = plan("lm-125m --devices 8"), 125_856_512
    matrices = 16 * 768 * (2 * 768 + 2 * 256 + 3 * 2048)
    assert row(printed, "ddp")[2] == pytest.approx((8 * parameters - 4 * matrices) / 2**30, abs=0.005)
    assert row(printed, "fsdp")[2] == pytest.approx((8 * parameters - 4 * matrices) / 8 / 2**30, abs=0.005)
    assert "zero" not in printed
    printed = plan("lm-125m --devices 8 --optim adamw_torch_fused")
    assert row(printed, "ddp")[2] == pytest.approx(8 * parameters / 2**30, abs=0.005)
    assert "zero3" in printed


def test_muons_temporaries_count_where_activations_are_few(plan):
    def working(optim):
        GPT2Config(n_layer=1, n_embd=4096, n_head=1, vocab_size=8).save_pretrained("model")
        printed = plan(f"model --max_length 1 --precision fp32 --optim {optim}")
        return float(re.search(r"(?m)^ddp .*", printed)[0].split()[4])

    assert working("adamw_torch") == 0
    assert working("muon") == pytest.approx(14 * 4 * 4096**2 / 2**30, abs=0.01)


def test_muon_is_given_up_only_if_nothing_fits_with_it(plan):
    assert "Settings that fit: --fsdp" in plan("lm-125m --devices 8 --device_memory 2")
    assert "--optim adamw_torch_fused --deepspeed zero" in plan("lm-125m --device_memory 2")


def test_a_config_replaces_a_presets_model_and_sizes_override_it(plan):
    Path("gpt.json").write_text('{"model_type": "gpt2", "n_layer": 1}')
    size = "GPT2LMHeadModel: 46,473,216 parameters"
    assert size in plan("gpt.json")
    assert size in plan("lm-tiny --model_config gpt.json")
    Path("mine.yaml").write_text("extends: lm-tiny\nmodel_config: gpt.json\nnum_hidden_layers: 2\nmax_tokens: 2.048M\n")
    printed = plan("mine.yaml --vocab_size 257")
    assert f"{46_473_216 + 7_087_872 - 50_000 * 768:,} parameters" in printed
    assert "The run: 1,000 steps" in printed
    assert "The run: 7 steps" in plan("mine.yaml --max_steps 7")


def test_more_unfrozen_layers_than_there_are_means_all(plan):
    for count in (24, 30):
        Path(f"{count}.yaml").write_text(f"extends: ppo-1.3b\nnum_layers_unfrozen: {count}\n")
    assert plan("30.yaml") == plan("24.yaml")


@pytest.mark.parametrize(
    "preset", ["rwkv-L12-D768", "baichuan2-13b", "open-llama-tiny", "geneformer-v2-104m", "ppo-20b"]
)
def test_every_family_of_presets_has_a_plan(preset, plan):
    assert "Settings that fit" in plan(f"{preset} --devices 16")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("baichuan-7", "Did you mean baichuan-7b?"),
        ("baichuan-7b --devices 0", "--devices"),
        ("baichuan-7b --device_memory nan", "--device_memory"),
        ("lm-tiny --optim moun", "Did you mean muon?"),
        ("baichuan-7b --model_config gpt2", "such as lm-125m"),
        ("ppo-20b --devices 6", "Give a multiple"),
        ("cell-classifier-v1", "does not set a model's size"),
        ("unknown.yaml", "Let it extend a preset"),
        ("misspelt.yaml", "line 2: hiden_size is not a setting. Did you mean hidden_size?"),
        ("wrong.yaml", "line 2: hidden_size is 'wide'"),
    ],
)
def test_mistakes(arguments, message, plan, capsys):
    Path("unknown.yaml").write_text("hidden_size: 8")
    Path("misspelt.yaml").write_text("extends: rwkv-tiny\nhiden_size: 8")
    Path("wrong.yaml").write_text("extends: rwkv-tiny\nhidden_size: wide")
    with pytest.raises(SystemExit, match="2"):
        plan(arguments)
    assert message in capsys.readouterr().err


def test_the_estimate_is_near_a_measured_run():
    planned, measured = planned_and_measured("baichuan", "ddp", 1, 2, {})
    assert planned == pytest.approx(measured, rel=0.2)


def test_ppo_keeps_a_reference_only_for_a_kl_penalty():
    assert [read_job("ppo-1.3b", 1, {"init_kl_coef": weight}).has_reference for weight in (0, 0.05)] == [False, True]


def test_only_the_masked_genes_go_through_the_output_layer():
    assert read_job("geneformer-tiny", 1, {"mlm_probability": 0.4}).scored_share == 0.4


def test_grpo_keeps_a_reference_only_for_a_kl_term(tmp_path):
    config = LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    config.save_pretrained(tmp_path)
    plain, rloo = (
        read_job("grpo-instruct", 1, {"model_name_or_path": str(tmp_path), "method": name}) for name in ("grpo", "rloo")
    )
    assert (plain.has_reference, rloo.has_reference, plain.cached_rows(), plain.max_length) == (False, True, 64, 1024)
