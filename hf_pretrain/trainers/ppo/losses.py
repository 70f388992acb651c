"""PPO's mathematics: the KL estimate, advantages, and the two clipped losses."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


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
