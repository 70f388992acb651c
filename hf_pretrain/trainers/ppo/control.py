"""The two numbers that adapt during a run: the scale of the rewards, and the weight of the KL penalty."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hf_pretrain.errors import notify_once
from hf_pretrain.trainers.ppo.config import PPOConfig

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
