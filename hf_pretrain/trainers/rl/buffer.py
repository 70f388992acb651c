"""The data loader of any method: it samples a round of rollouts whenever it is empty, and serves them step by step."""

import abc
import copy
import dataclasses
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_pretrain.data.rows import Batch, RowStream, StreamSettings
from hf_pretrain.errors import notify_once
from hf_pretrain.files.resumable import find_changes
from hf_pretrain.files.side_files import read_side_file, write_side_file
from hf_pretrain.trainers.rl.config import INCIDENTAL
from hf_pretrain.trainers.rl.metrics import Meters
from hf_pretrain.trainers.rl.prompts import Prompt
from hf_pretrain.trainers.rl.rollouts import Rollout, RolloutBatch
from hf_pretrain.trainers.rl.sampling import Experience
from hf_pretrain.trainers.rl.scoring import Score
from hf_pretrain.trainers.rl.user_functions import Sample


@dataclass(kw_only=True)
class Progress:
    """What a resumed run needs besides the rollouts. It is the same in every process, and stored by field name."""

    prompts_used: int = 0  # One for each response, by all replicas, including the current round's.
    steps_in_round: int = 0


class RolloutBuffer(RowStream):
    """An endless stream of training batches, made from this process's share of each round.

    A method's subclass says how large a round is, fills it with rollouts and their advantages, and batches them.

    Args:
        prompts: Has a prompt `at` each position, for one response.
        log_samples: Takes a round's samples, their scores, and any more columns by keyword.
    """

    method: ClassVar[str]

    def __init__(self, prompts: Any, experience: Experience, config: Any, meters: Meters, log_samples: Any) -> None:
        self._prompts, self._experience, self._config, self._meters = prompts, experience, config, meters
        self._processes, self._log_samples = experience.processes, log_samples

    # What a subclass defines

    @property
    @abc.abstractmethod
    def passes(self) -> int:
        """How many times a round is trained on."""

    @abc.abstractmethod
    def _choose_round_size(self) -> int:
        """Return the rollouts that a replica samples in a round, a multiple of `_step_size`."""

    @abc.abstractmethod
    def _make_progress(self, saved: dict[str, Any] | None) -> Any:
        """Return the `Progress` that has these saved fields, or that of a new run."""

    @abc.abstractmethod
    def _collect(self, first: int) -> None:
        """Fill `_rollouts` with this replica's share of the round that starts at position `first`."""

    @abc.abstractmethod
    def _serve(self, step: int) -> list[Batch]:
        """Return the batches of a step of the round, one for each accumulation step."""

    # Serving

    def start(self, settings: StreamSettings) -> None:
        """Fix the sizes of a batch, a step and a round, and start from the first prompt."""
        self._batch_size, self._batches_per_step = settings.batch_size, settings.batches_per_step
        self._step_size = self._batch_size * self._batches_per_step
        self._round_size = self._choose_round_size()
        self._prompts_in_round = self._round_size * self._processes.replicas
        self._steps_per_pass = self._round_size // self._step_size
        self._steps_per_round = self._steps_per_pass * self.passes
        self.progress = self._make_progress(None)
        self._rollouts: list[Rollout] = []

    def __iter__(self) -> Iterator[Batch]:
        while True:
            progress = self.progress
            if not self._rollouts:
                progress.prompts_used += self._prompts_in_round
                progress.steps_in_round = 0
                self._collect(progress.prompts_used - self._prompts_in_round)
            batches = self._serve(progress.steps_in_round)
            # Advance before yielding, so that a checkpoint made after this step resumes at the next.
            progress.steps_in_round += 1
            if progress.steps_in_round >= self._steps_per_round:
                self._rollouts = []
            self._meters.start_update(self._step_size / self.passes)
            yield from batches

    @property
    def is_on_policy(self) -> bool:
        """Whether the step being served is the first of its round, so that the weights are those that sampled."""
        return self.progress.steps_in_round == 1

    @property
    def epoch(self) -> float:
        """Passes over the prompts so far. The current round counts by the share of its steps that are done."""
        left = 1 - self.progress.steps_in_round / self._steps_per_round if self._rollouts else 0
        return (self.progress.prompts_used - left * self._prompts_in_round) / len(self._prompts)

    @property
    def has_ended_epoch(self) -> bool:
        """Whether the last step finished a round that used the last prompt of an epoch."""
        return not self._rollouts and self.progress.prompts_used % len(self._prompts) < self._prompts_in_round

    def steps_for(self, epochs: float) -> int:
        """Return the optimizer steps for this many passes over the prompts, rounded up to full rounds."""
        return math.ceil(epochs * len(self._prompts) / self._prompts_in_round) * self._steps_per_round

    def dropped(self) -> dict[str, float]:
        """Count the skipped prompts. Every replica has them all, and the trainer adds the replicas' counts up."""
        return {reason: count * (self._processes.replica == 0) for reason, count in self._prompts.dropped().items()}

    def _sample(self, prompts: Sequence[Prompt], chunk_size: int) -> tuple[list[Sample], list[Score]]:
        """Make a rollout for each prompt, `chunk_size` at a time. Return them as text, with their scores."""
        with self._meters.timing("generate", len(prompts)):
            rollouts, samples = self._experience.generate(prompts, chunk_size)
        with self._meters.timing("score", len(prompts)):
            chunks = [samples[start : start + chunk_size] for start in range(0, len(samples), chunk_size)]
            scores = [score for chunk in chunks for score in self._experience.score(chunk)]
        self._rollouts += rollouts
        return samples, scores

    def _record_entropy(self) -> None:
        """Estimate the entropy from the sampled tokens' log-probabilities, which costs no pass over the vocabulary."""
        logprobs = torch.cat([rollout.logprobs for rollout in self._rollouts])
        self._meters.add(len(logprobs), entropy=-logprobs.sum())

    def _batch(self, rollouts: Sequence[Rollout]) -> Batch:
        collated = RolloutBatch.of(rollouts, self._processes.device)
        batch = Batch(input_ids=collated.input_ids, rollouts=collated)
        batch.lengths = [len(rollout.tokens) - 1 for rollout in rollouts]
        return batch

    # Checkpoints

    def snapshot(self) -> Self:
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
        write_side_file(self._file(checkpoint, self._processes.process), tensors, state=json.dumps(state))

    def load(self, checkpoint: Path, restart_prompts: bool = False) -> None:
        """Restore what `save` wrote.

        Args:
            restart_prompts: Drop the rollouts and go back to the first prompt. This works on any number of processes.
        """
        tensors, metadata = read_side_file(self._file(checkpoint, 0 if restart_prompts else self._processes.process))
        state = json.loads(metadata["state"])
        if "stripped" in metadata:
            notify_once(f"{checkpoint} was pushed without its rollouts, so a new round starts.")
        self.progress = self._make_progress(state["progress"])
        if not self._experience.policy.has_reference:  # Or every log would repeat the last KL that was measured.
            for figures in state["figures"].values():
                figures.pop("kl", None)
        self._meters.restore(state["figures"])
        names = [each.name for each in dataclasses.fields(Rollout)]
        saved: list[Any] = [{name: tensors.get(f"{i}.{name}") for name in names} for i in range(state["rollouts"])]
        self._rollouts = [Rollout(**fields) for fields in saved]
        now = self._settings()
        if changes := find_changes(state["settings"], now, now):
            listed = "; ".join(changes.values())
            notify_once(f"{self.method}'s new settings apply, starting with new rollouts ({listed}).")
            self._apply_changes({name: state["settings"][name] for name in changes})
        if restart_prompts:
            self._rollouts, self.progress.prompts_used = [], 0

    def _apply_changes(self, earlier: dict[str, Any]) -> None:
        """Go on with settings that differ from the checkpoint's. `earlier` has what those were."""
        self._rollouts = []

    def _settings(self) -> dict[str, object]:
        """Return the settings that a checkpoint records, as they read back from JSON."""
        settings = dataclasses.asdict(self._config) | {"batch size": self._step_size}
        recorded = {name: value for name, value in settings.items() if name not in ("name", *INCIDENTAL)}
        return json.loads(json.dumps(recorded, default=_as_json))

    def _file(self, checkpoint: Path, process: int) -> Path:
        return checkpoint / f"{self.method.lower()}_rollouts_{process}.safetensors"


def _as_json(value: Any) -> float | str:
    """Stand in for a NumPy number, or for an object among the chat template's keywords, whose text may vary."""
    return float(value) if hasattr(value, "__float__") else getattr(value, "__name__", type(value).__name__)


class Epochs(TrainerCallback):
    """Counts an epoch as a pass over the prompts. Trainer itself sees the buffer as one endless epoch."""

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        state.epoch = kwargs["train_dataloader"].epoch
        # Trainer ends the last epoch itself.
        if kwargs["train_dataloader"].has_ended_epoch and state.global_step < state.max_steps:
            control.should_log |= args.logging_strategy == "epoch"
            control.should_evaluate |= args.eval_strategy == "epoch" and args.eval_delay <= state.epoch
            control.should_save |= args.save_strategy == "epoch"
