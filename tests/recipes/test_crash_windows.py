"""A folder is copied before each rename and deletion, as a kill would leave it, and each copy is then used."""

import errno
import os
import shutil
import signal
from pathlib import Path

import pytest
from transformers import TrainerCallback

from hf_pretrain import CausalLMTrainer
from hf_pretrain.runs.folder import outputs_set_aside, settle_replacement
from hf_pretrain.runs.record import RunRecord
from tests.recipes.test_pretrain_rwkv import run, text_file  # noqa: F401


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and ".discarded" not in path.parts)
    return {path.relative_to(folder): path.read_bytes() for path in files}


def fill_the_disk(*args, **kwargs):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_replacement_that_is_killed_anywhere_gives_the_earlier_run_back(monkeypatch):
    def after_a_copy(action):
        return lambda *args, **kwargs: (
            kills.append(shutil.copytree("run", f"kill-{len(kills)}")),
            action(*args, **kwargs),
        )[1]

    Path("run/checkpoint-2").mkdir(parents=True)
    for name in ("run.json", "model.safetensors", "checkpoint-2/optimizer.pt", "notes.txt"):
        Path("run", name).write_text("earlier")
    earlier, kills = contents("run"), []
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        for name in ("rename", "unlink", "rmdir"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        with outputs_set_aside(Path("run")):
            Path("run/checkpoint-2").mkdir()
            Path("run/run.json").write_text("new")
            raise ZeroDivisionError
    assert len(kills) > 10
    for folder in ["run", *kills]:
        settle_replacement(Path(folder))
        assert contents(folder) == earlier


def test_a_kill_before_the_first_save_does_not_cost_the_run_that_was_to_be_overwritten(monkeypatch, capsys):
    run()
    earlier = contents("run")
    with monkeypatch.context() as patch:
        patch.setattr(
            TrainerCallback,
            "on_train_begin",
            lambda *_, **__: shutil.copytree("run", "killed", dirs_exist_ok=True) and None,
        )
        run("--seed 1 --overwrite_output_dir")
    run("--output_dir killed")
    assert "is finished" in capsys.readouterr().out
    assert contents("killed") == earlier


@pytest.mark.parametrize("failing", ["save_state", "_save"])
def test_a_final_save_that_fails_keeps_the_model_that_it_was_to_overwrite(failing, monkeypatch, refusal):
    run()
    earlier = contents("run")
    monkeypatch.setattr(CausalLMTrainer, failing, fill_the_disk)
    assert "No space left" in refusal(run, "--save_strategy no --overwrite_output_dir")
    assert contents("run") == earlier


def test_a_run_is_finished_after_its_card_even_if_that_fails(monkeypatch, caplog):
    was_finished = []

    def write_card(self):
        was_finished.append(RunRecord.read(Path("run")).finished)
        fill_the_disk(self)

    monkeypatch.setattr(CausalLMTrainer, "create_model_card", write_card)
    run()
    assert was_finished == [False] and RunRecord.read(Path("run")).finished
    assert "The model card" in caplog.text and "No space left" in caplog.text


def test_a_signal_during_the_final_save_lets_it_finish(monkeypatch):
    monkeypatch.setattr(CausalLMTrainer, "create_model_card", lambda self: signal.raise_signal(signal.SIGINT))
    run("--save_strategy no")
    assert RunRecord.read(Path("run")).finished


def test_a_finished_run_whose_model_is_cut_short_saves_it_again():
    run()
    whole = Path("run/model.safetensors").read_bytes()
    Path("run/model.safetensors").write_bytes(whole[:-10])
    run()
    assert Path("run/model.safetensors").read_bytes() == whole


def test_an_interrupted_overwrite_does_not_advise_overwriting_again(monkeypatch, capsys):
    monkeypatch.setattr(TrainerCallback, "on_step_end", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        run("--overwrite_output_dir")
    assert "Without --overwrite_output_dir" in capsys.readouterr().out


def test_a_named_checkpoint_that_is_passed_over_is_named(caplog):
    run("--save_steps 1 --save_total_limit 9")
    run("--resume_from_checkpoint run/checkpoint-1 --save_total_limit 9")
    run("--resume_from_checkpoint run/checkpoint-1 --max_steps 5")
    assert "resumed from run/checkpoint-1 before" in caplog.text
