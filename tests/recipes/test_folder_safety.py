"""One live run to a folder, and no new start beside checkpoints that might be restored."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import TrainerCallback

from hf_pretrain import CausalLMTrainer, InputError
from hf_pretrain.files.locking import locked
from hf_pretrain.runs import Run
from tests.recipes.test_crash_windows import contents
from tests.recipes.test_pretrain_rwkv import run, text_file  # noqa: F401
from tests.trainers.base.runs import trained
from tests.trainers.base.test_damage import flip_a_bit

TRY_THE_LOCK = "import os; os.lockf(os.open('run/.lock', os.O_RDWR | os.O_CREAT), os.F_TLOCK, 0)"


@contextlib.contextmanager
def live_run():
    """Yield the id of a process that holds the lock, and has forked a worker that lives until the block ends."""
    (ready, say_ready), (end, say_end) = os.pipe(), os.pipe()
    Path("run").mkdir(exist_ok=True)
    if not (process := os.fork()):
        try:
            os.close(say_end)
            with locked(Path("run")):
                if os.fork():
                    os.write(say_ready, b"!")
                os.read(end, 1)
        finally:
            os._exit(0)
    os.close(say_ready)
    try:
        assert os.read(ready, 1)
        yield process
    finally:
        for descriptor in ready, end, say_end:
            os.close(descriptor)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(process, 0)


def test_a_live_run_keeps_others_out_and_a_killed_one_does_not(refusal):
    with live_run() as process:
        for flags in "", "--overwrite_output_dir":
            assert f"run: is in use by a live run (process {process} on " in refusal(run, flags)
        with pytest.raises(InputError, match="in use by a live run"):
            trained("run")
        trained("run", save_strategy="no", max_steps=1)
        Path("run/training_curves.png").unlink(missing_ok=True)
        os.kill(process, signal.SIGKILL)
        os.waitpid(process, 0)
        run()
    assert Path("run/model.safetensors").exists() and not Path("run/.lock").exists()


def test_a_recipe_holds_the_lock_until_its_model_is_saved(monkeypatch):
    def try_the_lock(*args, **kwargs):
        errors.append(subprocess.run([sys.executable, "-ISc", TRY_THE_LOCK], capture_output=True).stderr)

    errors = []
    monkeypatch.setattr(TrainerCallback, "on_train_begin", try_the_lock)
    monkeypatch.setattr(CausalLMTrainer, "create_model_card", try_the_lock)
    run("--save_strategy no")
    assert len(errors) > 1 and all(b"BlockingIOError" in error or b"PermissionError" in error for error in errors)


def test_a_run_that_came_and_went_while_the_model_was_built_is_not_overwritten(monkeypatch, refusal):
    run("--output_dir quick --seed 1")
    train = Run.train
    monkeypatch.setattr(
        Run, "train", lambda *args: shutil.copytree("quick", "run", dirs_exist_ok=True) and train(*args)
    )
    assert "another run has written to it" in refusal(run)
    assert contents("run") == contents("quick")


def test_a_run_does_not_start_again_beside_a_checkpoint_that_it_cannot_read(refusal):
    run("--save_in_background --save_minutes 60")
    Path("run/model.safetensors").unlink()
    flip_a_bit(Path("run/checkpoint-4/model.safetensors"))
    before = contents("run")
    assert "none of its checkpoints can be read (checkpoint-4)" in refusal(run)
    assert contents("run") == before

    flip_a_bit(Path("run/checkpoint-4/model.safetensors"))
    for source in (sources := list(Path("run/checkpoint-4").glob("*.py"))):
        source.unlink()
    run()
    assert sources and Path("run/model.safetensors").exists() and not Path("run/set-aside").exists()
