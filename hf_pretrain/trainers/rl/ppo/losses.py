"""PPO's mathematics: the KL estimate, advantages, and the two clipped losses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_pretrain.errors import notify_once
from hf_pretrain.trainers.rl.ppo.config import PPOConfig


def kl_estimate(log_ratio: Tensor) -> Tensor:
    """Of KL(p, q), from log p - log q at tokens drawn from p. It is unbiased, and never negative."""
    return torch.expm1(-log_ratio) + log_ratio


def generalized_advantages(
    rewards: Sequence[Tensor], values: Sequence[Tensor], gamma: float, lam: float
) -> list[Tensor]:
    """For responses of any lengths. What follows a response's last token is worth nothing."""
    reward, value = pad_sequence(list(rewards)), pad_sequence(list(values))  # (time, response)
    advantages = reward - value
    advantages[:-1] += gamma * value[1:]
    for time in reversed(range(len(advantages) - 1)):
        advantages[time] += gamma * lam * advantages[time + 1]
    return [column[: len(each)] for column, each in zip(advantages.T, rewards, strict=True)]


def whitened(values: Tensor, count: float, total: float, total_of_squares: float) -> Tensor:
    """The three sums are those of the whole optimizer batch, of which `values` may be a part."""
    mean = total / count
    variance = max(total_of_squares / count - mean**2, 0.0)
    return (values - mean) / (variance + 1e-8) ** 0.5


def policy_losses(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether the clip decided it."""
    ratio = (logprobs - old_logprobs).exp()
    return _larger(-advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip))


def value_losses(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether the clip decided it."""
    nearby = values.clamp(old_values - clip, old_values + clip)
    return _larger((values - returns).square() / 2, (nearby - returns).square() / 2)


def _larger(free: Tensor, clipped: Tensor) -> tuple[Tensor, Tensor]:
    is_clipped = clipped > free
    return torch.where(is_clipped, clipped, free), is_clipped


# The two numbers that adapt during a run: the scale of the rewards, and the weight of the KL penalty.


_LARGEST_KL_ERROR = 0.2
_SMALLEST_FACTOR = 0.01  # A horizon far shorter than a batch would make the coefficient negative.


@dataclass
class Moments:
    count: int = 0
    mean: float = 0.0
    squared_deviations: float = 0.0

    def add(self, values: Sequence[float]) -> None:
        count, shift = self.count + len(values), float(np.mean(values)) - self.mean
        self.squared_deviations += (float(np.var(values)) + shift**2 * self.count / count) * len(values)
        self.mean += shift * len(values) / count
        self.count = count

    @property
    def std(self) -> float:
        """0 where the values differ by no more than fp32's rounding."""
        std = math.sqrt(self.squared_deviations / max(self.count - 1, 1))
        return std if std > 1e-6 * abs(self.mean) else 0.0


def reward_divisor(config: PPOConfig, moments: Moments, rewards: Sequence[float]) -> float:
    """What a round's rewards are divided by. `moments` takes them in, unless the scale is settled."""
    if config.scale_reward is None:
        return 1.0
    if config.scale_reward == "ref" and config.ref_std:
        return config.ref_std
    if config.scale_reward == "running" or not moments.std:
        moments.add(rewards)
    if not moments.std:
        notify_once("All rewards so far are equal, so they are left unscaled until they differ.")
    return moments.std or 1.0


def adapted_kl_coef(config: PPOConfig, kl_coef: float, kl: float, samples: int) -> float:
    """A proportional controller, after Ziegler et al. (2019)."""
    if config.target is None:
        return kl_coef
    error = min(max(kl / config.target - 1, -_LARGEST_KL_ERROR), _LARGEST_KL_ERROR)
    return kl_coef * max(1 + error * samples / config.horizon, _SMALLEST_FACTOR)
