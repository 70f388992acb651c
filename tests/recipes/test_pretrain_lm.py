import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

from hf_pretrain.formats.byte_bpe import train_byte_bpe
from hf_pretrain.recipes import pretrain_lm

STORY = "Once upon a time there was a river."
SMALL = "--hidden_size 32 --num_hidden_layers 1 --vocab_size 280"


@pytest.fixture(autouse=True)
def data(in_a_new_folder):
    Path("story.txt").write_text(f"{STORY}\n" * 200)


def run(flags):
    pretrain_lm.main(f"--data story.txt --max_length 32 --eval_strategy no {flags}".split())


def read(path):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize(("preset", "model_type"), [("lm-tiny", "qwen3"), ("lm-moe-tiny", "qwen3_moe")])
def test_plain_transformers_tells_the_story_from_its_first_word_to_eos(preset, model_type):
    run(f"--config {preset} {SMALL} --max_steps 30 --learning_rate 0.02 --output_dir out")
    model, tokenizer = AutoModelForCausalLM.from_pretrained("out"), AutoTokenizer.from_pretrained("out")
    assert (model.config.model_type, read("out/run.json")["settings"]["optim"]) == (model_type, "muon")
    for prompt in "", "Once upon":
        (ids,) = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=30)
        assert tokenizer.decode(ids) == f"<|startoftext|>{STORY}<|endoftext|>"


def test_a_given_config_keeps_its_sizes_and_its_tokenizer_and_identifies_the_run(weights, refusal, caplog):
    GPT2Config(n_embd=24, n_layer=3, n_head=3, n_positions=40).save_pretrained("gpt")
    train_byte_bpe([STORY], 270).save_pretrained("gpt")
    command = "--model_config gpt --num_hidden_layers 1 --max_steps 1 --learning_rate 0 --output_dir out"
    run(command)
    sizes = {"n_embd": 24, "n_layer": 1, "n_head": 3, "n_positions": 40, "vocab_size": 270}
    assert read("out/config.json").items() >= sizes.items()
    assert "follows the tokenizer: vocab_size 270, not 50257" in caplog.text
    assert not weights("out")["transformer.h.0.mlp.c_proj.weight"].any()

    GPT2Config(n_embd=24, n_layer=3, n_head=4, n_positions=40).save_pretrained("gpt")
    assert "n_head was 3, now 4" in refusal(run, command)


def test_a_saved_model_goes_on_with_its_own_weights_and_config(weights, caplog):
    run(f"{SMALL} --max_steps 2 --output_dir first")
    run("--model_name_or_path first --config_overrides hidden_act=gelu --max_steps 1 --learning_rate 0 --output_dir on")
    torch.testing.assert_close(weights("on"), weights("first"), rtol=0, atol=0)
    assert weights("on")["model.layers.0.mlp.down_proj.weight"].any()
    assert "config_overrides is ignored" in caplog.text
    assert "model_config is ignored" not in caplog.text

    run("--model_name_or_path first --lora_rank 2 --max_steps 2 --output_dir tuned")
    changed = {name for name, weight in weights("tuned").items() if not weight.equal(weights("first")[name])}
    assert changed and all(name.endswith("_proj.weight") for name in changed)


def test_a_bad_config_is_refused_before_the_data_is_read(refusal):
    assert "Did you mean rope_theta?" in refusal(run, "--data lost.txt --config_overrides rope_teta=1")


def test_a_cooldown_keeps_the_model_and_its_trained_tokenizer():
    run(f"{SMALL} --config_overrides hidden_act=gelu --max_steps 10 --save_steps 5 --output_dir first")
    Path("other.txt").write_text("Far away stood a quiet hill.\n" * 200)
    command = "--cooldown_from first/checkpoint-5 --data other.txt --max_tokens 1k --output_dir cool"
    pretrain_lm.main(command.split())
    for name in "config.json", "tokenizer.json":
        assert read(f"cool/{name}") == read(f"first/{name}")
