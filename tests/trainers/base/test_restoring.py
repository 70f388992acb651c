"""Resuming and the best model. A resumed model starts from other weights, so any that is not restored shows."""

import os
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_pretrain import CausalLMTrainer, InputError, PPOConfig, PPOTrainer
from hf_pretrain.formats import load_pretrained
from hf_pretrain.trainers.callbacks.curves import TrainingCurves
from tests.launch import launch, launched_arguments
from tests.trainers.base.runs import At
from tests.trainers.base.stored_models import stored_model
from tests.trainers.decoders import assert_same_weights, documents

SETTINGS = {"use_cpu": True, "max_steps": 3, "save_steps": 1, "learning_rate": 0.01, "adam_epsilon": 0.01}
SECOND_IS_BEST = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
SECOND_IS_BEST |= {"metric_for_best_model": "is_second", "greater_is_better": True}


def new_trainer(folder, build, engine=None, **changes):
    """Steps of two rows, however many processes share them."""
    replicas = int(os.environ.get("WORLD_SIZE", 1)) // (2 if engine == "tensor_parallel" else 1)
    settings = SETTINGS | {"per_device_train_batch_size": 2 // replicas, "deepspeed": engine} | changes
    args = launched_arguments(folder, **settings)
    rows = documents([8] * 6)
    trainer = CausalLMTrainer(build(), args, train_dataset=rows, eval_dataset=rows[:2], max_length=8)
    trainer.remove_callback(TrainingCurves)
    if args.load_best_model_at_end:
        trainer.compute_metrics = lambda _: {"is_second": float(trainer.state.global_step == 2)}
    return trainer


def loaded(folder):
    return load_pretrained(folder)[0]


@pytest.mark.parametrize("model_type", ["gpt_neox", "mixtral", "qwen3_moe", "gpt2"])
def test_resuming_and_the_best_model_restore_every_weight(model_type, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.trainer.logger.warning", pytest.fail)
    unbroken = new_trainer(tmp_path / "unbroken", lambda: stored_model(model_type), **SECOND_IS_BEST)
    unbroken.train()
    assert_same_weights(unbroken.model, loaded(tmp_path / "unbroken/checkpoint-2"), atol=0)

    resumed = new_trainer(tmp_path / "resumed", lambda: stored_model(model_type, seed=1))
    resumed.train(str(tmp_path / "unbroken/checkpoint-1"))
    assert_same_weights(resumed.model, loaded(tmp_path / "unbroken/checkpoint-3"), atol=0)


def test_the_best_model_is_found_after_the_folder_has_moved(tmp_path):
    new_trainer(tmp_path / "before", lambda: stored_model("gpt_neox"), **SECOND_IS_BEST).train()
    (tmp_path / "before").rename(tmp_path / "after")
    resumed = new_trainer(tmp_path / "after", lambda: stored_model("gpt_neox"), **SECOND_IS_BEST)
    resumed.train(True)
    assert_same_weights(resumed.model, loaded(tmp_path / "after/checkpoint-2"), atol=0)


def test_a_best_model_that_is_gone_is_an_error(tmp_path):
    trainer = new_trainer(tmp_path, lambda: stored_model("gpt_neox"), **SECOND_IS_BEST)
    trainer.add_callback(At("on_save", 3, lambda model: shutil.rmtree(tmp_path / "checkpoint-2")))
    with pytest.raises(InputError, match="held the best model, and is gone"):
        trainer.train()


def test_ppo_resumes_its_policy_reference_and_value_head(tmp_path):
    def trained(name, seed, checkpoint=None):
        config = PPOConfig(num_rollouts=2, chunk_size=2, ppo_epochs=1, gen_kwargs={"max_new_tokens": 3})
        trainer = PPOTrainer(
            stored_model("mixtral", seed),
            launched_arguments(tmp_path / name, **SETTINGS, per_device_train_batch_size=2),
            train_dataset=documents([3] * 4),
            reward_fn=lambda outputs: [float(sum(output) % 3) for output in outputs],
            ppo_config=config,
        )
        trainer.train(checkpoint)
        return trainer.model

    unbroken = trained("unbroken", 0)
    assert_same_weights(trained("resumed", 1, str(tmp_path / "unbroken/checkpoint-1")), unbroken, atol=0)


def under_an_engine(place, engine):
    best = new_trainer(place / "best", lambda: loaded(place / "start"), engine, **SECOND_IS_BEST)
    best.train()
    best.save_model()
    resumed = new_trainer(place / "resumed", lambda: loaded(place / "other"), engine)
    resumed.train(str(place / "best/checkpoint-1"))
    resumed.save_model()

    with pytest.raises(InputError, match=r"lacks key \w+.layers.1"):
        trainer = new_trainer(place / "deeper", lambda: stored_like(place / "start", num_hidden_layers=2), engine)
        trainer.train(str(place / "best/checkpoint-1"))


def stored_like(folder, **changes):
    return AutoModelForCausalLM.from_config(type(loaded(folder).config).from_pretrained(folder, **changes))


@pytest.mark.parametrize(
    ("engine", "model_type"),
    [(None, "mixtral"), ("zero2", "gpt_neox"), ("zero3", "qwen3_moe"), ("tensor_parallel", "glm4_moe")],
)
def test_every_engine_loads_saves_and_resumes_like_one_process(engine, model_type, tmp_path):
    pytest.importorskip("deepspeed")
    stored_model(model_type).save_pretrained(tmp_path / "start")
    stored_model(model_type, seed=1).save_pretrained(tmp_path / "other")
    new_trainer(tmp_path / "one", lambda: loaded(tmp_path / "start")).train()
    launch(under_an_engine, tmp_path, engine)
    assert_same_weights(loaded(tmp_path / "best"), loaded(tmp_path / "one/checkpoint-2"), atol=1e-5)
    assert_same_weights(loaded(tmp_path / "best"), loaded(tmp_path / "best/checkpoint-2"), atol=0)
    assert_same_weights(loaded(tmp_path / "resumed"), loaded(tmp_path / "best/checkpoint-3"), atol=0)


def start_in_shards(folder):
    _alive = launched_arguments(folder, deepspeed="zero3")  # transformers holds it only weakly.
    with pytest.raises(InputError, match=r"unexpected key model.layers.1"):
        load_pretrained(folder / "deeper")
    with pytest.raises(InputError, match=r"shape.*24.*16"):
        load_pretrained(folder / "wider")
    torch.distributed.barrier()


def test_a_starting_point_that_does_not_fit_its_config_is_refused_under_zero3(tmp_path):
    pytest.importorskip("deepspeed")
    for name, changes in {"deeper": {"num_hidden_layers": 2}, "wider": {"intermediate_size": 24}}.items():
        stored_model("open-llama", **changes).save_pretrained(tmp_path / name)
        stored_model("open-llama").config.save_pretrained(tmp_path / name)
    launch(start_in_shards, tmp_path, timeout=60)
