"""Token budgets, cooldowns and the record of a run, through the recipes."""

import argparse
import json
import logging
import os
import re
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from hf_pretrain import CausalLMTrainer, InputError
from hf_pretrain.data.rows import Rows
from hf_pretrain.recipes import pretrain_baichuan, pretrain_rwkv
from hf_pretrain.runs import RecipeOptions, Run, parse_arguments
from hf_pretrain.runs.budget import TokenCount, steps_for

SMALL = (
    "--data a.txt --vocab_size 300 --hidden_size 16 --intermediate_size 16 --num_hidden_layers 1 --max_length 64 "
    "--eval_strategy no --logging_steps 1 --lr_scheduler_type warmup_stable_decay --warmup_steps 2 "
    "--learning_rate 0.01 --save_total_limit 0"
)
HALF_DECAY = '--lr_scheduler_kwargs {"num_decay_steps":0.5}'


@pytest.fixture(autouse=True)
def data(in_a_new_folder, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(Run, "show_sample", lambda *args: None)
    Path("a.txt").write_text("\n".join(f"Line {n} says that it is open{' and busy' * (n % 4)}." for n in range(23)))
    Path("b.txt").write_text("\n".join(f"Другой текст {n}" for n in range(40)), encoding="utf-8")


def run(flags):
    pretrain_baichuan.main(flags.split())


def read(path):
    return json.loads(Path(path).read_text())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def same(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


@pytest.fixture
def crash_in_step(monkeypatch):
    """Run a command that dies in a step, with no chance to save."""

    def crash(step, flags):
        def training_step(self, *args):
            if self.state.global_step + 1 == step:
                raise MemoryError
            return original(self, *args)

        original = CausalLMTrainer.training_step
        with monkeypatch.context() as patch, pytest.raises(MemoryError):
            patch.setattr(CausalLMTrainer, "training_step", training_step)
            run(flags)

    return crash


def test_counts_of_tokens():
    written = {"10B": 10**10, "500m": 5 * 10**8, "1.5T": 15 * 10**11, "2e9": 2 * 10**9, "10_000": 10**4, "4.1k": 4100}
    assert {text: TokenCount(text) for text in written} == written
    for text in ("", "0", "-5", "1.5", "B", "10GB", "nan", "1e99", "1,000"):
        with pytest.raises(argparse.ArgumentTypeError, match="not a count of tokens"):
            TokenCount(text)


@pytest.mark.parametrize("rows_per_epoch", [10, 8])
def test_steps_for_a_budget_equal_a_count_by_hand(rows_per_epoch):
    class Uneven(Rows):
        batch = None

        def __len__(self):
            return 10

        def tokens_per_row(self, epoch):
            return np.random.default_rng(epoch).permutation(np.arange(1, 11))

    epochs = [Uneven().tokens_per_row(epoch)[:rows_per_epoch] for epoch in range(12)]
    by_step = [rows[first : first + 4].sum() for rows in epochs for first in range(0, rows_per_epoch, 4)]
    for done in (0, 1, 3, 4):
        for tokens in range(1, 230, 3):
            expected = np.searchsorted(np.cumsum(by_step[done:]), tokens) + 1
            assert steps_for(tokens, Uneven(), rows_per_epoch, 4, done) == expected


@pytest.mark.parametrize("source", ["--data a.txt b.txt --data_weights 3 1", "--streaming"])
def test_a_run_ends_at_the_step_that_reaches_its_budget(source, history, weights, crash_in_step, caplog, capsys):
    command = f"{SMALL} {source} --per_device_train_batch_size 2 --gradient_accumulation_steps 2 --save_steps 1"
    run(f"{command} --max_tokens 2k --output_dir x")
    *_, before, last, _ = history("x", "num_input_tokens_seen")
    rates, steps = history("x", "learning_rate"), read("x/trainer_state.json")["global_step"]
    assert before < 2000 <= last and steps > 2000 / 256 + 1  # The rows are far from full.
    assert rates[0] == 0 and rates[4] == 0.01 and 0 < rates[-1] < 0.01 and "epoch" in caplog.text
    assert read(f"x/checkpoint-{steps}/checkpoint.json")["settings"]["rate_share"] == 0

    shown = capsys.readouterr().err
    assert "\r" not in shown
    line = r"^step \d+/\d+: [\d,]+ tokens, loss [\d.]+, [\d,]+ tokens/s, rate [\d.]+, [\d:]+ left$"
    assert len(re.findall(line, shown, re.MULTILINE)) == steps

    crash_in_step(steps, f"{command} --max_tokens 2k --output_dir y")
    run(f"{command} --max_tokens 2000 --output_dir y")
    assert same(weights("x"), weights("y")) and read("y/run.json")["finished"]

    run(f"{command} --max_tokens 3k --output_dir x")
    *_, before, last, _ = history("x", "num_input_tokens_seen")
    assert before < 3000 <= last and history("x", "learning_rate")[steps] == 0.01
    assert "The rate had decayed to 0% of its peak. It goes back up" in caplog.text


def test_windows_have_budgets_and_cooldowns(history):
    Path("budget.yaml").write_text("max_tokens: 1e3\n")
    small = "--data a.txt --hidden_size 8 --max_length 16 --eval_strategy no --logging_steps 1 --save_steps 2"
    pretrain_rwkv.main(f"{small} --config budget.yaml --output_dir x".split())
    assert history("x", "num_input_tokens_seen")[-2:] == [1024, 1024]
    assert read("x/run.json")["settings"]["lr_scheduler_type"] == "exponential"
    pretrain_rwkv.main(["--cooldown_from", "x/checkpoint-2", "--max_tokens", "1k", "--output_dir", "cool"])
    rate = history("x", "learning_rate")[2]
    assert history("cool", "learning_rate")[2:] == pytest.approx([rate, rate * 3 / 4, rate / 2, rate / 4])


@pytest.mark.parametrize("variant", ["--optim muon", "--streaming"])
def test_a_cooldown_equals_its_parents_own_decay(variant, weights, history, crash_in_step, caplog):
    run(f"{SMALL} {HALF_DECAY} {variant} --max_steps 10 --save_steps 5 --output_dir x")
    parent = contents("x")
    command = "--cooldown_from x/checkpoint-5 --max_steps 5 --output_dir cool --save_steps 2 --save_total_limit 1"
    crash_in_step(6, command)
    assert contents("x") == parent
    expected, tokens = weights("x"), history("x", "num_input_tokens_seen")
    shutil.rmtree("x")
    crash_in_step(10, command)
    assert not Path("cool/checkpoint-5").exists()
    run(command)
    assert same(weights("cool"), expected) and history("cool", "num_input_tokens_seen") == tokens
    assert read("cool/run.json")["settings"]["optim"].startswith("muon" if "muon" in variant else "adamw")
    finished = contents("cool")
    run(command)
    assert contents("cool") == finished


def test_a_run_that_saved_at_a_signal_does_not_doubt_its_checkpoint(monkeypatch, capsys):
    step = CausalLMTrainer.training_step
    monkeypatch.setattr(
        CausalLMTrainer, "training_step", lambda *args: signal.raise_signal(signal.SIGINT) or step(*args)
    )
    with pytest.raises(SystemExit, match="130"):
        run(f"{SMALL} --max_steps 3 --output_dir x")
    assert capsys.readouterr().out.endswith("The same command goes on from there.\n")
    assert Path("x/checkpoint-1").is_dir()


def test_a_cooldown_gets_no_warning_about_an_interval_that_is_a_share_of_the_run(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    run(f"{SMALL} --lr_scheduler_type constant --logging_steps 0.5 --max_steps 2 --output_dir x")
    run("--cooldown_from x/checkpoint-2 --max_steps 2 --output_dir cool")
    assert read("cool/trainer_state.json")["logging_steps"] == 2 and "trainer_state.json" not in caplog.text


@pytest.mark.parametrize("streaming", ["", "--streaming"])
def test_a_cooldown_reads_other_data_from_its_start(streaming, weights, history, crash_in_step, monkeypatch):
    def count_labels(self, batch):
        batches.append(batch["input_ids"].tolist())
        return original(self, batch)

    batches, original = [], CausalLMTrainer.count_labels
    run(f"{SMALL} {streaming} --lr_scheduler_type constant --max_steps 3 --output_dir x")
    monkeypatch.setattr(CausalLMTrainer, "count_labels", count_labels)
    run(f"{SMALL} {streaming} --data b.txt --tokenizer_path x --max_steps 3 --output_dir fresh")
    command = "--cooldown_from x/checkpoint-3 --data b.txt --max_tokens 900 --save_steps 1 --output_dir"
    run(f"{command} cool")
    assert batches[3:6] == batches[:3]
    assert Path("cool/tokenizer.model").read_bytes() == Path("x/tokenizer.model").read_bytes()
    *_, before, last, _ = np.array(history("cool", "num_input_tokens_seen")) - history("x", "num_input_tokens_seen")[-1]
    assert before < 900 <= last and history("cool", "learning_rate")[3] == 0.01
    crash_in_step(6, f"{command} broken")
    run(f"{command} broken")
    assert same(weights("cool"), weights("broken"))


def test_mistakes_with_budgets_and_cooldowns(refusal, history, caplog):
    run(f"{SMALL} {HALF_DECAY} --max_steps 6 --save_steps 1 --output_dir x")
    parent = contents("x")
    start = "--cooldown_from x/checkpoint-3 --max_steps 2"
    for flags, message in {
        f"{SMALL} --max_tokens 1k --max_steps 5": "max_tokens and max_steps both",
        "--max_tokens lots": "not a count of tokens",
        start: "Add --output_dir",
        "--cooldown_from x/checkpoint-3 --output_dir c": "Add --max_tokens or --max_steps",
        "--cooldown_from x --max_steps 2 --output_dir c": "Choose from checkpoint-6",
        "--cooldown_from x/checkpoint-6 --max_steps 2 --output_dir c": "x/checkpoint-3 is in the stable phase",
        f"{start} --output_dir x --overwrite_output_dir": "outside x",
        f"{start} --output_dir x/cool": "outside x",
        f"{start} --output_dir c --hidden_size 32": "hidden_size was 16, now 32",
        f"{start} --output_dir c --optim sgd": "keeps its model and optimizer",
    }.items():
        assert message in refusal(run, flags)
    assert contents("x") == parent and not Path("c").exists()

    # The release recorded neither the flags nor the rate.
    Path("x/run_flags.json").unlink()
    manifest = read("x/checkpoint-1/checkpoint.json")
    del manifest["settings"]["rate_share"], manifest["settings"]["first_data_step"]
    Path("x/checkpoint-1/checkpoint.json").write_text(json.dumps(manifest))
    run(f"{SMALL} --cooldown_from x/checkpoint-1 --max_steps 2 --output_dir c")
    assert "warm-up, at 50% of the peak rate. x/checkpoint-3 is in the stable phase" in caplog.text
    assert history("c", "learning_rate")[1:] == pytest.approx([0.005, 0.0025])
    assert "another --cooldown_from" in refusal(run, f"{SMALL} {start} --output_dir c")
    assert "another --cooldown_from" in refusal(run, f"{SMALL} --max_steps 9 --output_dir c")


def test_a_checkpoint_that_its_run_rotates_away_meanwhile_is_not_half_copied(refusal, monkeypatch):
    def copy_and_rotate(source, destination):
        copy(source, destination)
        if destination.name == "model.safetensors":
            shutil.rmtree(source.parent)

    run(f"{SMALL} {HALF_DECAY} --max_steps 2 --save_steps 1 --output_dir x")
    copy = shutil.copyfile
    monkeypatch.setattr(shutil, "copyfile", copy_and_rotate)
    assert "before it was copied" in refusal(run, "--cooldown_from x/checkpoint-1 --max_steps 2 --output_dir c")
    assert not list(Path("c").glob("*/*"))


def test_the_record_holds_what_ran(refusal):
    run(f"{SMALL} --max_steps 1 --output_dir base")
    command = "--model_name_or_path base --data a.txt --eval_strategy no --num_hidden_layers 5 --output_dir x"
    run(f"{command} --max_steps 1")
    record = read("x/run.json")
    really = {"hidden_size": 16, "num_hidden_layers": 1, "vocab_size": 300, "model_type": "baichuan"}
    assert record["settings"].items() >= (really | {"num_train_epochs": None}).items()
    assert record["asked"]["num_hidden_layers"] == 5 and record["asked"]["hidden_size"] is None

    preset = {"hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4, "position_embedding": "rope"}
    settings = record["settings"] | record["asked"] | preset | {"norm_head": False, "z_loss_weight": 0.0}
    released = {"settings": settings, "finished": True, "resumed_from": None, "format_version": 1}
    Path("x/run.json").write_text(json.dumps(released))
    run(f"{command} --max_steps 2")
    assert read("x/trainer_state.json")["global_step"] == 2
    assert "z_loss_weight was None, now 0.1" in refusal(run, f"{command} --max_steps 3 --z_loss_weight 0.1")


def test_an_own_option_is_not_taken_for_a_checkpoints_setting():
    @dataclass
    class Options(RecipeOptions):
        momentum: float = 0.9

    def start(*flags):
        options, args = parse_arguments(Options, recipe="own", default_config="own.yaml", argv=flags)
        return Run(args, options, {})

    Path("own.yaml").write_text("output_dir: x\n")
    Path("x/checkpoint-1").mkdir(parents=True)
    Path("x/run.json").write_text(json.dumps({"settings": {"momentum": 0.9}, "finished": False, "format_version": 1}))
    with pytest.raises(InputError, match=r"another run \(momentum was 0.9, now 0.5"):
        start("--momentum", "0.5")


def test_a_cooldown_keeps_its_parents_context_adapter_and_muon_settings():
    parent = f"{SMALL} --max_steps 6 --save_steps 3 --optim muon --optim_args momentum=0.9 --output_dir x"
    run(parent)
    assert read("x/run.json")["settings"]["optim_args"]["momentum"] == 0.9
    with pytest.raises(SystemExit, match="2"):
        run(parent.replace("0.9", "0.5"))
    with pytest.raises(SystemExit, match="2"):
        run("--cooldown_from x/checkpoint-3 --max_steps 1 --lora_rank 2 --output_dir c")
    assert not Path("c/checkpoint-3").exists()
    run("--cooldown_from x/checkpoint-3 --max_steps 1 --max_length 32 --output_dir c")
    assert read("c/config.json")["max_position_embeddings"] == 64

    shutil.copytree("x/checkpoint-3", "copied/checkpoint-3")
    flags = f"{SMALL} --optim muon --optim_args momentum=0.9".replace("a.txt", "b.txt")
    run(f"{flags} --cooldown_from copied/checkpoint-3 --max_steps 1 --output_dir d")
    assert read("d/run.json")["finished"]
