import dataclasses
import json
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, GPT2Config

from hf_pretrain import CharTokenizer, GRPOConfig
from hf_pretrain.data.prompts import read_prompts
from hf_pretrain.recipes import train_grpo, train_ppo
from hf_pretrain.runs.grpo import GRPOOptions, parse_grpo_arguments
from hf_pretrain.runs.rl import task
from tests.launch import launch

REWARDS = """
from pathlib import Path

def ones(prompts, completions, log_extra, **kwargs):
    if Path("budget").exists():
        Path("budget").write_text(left := Path("budget").read_text()[1:])
        assert left, "out of budget"
    log_extra("asked", [prompt[-1]["content"] for prompt in prompts])
    return [completion[0]["content"].count("1") for completion in completions]

async def even(answer, log_metric, **kwargs):
    if "2" in answer:
        log_metric("twos", 1)
    return [None if int(each) % 2 else 1 for each in answer]
"""
QUIET = "--eval_strategy no --eval_on_start false --logging_steps 1 --log_completions --learning_rate 1e-2"
OWN = f"--model_name_or_path policy --prompts chats.jsonl --reward_funcs rewards.py:ones rewards.even {QUIET}"
SIZES = {
    "grpo": "--num_generations 2 --max_completion_length 3 --gradient_accumulation_steps 1 --num_iterations 2",
    "ppo": "--num_rollouts 4 --max_new_tokens 3 --ppo_epochs 2",
}


def train(command, method="grpo"):
    (train_grpo if method == "grpo" else train_ppo).main(command.split())


def logged_samples(folder):
    return [json.loads(line) for line in Path(folder, "completions.jsonl").read_text().splitlines()]


@pytest.fixture(autouse=True)
def a_users_files(in_a_new_folder, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delitem(sys.modules, "rewards", raising=False)
    torch.manual_seed(0)
    tokenizer = CharTokenizer.from_text("1234+=")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}{{ '=' if add_generation_prompt }}"
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = GPT2Config(n_embd=16, n_layer=1, n_head=2, num_labels=1, **tokens)
    for name, kind in ("policy", AutoModelForCausalLM), ("judge", AutoModelForSequenceClassification):
        kind.from_config(config).save_pretrained(name)
        tokenizer.save_pretrained(name)
    sums = [("1+1", "2"), ("1+2", "3"), ("2+2", "4"), ("2+1", "3")]
    rows = [{"prompt": [{"role": "user", "content": question}], "answer": answer} for question, answer in sums]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("sums.csv").write_text("Question,Result\n" + "\n".join(map(",".join, sums)))
    Path("rewards.py").write_text(REWARDS)


def test_with_no_arguments_it_learns_the_digits(history, capsys):
    command = "--max_steps 12 --eval_steps 12 --learning_rate 2e-3"
    train(command)
    before, after = history("runs/train_grpo", "eval_rewards/correct/mean")
    assert before < 0.15 and after > 0.2
    assert f"correct: {before:.3f} before training, {after:.3f} at step 12" in capsys.readouterr().out
    assert AutoModelForCausalLM.from_pretrained("runs/train_grpo").config.hidden_size == 64
    train(command)
    assert "is finished" in capsys.readouterr().out


def test_a_saved_policy_gets_nothing_that_was_tuned_for_the_digits():
    assert {each.name for each in dataclasses.fields(GRPOConfig)} < {*GRPOOptions.__dataclass_fields__}
    options, args = parse_grpo_arguments(GRPOOptions, recipe="train_grpo", argv=["--model_name_or_path", "mine"])
    assert options.grpo_config() == GRPOConfig(eval_temperature=0) and options.inherited_rate
    assert (args.max_steps, args.num_train_epochs, args.per_device_train_batch_size) == (-1, 1, 8)
    options, args = parse_grpo_arguments(GRPOOptions, recipe="train_grpo", argv=["--config", "grpo-instruct"])
    assert options.inherited_rate and (args.max_steps, args.num_train_epochs) == (-1, 1)


