"""ZeRO checkpoints from two processes, resumed on one, two and three."""

import dataclasses
import os

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

from hf_pretrain import CausalLMTrainer, InputError
from hf_pretrain.distributed.deepspeed_config import keep_accumulation_dtype
from hf_pretrain.files.checkpoints import MANIFEST_NAME, Manifest
from hf_pretrain.files.writing import write_json
from hf_pretrain.trainers.callbacks.curves import TrainingCurves
from tests.launch import launch, launched_arguments, outcomes_of
from tests.trainers.decoders import decoder, documents

pytest.importorskip("deepspeed")

EXAMPLES = documents([16, 3, 9, 16, 2, 14, 15, 7, 11, 5, 6] * 2)
SETTINGS = {"learning_rate": 0.02, "adam_epsilon": 0.01, "weight_decay": 0.1, "max_steps": 4, "save_steps": 2}


def train(folder, run, engine, resume=None, **changes):
    """Steps of six rows, however many processes share them. One weight is frozen, and a resumed run must load it."""
    replicas = int(os.environ["WORLD_SIZE"]) // (2 if engine == "tensor_parallel" else 1)
    settings = SETTINGS | {"per_device_train_batch_size": 6 // replicas, "deepspeed": engine} | changes
    args = launched_arguments(folder / run, **settings)
    model = AutoModelForCausalLM.from_pretrained(folder / ("other" if resume else "start"))
    model.model.layers[0].self_attn.o_proj.requires_grad_(False)
    if engine == "zero1":  # The group without decay is so small that a second process holds only its padding.
        for name, weight in model.named_parameters():
            weight.requires_grad &= "norm" not in name
        model.bias = nn.Parameter(torch.zeros(1))
    trainer = CausalLMTrainer(model, args, train_dataset=EXAMPLES, eval_dataset=EXAMPLES, max_length=16)
    trainer.remove_callback(TrainingCurves)
    trainer.compute_metrics = lambda _: {"step": trainer.state.global_step}
    trainer.train(resume and str(folder / resume))
    trainer.save_model()


def start(folder, name="llama"):
    model = decoder(name, num_hidden_layers=1)
    model.save_pretrained(folder / "start")
    for weight in model.parameters():
        weight.data.normal_()
    model.save_pretrained(folder / "other")


def difference(actual, expected):
    actual, expected = (load_file(folder / "model.safetensors") for folder in (actual, expected))
    assert actual.keys() == expected.keys()
    return max((actual[name] - expected[name]).abs().max().item() for name in expected)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def unbroken_and_resumed(folder, engine):
    train(folder, "unbroken", engine)
    train(folder, "on-2", engine, "unbroken/checkpoint-2")


def killed_while_converting(folder, engine):
    from deepspeed.checkpoint import ds_to_universal

    ds_to_universal._save_optimizer_state = ds_to_universal._save_optimizer_state_stage3 = lambda *_: os._exit(9)
    train(folder, "on-3", engine, "unbroken/checkpoint-2")


@pytest.mark.parametrize("engine", ["zero2", "zero3"])
def test_resumes_on_any_number_of_processes(engine, tmp_path):
    start(tmp_path)
    launch(unbroken_and_resumed, tmp_path, engine)
    before = contents(tmp_path / "unbroken")
    assert outcomes_of(killed_while_converting, tmp_path, engine, processes=1)[0].status == 9
    assert contents(tmp_path / "on-3/.universal")
    for processes in 1, 3:
        launch(train, tmp_path, f"on-{processes}", engine, "unbroken/checkpoint-2", processes=processes)

    found = [difference(tmp_path / f"on-{n}/checkpoint-4", tmp_path / "unbroken/checkpoint-4") for n in (2, 1, 3)]
    assert found[0] == 0
    assert max(found) < 1e-6
    assert contents(tmp_path / "unbroken") == before
    assert not (tmp_path / "on-3/.universal").exists()


BEST = {"load_best_model_at_end": True, "metric_for_best_model": "step", "greater_is_better": False}


def with_an_early_best(folder, resume, steps):
    train(folder, "run", "zero1", resume, **BEST, eval_strategy="steps", eval_steps=2, max_steps=steps)


def saved_in_other_ways(folder):
    with_an_early_best(folder, None, 2)
    train(folder, "sgd", "zero1", optim="sgd", max_steps=2)


def resumed_in_other_ways(folder):
    with_an_early_best(folder, "run/checkpoint-2", 4)
    with pytest.raises(InputError, match=r"Adam's two moments\. Resume on 1"):
        train(folder, "sgd", "zero1", "sgd/checkpoint-2", optim="sgd")
    train(folder, "clipped", "zero1", "run/checkpoint-2", max_grad_norm=1e-9, adam_beta1=0.0, weight_decay=0)


def test_a_best_model_new_settings_and_other_optimizers(tmp_path):
    start(tmp_path)
    launch(saved_in_other_ways, tmp_path, processes=1)
    launch(resumed_in_other_ways, tmp_path)
    assert difference(tmp_path / "run", tmp_path / "run/checkpoint-2") == 0
    assert difference(tmp_path / "run", tmp_path / "run/checkpoint-4") > 1e-3
    assert difference(tmp_path / "clipped", tmp_path / "run/checkpoint-2") < 1e-6


def in_bf16_with_a_new_file(folder):
    train(folder, "run", {"zero_optimization": {"stage": 1}}, bf16=True, max_steps=2)
    in_fp32 = {"zero_optimization": {"stage": 1}, "data_types": {"grad_accum_dtype": "fp32"}}
    train(folder, "run", in_fp32, "run/checkpoint-2", bf16=True)


def test_a_checkpoint_records_the_accumulation_dtype_that_really_ran(tmp_path):
    start(tmp_path)
    launch(in_bf16_with_a_new_file, tmp_path, processes=1)
    assert Manifest.read(tmp_path / "run/checkpoint-4").settings["grad_accum_dtype"] is None


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return torch.save, (0, str(self.path))


def test_the_accumulation_dtype_is_read_without_running_code(tmp_path):
    def resumed_dtype():
        config = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
        keep_accumulation_dtype(config, tmp_path)
        return config["data_types"]["grad_accum_dtype"]

    (tmp_path / "global_step2").mkdir()
    state = {"ds_config": {}, "other": Touch(tmp_path / "ran")}
    torch.save(state, tmp_path / "global_step2/mp_rank_00_model_states.pt")
    assert resumed_dtype() is None  # As the release saved it, with no record in the manifest.
    assert not (tmp_path / "ran").exists()
    write_json(tmp_path / MANIFEST_NAME, dataclasses.asdict(Manifest(settings={"grad_accum_dtype": "bf16"})))
    assert resumed_dtype() == "bf16"
