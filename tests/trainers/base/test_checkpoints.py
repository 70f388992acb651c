import inspect
import json
import resource
import shutil
from pathlib import Path

import pytest
import torch
from transformers import Trainer

from hf_pretrain import CharTokenizer, InputError
from tests.sweeps import covering
from tests.trainers.base.runs import At, saved_steps, trained, trainer_in
from tests.trainers.decoders import assert_same_weights, documents, logged

FILES = ["model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json", "config.json"]


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def crash(model):
    raise ZeroDivisionError


def test_trainer_calls_the_private_hooks_in_the_order_that_the_base_relies_on():
    def in_order(method, *calls):
        source = inspect.getsource(method)
        places = [source.index(call) for call in calls]
        return places == sorted(places)

    assert in_order(Trainer._save_checkpoint, "self.save_model(", "self._save_rng_state(", "rotate_checkpoints(")
    assert in_order(
        Trainer._run_epoch, "self._get_grad_norm(", "self.optimizer.step(", "self._maybe_log_save_evaluate("
    )
    assert in_order(Trainer._maybe_log_save_evaluate, "self._evaluate(", "self._save_checkpoint(", ".on_save(")
    assert in_order(
        Trainer._prepare_for_training,
        "self.create_scheduler(",
        "deepspeed_load_checkpoint(",
        "self._load_optimizer_and_scheduler(",
    )
    assert in_order(
        Trainer._inner_training_loop, "get_train_dataloader(", "self._init_training_state(", "self._finalize_training("
    )
    parameters = list(inspect.signature(Trainer._init_training_state).parameters)
    assert parameters[1:3] == ["max_steps", "num_update_steps_per_epoch"]


@pytest.mark.parametrize(("name", "damage"), covering(FILES, [cut, Path.unlink]))
def test_a_damaged_checkpoint_is_skipped_for_the_one_before(name, damage, tmp_path, caplog):
    unbroken = trained(tmp_path)
    shutil.rmtree(tmp_path / "checkpoint-6")
    damage(tmp_path / "checkpoint-4" / name)
    with pytest.raises(InputError, match=rf"not a complete checkpoint \({name}.*checkpoint-2 is complete"):
        trained(tmp_path, resume=tmp_path / "checkpoint-4")
    assert_same_weights(trained(tmp_path, resume=True).model, unbroken.model, atol=0)
    assert f"checkpoint-4 is skipped: {name}" in caplog.text


def test_empty_and_unfinished_checkpoints_are_skipped(tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        fail_from_now = At("on_step_end", 4, lambda _: patch.setattr(Trainer, "_save_scaler", lambda *_: 1 / 0))
        trained(tmp_path, fail_from_now, save_total_limit=1)
    (tmp_path / "checkpoint-5").mkdir()
    assert_same_weights(trained(tmp_path, resume=True).model, trained(tmp_path / "unbroken").model, atol=0)
    assert "checkpoint-4 is skipped: it was not written to its end" in caplog.text


def test_nothing_to_resume_from_is_a_clear_error(tmp_path):
    with pytest.raises(InputError, match="holds no complete checkpoint"):
        trained(tmp_path, resume=True)
    with pytest.raises(InputError, match="there is no such folder"):
        trained(tmp_path, resume=tmp_path / "checkpoint-2")


def test_the_stock_trainers_checkpoints_are_inspected(tmp_path, caplog):
    labelled = [example | {"labels": example["input_ids"]} for example in documents([16] * 10)]
    trained(tmp_path, kind=Trainer, data=labelled)
    (tmp_path / "checkpoint-6/optimizer.pt").unlink()
    cut(tmp_path / "checkpoint-4/model.safetensors")
    assert len(logged(trained(tmp_path, resume=True), "loss")) == 6
    assert "checkpoint-6 is skipped: optimizer.pt is missing" in caplog.text
    assert "checkpoint-4 is skipped: model.safetensors is cut short" in caplog.text


def test_a_newer_format_is_refused(tmp_path):
    trained(tmp_path, max_steps=2)
    (tmp_path / "checkpoint-2/checkpoint.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(InputError, match="newer hf_pretrain"):
        trained(tmp_path, resume=True)


def test_rotation_keeps_the_limit_and_neither_counts_nor_deletes_broken_checkpoints(tmp_path):
    break_one = At("on_save", 4, lambda _: cut(tmp_path / "checkpoint-4/optimizer.pt"))
    trainer = trained(tmp_path, break_one, save_total_limit=2)
    assert saved_steps(tmp_path) == [2, 4, 6]
    assert trainer.args.save_total_limit == 2
    assert torch.load(tmp_path / "checkpoint-6/training_args.bin", weights_only=False).save_total_limit == 2


def test_rotation_keeps_the_best_and_the_newest(tmp_path):
    worsen = At("on_step_end", 3, lambda model: model.lm_head.weight.data.mul_(5))
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    trained(tmp_path, worsen, save_total_limit=1, **best)
    assert saved_steps(tmp_path) == [2, 6]


def test_a_new_run_in_a_used_folder_spares_the_old_checkpoints_and_resumes_its_own(tmp_path, caplog):
    trained(tmp_path, save_total_limit=1)
    with pytest.raises(ZeroDivisionError):
        trained(tmp_path, At("on_step_end", 3, crash), save_total_limit=1, seed=1)
    assert "holds checkpoint-6 of an earlier run" in caplog.text
    assert saved_steps(tmp_path) == [2, 6]
    assert_same_weights(trained(tmp_path, resume=True, seed=1).model, trained(tmp_path / "new", seed=1).model, atol=0)


@pytest.mark.parametrize("failing", ["model.safetensors", "optimizer.pt"])
def test_a_full_disk_is_a_clear_error_and_the_last_checkpoint_stays(failing, tmp_path):
    def fill_the_disk(model):
        size = (tmp_path / "checkpoint-2" / failing).stat().st_size
        resource.setrlimit(resource.RLIMIT_FSIZE, (size - 100, limits[1]))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    trainer = trainer_in(tmp_path, At("on_step_end", 4, fill_the_disk), save_total_limit=1, logging_steps=100)
    try:
        with pytest.raises(InputError, match=r"checkpoint-4: cannot be written .*checkpoint-2 is complete\. Make room"):
            trainer.train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved_steps(tmp_path) == [2]
    assert_same_weights(trained(tmp_path, resume=True).model, trained(tmp_path / "unbroken").model, atol=0)


@pytest.mark.parametrize("damage", [cut, lambda path: path.unlink()], ids=["cut", "missing"])
def test_a_checkpoint_without_its_manifest_is_not_skipped_in_silence(damage, tmp_path, caplog):
    trained(tmp_path)
    damage(tmp_path / "checkpoint-6" / "checkpoint.json")
    trained(tmp_path, resume=True)
    assert "checkpoint-6 is skipped" in caplog.text


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_disk_that_fills_under_the_tokenizer_is_a_clear_error(tmp_path):
    trainer = trainer_in(tmp_path)
    trainer.processing_class = CharTokenizer.from_text("abc")
    (tmp_path / "tokenizer.json").symlink_to("/dev/full")
    with pytest.raises(InputError, match="No space left"):
        trainer.save_model()


def test_a_repeated_trial_keeps_its_own_newest_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "_get_output_dir", lambda self, trial: str(tmp_path / "run-0"))
    trained(tmp_path, save_total_limit=1)
    trained(tmp_path, save_total_limit=1, max_steps=4)
    assert saved_steps(tmp_path / "run-0") == [4, 6]
