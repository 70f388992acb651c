"""Builds `TrainingArguments` from the keywords of scripts that were written for transformers 4."""

import dataclasses
import math
import numbers
import os
from collections.abc import Iterator
from typing import Any

from transformers import TrainingArguments
from transformers.integrations import is_tensorboard_available

from hf_pretrain.errors import InputError, check_range, did_you_mean, notify_once

_RENAMED = {
    "evaluation_strategy": "eval_strategy",
    "no_cuda": "use_cpu",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "push_to_hub_token": "hub_token",
}
_DROPPED = {
    "overwrite_output_dir": "Trainer never read it",
    "save_safetensors": "models are always saved as safetensors",
}
_REPLACED = ("group_by_length", "logging_dir", "warmup_ratio")


def training_arguments(output_dir: str | os.PathLike[str] | None = None, **keywords: Any) -> TrainingArguments:
    """Return stock `TrainingArguments`. Older spellings are translated, each with a notice."""
    known = [option.name for option in dataclasses.fields(TrainingArguments) if option.init]
    known += [*_RENAMED, *_DROPPED, *_REPLACED]
    for name in keywords:
        if name not in known:
            raise InputError(f"{name} is not a training argument.{did_you_mean(name, known)}")
    for translate in _translate_names, _translate_logging, _translate_intervals:
        for notice in translate(keywords):
            notify_once(notice)
    try:
        return TrainingArguments(None if output_dir is None else os.fspath(output_dir), **keywords)
    except ValueError as error:
        raise InputError(str(error)) from None


def _translate_names(keywords: dict[str, Any]) -> Iterator[str]:
    """Rename or drop older keywords, in place, and yield a notice for each."""
    for old, new in _RENAMED.items():
        if (value := keywords.pop(old, None)) is not None:
            _set(keywords, new, value, old)
            yield f"{old} is now {new}."
    for name, reason in _DROPPED.items():
        if keywords.pop(name, None) is not None:
            yield f"{name} is left out: {reason}."
    if keywords.pop("group_by_length", False):
        _set(keywords, "train_sampling_strategy", "group_by_length", "group_by_length")
        yield 'group_by_length=True is now train_sampling_strategy="group_by_length".'
    if ratio := keywords.pop("warmup_ratio", 0):
        check_range("warmup_ratio", ratio, at_least=0, at_most=1)
        if keywords.get("warmup_steps"):
            yield "warmup_ratio is left out: warmup_steps overrides it, as it always did."
        else:
            keywords["warmup_steps"] = min(ratio, math.nextafter(1, 0))  # 1 would mean one step.
            yield f"warmup_ratio is now warmup_steps={keywords['warmup_steps']}: below 1, that is a share of the run."


def _translate_logging(keywords: dict[str, Any]) -> Iterator[str]:
    """Move `logging_dir` into the environment variable that replaced it, and yield a notice."""
    if (folder := keywords.pop("logging_dir", None)) is None:
        return
    os.environ["TENSORBOARD_LOGGING_DIR"] = os.fspath(folder)
    notice = "logging_dir is now the environment variable TENSORBOARD_LOGGING_DIR, which has been set"
    if keywords.get("report_to") is not None:
        yield f"{notice}."
    elif is_tensorboard_available():
        keywords["report_to"] = "tensorboard"
        yield f'{notice}, with report_to="tensorboard".'
    else:
        yield f"{notice}. Nothing is written there until you run `pip install tensorboard`."


def _translate_intervals(keywords: dict[str, Any]) -> Iterator[str]:
    """Round down fractional step intervals and drop an unusable `load_best_model_at_end`, and yield notices."""
    for name in "save_steps", "eval_steps", "logging_steps":
        steps = keywords.get(name)
        if isinstance(steps, numbers.Real) and 1 <= float(steps) < math.inf:
            keywords[name] = math.floor(steps)  # Also makes a plain int of numpy's numbers, which JSON refuses.
            if keywords[name] != steps:
                yield f"{name} is rounded down from {steps} to {keywords[name]}."
    if keywords.get("load_best_model_at_end") and keywords.get("eval_strategy", "no") == "no":
        keywords["load_best_model_at_end"] = False
        yield "load_best_model_at_end is left out: with no eval_strategy there is no best model."


def _set(keywords: dict[str, Any], name: str, value: Any, older_name: str) -> None:
    """Set a keyword from its older spelling, unless both were given and disagree."""
    if keywords.setdefault(name, value) != value:
        raise InputError(f"{older_name} and {name} disagree. Keep only {name}.")
