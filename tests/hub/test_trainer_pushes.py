import inspect
import shutil
import signal
import threading
from pathlib import Path

import datasets
import pytest
import torch
from safetensors.numpy import load as load_arrays
from safetensors.torch import load
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback

from hf_pretrain import InputError
from hf_pretrain.errors import TrainingInterrupted
from tests.hub.runs import NAME, TEXTS, assert_same_logits, fetch, follow_the_card, trainer_for
from tests.mock_hub import TOKEN, Refusal
from tests.trainers.decoders import assert_same_weights

PATIENCE = 60


class AfterSave(TrainerCallback):
    def __init__(self, **actions):
        self.actions = actions

    def on_save(self, args, state, control, **kwargs):
        self.actions.get(f"step_{state.global_step}", lambda: None)()


def steps_pushed(hub):
    return [int(commit.message.split()[-1]) for commit in hub.commits(NAME)]


def folders_in(files):
    return {name.partition("/")[0] for name in files if "/" in name}


def slow_hub(hub, last_step):
    """A callback that holds the first push back, before it has read any weights, until `last_step` is saved."""
    begun, released = threading.Event(), threading.Event()
    hub.before["info"] = lambda: (begun.set(), released.wait(PATIENCE))
    return AfterSave(**{"step_1": lambda: begun.wait(PATIENCE), f"step_{last_step}": released.set})


@pytest.mark.parametrize(
    ("settings", "steps", "folders"),
    [
        ({"hub_strategy": "end"}, [], set()),
        ({"hub_strategy": "every_save"}, [1, 4], set()),
        ({"hub_strategy": "every_save", "hub_always_push": True}, [1, 2, 3, 4], set()),
        ({"hub_strategy": "checkpoint"}, [1, 4], {"last-checkpoint"}),
        ({"hub_strategy": "all_checkpoints"}, [1, 2, 3, 4], {f"checkpoint-{step}" for step in (1, 2, 3, 4)}),
    ],
)
def test_each_strategy_on_a_hub_slower_than_rotation(hub, tmp_path, settings, steps, folders):
    callbacks = [slow_hub(hub, 4)] if steps else []
    trainer = trainer_for(tmp_path, callbacks=callbacks, max_steps=4, save_total_limit=1, hub_token=TOKEN, **settings)
    (tmp_path / "notes.txt").write_text("private")
    trainer.train()
    assert steps_pushed(hub) == steps
    assert len({commit.files["model.safetensors"] for commit in hub.commits(NAME)}) == len(steps)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-4"]
    if steps:
        assert_same_logits(follow_the_card(hub), trainer.model)

    trainer.save_model()
    assert hub.commits(NAME)[-1].message == "Model save"
    assert_same_logits(AutoModelForCausalLM.from_pretrained(NAME), trainer.model)
    assert folders_in(hub.files(NAME)) == folders
    assert "notes.txt" not in hub.files(NAME)
    assert TOKEN.encode() not in (tmp_path / "training_args.bin").read_bytes()
    assert trainer.args.hub_token == TOKEN


