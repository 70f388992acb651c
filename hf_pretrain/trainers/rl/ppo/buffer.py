"""PPO's rounds: a response to each prompt, with advantages from the critic, served once in each PPO epoch."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from hf_pretrain.data.rows import Batch
from hf_pretrain.errors import notify_once
from hf_pretrain.trainers.rl.buffer import Progress, RolloutBuffer
from hf_pretrain.trainers.rl.ppo.algorithm import Moments, adapted_kl_coef, generalized_advantages, reward_divisor
from hf_pretrain.trainers.rl.ppo.config import PPOConfig
from hf_pretrain.trainers.rl.sampling import kl_estimate, log_ratio_of
from hf_pretrain.trainers.rl.scoring import Score
from hf_pretrain.trainers.rl.user_functions import Sample


@dataclass(kw_only=True)
class PPOProgress(Progress):
    kl_coef: float
    kl: float = 0.0  # The current round's mean KL per response.
    moments: Moments = field(default_factory=Moments)  # Of the rewards, for `scale_reward`.
    counts: dict[str, int] = field(default_factory=lambda: {"empty_outputs": 0, "truncated_prompts": 0})


class PPOBuffer(RolloutBuffer):
    """A response that no function has scored has advantages of NaN, which the trainer leaves out."""

    method = "PPO"
    progress: PPOProgress
    _config: PPOConfig

    @property
    def passes(self) -> int:
        return self._config.ppo_epochs

    def _choose_round_size(self) -> int:
        size = math.ceil(self._config.num_rollouts / self._step_size) * self._step_size
        if size != self._config.num_rollouts:
            notify_once(f"num_rollouts is raised to {size}, to fill full batches of {self._step_size}.")
        return size

    def _make_progress(self, saved: dict[str, Any] | None) -> PPOProgress:
        if saved is None:
            return PPOProgress(kl_coef=self._config.init_kl_coef)
        return dataclasses.replace(PPOProgress(**saved), moments=Moments(**saved["moments"]))

    def _apply_changes(self, earlier: dict[str, Any]) -> None:
        super()._apply_changes(earlier)
        if "init_kl_coef" in earlier or self._config.target is None:
            self.progress.kl_coef = self._config.init_kl_coef

    def _serve(self, step: int) -> list[Batch]:
        progress = self.progress
        self._meters.add(1, kl_coef=progress.kl_coef)
        if (step + 1) % self._steps_per_pass == 0:
            samples = self._step_size * self._processes.replicas
            progress.kl_coef = adapted_kl_coef(self._config, progress.kl_coef, progress.kl, samples)
        return [self._batch([self._rollouts[index] for index in indices]) for indices in self._batches_of_step(step)]

    def _batches_of_step(self, step: int) -> list[list[int]]:
        """Return the rollout indices of each batch in a step of the round.

        A step's rollouts are drawn at random, and then batched by length to save padding.
        """
        epoch, first = divmod(step * self._step_size, len(self._rollouts))
        generator = np.random.default_rng([*self._experience.seed, self.progress.prompts_used, epoch, 1])
        drawn = generator.permutation(len(self._rollouts))[first : first + self._step_size].tolist()
        drawn.sort(key=lambda index: -len(self._rollouts[index].tokens))
        return [drawn[start : start + self._batch_size] for start in range(0, len(drawn), self._batch_size)]

    # A new round

    def _collect(self, first: int) -> None:
        """Sample and score a new round, subtract the KL penalty from its rewards, and compute its advantages."""
        config, experience, rollouts = self._config, self._experience, self._rollouts
        first += self._processes.replica * self._round_size
        prompts = [self._prompts.at(first + index) for index in range(self._round_size)]
        if config.chunk_size < len(prompts):
            prompts.sort(key=lambda prompt: -len(prompt.ids))  # Chunks of similar lengths need less padding.

        samples, scores = self._sample(prompts, config.chunk_size)
        with self._meters.timing("reference", len(prompts)):
            batches = [
                [rollouts[index] for index in indices]
                for step in range(self._steps_per_pass)
                for indices in self._batches_of_step(step)
            ]
            experience.complete(batches, recompute=experience.rounds_differently)
        log_ratios = list(map(log_ratio_of, rollouts))

        self._record(samples, scores, log_ratios)
        scaled, kl_coef = self._scaled(scores), self.progress.kl_coef
        rewards = [score - kl_coef * log_ratio for score, log_ratio in zip(scaled, log_ratios, strict=True)]
        values: list[Any] = [rollout.values for rollout in rollouts]
        advantages = generalized_advantages(rewards, values, config.gamma, config.lam)
        for rollout, score, advantage in zip(rollouts, scores, advantages, strict=True):
            rollout.advantages = advantage.fill_(math.nan) if math.isnan(score.total) else advantage
            rollout.reference_logprobs = None  # The KL is in the advantages now.

    def _scaled(self, scores: list[Score]) -> list[torch.Tensor]:
        """Clip the rewards, and divide them by a scale that all replicas share."""
        limit = self._config.cliprange_reward or math.inf
        clipped = [score.per_token.clip(-limit, limit) for score in scores]
        own = [each.sum() for each, score in zip(clipped, scores, strict=True) if not math.isnan(score.total)]
        totals = self._processes.from_all_replicas(own)
        divisor = reward_divisor(self._config, self.progress.moments, totals) if totals else 1.0
        self._meters.add(1, reward_scale=divisor)
        return [torch.from_numpy(each / divisor).float() for each in clipped]

    def _record(self, samples: list[Sample], scores: list[Score], log_ratios: list[torch.Tensor]) -> None:
        """Add the round's statistics over all replicas to the progress and the meters."""
        own = [
            (score.total, kl_estimate(each).sum().item(), len(each), s.finished, not s.output, s.source.was_cut)
            for s, score, each in zip(samples, scores, log_ratios, strict=True)
        ]
        reward, kl, length, finished, empty, cut = np.array(self._processes.from_all_replicas(own), dtype=float).T
        self.progress.kl = float(kl.mean())
        self.progress.counts["empty_outputs"] += int(empty.sum())
        self.progress.counts["truncated_prompts"] += int(cut.sum())
        if (scored := reward[~np.isnan(reward)]).size:
            self._meters.add(1, reward=scored.mean(), reward_std=scored.std())
        if self._experience.policy.has_reference:
            self._meters.add(1, kl=kl.mean())
        self._meters.add(1, response_length=length.mean(), finished_fraction=finished.mean())
        self._meters.add_scores(scores, self._processes)
        self._record_entropy()
        self._log_samples(samples, scores)
