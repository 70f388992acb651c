"""Saves in the background and by the clock. A gate holds the thread back, so that training really overtakes it."""

import errno
import functools
import itertools
import os
import signal
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback, modeling_utils

from hf_pretrain import InputError, TrainingInterrupted
from hf_pretrain.distributed.background import BackgroundWriter
from hf_pretrain.files import checkpoints, checksums
from hf_pretrain.trainers.base import save_clock
from tests.launch import launch
from tests.trainers.base.runs import At, saved_steps, send, trained, trainer_in
from tests.trainers.base.test_damage import flip_a_bit
from tests.trainers.base.test_schedule_free import AveragedSGD
from tests.trainers.decoders import assert_same_weights


def saving(folder, *callbacks, background=True, minutes=None, **changes):
    trainer = trainer_in(folder, *callbacks, **changes)
    trainer.save_in_background, trainer.save_minutes = background, minutes
    return trainer


def hold_writes_until_waited_for(patch):
    gate, run, wait = threading.Semaphore(0), BackgroundWriter._run, BackgroundWriter.wait
    patch.setattr(BackgroundWriter, "_run", lambda *args: gate.acquire(timeout=60) and run(*args))
    patch.setattr(BackgroundWriter, "wait", lambda self: (gate.release(), wait(self)))


@pytest.fixture
def slow_disk(monkeypatch):
    hold_writes_until_waited_for(monkeypatch)


def assert_same_checkpoints(one, other, steps=(2, 4, 6)):
    for step in steps:
        assert checkpoints.fault_of(one / f"checkpoint-{step}") is None
        first, second = (load_file(each / f"checkpoint-{step}/model.safetensors") for each in (one, other))
        torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize("optimizer", [None, (AveragedSGD, {})], ids=["adamw", "schedule-free"])
def test_a_checkpoint_holds_its_own_step_though_training_has_gone_on(optimizer, tmp_path, slow_disk):
    def run(name, background, resume=None):
        trainer = saving(tmp_path / name, background=background)
        trainer.optimizer_cls_and_kwargs = optimizer
        trainer.train(resume)
        return trainer.model

    plain, _ = run("plain", False), run("run", True)
    assert_same_checkpoints(tmp_path / "run", tmp_path / "plain")
    assert_same_weights(run("resumed", False, tmp_path / "run/checkpoint-2"), plain, atol=0)


def test_a_checkpoint_counts_rotates_and_is_pushed_only_once_it_is_complete(tmp_path, slow_disk):
    class Observer(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            newest = trainer.newest_checkpoint
            steps.append((newest and newest.name[-1], saved_steps(tmp_path)))

        def on_save(self, args, state, control, **_):
            note("on_save", tmp_path / f"checkpoint-{state.global_step}")

    def note(event, checkpoint):
        events.append((event, trainer.state.global_step, checkpoints.fault_of(checkpoint)))

    steps, events, trainer = [], [], saving(tmp_path, Observer(), save_total_limit=1, max_steps=7)
    trainer.publisher.push_checkpoint = functools.partial(note, "push")
    trainer.train()
    assert steps[2:] == [(None, [2]), (None, [2]), ("2", [2, 4]), ("2", [2, 4]), ("4", [4, 6])]
    assert events == [(event, step, None) for step in (2, 4, 6, 7) for event in ("push", "on_save")]
    assert saved_steps(tmp_path) == [7]


def test_a_finished_write_is_noticed_at_the_next_step(tmp_path):
    seen, join = [], At("on_step_end", 3, lambda _: trainer._checkpointer._writer._thread.join())
    trainer = saving(tmp_path, join, At("on_step_begin", 3, lambda _: seen.append(trainer.newest_checkpoint)))
    trainer.train()
    assert seen == [tmp_path / "checkpoint-2"]


def test_the_best_checkpoint_is_kept_and_loaded(tmp_path, slow_disk):
    worsen = At("on_step_end", 3, lambda model: model.lm_head.weight.data.mul_(5))
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "save_total_limit": 1}
    trainer = saving(tmp_path / "run", worsen, **best)
    trainer.train()
    assert saved_steps(tmp_path / "run") == [2, 6]
    assert_same_weights(trainer.model, trained(tmp_path / "plain", worsen, **best).model, atol=0)


@pytest.mark.parametrize(
    ("action", "error", "steps"), [(send(signal.SIGTERM), TrainingInterrupted, [2, 3]), (len, TypeError, [2])]
)
def test_a_signal_or_an_error_waits_for_the_save_in_flight(action, error, steps, tmp_path, slow_disk):
    with pytest.raises(error):
        saving(tmp_path, At("on_step_begin", 2, action)).train()
    assert {step: checkpoints.fault_of(tmp_path / f"checkpoint-{step}") for step in saved_steps(tmp_path)} == (
        dict.fromkeys(steps)
    )


