import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

from hf_pretrain import CharTokenizer, Rwkv4Config
from hf_pretrain.recipes import pretrain_baichuan, pretrain_geneformer, pretrain_lm, pretrain_rwkv, train_ppo
from hf_pretrain.runs.rates import usual_rate
from hf_pretrain.runs.record import RunRecord

TEXT = "".join(f"{n} and {n} make {n + n}.\n" for n in range(60))
SHORT = "--data text.txt --eval_strategy no --max_length 16 --max_steps 4 --save_steps 2 --output_dir run"
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "bos_token_id": 0, "eos_token_id": 0}


@pytest.fixture(autouse=True)
def text(in_a_new_folder):
    Path("text.txt").write_text(TEXT)


def save_base(config_class=LlamaConfig, missing_rows=0, **sizes):
    tokenizer = CharTokenizer.from_text([TEXT])
    config = config_class(vocab_size=len(tokenizer) - missing_rows, **(sizes or SIZES))
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    return model


def train(flags, recipe=pretrain_baichuan):
    recipe.main(f"{SHORT} {flags}".split())
    return json.loads(Path("run/run.json").read_text())["settings"]


def go_back_to_step_2():
    shutil.rmtree("run/checkpoint-4")
    Path("run/model.safetensors").unlink()


@pytest.mark.parametrize(("size", "published"), [(85e6, 6e-4), (302e6, 3e-4), (1.2e9, 2e-4), (6.4e9, 1.2e-4)])
def test_the_rule_is_near_gpt_3s_rates(size, published):
    assert published <= usual_rate(size, is_saved=False) < 1.5 * published


@pytest.mark.parametrize(
    ("flags", "rate", "notice"),
    [
        ("", 3e-4, "chosen for continuing a saved model"),
        ("--config own.yaml", 3e-4, "chosen for continuing a saved model"),
        ("--learning_rate 3e-3", 3e-3, None),
        ("--config baichuan-tiny", 3e-3, "Consider --learning_rate 0.0003"),
    ],
)
def test_a_saved_models_rate(flags, rate, notice, caplog, history):
    save_base()
    Path("own.yaml").write_text("seed: 1")
    assert train(f"--model_name_or_path base --logging_steps 1 {flags}")["learning_rate"] == rate
    assert max(history("run", "learning_rate")) == pytest.approx(rate)
    assert notice in caplog.text if notice else "learning rate" not in caplog.text


def test_a_larger_new_model_gets_a_lower_rate_and_final_rate_and_a_warm_up():
    settings = train("--hidden_size 384 --num_hidden_layers 1 --per_device_train_batch_size 1", pretrain_rwkv)
    assert [settings[name] for name in ("learning_rate", "final_learning_rate", "warmup_steps")] == [
        2.4e-3,
        2.4e-4,
        0.05,
    ]


def test_a_muon_presets_rate_does_not_go_to_adamw():
    flags = "--config lm-tiny --optim adamw_torch_fused --max_steps 1 --vocab_size 270"
    assert train(flags, pretrain_lm)["learning_rate"] == 3e-3


def test_a_saved_geneformer_gets_its_own_rate():
    flags = ["--max_steps", "1", "--max_length", "16", "--eval_strategy", "no", "--optim", "muon"]
    pretrain_geneformer.main([*flags, "--output_dir", "base"])
    pretrain_geneformer.main([*flags, "--output_dir", "run", "--model_name_or_path", "base"])
    settings = [RunRecord.read(Path(folder)).settings for folder in ("base", "run")]
    assert [(each["optim"], each["learning_rate"]) for each in settings] == [("muon", 3e-3), ("muon", 1e-4)]


def test_a_policy_with_lora_gets_ten_times_trlxs_rate():
    save_base()
    Path("reward.py").write_text("def length(samples, **others): return [len(sample) for sample in samples]")
    flags = "--model_name_or_path base --inline_prompts 1 2 --reward_fn reward.py:length --lora_rank 2 --max_steps 1"
    sizes = "--num_rollouts 2 --chunk_size 2 --per_device_train_batch_size 2 --max_new_tokens 2"
    train_ppo.main(f"{flags} {sizes} --eval_strategy no --eval_on_start false --output_dir run".split())
    assert RunRecord.read(Path("run")).settings["learning_rate"] == 3e-4


def test_a_run_keeps_the_rate_that_it_began_with(monkeypatch, weights):
    save_base()
    with monkeypatch.context() as release:
        release.setattr("hf_pretrain.runs.run.fit_rate", lambda *arguments: None)
        train("--model_name_or_path base")
    unbroken = weights("run")
    go_back_to_step_2()
    assert train("--model_name_or_path base")["learning_rate"] == 3e-3
    torch.testing.assert_close(weights("run"), unbroken, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("recipe", "base"),
    [
        (pretrain_baichuan, {"missing_rows": 2}),
        (pretrain_baichuan, {"config_class": GPT2Config, "missing_rows": 2}),
        (pretrain_rwkv, {"config_class": Rwkv4Config, "hidden_size": 16, "num_hidden_layers": 2}),
    ],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")  # peft announces that it saves a grown embedding.
def test_lora_trains_the_blocks_and_added_tokens_resumes_and_merges(recipe, base, weights):
    before = save_base(**base)
    flags = "--model_name_or_path base --lora_rank 3 --lora_dropout 0.1"
    assert train(flags, recipe)["learning_rate"] == 1e-3
    unbroken = weights("run")
    go_back_to_step_2()
    train(flags, recipe)
    torch.testing.assert_close(weights("run"), unbroken, rtol=0, atol=0)

    merged, old = AutoModelForCausalLM.from_pretrained("run"), dict(before.named_parameters())
    changed = {name for name, new in merged.named_parameters() if not torch.equal(new[: len(old[name])], old[name])}
    assert changed and all(old[name].ndim == 2 and any(map(str.isdigit, name)) for name in changed)
    adapter = load_file("run/adapter/adapter_model.safetensors")
    assert any("trainable_tokens" in name for name in adapter) == ("missing_rows" in base)
