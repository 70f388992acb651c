"""PPO's data loader: it samples a round of rollouts whenever it is empty, and serves them once in each PPO epoch."""

import copy
import dataclasses
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_pretrain.data.rows import Batch, RowStream, StreamSettings
from hf_pretrain.errors import notify_once
from hf_pretrain.files.resumable import find_changes
from hf_pretrain.files.side_files import read_side_file, write_side_file
from hf_pretrain.trainers.rl.metrics import Meters
from hf_pretrain.trainers.rl.ppo.algorithm import Moments, adapted_kl_coef, generalized_advantages, reward_divisor
from hf_pretrain.trainers.rl.ppo.config import PPOConfig
from hf_pretrain.trainers.rl.prompts import PromptSet
from hf_pretrain.trainers.rl.rollouts import Rollout, RolloutBatch
from hf_pretrain.trainers.rl.sampling import Experience, kl_estimate
from hf_pretrain.trainers.rl.scoring import Sample


@dataclass
class Progress:
    """What a resumed run needs besides the rollouts. It is the same in every process, and stored by field name."""

    kl_coef: float
    prompts_used: int = 0  # By all replicas, including the current round's.
    steps_in_round: int = 0
    kl: float = 0.0  # The current round's mean KL per response.
    moments: Moments = field(default_factory=Moments)  # Of the rewards, for `scale_reward`.
    counts: dict[str, int] = field(default_factory=lambda: {"empty_outputs": 0, "truncated_prompts": 0})


