"""PPO under DDP, FSDP and real DeepSpeed on CPU processes, against one plain process."""

import os
import random

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hf_pretrain.trainers.callbacks.curves import TrainingCurves
from tests.launch import launch, launched_arguments, outcomes_of
from tests.trainers.decoders import logged
from tests.trainers.rl.plain import EOS, PROMPTS, count_a, policy, ppo_trainer

pytest.importorskip("deepspeed")

SETTINGS = {
    "learning_rate": 0.01,
    "adam_epsilon": 0.01,  # So large that Adam's steps show a gradient of the wrong size.
    "max_grad_norm": 1.5,
    "max_steps": 4,
    "save_steps": 3,
    "logging_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 4,
    "gradient_accumulation_steps": 2,
    "per_device_eval_batch_size": 2,
}
FIGURES = ("loss", "grad_norm", "reward", "kl", "kl_coef", "reward_scale", "value_loss", "eval_reward", "eval_kl")


def new_trainer(folder, run, engine, kind="whole", reward=count_a, prompts=PROMPTS, sampling=None, **changes):
    """Each step takes a whole round of eight rollouts, however many processes share them."""
    replicas = int(os.environ.get("WORLD_SIZE", 1)) // (2 if engine == "tensor_parallel" else 1)
    sharding = {"fsdp": True} if engine == "fsdp" else {"deepspeed": engine}
    settings = SETTINGS | {"per_device_train_batch_size": 4 // replicas} | sharding | changes
    args = launched_arguments(folder / run, **settings)
    adapter = LoraConfig(r=2, target_modules=["q_proj", "v_proj"]) if kind == "lora" else None
    trainer = ppo_trainer(
        AutoModelForCausalLM.from_pretrained(folder / "start"),
        args,
        reward,
        prompts,
        {"peft_config": adapter, "eval_dataset": [*PROMPTS, "dd"]},
        num_rollouts=8 // replicas,
        num_layers_unfrozen=1 if kind == "top" else -1,
        gen_kwargs=sampling or {"max_new_tokens": 4},
        scale_reward="running",
        target=0.01,
        horizon=16,
    )
    trainer.remove_callback(TrainingCurves)
    return trainer


def finish(trainer, checkpoint=None):
    trainer.train(checkpoint and str(checkpoint))
    if hasattr(trainer.model, "peft_config"):
        trainer.merge_adapter()
    trainer.save_model()
    return {name: logged(trainer, name) for name in FIGURES}


def assert_same_folders(actual, expected, atol):
    for name in ("model.safetensors", "ppo_value_head.safetensors"):
        torch.testing.assert_close(load_file(actual / name), load_file(expected / name), atol=atol, rtol=0)


def train_and_resume(folder, run, engine, kind, changes):
    trainer = new_trainer(folder, run, engine, kind, **changes)
    before = trainer.evaluate()["eval_reward"]
    figures = finish(trainer)
    if run != "one":
        finish(new_trainer(folder, f"{run}-resumed", engine, kind, **changes), folder / run / "checkpoint-3")
    return figures | {"before": before}


@pytest.mark.parametrize(
    ("engine", "name", "kind", "changes"),
    [
        (None, "gpt2", "top", {}),
        (None, "llama", "lora", {}),
        ("zero2", "llama", "whole", {}),
        ("zero3", "gpt2", "whole", {}),
        ("zero3", "rwkv", "top", {"activation_checkpointing": True}),
        ("zero3", "llama", "lora", {}),
        ("fsdp", "llama", "top", {}),
        ("tensor_parallel", "qwen2", "top", {}),
        ("tensor_parallel", "baichuan2-7b", "whole", {}),
    ],
)
def test_equals_one_process_and_resumes_within_a_round(engine, name, kind, changes, tmp_path):
    policy(name).save_pretrained(tmp_path / "start")
    expected = train_and_resume(tmp_path, "one", None, kind, changes)
    for figures in launch(train_and_resume, tmp_path, "two", engine, kind, changes):
        torch.testing.assert_close(figures, expected, rtol=1e-3, atol=1e-5)
    assert_same_folders(tmp_path / "two", tmp_path / "one", atol=2e-5)
    assert_same_folders(tmp_path / "two-resumed", tmp_path / "two", atol=0)
    assert not any(AutoModelForCausalLM.from_pretrained(tmp_path / "two", output_loading_info=True)[1].values())


def uneven_run(folder):
    lengths, prompts = [], ["a"] * 4 + ["b"] * 4

    def reward(output_ids):
        lengths.extend(map(len, output_ids))
        return [0.5] * len(output_ids)

    changes = {"train_sampling_strategy": "sequential", "max_steps": 1, "eval_strategy": "no", "bf16": True}
    trainer = new_trainer(folder, "run", "zero3", "whole", reward, prompts, {"max_new_tokens": 16}, **changes)
    # The first process's prompts end at once, and the second's never do.
    bias = 100.0 if trainer.args.process_index == 0 else -100.0
    for model in (trainer.model, trainer.model.ppo_reference):
        model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(EOS), bias))
    trainer.train()
    held = sum(weight.ds_tensor.numel() for weight in trainer.model.parameters())
    whole = sum(weight.ds_numel for weight in trainer.model.parameters())
    return set(lengths), logged(trainer, "ratio"), logged(trainer, "kl"), round(held / whole, 1)


def test_zero3_in_bf16_shards_everything_and_waits_for_the_longest_response(tmp_path):
    policy().save_pretrained(tmp_path / "start")
    assert launch(uneven_run, tmp_path) == [({1}, [1], [0], 0.5), ({16}, [1], [0], 0.5)]


def random_reward_run(folder):
    def reward(samples):
        return [random.SystemRandom().random() for _ in samples]

    changes = {"max_steps": 2, "save_steps": 1, "eval_steps": 1, "load_best_model_at_end": True}
    trainer = new_trainer(folder, "run", "tensor_parallel", reward=reward, **changes)
    finish(trainer)
    model = trainer.model
    split = [each.model.layers[0].mlp.up_proj.weight.numel() for each in (model, model.ppo_reference)]
    return model.ppo_value_head.state_dict(), split


def test_tensor_parallel_processes_split_the_reference_and_learn_from_the_same_rewards(tmp_path):
    policy(intermediate_size=128).save_pretrained(tmp_path / "start")
    first, *others = launch(random_reward_run, tmp_path, processes=4)
    assert first[1] == [16 * 128 // 2] * 2
    for other in others:
        torch.testing.assert_close(other[0], first[0], atol=0, rtol=0)


def failing_run(folder):
    def reward(samples):
        return [float("nan") if os.environ["RANK"] == "1" else 0.0] * len(samples)

    new_trainer(folder, "run", None, reward=reward).train()


def test_a_bad_reward_in_one_process_ends_them_all(tmp_path):
    policy().save_pretrained(tmp_path / "start")
    for outcome in outcomes_of(failing_run, tmp_path):
        assert outcome.status == 1
        assert "InputError: reward_fn gave nan for the sample of prompt" in outcome.output
