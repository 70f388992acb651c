"""Checksums, and the checkpoints that a run must leave alone."""

import json
import shutil

import pytest
from transformers import Trainer

from hf_pretrain import InputError
from hf_pretrain.files.checkpoints import fault_of
from tests.trainers.base.runs import At, saved_steps, trained
from tests.trainers.decoders import assert_same_weights, documents


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit_manifest(checkpoint, change):
    manifest = json.loads((checkpoint / "checkpoint.json").read_text())
    (checkpoint / "checkpoint.json").write_text(json.dumps(change(manifest)))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def run(unbroken, tmp_path):
    return shutil.copytree(unbroken.args.output_dir, tmp_path / "run")


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth"])
def test_one_flipped_bit_is_found(name, run):
    assert fault_of(run / "checkpoint-6") is None
    flip_a_bit(run / "checkpoint-6" / name)
    assert fault_of(run / "checkpoint-6") == f"{name} is damaged"


@pytest.mark.parametrize(
    ("name", "old", "new", "is_damage"),
    [
        ("trainer_state.json", '"global_step": 6', '"global_step": 7', True),
        ("trainer_state.json", '"save_steps": 2', '"save_steps": 200', False),
        ("config.json", '"resid_pdrop": 0.1', '"resid_pdrop": 0.2', False),
        ("config.json", "{", "\0", True),
        ("checkpoint.json", "{", "\0", True),
        ("checkpoint.json", '"checksums"', '"checksuns"', True),
    ],
)
def test_an_edit_of_json_is_told_from_damage(name, old, new, is_damage, run):
    path = run / "checkpoint-6" / name
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    assert fault_of(path.parent) == (f"{name} is damaged" if is_damage else None)


@pytest.mark.parametrize("name", ["model.safetensors", "checkpoint.json"])
def test_a_damaged_checkpoint_is_set_aside_when_its_step_comes_again(name, run, unbroken):
    path = run / "checkpoint-6" / name
    path.write_bytes(bytes(64) + path.read_bytes()[64:])
    damaged = contents(path.parent)
    assert_same_weights(trained(run, resume=True, save_total_limit=1).model, unbroken.model, atol=0)
    assert contents(run / "set-aside/checkpoint-6") == damaged
    assert (saved_steps(run), fault_of(run / "checkpoint-6")) == ([6], None)


def test_a_damaged_checkpoint_is_never_rotated_and_does_not_displace_a_good_one(run):
    flip_a_bit(run / "checkpoint-6/optimizer.pt")
    trained(run, resume=True, save_total_limit=1, max_steps=5, save_steps=5)
    assert saved_steps(run) == [5, 6]
    for last in 7, 9:  # The second run starts beyond it, and never reads it.
        trained(run, resume=True, save_total_limit=1, max_steps=last, save_steps=last)
        assert saved_steps(run) == [6, last]


def test_checkpoints_of_other_runs_are_neither_rotated_nor_replaced(run, tmp_path):
    trained(tmp_path / "other", max_steps=1)
    shutil.copytree(tmp_path / "other/checkpoint-1", run / "checkpoint-1")
    trained(run, resume=True, save_total_limit=1, max_steps=8)
    assert saved_steps(run) == [1, 8]
    for place in "checkpoint-1", "checkpoint-1.2":
        earlier = contents(run / "checkpoint-1")
        trained(run, max_steps=1)
        assert contents(run / "set-aside" / place) == earlier


def test_the_stock_trainers_checkpoints_are_not_rotated(tmp_path):
    labelled = [example | {"labels": example["input_ids"]} for example in documents([16] * 10)]
    trained(tmp_path, kind=Trainer, data=labelled, max_steps=2)
    trained(tmp_path, resume=True, save_total_limit=1)
    assert saved_steps(tmp_path) == [2, 6]


def test_format_1_resumes_and_rotates_without_the_source_files_that_it_lists(run, unbroken):
    def as_format_1(manifest):
        files = manifest["files"] | {"modeling_rwkv4.py": 100}
        return {"run": 1, "settings": manifest["settings"], "files": files, "format_version": 1}

    shutil.rmtree(run / "checkpoint-6")
    for step in 2, 4:
        edit_manifest(run / f"checkpoint-{step}", as_format_1)
    assert_same_weights(trained(run, resume=True, save_total_limit=1).model, unbroken.model, atol=0)
    assert saved_steps(run) == [6]


def test_a_damaged_best_model_is_not_loaded(tmp_path):
    worsen = At("on_step_end", 3, lambda model: model.lm_head.weight.data.mul_(5))
    spoil = At("on_save", 4, lambda _: flip_a_bit(tmp_path / "checkpoint-2/model.safetensors"))
    with pytest.raises(InputError, match=r"checkpoint-2: held the best model, but model\.safetensors is damaged"):
        trained(tmp_path, worsen, spoil, max_steps=4, eval_strategy="steps", eval_steps=2, load_best_model_at_end=True)