def test_an_interrupted_run_goes_on_from_the_hub_alone(hub, tmp_path):
    settings = {"max_steps": 4, "save_steps": 2, "save_total_limit": 1}
    settings |= {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    unbroken = trainer_for(tmp_path / "unbroken", push_to_hub=False, **settings)
    unbroken.train()

    stop = AfterSave(step_2=lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(TrainingInterrupted):
        trainer_for(tmp_path / "lost", callbacks=[stop], hub_strategy="checkpoint", **settings).train()
    shutil.rmtree(tmp_path / "lost")
    assert steps_pushed(hub)[-1] == 3

    resumed = trainer_for(tmp_path / "resumed", hub_strategy="checkpoint", **settings)
    resumed.train(fetch("last-checkpoint"))
    assert_same_weights(resumed.model, unbroken.model, atol=0)


def test_a_streams_checkpoint_holds_no_training_text_and_still_resumes(hub, tmp_path, caplog):
    stream = datasets.Dataset.from_list(TEXTS).to_iterable_dataset()
    trainer_for(tmp_path / "first", dataset=stream, max_steps=1, hub_strategy="checkpoint").train()
    kept = load_arrays((tmp_path / "first/checkpoint-1/stream_0.safetensors").read_bytes())
    pushed = load_arrays(hub.files(NAME)["last-checkpoint/stream_0.safetensors"])
    assert any(array.size for array in kept.values()) and not any(array.size for array in pushed.values())
    assert "Resuming one skips them" in caplog.text

    resumed = trainer_for(tmp_path / "second", dataset=stream, max_steps=2, push_to_hub=False)
    assert resumed.train(fetch("last-checkpoint")).global_step == 2
    assert "was pushed without the rows that were read ahead" in caplog.text


def test_a_failed_push_is_reported_and_retried_before_the_next_save(hub, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("hf_pretrain.hub.queue._FIRST_PAUSE", 0)
    hub.failures["commit"], third_try = [500, 401], threading.Event()
    hub.before["commit"] = lambda: hub.failures["commit"] or third_try.set()
    trainer_for(tmp_path, callbacks=[AfterSave(step_1=lambda: third_try.wait(PATIENCE))], max_steps=2).train()
    assert steps_pushed(hub) == [1, 2]
    assert 'step 1" to ada/model failed: 500' in caplog.text and "failed: 401" in caplog.text


def test_a_hub_that_is_down_throughout_costs_no_training(hub, tmp_path, caplog):
    hub.failures["create"] = [503] * 100
    trainer = trainer_for(tmp_path, hub_strategy="all_checkpoints")
    assert trainer.train().global_step == 3
    assert 'step 2" is given up too' in caplog.text
    assert f"hf-pretrain push {tmp_path}/checkpoint-3 ada/model" in caplog.text
    with pytest.raises(InputError, match=f"failed: 503.*hf-pretrain push {tmp_path} ada/model"):
        trainer.push_to_hub()

    hub.failures = {"commit": [502]}
    trainer.push_to_hub()
    assert_same_logits(follow_the_card(hub), trainer.model)


def test_a_snapshot_that_cannot_be_written_costs_no_training(hub, tmp_path, caplog, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("hf_pretrain.hub.push.snapshot", full)
    assert trainer_for(tmp_path).train().global_step == 3
    assert "Step 3 is not pushed" in caplog.text


def test_waiting_pushes_give_way_on_a_full_disk(hub, tmp_path, caplog, monkeypatch):
    roomy = shutil.disk_usage(tmp_path)
    full = roomy._replace(free=1000)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: full if Path(path).resolve().is_relative_to(tmp_path) else roomy
    )
    trainer_for(tmp_path, callbacks=[slow_hub(hub, 3)], hub_strategy="all_checkpoints").train()
    assert steps_pushed(hub) == [1, 3]
    assert 'step 2" is given up' in caplog.text


def test_a_push_in_the_background_keeps_the_weights_it_was_given(hub, tmp_path):
    trainer = trainer_for(tmp_path / "my-run", push_to_hub=False, hub_model_id=None)
    released = threading.Event()
    hub.before["create"] = lambda: released.wait(PATIENCE)
    future = trainer.push_to_hub("First", blocking=False, revision="draft", private=True)
    Path("my-run/model.safetensors").write_bytes(b"a later save, half written")
    released.set()
    commit = future.result(PATIENCE)
    trainer._finish_current_push()

    assert hub.commits("ada/my-run", "draft")[-1].sha == commit.oid
    assert hub.repos["ada/my-run"].private and not hub.files("ada/my-run")
    torch.testing.assert_close(load(hub.files("ada/my-run", "draft")["model.safetensors"]), trainer.model.state_dict())
    assert_same_logits(follow_the_card(hub, "ada/my-run", "draft"), trainer.model)


def test_saving_elsewhere_saves_there_and_pushes(hub, tmp_path):
    trainer = trainer_for(tmp_path / "run")
    trainer.save_model("elsewhere")
    assert Path("elsewhere/model.safetensors").read_bytes() == hub.files(NAME)["model.safetensors"]


def test_snapshots_left_by_a_crash_are_removed(tmp_path):
    (tmp_path / ".pushing-checkpoint-old").mkdir()
    trainer_for(tmp_path, push_to_hub=False, max_steps=1).train()
    assert not (tmp_path / ".pushing-checkpoint-old").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hub_token": "hf_not_the_token"}, "refuses a push to ada/model .401.*hf auth login"),
        ({"hub_token": "hf_pasted badly\n"}, "space or a stray character"),
        ({"hub_model_id": "a/b/c"}, "cannot name a repository"),
    ],
)
def test_a_push_that_cannot_work_is_refused_before_training(tmp_path, settings, message):
    with pytest.raises(InputError, match=message) as refusal:
        trainer_for(tmp_path, **settings)
    assert "hf_" not in str(refusal.value)


def test_trainer_still_pushes_only_through_the_methods_that_we_replace():
    methods = inspect.getmembers(Trainer, inspect.isfunction)
    uses_the_hub = {name for name, method in methods if "hf_api()" in inspect.getsource(method)}
    assert uses_the_hub == {"init_hf_repo", "push_to_hub", "_push_from_checkpoint"}
    assert "self._finish_current_push()" in inspect.getsource(Trainer._finalize_training)
    assert "push_to_hub and not _internal_call" in inspect.getsource(Trainer.save_model)


@pytest.mark.parametrize("route", ["create", "info", "commit"])
def test_a_hub_that_stops_answering_holds_up_nothing(route, hub, tmp_path, caplog, monkeypatch):
    def hang():
        released.wait(PATIENCE)
        raise Refusal(503, "Too late")

    released, hub.before[route] = threading.Event(), hang
    with monkeypatch.context() as patch:
        patch.setattr("hf_pretrain.hub.repository._SECONDS_OF_SILENCE", {"connecting": 0.2, "pushing": 0.2})
        trainer = trainer_for(tmp_path, max_steps=1)
        assert trainer.train().global_step == 1
    assert "timed out. The model is safe" in caplog.text
    hub.before.clear()
    released.set()
    trainer.push_to_hub()
    assert_same_logits(follow_the_card(hub), trainer.model)
