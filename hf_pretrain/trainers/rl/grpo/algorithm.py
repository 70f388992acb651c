"""The mathematics of GRPO and RLOO: advantages from a group's rewards, and the clipped loss.

A reward of NaN stands for none. Such a completion is left out of every mean and deviation, and has an advantage of 0.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_pretrain.trainers.rl.grpo.config import GRPOConfig
from hf_pretrain.trainers.rl.rollouts import RolloutBatch
from hf_pretrain.trainers.rl.sampling import kl_estimate

_EPSILON = 1e-4  # Added to a deviation that divides.
# A share of the largest reward. Far more than the error of a mean in float64, and far less than fp32's steps.
_ROUNDING = 1e-12


def centered(rewards: np.ndarray) -> np.ndarray:
    """Subtract the mean along the last axis. What only rounding tells from the mean becomes exactly 0. NaN stays."""
    differences = rewards - np.nansum(rewards, -1, keepdims=True) / np.maximum(_count(rewards), 1)
    return differences * (np.abs(differences) > _ROUNDING * np.fmax.reduce(np.abs(rewards), -1, keepdims=True))


def deviation(rewards: np.ndarray) -> np.ndarray:
    """Return the sample standard deviation along the last axis, which stays with size 1. That of one reward is 0."""
    return np.sqrt(np.nansum(centered(rewards) ** 2, -1, keepdims=True) / np.maximum(_count(rewards) - 1, 1))


def _count(rewards: np.ndarray) -> np.ndarray:
    return np.isfinite(rewards).sum(-1, keepdims=True)


def group_advantages(rewards: np.ndarray, scale: str) -> np.ndarray:
    """GRPO's advantages (Shao et al., 2024) for `rewards` (groups, members). `scale` is `scale_rewards`."""
    advantages = centered(rewards)
    if scale != "none":
        advantages /= deviation(rewards if scale == "group" else rewards.ravel()) + _EPSILON
    return np.nan_to_num(advantages)


def decoupled_advantages(rewards: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Standardize `rewards` (functions, groups, members) in each group, and their weighted sum over the batch."""
    total = np.tensordot(weights, group_advantages(rewards, "group"), 1)
    scored = total[np.isfinite(rewards).any(0)]
    # The mean is 0 already. Subtracting what rounding leaves of it would give equal groups an advantage.
    return total / (deviation(scored) + _EPSILON) if scored.size else total


def leave_one_out_advantages(rewards: np.ndarray, normalize: bool) -> np.ndarray:
    """RLOO's advantages (Ahmadian et al., 2024): each of `rewards` (groups, members) less the mean of the others."""
    count = _count(rewards)
    advantages = centered(rewards) * count / np.where(count > 1, count - 1, np.nan)
    if normalize:  # Their mean is 0 already.
        advantages /= deviation(advantages.ravel()) + _EPSILON
    return np.nan_to_num(advantages)


class TokenLosses(NamedTuple):
    """The terms of the loss, each (tokens,)."""

    policy: Tensor
    kl: Tensor | None
    clipped_low: Tensor
    clipped_high: Tensor


def token_losses(config: GRPOConfig, batch: RolloutBatch, logprobs: Tensor, old_logprobs: Tensor) -> TokenLosses:
    """Return each token's clipped surrogate loss and KL. If a completion has one ratio, its tokens share one loss."""
    log_ratio = logprobs - old_logprobs
    if config.method == "rloo":
        ratio = batch.per_rollout(log_ratio).exp()[batch.rows]
    elif config.importance_sampling_level == "sequence":
        ratio = (batch.per_rollout(log_ratio) / batch.lengths).exp()[batch.rows]
    else:
        ratio = log_ratio.exp()
    low, high = 1 - config.epsilon, 1 + (config.epsilon if config.epsilon_high is None else config.epsilon_high)
    capped = ratio.clamp(max=config.delta) if config.delta and config.method == "grpo" else ratio
    advantages = batch.advantages
    policy = -torch.minimum(capped * advantages, ratio.clamp(low, high) * advantages)

    kl = None
    if config.has_kl_in_loss:
        assert batch.reference_logprobs is not None
        kl = kl_estimate(logprobs - batch.reference_logprobs)
        if config.use_bias_correction_kl:  # The factor has a gradient, so it matters even where it is 1.
            kl = kl * log_ratio.exp()
    return TokenLosses(policy, kl, (capped < low) & (advantages < 0), (capped > high) & (advantages > 0))
