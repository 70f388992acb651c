"""Loads the policy, prompts and reward that the PPO recipe's options name, and prints the run's summary."""

import functools
import hashlib
import json
import statistics
from collections.abc import Callable
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback, TrainerState, TrainingArguments

from hf_pretrain.data.prompts import Prompt, read_prompts
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.runs.ppo.options import PPOOptions
from hf_pretrain.runs.ppo.user_functions import load_function, split_name
from hf_pretrain.runs.record import digest_of_weights
from hf_pretrain.runs.starting_point import load_model_and_tokenizer
from hf_pretrain.runs.vocabulary import tokenizer_of_run
from hf_pretrain.trainers.rl.metrics import PHASES
from hf_pretrain.trainers.rl.rewards import classifier_reward

Function = Callable[..., Any]
History = list[dict[str, float]]

_DEFAULT_ROUNDS = 100


class Task:
    """Trains a saved policy on the user's prompts and reward. Subclasses supply substitutes for what is not given.

    Rewards and new policies are built on request, so that a finished or refused run does not wait for them.
    """

    def __init__(self, options: PPOOptions, args: TrainingArguments) -> None:
        self.options, self.args = options, args
        self._check_options()
        self._saved_policy, tokenizer = load_model_and_tokenizer(options, options.tokenizer_path)
        self.tokenizer = tokenizer_of_run(options, args, self._new_tokenizer() if tokenizer is None else tokenizer)
        if options.truncation_side:
            self.tokenizer.truncation_side = options.truncation_side

    @functools.cached_property
    def prompts(self) -> list[Prompt]:
        """The training prompts, as rows with `prompt` and any metadata."""
        if self.options.prompts:
            return self._read(self.options.prompts)
        return [{"prompt": prompt} for prompt in self.options.inline_prompts or self._new_prompts()]

    @functools.cached_property
    def eval_prompts(self) -> list[Prompt] | None:
        """The held-out prompts, or else some training prompts. None if there are none and the run never evaluates."""
        if self.options.eval_prompts:
            held_out, trained_on = self._read(self.options.eval_prompts), {row["prompt"] for row in self.prompts}
            if shared := sum(row["prompt"] in trained_on for row in held_out):
                notify_once(f"{shared:,} of the {len(held_out):,} evaluation prompts are trained on too.")
            return held_out
        return None if self.args.eval_strategy == "no" and not self.args.eval_on_start else self._default_eval_prompts()

    @property
    def fingerprints(self) -> dict[str, Any]:
        """What identifies the task to `Run`. A function counts only by name, so a run can resume after a fix to it."""
        options, digest = self.options, hashlib.sha256()
        for prompt in self.prompts:
            digest.update(json.dumps(prompt, sort_keys=True, default=str).encode())
        return {
            "prompts": digest.hexdigest()[:16],
            "vocabulary": len(self.tokenizer),
            "reward_fn": split_name(options.reward_fn, "reward_fn")[1] if options.reward_fn else None,
            "reward_model": digest_of_weights(options.reward_model) if options.reward_model else None,
        }

    @property
    def max_steps(self) -> int:
        """The run's length: as in trlX, the lower of `max_steps` and `num_rounds`. -1 if `num_train_epochs` decides."""
        limits = [self.args.max_steps] if self.args.max_steps > 0 else []
        if self.options.num_rounds:
            steps = self.options.num_rounds * self._steps_per_round
            limits.append(steps)
            if steps < self.args.max_steps or "num_train_epochs" in self.options.chosen:
                notify_once(f"num_rounds (trlX's train.epochs) ends the run after {steps:,} steps.")
        return min(limits, default=-1 if "num_train_epochs" in self.options.chosen else self._default_steps())

    def policy(self) -> PreTrainedModel:
        """Return the saved policy, or build a new one."""
        return self._new_policy() if self._saved_policy is None else self._saved_policy

    def reward_fn(self) -> Function:
        """Load the user's reward function, or else the reward model."""
        return load_function(self.options.reward_fn, "reward_fn") if self.options.reward_fn else self._default_reward()

    def metric_fn(self) -> Function | None:
        """Load the user's metric function, if there is one."""
        return load_function(self.options.metric_fn, "metric_fn") if self.options.metric_fn else None

    # Hooks for subclasses. The `_new_` ones are called only for what the options do not name.

    def _check_options(self) -> None:
        """Raise unless the options name everything that this task needs."""
        options = self.options
        if not options.model_name_or_path:
            raise InputError("There is no policy to train. Name one in --model_name_or_path.")
        if not (options.prompts or options.inline_prompts):
            raise InputError("The policy needs prompts. Name a file with one on each line in --prompts.")
        if not (options.reward_fn or options.reward_model):
            raise InputError("The policy needs a reward. Give --reward_model NAME, or --reward_fn file.py:function.")

    def _new_tokenizer(self) -> PreTrainedTokenizerBase:
        raise NotImplementedError

    def _new_policy(self) -> PreTrainedModel:
        raise NotImplementedError

    def _new_prompts(self) -> list[str]:
        raise NotImplementedError

    def _default_eval_prompts(self) -> list[Prompt]:
        first = self.prompts[: self.args.per_device_eval_batch_size * self._replicas]
        notify_once(f"Evaluating on the first {len(first):,} training prompts. --eval_prompts gives held-out ones.")
        return first

    def _default_reward(self) -> Function:
        options = self.options
        return classifier_reward(
            options.reward_model or "",
            label=options.reward_label,
            logits=options.reward_logits,
            batch_size=options.reward_batch_size,
            device=self.args.device,
            dtype=self._precision,
            park=options.park_reward_model,
        )

    def _default_steps(self) -> int:
        return _DEFAULT_ROUNDS * self._steps_per_round

    # Shared helpers

    def _read(self, sources: list[str]) -> list[Prompt]:
        options = self.options
        return read_prompts(sources, field=options.prompt_field, encoding=options.encoding, tokenizer=self.tokenizer)

    @property
    def _batch_size(self) -> int:
        return self.args.per_device_train_batch_size * self.args.gradient_accumulation_steps

    @property
    def _steps_per_round(self) -> int:
        return self.options.ppo_config().steps_per_round(self._batch_size)

    @property
    def _replicas(self) -> int:
        return self.args.world_size // self.options.tensor_parallel_size

    @property
    def _precision(self) -> torch.dtype:
        if self.args.bf16:
            return torch.bfloat16
        return torch.float16 if self.args.fp16 else torch.float32


