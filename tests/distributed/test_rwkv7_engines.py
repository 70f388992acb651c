"""RWKV-7 in shards. Its layers share the first one's values, and its kernels read weights through NumPy."""

import os

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hf_pretrain import CausalLMTrainer
from hf_pretrain.formats.rwkv7_states import load_states, save_states, tune_states
from hf_pretrain.ops import rwkv_elementwise
from hf_pretrain.runs import built_in_shards
from hf_pretrain.trainers.callbacks.curves import TrainingCurves
from tests.launch import launch, launched_arguments
from tests.trainers.decoders import decoder, documents

ENGINES = {"fsdp": {"fsdp": True}, "zero3": {"deepspeed": "zero3"}}
SETTINGS = {"max_steps": 2, "learning_rate": 0.02, "adam_epsilon": 0.01, "save_strategy": "no"}
STARTS = {
    "new": lambda folder: AutoModelForCausalLM.from_config(CONFIG),
    "saved": lambda folder: AutoModelForCausalLM.from_pretrained(folder / "start"),
    "tuned": lambda folder: tune_states(load_states(STARTS["saved"](folder), folder / "states.pth")),
}
CONFIG = decoder("rwkv7").config


def train_from_each_start(folder, engine=None):
    rows = 2 // int(os.environ.get("WORLD_SIZE", 1))
    settings = SETTINGS | ENGINES.get(engine, {}) | {"activation_checkpointing": True}
    for name, start in STARTS.items():
        args = launched_arguments(folder / f"{engine}-{name}", per_device_train_batch_size=rows, **settings)
        with built_in_shards(args):
            model = start(folder)
        trainer = CausalLMTrainer(model, args, train_dataset=documents([16, 3, 9, 4, 2, 14, 15]), max_length=16)
        trainer.remove_callback(TrainingCurves)
        if name != "new":
            with pytest.MonkeyPatch.context() as monkeypatch:
                monkeypatch.setattr(rwkv_elementwise, "_ELEMENTS_PER_THREAD", 1)
                trainer.train()
        trainer.save_model()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    decoder("rwkv7").save_pretrained(folder / "start")
    save_states(decoder("rwkv7", has_start_states=True), folder / "states.pth")
    train_from_each_start(folder)
    return folder


@pytest.mark.parametrize("engine", ENGINES)
def test_two_processes_build_train_and_tune_states_as_one_does(engine, folder):
    if engine == "zero3":
        pytest.importorskip("deepspeed")
    launch(train_from_each_start, folder, engine)
    for name in STARTS:
        weights = [load_file(folder / f"{each}-{name}/model.safetensors") for each in (engine, None)]
        if name == "new":  # The matrices are random, and an orthogonal one has only one singular value.
            weights = [{key: x.norm() if x.ndim == 2 else x for key, x in each.items()} for each in weights]
        torch.testing.assert_close(*weights, atol=1e-4 if name == "new" else 1e-5, rtol=0)
