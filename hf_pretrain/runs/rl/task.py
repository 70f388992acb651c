"""Loads the policy, prompts and rewards that a recipe's options name."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from hf_pretrain.data.prompts import Prompt, read_prompts
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.runs.record import RunRecord, digest_of_weights, earlier_record
from hf_pretrain.runs.rl.options import RLOptions
from hf_pretrain.runs.rl.user_functions import load_function, split_name
from hf_pretrain.runs.starting_point import load_model_and_tokenizer
from hf_pretrain.runs.vocabulary import tokenizer_of_run
from hf_pretrain.trainers.rl.prompts import KEYWORDS
from hf_pretrain.trainers.rl.rewards import classifier_reward

Function = Callable[..., Any]


class RLTask:
    """Trains a saved policy on the user's prompts and reward. Subclasses supply substitutes for what is not given.

    Rewards and new policies are built on request, so that a finished or refused run does not wait for them.
    """

    def __init__(self, options: RLOptions, args: TrainingArguments) -> None:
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
        prompts = self.options.inline_prompts or self._new_prompts()
        return self._prepared([{"prompt": prompt} for prompt in prompts], "--inline_prompts")

    @functools.cached_property
    def eval_prompts(self) -> list[Prompt] | None:
        """The held-out prompts, or else some training prompts. None if there are none and the run never evaluates."""
        if self.options.eval_prompts:
            held_out, trained_on = self._read(self.options.eval_prompts), {str(row["prompt"]) for row in self.prompts}
            if shared := sum(str(row["prompt"]) in trained_on for row in held_out):
                notify_once(f"{shared:,} of the {len(held_out):,} evaluation prompts are trained on too.")
            return held_out
        return None if self.args.eval_strategy == "no" and not self.args.eval_on_start else self._default_eval_prompts()

    @property
    def fingerprints(self) -> dict[str, Any]:
        """What identifies the task to `Run`. A function counts only by name, so a run can resume after a fix to it."""
        options = self.options
        return {
            "prompts": digest_of_prompts(self.prompts),
            "vocabulary": len(self.tokenizer),
            "reward_fn": split_name(options.reward_fn, "reward_fn")[1] if options.reward_fn else None,
            "reward_model": digest_of_weights(options.reward_model) if options.reward_model else None,
            "reward_funcs": options.reward_funcs and list(map(_identity_of_reward, options.reward_funcs)),
        }

    def policy(self) -> PreTrainedModel:
        """Return the saved policy, or build a new one."""
        return self._new_policy() if self._saved_policy is None else self._saved_policy

    def reward_fn(self) -> Any:
        """Load the user's reward function, the list of them, or else the reward model."""
        if names := self.options.reward_funcs:
            return [load_function(found, "reward_funcs") if (found := _function_in(name)) else name for name in names]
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
        self._check_reward()

    def _check_reward(self) -> None:
        if not self.options.names_a_reward:
            raise InputError("The policy needs a reward. Give --reward_model NAME, or --reward_fn file.py:function.")

    def _new_tokenizer(self) -> PreTrainedTokenizerBase:
        raise NotImplementedError

    def _new_policy(self) -> PreTrainedModel:
        raise NotImplementedError

    def _new_prompts(self) -> list[str]:
        raise NotImplementedError

    def _prepared(self, rows: list[Prompt], source: str) -> list[Prompt]:
        """Return the rows of `source` as the trainer is to get them."""
        return rows

    def _default_eval_prompts(self) -> list[Prompt]:
        first = self.prompts[: self.args.per_device_eval_batch_size * self._replicas]
        notify_once(f"Evaluating on the first {len(first):,} training prompts. --eval_prompts gives held-out ones.")
        return first

    def _default_reward(self) -> Any:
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

    # Shared helpers

    def _read(self, sources: list[str]) -> list[Prompt]:
        options = self.options
        is_new = self._earlier_run is None  # Release 0.1.0 left such columns out, and its runs go on.
        rows = read_prompts(
            sources,
            field=options.prompt_field,
            encoding=options.encoding,
            tokenizer=self.tokenizer,
            keep_messages=True,
            keep_keywords=is_new,
        )
        source = " ".join(sources)
        if is_new and (taken := [name for name in rows[0] if name in KEYWORDS]):
            raise InputError(f"{source}: has a column {taken[0]}, which is a keyword of reward functions. Rename it.")
        return self._prepared(rows, source)

    def _refuse_inputs_without_a_policy(self) -> None:
        """For a task that brings its own policy, refuse the options that would not suit it."""
        for name in ("prompts", "inline_prompts", "eval_prompts", "tokenizer_path", "reward_model"):
            if getattr(self.options, name):
                raise InputError(f"--{name} was given, but no policy. Name one in --model_name_or_path.")

    @functools.cached_property
    def _earlier_run(self) -> RunRecord | None:
        """The record of the run that this command goes on with, which may be in another folder."""
        own, named = earlier_record(self.options, self.args), self.args.resume_from_checkpoint
        return own or (RunRecord.read(Path(named).parent) if named else None)

    @property
    def _replicas(self) -> int:
        return self.args.world_size // self.options.tensor_parallel_size

    @property
    def _precision(self) -> torch.dtype:
        if self.args.bf16:
            return torch.bfloat16
        return torch.float16 if self.args.fp16 else torch.float32


def digest_of_prompts(rows: Iterable[Prompt]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(row, sort_keys=True, default=str).encode())
    return digest.hexdigest()[:16]


def _function_in(name: str) -> str | None:
    """Return an entry of `reward_funcs` as `source:function`, or None if it is a classifier's folder or Hub name."""
    if name.endswith(".py"):
        return f"{name}:reward_fn"
    if Path(name).expanduser().is_dir() or (":" not in name and ("/" in name or "." not in name)):
        return None
    return name if ":" in name else ":".join(name.rsplit(".", 1))  # TRL's command line writes module.function.


def _identity_of_reward(name: str) -> str:
    function = _function_in(name)
    return split_name(function, "reward_funcs")[1] if function else digest_of_weights(name)