class Summary(TrainerCallback):
    """Prints the run's speed and its change in reward, before the final save, which can take long."""

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            for line in *describe_speed(state.log_history), *describe_reward(state.log_history):
                tqdm.write(line)


def describe_reward(history: History) -> list[str]:
    """Return a line with the first and the last evaluation's reward, or no line if there was no evaluation."""
    evaluations = [entry for entry in history if "eval_reward" in entry]
    if not evaluations:
        return []
    first, last = evaluations[0], evaluations[-1]
    start = "before training" if first["step"] == 0 else f"at step {first['step']}"
    before = "" if first["step"] == last["step"] else f"{first['eval_reward']:.3f} {start}, "
    return [f"Reward: {before}{last['eval_reward']:.3f} at step {last['step']}, with a KL of {last['eval_kl']:.2f}"]


def describe_speed(history: History) -> list[str]:
    """Return a line with each phase's median speed. The first log is left out, since it includes warming up."""
    rates = {}
    for phase in PHASES:
        logged = [entry[f"{phase}_samples_per_second"] for entry in history if entry.get(f"{phase}_seconds")]
        if not logged:
            return []
        rates[phase] = statistics.median(logged[1:] or logged)
    rates["in all"] = 1 / sum(1 / rate for rate in rates.values())
    return [f"Samples per second: {', '.join(f'{phase} {rate:,.2f}' for phase, rate in rates.items())}"]
