"""PPO's mathematics: the critic, advantages, the two clipped losses, reward scaling and the adaptive KL penalty."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hf_pretrain.errors import notify_once
from hf_pretrain.trainers.rl.ppo.config import PPOConfig

_LARGEST_KL_ERROR = 0.2
_SMALLEST_FACTOR = 0.01  # Without it, a horizon far shorter than a batch would make the KL coefficient negative.


class ValueHead(nn.Module):
    """The critic: trlX's two-layer MLP on the policy's last hidden state.

    Its output starts at zero, so that the first advantages are the rewards and not noise.
    """

    def __init__(self, width: int, seed: int) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.hidden, self.output = nn.Linear(width, 2 * width), nn.Linear(2 * width, 1)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        """Map hidden states (rows, width) to fp32 values (rows,), without autocast."""
        with torch.autocast(hidden.device.type, enabled=False):
            hidden = hidden.to(next(self.parameters()).dtype)
            return self.output(self.hidden(hidden).relu()).squeeze(-1).float()


def generalized_advantages(
    rewards: Sequence[Tensor], values: Sequence[Tensor], gamma: float, lam: float
) -> list[Tensor]:
    """Return each response's advantages, by generalized advantage estimation (Schulman et al., 2016).

    Each reward, value and result is (response,), and lengths may differ. The value after the last token is 0.
    """
    reward, value = pad_sequence(list(rewards)), pad_sequence(list(values))  # (time, response)
    advantages = reward - value
    advantages[:-1] += gamma * value[1:]
    for time in reversed(range(len(advantages) - 1)):
        advantages[time] += gamma * lam * advantages[time + 1]
    return [column[: len(each)] for column, each in zip(advantages.T, rewards, strict=True)]


def whitened(values: Tensor, count: float, total: float, total_of_squares: float) -> Tensor:
    """Normalize `values` to mean 0 and variance 1, given the sums over the full batch that they are part of."""
    mean = total / count
    variance = max(total_of_squares / count - mean**2, 0.0)
    return (values - mean) / (variance + 1e-8) ** 0.5


def policy_losses(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Return each token's clipped surrogate loss, and whether it was clipped. All tensors are (tokens,)."""
    ratio = (logprobs - old_logprobs).exp()
    return _larger(-advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip))


def value_losses(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Return each token's clipped value loss, and whether it was clipped. All tensors are (tokens,)."""
    nearby = values.clamp(old_values - clip, old_values + clip)
    return _larger((values - returns).square() / 2, (nearby - returns).square() / 2)


def _larger(unclipped: Tensor, clipped: Tensor) -> tuple[Tensor, Tensor]:
    """Return the elementwise maximum, and a mask of where `clipped` is the larger."""
    is_clipped = clipped > unclipped
    return torch.where(is_clipped, clipped, unclipped), is_clipped


@dataclass
class Moments:
    """A running mean and standard deviation."""

    count: int = 0
    mean: float = 0.0
    squared_deviations: float = 0.0

    def add(self, values: Sequence[float]) -> None:
        """Merge in a batch of values, by Chan's parallel algorithm."""
        count, shift = self.count + len(values), float(np.mean(values)) - self.mean
        self.squared_deviations += (float(np.var(values)) + shift**2 * self.count / count) * len(values)
        self.mean += shift * len(values) / count
        self.count = count

    @property
    def std(self) -> float:
        """The sample standard deviation, or 0 if the values differ by no more than fp32's rounding."""
        std = math.sqrt(self.squared_deviations / max(self.count - 1, 1))
        return std if std > 1e-6 * abs(self.mean) else 0.0


def reward_divisor(config: PPOConfig, moments: Moments, rewards: Sequence[float]) -> float:
    """Return what a round's rewards are divided by. Adds them to `moments`, unless the scale is already fixed."""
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
    """Return the KL coefficient after `samples` more samples, by the proportional control of Ziegler et al. (2019)."""
    if config.target is None:
        return kl_coef
    error = min(max(kl / config.target - 1, -_LARGEST_KL_ERROR), _LARGEST_KL_ERROR)
    return kl_coef * max(1 + error * samples / config.horizon, _SMALLEST_FACTOR)
