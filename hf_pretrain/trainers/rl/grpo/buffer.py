"""GRPO's rounds: a group of completions for each prompt, served so that a group's prompt runs once."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hf_pretrain.data.rows import Batch, Rows
from hf_pretrain.errors import notify_once
from hf_pretrain.trainers.rl.buffer import Progress, RolloutBuffer
from hf_pretrain.trainers.rl.grpo import algorithm
from hf_pretrain.trainers.rl.grpo.config import GRPOConfig
from hf_pretrain.trainers.rl.prompts import Prompt, PromptSet
from hf_pretrain.trainers.rl.rollouts import Rollout
from hf_pretrain.trainers.rl.sampling import log_ratio_of
from hf_pretrain.trainers.rl.scoring import Score
from hf_pretrain.trainers.rl.user_functions import Sample


class Groups(Rows):
    """Repeats each prompt `size` times in a row. Each repeat has a position of its own, which seeds its completion."""

    def __init__(self, prompts: PromptSet, size: int) -> None:
        self._prompts, self._size, self.dropped = prompts, size, prompts.dropped

    def __len__(self) -> int:
        return len(self._prompts) * self._size

    def at(self, position: int) -> Prompt:
        return dataclasses.replace(self._prompts.at(position // self._size), position=position)

    def batch(self, epoch: int, positions: Sequence[int]) -> Batch:
        return Batch(prompts=list(map(self.at, positions)), count=sum(position < len(self) for position in positions))


@dataclass(kw_only=True)
class GRPOProgress(Progress):
    tokens: int = 0  # In the current round's completions that are not masked, over all replicas.


class GRPOBuffer(RolloutBuffer):
    """A completion that is masked has no advantages.

    A step may need fewer passes than it has accumulation steps. Its first batches are then empty, with `rollouts` of
    None. Every batch has a `weight`, the factor on its summed loss.
    """

    method = "GRPO"
    progress: GRPOProgress
    _config: GRPOConfig

    @property
    def passes(self) -> int:
        return self._config.num_iterations

    def _choose_round_size(self) -> int:
        group_size = self._config.group_size()
        size = self._config.round_size(self._batch_size, self._batches_per_step, self._processes.replicas)
        if size % group_size:
            notify_once(
                f"Each process samples {size} completions, so groups of {group_size} are split between processes, and "
                "each runs their prompt. Raise the batch size or the accumulation steps to avoid that."
            )
        return size

    def _make_progress(self, saved: dict[str, Any] | None) -> GRPOProgress:
        return GRPOProgress(**saved or {})

    def _settings(self) -> dict[str, object]:
        return super()._settings() | {"sampled batch": self._round_size}  # It may follow from the micro-batch.

    def _apply_changes(self, earlier: dict[str, Any]) -> None:
        super()._apply_changes(earlier)
        if size := earlier.get("num_generations"):  # Go on with the next prompt.
            self.progress.prompts_used = self.progress.prompts_used // size * self._config.group_size()

    # A new round

    def _collect(self, first: int) -> None:
        """Sample and score this replica's completions, and compute their advantages from all replicas' rewards."""
        config, experience, rollouts = self._config, self._experience, self._rollouts
        places = self._places_in_round()
        samples, scores = self._sample([self._prompts.at(first + place) for place in places], len(places))
        for rollout, sample in zip(rollouts, samples, strict=True):
            if sample.finished or not config.mask_truncated_completions:
                rollout.advantages = torch.zeros(rollout.length)

        with self._meters.timing("reference", len(rollouts)):
            kls = self._kls_for_rewards() if config.beta and config.method == "rloo" else [0.0] * len(rollouts)
            own = [
                (place, kl, len(sample.output_ids), sample.finished, score.total, *score.by_function.values())
                for place, kl, sample, score in zip(places, kls, samples, scores, strict=True)
            ]
            columns = np.array(sorted(self._processes.from_all_replicas(own)), dtype=float).T
            columns = columns.reshape(len(columns), -1, config.group_size())  # Each is (groups, members).
            _, kl, lengths, finished, rewards = columns[:5]
            advantages = self._advantages(rewards, columns[5:], kl).ravel()[places].tolist()
            for rollout, advantage in zip(rollouts, advantages, strict=True):
                if rollout.advantages is not None:
                    rollout.advantages.fill_(advantage)
            # A round's first step takes its own log-probabilities as the old ones.
            recompute = experience.rounds_differently and self._steps_per_round > 1
            if config.has_kl_in_loss or (recompute and not config.beta):
                self._complete(self._has_gradient, recompute)

        self.progress.tokens = int((lengths * finished if config.mask_truncated_completions else lengths).sum())
        self._record(rewards, lengths, finished.astype(bool), samples, scores, advantages)

    def _places_in_round(self) -> list[int]:
        """Return where this replica's completions stand among all of the round's, whose groups are consecutive.

        Replicas take turns at blocks of one step, so that a step trains on the same completions however many there are.
        Blocks are larger where that keeps groups whole.
        """
        whole = math.lcm(self._step_size, self._config.group_size())
        block = self._step_size if self._round_size % whole else whole
        places = np.arange(self._prompts_in_round).reshape(-1, self._processes.replicas, block)
        return places[:, self._processes.replica].ravel().tolist()

    def _kls_for_rewards(self) -> list[float]:
        """Return each completion's log p_policy - log p_reference, or 0 if it is masked."""
        # With sampling's own numbers, rounding would give equal rewards an advantage before anything is learned.
        self._complete(_is_unmasked, recompute=True)
        kls = [log_ratio_of(rollout).sum().item() for rollout in self._rollouts]
        if tokens := sum(rollout.length for rollout in filter(_is_unmasked, self._rollouts)):
            self._meters.add(tokens, kl=sum(kls))
        return kls

    def _advantages(self, rewards: np.ndarray, by_function: np.ndarray, kl: np.ndarray) -> np.ndarray:
        config = self._config
        if config.method == "rloo":
            clipped = rewards.clip(*config.reward_clip_range) if config.reward_clip_range else rewards
            return algorithm.leave_one_out_advantages(clipped - kl * (config.beta or 0), config.normalize_advantages)
        if config.multi_objective_aggregation == "normalize_then_sum":
            return algorithm.decoupled_advantages(by_function, np.asarray(self._experience.rewards.weights))
        return algorithm.group_advantages(rewards, config.scale_rewards)

    def _complete(self, is_wanted: Callable[[Rollout], bool], recompute: bool) -> None:
        """Run the passes without gradients, on the batches that training will have."""
        batches: list[list[Rollout]] = []
        for step in range(self._steps_per_pass):
            batches += self._packed(list(filter(is_wanted, self._rollouts_of_step(step))))
        if self._processes.in_lockstep:
            batches += [[self._stand_in()]] * (self._processes.largest(len(batches)) - len(batches))
        self._experience.complete(batches, recompute)

    def _record(
        self,
        rewards: np.ndarray,
        lengths: np.ndarray,
        finished: np.ndarray,
        samples: Sequence[Sample],
        scores: Sequence[Score],
        advantages: Sequence[float],
    ) -> None:
        """Add the round's statistics to the meters. The arrays cover all replicas, and the lists this one."""
        figures = {"frac_reward_zero_std": (algorithm.deviation(rewards) == 0).mean()}
        if (scored := rewards[np.isfinite(rewards)]).size:
            figures |= {"reward": scored.mean(), "reward_std": algorithm.deviation(scored).item()}
        figures["completions/clipped_ratio"] = 1 - finished.mean()
        for name, each in ("length", lengths), ("terminated_length", lengths[finished] if finished.any() else [0.0]):
            figures |= {f"completions/{kind}_{name}": getattr(np, kind)(each) for kind in ("mean", "min", "max")}
        self._meters.add(1, **{name: float(value) for name, value in figures.items()})
        self._meters.add_scores(scores, self._processes)
        self._record_entropy()
        self._log_samples(samples, scores, advantage=advantages)

    # A step

    def _serve(self, step: int) -> list[Batch]:
        rollouts = self._rollouts_of_step(step % self._steps_per_pass)
        self._count_for_clip_ratios(rollouts)
        weight = self._processes.replicas / self._divisor()  # The replicas' gradients are averaged.
        batches = [self._weighted(part, weight) for part in self._packed(list(filter(self._has_gradient, rollouts)))]
        # Engines exchange gradients in backward passes, so all processes make equally many. With none at all, the
        # optimizer would pass over the weights, where momentum and weight decay should move them.
        passes = self._processes.largest(max(len(batches), 1))
        batches += [self._weighted([self._stand_in()], 0.0) for _ in range(passes - len(batches))]
        empty = Batch(input_ids=torch.zeros(0, 0, dtype=torch.long), rollouts=None, weight=0.0)
        return [empty] * (self._batches_per_step - passes) + batches

    def _rollouts_of_step(self, step: int) -> list[Rollout]:
        return self._rollouts[step * self._step_size : (step + 1) * self._step_size]

    def _has_gradient(self, rollout: Rollout) -> bool:
        """Whether a completion adds to the loss. Those that do not are skipped, and stay in the divisor."""
        return rollout.advantages is not None and (self._config.has_kl_in_loss or bool(rollout.advantages[0]))

    def _divisor(self) -> float:
        """Return what a step's summed loss is divided by."""
        config, completions = self._config, self._step_size * self._processes.replicas
        if config.averages_each_completion:
            return completions
        if config.loss_type == "dr_grpo":
            return completions * config.max_completion_length
        return max(self.progress.tokens, 1) / self._steps_per_pass

    def _count_for_clip_ratios(self, rollouts: Sequence[Rollout]) -> None:
        """Count the step's ratios, for the trainer to add those that are clipped. A skipped completion has none."""
        unmasked = list(filter(_is_unmasked, rollouts))
        count = len(rollouts) if self._config.has_one_ratio else sum(rollout.length for rollout in unmasked)
        # With a count of 0, the log would repeat the last step's figures.
        self._meters.add(max(count, 1e-9), **{f"clip_ratio/{side}_mean": 0.0 for side in ("low", "high", "region")})
        if not (unmasked and all(map(self._has_gradient, unmasked))):
            self._meters.add_peak("clip_ratio/high_max", 0.0)
            self._meters.add_peak("clip_ratio/low_min", 0.0)

    def _packed(self, rollouts: list[Rollout]) -> list[list[Rollout]]:
        """Divide a step's rollouts among at most `gradient_accumulation_steps` passes."""
        size = self._batch_size
        if not self._experience.policy.shares_prompts:
            rollouts = sorted(rollouts, key=lambda rollout: -len(rollout.tokens))  # Similar lengths need less padding.
        elif rollouts:
            batches = pack_groups(rollouts, size * max(len(rollout.tokens) for rollout in self._rollouts))
            if len(batches) <= self._batches_per_step:
                return batches
        return [rollouts[start : start + size] for start in range(0, len(rollouts), size)]

    def _stand_in(self) -> Rollout:
        """Return a copy of the shortest rollout, for a pass whose result is not wanted."""
        return dataclasses.replace(min(self._rollouts, key=lambda rollout: len(rollout.tokens)))

    def _weighted(self, rollouts: Sequence[Rollout], weight: float) -> Batch:
        batch = self._batch(rollouts)
        batch["weight"] = weight
        return batch


def pack_groups(rollouts: Sequence[Rollout], capacity: int) -> list[list[Rollout]]:
    """Fill batches of `capacity` tokens, in which a prompt counts once. Only a group that fills a batch is split.

    A batch size bounds memory, as so many padded rows. The same tokens hold more completions if these share a prompt.
    """
    batches: list[list[Rollout]] = []
    room = 0
    for prompt, members in itertools.groupby(rollouts, lambda each: each.tokens[: each.prompt_length].tolist()):
        group = list(members)
        room -= len(prompt)
        if room < sum(rollout.length for rollout in group):
            room = 0
        for rollout in group:
            if room < rollout.length:
                batches.append([])
                room = capacity - len(prompt)
            batches[-1].append(rollout)
            room -= rollout.length
    return batches


def _is_unmasked(rollout: Rollout) -> bool:
    return rollout.advantages is not None
