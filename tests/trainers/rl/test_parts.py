"""The mathematics against values worked out by hand, and each shortcut against its plain form."""

import math

import numpy as np
import pytest
import torch
from torch import nn, tensor

from hf_pretrain import InputError, PPOConfig
from hf_pretrain.trainers.rl.distribution import Distribution
from hf_pretrain.trainers.rl.ppo.algorithm import (
    Moments,
    adapted_kl_coef,
    generalized_advantages,
    policy_losses,
    reward_divisor,
    value_losses,
    whitened,
)
from hf_pretrain.trainers.rl.precision import CenteredLinear
from hf_pretrain.trainers.rl.rollouts import Rollout, RolloutBatch
from hf_pretrain.trainers.rl.sampling import kl_estimate


def test_advantages_by_hand():
    # The errors are 0 + 0.5 * 2 - 1 = 0, then 1 + 0.5 * 4 - 2 = 1, then 8 - 4 = 4. Each step back weighs 0.25.
    rewards, values = [tensor([0.0, 1, 8]), tensor([3.0])], [tensor([1.0, 2, 4]), tensor([1.0])]
    assert [each.tolist() for each in generalized_advantages(rewards, values, 0.5, 0.5)] == [[0.5, 2, 4], [2]]


def test_the_score_is_paid_at_the_last_real_token_and_reaches_all_before_it():
    zeros = [torch.zeros(3), torch.zeros(5)]
    advantages = generalized_advantages([tensor([0.0, 0, 1]), torch.zeros(5)], zeros, gamma=1, lam=1)
    tokens = tensor([9, 1, 2, 9]), tensor([7, 7, 1, 1, 1, 1, 1])
    rollouts = [Rollout(ids, None, z, z, z, each) for ids, z, each in zip(tokens, zeros, advantages, strict=True)]
    batch = RolloutBatch.of(rollouts, torch.device("cpu"))
    assert batch.returns.tolist() == [1, 1, 1, 0, 0, 0, 0, 0]
    assert batch.predicts.int().tolist() == [[1, 1, 1, 0, 0, 0], [0, 1, 1, 1, 1, 1]]
    assert batch.targets.tolist() == [1, 2, 9, 1, 1, 1, 1, 1]


def test_the_policy_loss_by_hand():
    ratios, advantages = tensor([1.5, 1.5, 0.5, 0.5, 1.1]), tensor([2.0, -2, 2, -2, 1])
    losses, clipped = policy_losses(ratios.log() - 3, torch.full((5,), -3.0), advantages, clip=0.2)
    assert losses.tolist() == pytest.approx([-2.4, 3, -1, 1.6, -1.1])
    assert clipped.tolist() == [True, False, False, True, False]


def test_the_value_loss_by_hand():
    losses, clipped = value_losses(tensor([2.0, 0, 1.25]), torch.ones(3), torch.full((3,), 3.0), clip=0.5)
    assert losses.tolist() == [1.5**2 / 2, 3**2 / 2, 1.75**2 / 2]
    assert clipped.tolist() == [True, False, False]


def test_whitening_by_hand():
    assert whitened(tensor([1.0, 5]), count=4, total=12, total_of_squares=52).tolist() == pytest.approx([-1, 1])
    assert whitened(tensor([3.0]), count=1, total=3, total_of_squares=9).tolist() == [0]


def test_the_kl_estimate_is_unbiased():
    p, q = tensor([0.9, 0.1]), tensor([0.5, 0.5])
    assert (p * kl_estimate((p / q).log())).sum() == pytest.approx(0.9 * math.log(1.8) + 0.1 * math.log(0.2))


def test_reward_scales():
    rounds = [[2.0, 2.0], [1.0, 5.0, 6.0], [100.0, -3.0]]

    def divisors(**settings):
        moments = Moments()
        return [reward_divisor(PPOConfig(**settings), moments, rewards) for rewards in rounds]

    two, three = np.std([2, 2, 1, 5, 6], ddof=1), np.std([2, 2, 1, 5, 6, 100, -3], ddof=1)
    assert divisors(scale_reward="running") == pytest.approx([1, two, three])
    assert divisors(scale_reward="ref") == pytest.approx([1, two, two])
    assert divisors(scale_reward="ref", ref_std=4.0) == [4, 4, 4]
    assert divisors(scale_reward="ignored") == [1, 1, 1]


@pytest.mark.parametrize(("kl", "factor"), [(0, 0.98), (5.4, 0.99), (6, 1), (600, 1.02)])
def test_the_kl_coefficient_moves_towards_its_target(kl, factor):
    assert adapted_kl_coef(PPOConfig(target=6, horizon=100), 0.5, kl, samples=10) == pytest.approx(0.5 * factor)
    assert adapted_kl_coef(PPOConfig(), 0.5, kl, samples=10) == 0.5


