import json
import re
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, BertConfig, GPT2Config

from hf_pretrain import CharTokenizer
from hf_pretrain.recipes.train_ppo import main

REWARDS = """
from pathlib import Path

def reward_fn(outputs, letter):
    if Path("budget").exists():
        Path("budget").write_text(left := Path("budget").read_text()[1:])
        assert left, "out of budget"
    return [float(output.count(wanted)) for output, wanted in zip(outputs, letter)]

def metric_fn(outputs):
    return {"length": [len(output) for output in outputs]}
"""
SMALL = "--num_rollouts 8 --per_device_train_batch_size 4 --ppo_epochs 1 --max_new_tokens 4 --learning_rate 1e-2"
OWN = f"--model_name_or_path policy --prompts prompts.jsonl {SMALL}"


def train(command, *before):
    main([*before, *command.split()])


@pytest.fixture(autouse=True)
def a_users_files(in_a_new_folder, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    torch.manual_seed(0)
    tokenizer = CharTokenizer.from_text("abc ")
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    AutoModelForCausalLM.from_config(GPT2Config(n_embd=16, n_layer=2, n_head=2, **tokens)).save_pretrained("policy")
    tokenizer.save_pretrained("policy")
    rows = [{"prompt": prompt, "letter": "c"} for prompt in ("a", "ab", "b a", "abba", "bb")]
    Path("prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("rewards.py").write_text(REWARDS)


def test_with_no_arguments_it_learns_random_walks(history, capsys):
    train("--num_rounds 4 --ppo_epochs 2 --eval_steps 16")
    before, after = history("runs/train_ppo", "eval_reward")
    assert 0.25 < before < 0.4
    assert after > before + 0.1
    assert f"Reward: {before:.3f} before training, {after:.3f} at step 16" in capsys.readouterr().out
    assert AutoTokenizer.from_pretrained("runs/train_ppo").encode("ab") == [0, 1]
    train("--num_rounds 4 --ppo_epochs 2 --eval_steps 16")
    assert "is finished" in capsys.readouterr().out


def test_a_function_learns_from_metadata_under_trlx_overrides(history):
    train(f"{OWN} --reward_fn rewards.py --metric_fn rewards.py", '{"train.epochs": 12, "train.eval_interval": 24}')
    assert history("runs/train_ppo", "step")[-1] == 24
    before, after = history("runs/train_ppo", "eval_reward")
    assert before < 1.5 < 3 < after
    assert history("runs/train_ppo", "eval_length")[-1] == 4


def test_the_same_command_resumes_after_the_reward_failed(weights, refusal):
    command = f"{OWN} --reward_fn rewards.py --max_steps 6 --save_steps 3 --eval_strategy no --eval_on_start false"
    train(f"{command} --output_dir unbroken")
    Path("budget").write_text("123")
    assert "reward_fn raised AssertionError (out of budget)" in refusal(train, f"{command} --output_dir broken")
    assert Path("broken/checkpoint-3").is_dir() and not Path("broken/model.safetensors").exists()
    Path("budget").write_text("12")  # Enough for the last round alone.
    train(f"{command} --output_dir broken")
    torch.testing.assert_close(weights("broken"), weights("unbroken"), rtol=0, atol=0)


def test_ppo_settings_may_change_while_a_run_is_unfinished(history, refusal, caplog):
    command = f"{OWN} --reward_fn rewards.py --save_steps 2 --logging_steps 1 --eval_strategy no --eval_on_start false"
    command += " --num_rounds 2 --max_steps 9"
    Path("budget").write_text("12")
    refusal(train, command)
    assert "ends the run after 4 steps" in caplog.text
    Path("budget").unlink()
    assert "holds another run" in refusal(train, f"{command} --num_layers_unfrozen 1")
    train(f"{command} --init_kl_coef 0.5 --temperature 0.7 --chunk_size 4")
    assert history("runs/train_ppo", "kl_coef") == [0.001, 0.001, 0.5, 0.5]
    assert "a finished run with other settings" in refusal(train, command)


def test_lora_against_a_classifier_leaves_a_whole_model_and_its_adapter():
    tokenizer = CharTokenizer.from_text("abcxyz")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = BertConfig(vocab_size=len(tokenizer), id2label={0: "bad", 1: "good"}, initializer_range=0.5, **sizes)
    AutoModelForSequenceClassification.from_config(config).save_pretrained("judge")
    tokenizer.save_pretrained("judge")
    train(f"{OWN} --reward_model judge --reward_label good --park_reward_model --lora_rank 2 --max_steps 4")

    ids = torch.tensor([[0, 1, 2, 3]])
    whole, report = AutoModelForCausalLM.from_pretrained("runs/train_ppo", output_loading_info=True)
    assert not any(report.values())
    base = AutoModelForCausalLM.from_pretrained("policy")
    assert not torch.allclose(whole(ids).logits, base(ids).logits, atol=1e-3)
    torch.testing.assert_close(PeftModel.from_pretrained(base, "runs/train_ppo/adapter")(ids).logits, whole(ids).logits)


def test_the_throughput_path_at_a_tiny_size(history, weights, capsys):
    train("--config ppo-throughput-tiny --output_dir run")
    assert history("run", "step")[-1] == 64 // 8
    assert set(history("run", "reward")) == {0.5}
    assert set(history("run", "response_length")) == {16}
    assert all(tensor.isfinite().all() for tensor in weights("run").values())
    phases = ", ".join(rf"{phase} [\d,.]+" for phase in ("generate", "score", "reference", "update", "in all"))
    assert re.search(f"Samples per second: {phases}", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--prompts prompts.jsonl", "--prompts was given, but no policy"),
        ("--model_name_or_path policy --reward_fn rewards.py", "needs prompts"),
        (OWN, "needs a reward"),
        (f"{OWN} --reward_fn rewards.py:reward", "Did you mean reward_fn"),
        (f"{OWN} --reward_model policy", "its scores would be random"),
        (f"{OWN} --reward_fn rewards.py --lora_rank 2 --lora_target_modules c_fc q_proj", "no layer q_proj"),
        ("--config ppo-throughput-tiny --prompts prompts.jsonl", "--tokenizer_path"),
        ("--config ppo-throughput-tiny --num_attention_heads 5", "does not split into 5 heads"),
        ("--throughput --max_new_tokens 512", "no room for a prompt"),
    ],
)
def test_mistakes_end_in_one_line_and_write_nothing(command, message, refusal):
    assert message in refusal(train, command)
    assert not [path for path in Path("runs").rglob("*") if path.is_file()]
