"""The policy, the prompts and the reward that the PPO recipe's options name."""

import functools
import hashlib
import importlib
import importlib.util
import json
import statistics
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from hf_pretrain.data.prompts import Prompt, read_prompts
from hf_pretrain.distributed.shards import unsharded
from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.runs.ppo.options import PPOOptions
from hf_pretrain.runs.record import digest_of_weights
from hf_pretrain.runs.starting_point import load_starting_point
from hf_pretrain.trainers.rl.rewards import classifier_reward

Function = Callable[..., Any]

_DEFAULT_ROUNDS = 100


class Task:
    """A saved policy, with the user's prompts and reward. A subclass brings stand-ins for what is not given.

    Rewards and new policies are made on request, so that a run which is finished or refused does not wait for them.
    """

    def __init__(self, options: PPOOptions, args: TrainingArguments) -> None:
        self.options, self.args = options, args
        self._check_options()
        self._saved_policy, tokenizer = load_starting_point(options, options.tokenizer_path)
        self.tokenizer = self._new_tokenizer() if tokenizer is None else tokenizer
        if options.truncation_side:
            self.tokenizer.truncation_side = options.truncation_side

    @functools.cached_property
    def prompts(self) -> list[Prompt]:
        if self.options.prompts:
            return self._read(self.options.prompts)
        return [{"prompt": prompt} for prompt in self.options.inline_prompts or self._new_prompts()]

    @functools.cached_property
    def eval_prompts(self) -> list[Prompt] | None:
        if self.options.eval_prompts:
            held_out, trained_on = self._read(self.options.eval_prompts), {row["prompt"] for row in self.prompts}
            if shared := sum(row["prompt"] in trained_on for row in held_out):
                notify_once(f"{shared:,} of the {len(held_out):,} evaluation prompts are trained on too.")
            return held_out
        return None if self.args.eval_strategy == "no" and not self.args.eval_on_start else self._default_eval_prompts()

    @property
    def fingerprints(self) -> dict[str, Any]:
        """For `Run`. A function goes by its name, so that a run resumes once a fault in it is mended."""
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
        """As in trlX, the lower of `max_steps` and `num_rounds`. It is -1 where `num_train_epochs` decides."""
        limits = [self.args.max_steps] if self.args.max_steps > 0 else []
        if self.options.num_rounds:
            limits.append(steps := self.options.num_rounds * self._steps_per_round)
            if steps < self.args.max_steps or "num_train_epochs" in self.options.chosen:
                notify_once(f"num_rounds (trlX's train.epochs) ends the run after {steps:,} steps.")
        return min(limits, default=-1 if "num_train_epochs" in self.options.chosen else self._default_steps())

    def policy(self) -> PreTrainedModel:
        return self._new_policy() if self._saved_policy is None else self._saved_policy

    def reward_fn(self) -> Function:
        return load_function(self.options.reward_fn, "reward_fn") if self.options.reward_fn else self._default_reward()

    def metric_fn(self) -> Function | None:
        return load_function(self.options.metric_fn, "metric_fn") if self.options.metric_fn else None

    # What a subclass changes

    def _check_options(self) -> None:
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

    # What they share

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
        return torch.bfloat16 if self.args.bf16 else torch.float16 if self.args.fp16 else torch.float32


# Imports the function that a user names as `module:function` or `file.py:function`.


def load_function(name: str, option: str) -> Callable[..., Any]:
    """Without `:function`, it is the one with the name of the `option`. Models that the module loads stay whole."""
    source, function = split_name(name, option)
    try:
        with unsharded():
            found: Any = _import_file(Path(source).expanduser()) if source.endswith(".py") else _import_module(source)
    except Exception as error:  # The user's module may raise anything.
        raise InputError(f"--{option} {name}: {_describe(error, source)}") from error
    for part in function.split("."):
        if not hasattr(found, part):
            hint = did_you_mean(part, dir(found)) or f" Name the function, as in {source}:my_function."
            raise InputError(f"--{option} {name}: {source} has no {function}.{hint}")
        found = getattr(found, part)
    if not callable(found) or isinstance(found, type):
        raise InputError(f"--{option} {name}: {function} is {found!r:.40}. Name a function.")
    return found


def split_name(name: str, option: str) -> tuple[str, str]:
    source, colon, function = name.rpartition(":")
    return (source, function) if colon and not name.endswith(".py") else (name, option)


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError("not a module's name or a .py file. Write module:function or file.py:function.")
    _search_too(Path.cwd())  # `python -m` looks there, and `python script.py` does not.
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"no such file.{did_you_mean(str(path), map(str, path.parent.glob('*.py')))}")
    path = path.resolve()
    # One file may hold both functions, and should load its models once. It must not replace a library of its name.
    for name in (path.stem, f"user_{path.stem}"):
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
    _search_too(path.parent)
    spec = importlib.util.spec_from_file_location(f"user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise
    return module


def _search_too(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _describe(error: Exception, source: str) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
        return f"no module {error.name}, installed or in this folder. Write module:function or file.py:function."
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}: {error.msg}. Mend the file."
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in frames if frame.name == "<module>"), frames[-1])
    return f"{frame.filename}, line {frame.lineno}: importing it raised {type(error).__name__}: {error}"


# The lines that end a run of the PPO recipe: what it learnt, and how fast.


History = list[dict[str, float]]

_PHASES = ("generate", "score", "reference", "update")


class Summary(TrainerCallback):
    """Prints before the final save, which for a large model takes long."""

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.is_world_process_zero:
            for line in *describe_speed(state.log_history), *describe_reward(state.log_history):
                tqdm.write(line)


def describe_reward(history: History) -> list[str]:
    if not (evaluations := [entry for entry in history if "eval_reward" in entry]):
        return []
    first, last = evaluations[0], evaluations[-1]
    start = "before training" if first["step"] == 0 else f"at step {first['step']}"
    before = "" if first["step"] == last["step"] else f"{first['eval_reward']:.3f} {start}, "
    return [f"Reward: {before}{last['eval_reward']:.3f} at step {last['step']}, with a KL of {last['eval_kl']:.2f}"]


def describe_speed(history: History) -> list[str]:
    """Medians over the logs in which a phase ran, less the first, which includes warming up."""
    rates = {}
    for phase in _PHASES:
        if not (logged := [entry[f"{phase}_samples_per_second"] for entry in history if entry.get(f"{phase}_seconds")]):
            return []
        rates[phase] = statistics.median(logged[1:] or logged)
    rates["in all"] = 1 / sum(1 / rate for rate in rates.values())
    return [f"Samples per second: {', '.join(f'{phase} {rate:,.2f}' for phase, rate in rates.items())}"]