def test_the_instruct_preset_rewards_the_answer_column(refusal, caplog):
    command = "--config grpo-instruct --model_name_or_path policy --prompts sums.csv --system_prompt 4"
    command += " --max_completion_length 2 --gradient_accumulation_steps 2 --lora_rank 2 --output_dir run"
    assert "sums.csv: has no answers in a column `answer`" in refusal(train, command)
    train(f"{command} --answer_field result")
    rows = logged_samples("run")
    assert len(rows) == 4 * 8 and [turn["role"] for turn in rows[0]["prompt"]] == ["system", "user"]
    assert [row["reward"] for row in rows] == [row["extra"]["given_answer"] == row["columns"]["Result"] for row in rows]
    assert {row["reward"] for row in rows} == {0, 1}
    assert "The learning rate is 0.0002" in caplog.text and Path("run/adapter").is_dir()


@pytest.mark.parametrize("method", SIZES)
def test_trls_functions_train_and_a_resumed_run_logs_the_same_samples(method, refusal, weights, history):
    command = f"{OWN} {SIZES[method]} --per_device_train_batch_size 4 --max_steps 8 --save_steps 3"
    command = command.replace("rewards.even", "rewards.even judge --reward_weights 1 0.5 2")
    train(f"{command} --output_dir unbroken", method)
    Path("budget").write_text("1234")  # The last round fails.
    assert "out of budget" in refusal(train, f"{command} --output_dir run", method)
    Path("budget").unlink()
    train(f"{command} --output_dir run --resume_from_checkpoint run/checkpoint-3", method)
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=0)

    rows = logged_samples("run")
    assert rows == logged_samples("unbroken") and [row["step"] for row in rows[::4]] == [0, 2, 4, 6]
    for row in rows:
        rewards = row["rewards"]
        assert row["reward"] == pytest.approx(rewards["ones"] + 0.5 * (rewards["even"] or 0) + 2 * rewards["judge"])
        assert (rewards["ones"], row["extra"]["asked"]) == (row["completion"].count("1"), row["prompt"][0]["content"])
    assert history("run", "rewards/ones/mean")[0] == sum(row["rewards"]["ones"] for row in rows[:4]) / 4


def test_two_processes_log_the_samples_of_one(history):
    command = f"{OWN} {SIZES['grpo']} --max_steps 4 --use_cpu"
    train(f"{command} --per_device_train_batch_size 4 --output_dir one")
    launch(train, f"{command} --per_device_train_batch_size 2 --output_dir two")
    assert logged_samples("two") == logged_samples("one")
    for name in ("rewards/ones/std", "twos"):  # Only one process logs the second.
        assert history("two", name) == pytest.approx(history("one", name))


def test_a_run_that_began_with_chats_as_text_goes_on_so(monkeypatch, weights):
    Path("rewards.py").write_text("def reward_fn(outputs):\n    return [len(set(output)) for output in outputs]")
    command = f"--model_name_or_path policy --prompts chats.jsonl --reward_fn rewards.py {QUIET} {SIZES['ppo']}"
    command += " --per_device_train_batch_size 4 --max_steps 3 --save_steps 2"
    with monkeypatch.context() as patch:  # As the release read them.
        patch.setattr(task, "read_prompts", lambda *given, **more: read_prompts(*given, tokenizer=more["tokenizer"]))
        train(f"{command} --output_dir old", "ppo")
    train(f"{command} --output_dir new --resume_from_checkpoint old/checkpoint-2", "ppo")
    torch.testing.assert_close(weights("new"), weights("old"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--prompts chats.jsonl", "no policy"),
        ("--config grpo-instruct --model_name_or_path policy", "needs prompts"),
        ("--model_name_or_path policy --prompts taken.csv", "taken.csv: has a column outputs"),
        ("--model_name_or_path policy --prompts nested.jsonl", "must be a number, text or a list"),
        (f"{OWN} --reward_weights 1", "Give one for each of ones, even"),
        (f"{OWN} --reward_model judge", "Give one of them"),
        ("--reward_funcs rewards.py:one", "Did you mean ones"),
        ("--loss_type dpo", "Did you mean dapo"),
    ],
)
def test_mistakes(command, message, refusal):
    Path("taken.csv").write_text("prompt,outputs\n1+1,2\n")
    Path("nested.jsonl").write_text('{"problem": "1+1", "answer": {"value": 2}}')
    assert message in refusal(train, command)