def test_a_horizon_shorter_than_a_batch_follows_the_formula_and_stays_positive():
    config = PPOConfig(target=6, horizon=4)
    assert adapted_kl_coef(config, 0.5, kl=600, samples=8) == pytest.approx(0.5 * 1.4)
    assert adapted_kl_coef(config, 0.5, kl=0, samples=8) == pytest.approx(0.5 * 0.6)
    assert 0 < adapted_kl_coef(config, 0.5, kl=0, samples=800) < 0.5


def test_logprobs_in_parts_equal_the_plain_ones(monkeypatch):
    monkeypatch.setattr("hf_pretrain.trainers.rl.distribution._CPU_LOGITS_AT_ONCE", 30)
    distribution = Distribution(4, min_new_tokens=2, temperature=0.7, end_tokens=(0,), vocab_size=9)
    torch.manual_seed(0)
    logits, weights = torch.randn(7, 10, dtype=torch.float64, requires_grad=True), torch.randn(7)
    results = []
    for compute in (distribution.logprobs, distribution.plain_logprobs):
        logprobs = compute(logits * 1, tensor([1, 2, 0, 8, 3, 3, 0]), tensor([0, 1, 2, 3, 0, 1, 2]))
        results.append((logprobs, torch.autograd.grad((logprobs * weights).sum(), logits)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0, 0.6, 0.3]),
        ({"top_k": 2}, [0, 0, 2 / 3, 1 / 3]),
        ({"top_k": 99, "top_p": 0.7}, [0, 0, 2 / 3, 1 / 3]),
        ({"top_p": 0.0}, [0, 0, 1, 0]),
        ({"do_sample": False}, [0, 0, 1, 0]),
    ],
)
def test_tokens_are_drawn_as_often_as_they_should_be(settings, expected):
    logprobs, uniforms = tensor([0.1, 0, 0.6, 0.3]).log().expand(900, 4), (torch.arange(900) + 0.5) / 900
    counts = Distribution(1, **settings).draw(logprobs, uniforms).bincount(minlength=4)
    assert (counts / 900).tolist() == pytest.approx(expected)


def test_an_impossible_token_is_never_drawn():
    logprobs = tensor([0, 0.5, 0.5, 0]).log().expand(2, 4)
    assert Distribution(1).draw(logprobs, tensor([0, 1 - 2**-24])).tolist() == [1, 2]


def test_a_centered_head_is_the_same_function_and_rounds_less():
    torch.manual_seed(0)
    layer, hidden = nn.Linear(16, 50), (torch.randn(8, 16) + 2).requires_grad_()
    layer.weight.data -= 3  # Logits near -100.
    results = [
        (logits, torch.autograd.grad(logits.sin().sum(), (hidden, *layer.parameters())))
        for logits in (CenteredLinear(layer)(hidden), layer(hidden))
    ]
    torch.testing.assert_close(*results, atol=2e-3, rtol=0)

    exact = layer(hidden).log_softmax(1)
    with torch.autocast("cpu", torch.bfloat16):
        centered, plain = CenteredLinear(layer)(hidden), layer(hidden).float()
    assert (centered.log_softmax(1) - exact).abs().max() < 0.1 * (plain.log_softmax(1) - exact).abs().max()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gen_kwargs": {"temprature": 1}}, "Did you mean temperature"),
        ({"gen_kwargs": {"min_new_tokens": 41}}, "from 0 to 40"),
        ({"gen_kwargs": {"do_sample": False}}, "learns from sampled responses"),
        ({"scale_reward": "whitened"}, "scale_reward must be"),
        ({"lam": 1.5}, "lam must be a number from 0 to 1"),
        ({"num_rollouts": 1.5}, "whole number"),
        ({"stop_sequences": [""]}, "not empty"),
        ({"seq_length": 40}, "to hold a prompt"),
        ({"target": 0}, "target must be above 0"),
        ({"num_value_layers_unfrozen": 1}, "must be 0"),
        ({"gen_kwargs": 40}, "must be a dictionary"),
        ({"gen_kwargs": {"do_sample": "yes"}}, "must be true or false"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(InputError, match=message):
        PPOConfig(**settings)


def test_generates_bookkeeping_keywords_are_dropped_with_a_notice(caplog):
    config = PPOConfig(gen_kwargs={"top_k": 3, "pad_token_id": 0, "eos_token_id": 0, "use_cache": True})
    assert config == PPOConfig(gen_kwargs={"top_k": 3})
    assert "gen_kwargs.eos_token_id has no effect" in caplog.text