def test_after_a_second_ctrl_c_the_thread_writes_nothing_more(tmp_path, slow_disk):
    def interrupt(model):
        raise KeyboardInterrupt

    trainer = saving(tmp_path, At("on_step_begin", 2, interrupt))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer._checkpointer._writer.wait()
    assert checkpoints.is_unfinished(tmp_path / "checkpoint-2")
    assert not (tmp_path / "checkpoint-2/optimizer.pt").exists()


def no_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def fill_the_disk_at(step, patch):
    def flush(path):
        if f"checkpoint-{step}" in path.parts:
            no_space()

    patch.setattr(checkpoints, "flush", flush)


@pytest.mark.parametrize("step", [4, 6])
def test_a_failed_write_ends_the_run_and_the_last_checkpoint_stays(step, tmp_path, monkeypatch):
    fill_the_disk_at(step, monkeypatch)
    with pytest.raises(InputError, match=rf"checkpoint-{step}: cannot be written .*checkpoint-{step - 2} is complete"):
        saving(tmp_path, save_total_limit=1).train()
    assert saved_steps(tmp_path) == [step - 2]


def a_minute_passes_in_each_step(patch):
    minutes, now = itertools.count(1), [0]

    class Step(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            now[0] = 60 * next(minutes)

    patch.setattr(save_clock, "monotonic", lambda: now[0])
    return Step()


@pytest.mark.parametrize(
    ("settings", "steps"), [({"save_strategy": "no"}, [3, 6, 9]), ({"save_steps": 4}, [3, 4, 7, 8, 9])]
)
def test_the_clock_counts_from_the_last_save_of_either_kind(settings, steps, tmp_path, monkeypatch):
    saving(
        tmp_path, a_minute_passes_in_each_step(monkeypatch), background=False, minutes=2.5, max_steps=9, **settings
    ).train()
    assert saved_steps(tmp_path) == steps


def test_a_save_by_the_clock_at_an_epochs_end_follows_its_evaluation(tmp_path, monkeypatch):
    by_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    saving(tmp_path, a_minute_passes_in_each_step(monkeypatch), minutes=5, **by_epoch).train()
    assert "eval_loss" in (tmp_path / "checkpoint-5/trainer_state.json").read_text()


def on_two_processes(folder, engine):
    is_second = os.environ["RANK"] == "1"
    trained(folder / "plain", **engine)
    with pytest.MonkeyPatch.context() as patch:  # Only one process's clock runs.
        hold_writes_until_waited_for(patch)
        clock = [a_minute_passes_in_each_step(patch)] if is_second else []
        saving(folder / "run", *clock, minutes=2, save_strategy="no", **engine).train()
    assert_same_checkpoints(folder / "run", folder / "plain")

    torch.distributed.barrier()
    if is_second:
        for step, name in (4, "rng_state_0.pth"), (6, "rng_state_1.pth"):
            flip_a_bit(folder / f"run/checkpoint-{step}" / name)
    torch.distributed.barrier()
    with pytest.MonkeyPatch.context() as patch:
        read, checksum = [], checksums.checksum
        patch.setattr(checksums, "checksum", lambda path: read.append(path) or checksum(path))
        assert checkpoints.newest_whole(folder / "run", torch.distributed.group.WORLD).name == "checkpoint-2"
    trained(folder / "run", resume=True, **engine)
    assert_same_checkpoints(folder / "run", folder / "plain")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="checkpoint-4: cannot be written"):
        save = modeling_utils.safe_save_file  # Only the first process calls it, and the shards' collectives follow.
        patch.setattr(
            modeling_utils,
            "safe_save_file",
            lambda weights, path, **kwargs: no_space() if "checkpoint-4" in path else save(weights, path, **kwargs),
        )
        saving(folder / "full", **engine).train()
    return {path for path in read if "checkpoint-2" in path.parts}


ENGINES = {"fsdp": {"fsdp": True}, "zero3": {"deepspeed": "zero3"}}


@pytest.mark.parametrize("engine", ENGINES)
def test_processes_agree_on_the_clock_on_damage_and_on_a_failed_write(engine, tmp_path):
    first, second = launch(on_two_processes, tmp_path, ENGINES[engine])
    listed = checkpoints.Manifest.read(tmp_path / "run/checkpoint-2").files
    assert first and second and not first & second
    assert first | second == {Path(tmp_path, "run/checkpoint-2", name) for name in listed}
    assert saved_steps(tmp_path / "full") == [2]