class RolloutBuffer(RowStream):
    """An endless stream of training batches, made from this process's share of each round."""

    def __init__(self, prompts: PromptSet, experience: Experience, config: PPOConfig, meters: Meters) -> None:
        self._prompts, self._experience, self._config, self._meters = prompts, experience, config, meters
        self._processes = experience.processes

    def start(self, settings: StreamSettings) -> None:
        """Fix the sizes of a batch, a step and a round, and start from the first prompt."""
        self._batch_size, self._step_size = settings.batch_size, settings.batch_size * settings.batches_per_step
        self._round_size = math.ceil(self._config.num_rollouts / self._step_size) * self._step_size
        if self._round_size != self._config.num_rollouts:
            notify_once(f"num_rollouts is raised to {self._round_size}, to fill full batches of {self._step_size}.")
        self._prompts_in_round = self._round_size * self._processes.replicas
        self.progress = Progress(self._config.init_kl_coef)
        self._rollouts: list[Rollout] = []

    def __iter__(self) -> Iterator[Batch]:
        while True:
            if not self._rollouts:
                self._collect()
            progress, steps_per_epoch = self.progress, len(self._rollouts) // self._step_size
            batches = [self._batch(indices) for indices in self._batches_of_step(progress.steps_in_round)]
            # Advance before yielding, so that a checkpoint made after this step resumes at the next.
            self._meters.add(1, kl_coef=progress.kl_coef)
            progress.steps_in_round += 1
            if progress.steps_in_round % steps_per_epoch == 0:
                samples = self._step_size * self._processes.replicas
                progress.kl_coef = adapted_kl_coef(self._config, progress.kl_coef, progress.kl, samples)
            if progress.steps_in_round >= steps_per_epoch * self._config.ppo_epochs:
                self._rollouts = []
            yield from batches

    @property
    def epoch(self) -> float:
        """Passes over the prompts so far. The current round counts by the share of its steps that are done."""
        left = 1 - self.progress.steps_in_round / self._config.steps_per_round(self._step_size) if self._rollouts else 0
        return (self.progress.prompts_used - left * self._prompts_in_round) / len(self._prompts)

    @property
    def has_ended_epoch(self) -> bool:
        """Whether the last step finished a round that used the last prompt of an epoch."""
        return not self._rollouts and self.progress.prompts_used % len(self._prompts) < self._prompts_in_round

    def steps_for(self, epochs: float) -> int:
        """Return the optimizer steps for this many passes over the prompts, rounded up to full rounds."""
        rounds = math.ceil(epochs * len(self._prompts) / self._prompts_in_round)
        return rounds * self._config.steps_per_round(self._step_size)

    def dropped(self) -> dict[str, float]:
        return {}

    def _batches_of_step(self, step: int) -> list[list[int]]:
        """Return the rollout indices of each batch in a step of the round.

        A step's rollouts are drawn at random, and then batched by length to save padding.
        """
        epoch, first = divmod(step * self._step_size, len(self._rollouts))
        generator = np.random.default_rng([*self._experience.seed, self.progress.prompts_used, epoch, 1])
        drawn = generator.permutation(len(self._rollouts))[first : first + self._step_size].tolist()
        drawn.sort(key=lambda index: -len(self._rollouts[index].tokens))
        return [drawn[start : start + self._batch_size] for start in range(0, len(drawn), self._batch_size)]

    def _batch(self, indices: list[int]) -> Batch:
        rollouts = [self._rollouts[index] for index in indices]
        collated = RolloutBatch.of(rollouts, self._processes.device)
        batch = Batch(input_ids=collated.input_ids, rollouts=collated)
        batch.lengths = [len(rollout.tokens) - 1 for rollout in rollouts]
        return batch

    # A new round

    def _collect(self) -> None:
        """Sample and score a new round, subtract the KL penalty from its rewards, and compute its advantages."""
        config, experience, progress, timing = self._config, self._experience, self.progress, self._meters.timing
        first = progress.prompts_used + self._processes.replica * self._round_size
        prompts = [self._prompts.at(first + index) for index in range(self._round_size)]
        if config.chunk_size < len(prompts):
            prompts.sort(key=lambda prompt: -len(prompt.ids))  # Chunks of similar lengths need less padding.
        progress.prompts_used += self._prompts_in_round
        progress.steps_in_round = 0

        samples: list[Sample] = []
        scores: list[np.ndarray] = []
        for start in range(0, len(prompts), config.chunk_size):
            chunk = prompts[start : start + config.chunk_size]
            with timing("generate", len(chunk)):
                rollouts, new_samples = experience.generate(chunk)
            with timing("score", len(chunk)):
                scores += experience.score(new_samples)
            self._rollouts += rollouts
            samples += new_samples
        with timing("reference", len(prompts)):
            first_epoch = range(len(prompts) // self._step_size)
            batches = [indices for step in first_epoch for indices in self._batches_of_step(step)]
            log_ratios = experience.log_ratios(self._rollouts, batches)

        self._record(samples, scores, log_ratios)
        scaled = self._scaled(scores)
        rewards = [score - progress.kl_coef * log_ratio for score, log_ratio in zip(scaled, log_ratios, strict=True)]
        advantages = generalized_advantages(rewards, [each.values for each in self._rollouts], config.gamma, config.lam)
        for rollout, advantage in zip(self._rollouts, advantages, strict=True):
            rollout.advantages = advantage

    def _scaled(self, scores: list[np.ndarray]) -> list[torch.Tensor]:
        """Clip the rewards, and divide them by a scale that all replicas share."""
        if limit := self._config.cliprange_reward:
            scores = [score.clip(-limit, limit) for score in scores]
        totals = self._processes.from_all_replicas([score.sum() for score in scores])
        divisor = reward_divisor(self._config, self.progress.moments, totals)
        self._meters.add(1, reward_scale=divisor)
        return [torch.from_numpy(score / divisor).float() for score in scores]

    def _record(self, samples: list[Sample], scores: list[np.ndarray], log_ratios: list[torch.Tensor]) -> None:
        """Add the round's statistics over all replicas to the progress and the meters."""
        own = [
            (score.sum(), kl_estimate(each).sum().item(), len(score), s.finished, not s.output, s.source.was_cut)
            for s, score, each in zip(samples, scores, log_ratios, strict=True)
        ]
        reward, kl, length, finished, empty, cut = np.array(self._processes.from_all_replicas(own), dtype=float).T
        self.progress.kl = float(kl.mean())
        self.progress.counts["empty_outputs"] += int(empty.sum())
        self.progress.counts["truncated_prompts"] += int(cut.sum())
        self._meters.add(1, reward=reward.mean(), reward_std=reward.std(), kl=kl.mean())
        self._meters.add(1, response_length=length.mean(), finished_fraction=finished.mean())
        logprobs = torch.cat([rollout.logprobs for rollout in self._rollouts])
        self._meters.add(len(logprobs), entropy=-logprobs.sum())

    # Checkpoints

    def snapshot(self) -> "RolloutBuffer":
        frozen = copy.copy(self)
        frozen.progress, frozen._rollouts = copy.deepcopy(self.progress), [*self._rollouts]
        frozen._meters = self._meters.snapshot()
        return frozen

    def save(self, checkpoint: Path) -> None:
        """Write this process's rollouts, with the progress, the meters and the settings."""
        tensors: dict[str, torch.Tensor] = {}
        for index, rollout in enumerate(self._rollouts):
            tensors |= {f"{index}.{name}": tensor for name, tensor in rollout.tensors().items()}
        state = {
            "progress": dataclasses.asdict(self.progress),
            "figures": self._meters.to_save(),
            "rollouts": len(self._rollouts),
            "settings": self._settings(),
        }
        write_side_file(_file(checkpoint, self._processes.process), tensors, state=json.dumps(state))

    def load(self, checkpoint: Path, restart_prompts: bool = False) -> None:
        """Restore what `save` wrote.

        Args:
            restart_prompts: Drop the rollouts and go back to the first prompt. This works on any number of processes.
        """
        tensors, metadata = read_side_file(_file(checkpoint, 0 if restart_prompts else self._processes.process))
        state = json.loads(metadata["state"])
        if "stripped" in metadata:
            notify_once(f"{checkpoint} was pushed without its rollouts, so a new round starts.")
        self.progress = Progress(**state["progress"] | {"moments": Moments(**state["progress"]["moments"])})
        self._meters.restore(state["figures"])
        names = [each.name for each in dataclasses.fields(Rollout)]
        saved: list[Any] = [{name: tensors.get(f"{i}.{name}") for name in names} for i in range(state["rollouts"])]
        self._rollouts = [Rollout(**fields) for fields in saved]
        self._apply_changes(state["settings"])
        if restart_prompts:
            self._rollouts, self.progress.prompts_used = [], 0

    def _apply_changes(self, earlier: dict[str, object]) -> None:
        """If the settings differ from the checkpoint's, give a notice and drop the saved rollouts."""
        now = self._settings()
        changes = find_changes(earlier, now, now)
        if not changes:
            return
        notify_once(f"PPO's new settings apply, starting with new rollouts ({'; '.join(changes.values())}).")
        self._rollouts = []
        if "init_kl_coef" in changes or self._config.target is None:
            self.progress.kl_coef = self._config.init_kl_coef

    def _settings(self) -> dict[str, object]:
        """Return the settings that a checkpoint records, as they read back from JSON."""
        settings = {name: value for name, value in dataclasses.asdict(self._config).items() if name != "name"}
        return json.loads(json.dumps(settings | {"batch size": self._step_size}, default=float))


class Epochs(TrainerCallback):
    """Counts an epoch as a pass over the prompts. Trainer itself sees the buffer as one endless epoch."""

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        state.epoch = kwargs["train_dataloader"].epoch
        # Trainer ends the last epoch itself.
        if kwargs["train_dataloader"].has_ended_epoch and state.global_step < state.max_steps:
            control.should_log |= args.logging_strategy == "epoch"
            control.should_evaluate |= args.eval_strategy == "epoch" and args.eval_delay <= state.epoch
            control.should_save |= args.save_strategy == "epoch"


def _file(checkpoint: Path, process: int) -> Path:
    return checkpoint / f"ppo_rollouts_{process}.safetensors"
