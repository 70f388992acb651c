"""A trained adapter's reference, shared prompts and logits in chunks under each engine, against plain passes on one.

With ALL_CASES=1 in the environment, every engine runs every case, which takes a few minutes.
"""

import os
from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hf_pretrain.trainers.callbacks.curves import TrainingCurves
from hf_pretrain.trainers.rl import output_layer
from hf_pretrain.trainers.rl.policy import Policy
from tests.launch import launch, launched_arguments
from tests.trainers.decoders import logged
from tests.trainers.rl.plain import policy
from tests.trainers.rl.plain_grpo import grpo_trainer

pytest.importorskip("deepspeed")

SETTINGS = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 2, "save_steps": 1, "logging_steps": 1}
ENGINES = {"zero3": {"deepspeed": "zero3"}, "fsdp": {"fsdp": True}}
CASES = {"adapter": "llama"}
if os.environ.get("ALL_CASES"):
    ENGINES |= {"ddp": {}, "zero2": {"deepspeed": "zero2"}}
    CASES |= {"tied": "qwen2", "biased": "phi", "normalized": "baichuan2-13b"}


def train(folder, run, case, checkpoint=None, **settings):
    args = launched_arguments(folder / case / run, **SETTINGS | settings, activation_checkpointing=True)
    model = AutoModelForCausalLM.from_pretrained(folder / case / "start")
    if case == "adapter":
        model = PeftModel.from_pretrained(model, checkpoint or folder / case / "trained", is_trainable=True)
        if args.process_index and settings.get("fsdp"):  # Only the first process need load weights.
            model.load_state_dict({key: each.to("meta") for key, each in model.state_dict().items()}, assign=True)
    trainer = grpo_trainer(model, args, beta=0.5, max_completion_length=3)
    trainer.remove_callback(TrainingCurves)
    trainer.train(checkpoint and str(checkpoint))
    trainer.save_model()
    return {name: logged(trainer, name) for name in ("loss", "kl")}


def train_and_resume(folder, engine):
    output_layer.LARGE_VOCABULARY, output_layer.rows_per_chunk = 1, lambda *_: 4
    output_layer.MOST_LOGITS = 2**20 * int(os.environ["RANK"])  # One process holds its logits, and one does not.
    settings, figures = ENGINES[engine] | {"per_device_train_batch_size": 4}, {}
    for case in CASES:
        figures[case] = train(folder, "two", case, **settings)
        train(folder, "resumed", case, folder / case / "two/checkpoint-1", **settings)
    return figures


@pytest.mark.parametrize("engine", ENGINES)
def test_equals_plain_passes_and_resumes(engine, tmp_path):
    for case, name in CASES.items():
        policy(name).save_pretrained(tmp_path / case / "start")
    adapter = LoraConfig(r=2, init_lora_weights=False, modules_to_save=["norm"])
    get_peft_model(policy(), adapter).save_pretrained(tmp_path / "adapter/trained")
    figures, _ = launch(train_and_resume, tmp_path, engine)
    for case in CASES:
        with mock.patch.object(Policy, "probe_passes"):
            expected = train(tmp_path, "one", case, per_device_train_batch_size=8)
        torch.testing.assert_close(figures[case], expected, atol=1e-5, rtol=0)
        assert figures[case]["kl"][0] < 1e-8 < figures[case]["kl"][1]
        name = "adapter_model.safetensors" if case == "adapter" else "model.safetensors"
        one, two, resumed = (load_file(tmp_path / case / run / name) for run in ("one", "two", "resumed"))
        torch.testing.assert_close(two, one, atol=1e-5, rtol=0)
        torch.testing.assert_close(resumed, two, atol=0, rtol=0)
