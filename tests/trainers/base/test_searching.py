import math

import pytest
from transformers.hyperparameter_search import OptunaBackend
from transformers.trainer_utils import default_compute_objective

from hf_pretrain import CausalLMTrainer, PPOConfig, PPOTrainer
from tests.trainers.decoders import decoder, documents, logged


@pytest.fixture
def objective_of(monkeypatch):
    """What a search would hand its backend for a trainer's evaluation."""
    monkeypatch.setattr(OptunaBackend, "ensure_available", lambda self: None)
    monkeypatch.setattr(OptunaBackend, "run", lambda self, trainer, *_: trainer.compute_objective(trainer.evaluate()))
    return lambda trainer, **options: trainer.hyperparameter_search(backend="optuna", **options)


def causal(arguments, **options):
    options = {"train_dataset": documents([8] * 4), "eval_dataset": documents([8]), "max_length": 8} | options
    return CausalLMTrainer(model_init=lambda: decoder("llama"), args=arguments(max_steps=1), **options)


def test_the_default_objective_grows_with_the_loss_alone(arguments):
    trainer = causal(arguments)
    trainer.train()
    metrics = trainer.evaluate()
    assert default_compute_objective(metrics) == pytest.approx(math.exp(metrics["eval_loss"]))
    assert metrics["num_input_tokens_seen"] == logged(trainer, "num_input_tokens_seen")[-1] == 32


def test_a_search_prefers_the_lower_loss(arguments, objective_of):
    trainer = causal(arguments)
    loss = trainer.evaluate()["eval_loss"]
    assert objective_of(trainer) == loss
    assert objective_of(trainer, direction="maximize") == -loss
    assert objective_of(trainer, compute_objective=lambda metrics: 7) == 7

    trainer = causal(arguments, eval_dataset={"a": documents([8]), "b": documents([8], seed=1)})
    metrics = trainer.evaluate()
    assert objective_of(trainer) == pytest.approx((metrics["eval_a_loss"] + metrics["eval_b_loss"]) / 2)


def test_maximizing_ranks_by_the_users_metrics(arguments, objective_of):
    trainer = causal(arguments, compute_metrics=lambda _: {"accuracy": 0.25})
    trainer.train()
    assert objective_of(trainer, direction="maximize") == 0.25


def test_a_search_prefers_the_higher_reward(arguments, objective_of):
    trainer = PPOTrainer(
        model_init=lambda: decoder("llama"),
        args=arguments(per_device_train_batch_size=2),
        eval_dataset=documents([3] * 2),
        reward_fn=lambda outputs: [2.0] * len(outputs),
        ppo_config=PPOConfig(num_rollouts=2, chunk_size=2, gen_kwargs={"max_new_tokens": 2}),
    )
    assert objective_of(trainer) == objective_of(trainer, compute_objective=default_compute_objective) == -2
    assert objective_of(trainer, direction="maximize") == 2
