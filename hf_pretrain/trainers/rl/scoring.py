"""Scores samples with the user's reward functions: checks what each returns, and adds them up under their weights."""

import functools
import math
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, TrainerState

from hf_pretrain.errors import InputError, counted, notify_once
from hf_pretrain.trainers.rl.prompts import KEYWORDS
from hf_pretrain.trainers.rl.rewards import reward_model_function
from hf_pretrain.trainers.rl.user_functions import Call, Sample, UserFunction, parameters_of


@dataclass
class Score:
    """What the reward functions gave one sample."""

    total: float  # The weighted sum, or NaN if every function gave None.
    by_function: dict[str, float]  # Without weights, and NaN for None.
    per_token: np.ndarray  # (response,): the weighted sum by token. A single number is at the last token.
    extra: dict[str, Any] = field(default_factory=dict)  # From `log_extra`.
    metrics: dict[str, list[float]] = field(default_factory=dict)  # From `log_metric`, on a call's first sample.


class Rewards:
    """One or several reward functions, with their weights.

    Args:
        functions: One or a list of: a function, an async function, a sequence classifier, or its folder or Hub name.
        name: The trainer's argument that they came from, for messages.
        state: Returns the keyword `trainer_state`.
        processing_classes: For each function, the tokenizer if it is a classifier. By default, the one saved with it.
        device: Where classifiers run.
        trlx: Take a function whose parameters show neither convention for one of trlX's.
    """

    def __init__(
        self,
        functions: Any,
        name: str,
        tokenizer: PreTrainedTokenizerBase | None,
        *,
        state: Callable[[], TrainerState] = TrainerState,
        weights: Sequence[float] | None = None,
        processing_classes: Any = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        device: torch.device | None = None,
        trlx: bool = False,
    ) -> None:
        given = _as_list(functions)
        if not given:
            raise InputError(f"{name} is empty. Give at least one reward function.")
        self.names = _numbered([_name_of(function) for function in given])
        self.weights = _one_each("reward_weights", weights, 1.0, self.names)
        tokenizers = _one_each("reward_processing_classes", processing_classes, None, self.names)

        self._tokenizer = tokenizer
        self._functions: list[UserFunction] = []
        for function, own_name, own_tokenizer in zip(given, self.names, tokenizers, strict=True):
            label = name if len(given) == 1 else f"{own_name}, in {name},"
            if _is_classifier(function):
                try:
                    function = reward_model_function(function, own_tokenizer, chat_template_kwargs or {}, device)
                except InputError as error:
                    raise InputError(f"{label} must be a function or a classifier that loads. {error}") from None
            self._functions.append(UserFunction(function, label, tokenizer, state=state, trlx=trlx))
        # None means "does not apply" in TRL. trlX has no such value, so from a lone function of its kind it is a fault.
        self._accepts_none = not (trlx and len(given) == 1 and self._functions[0].is_trlx)

    def check_keywords(self, columns: Sequence[str]) -> None:
        """Raise if a function requires an argument that is neither a standard keyword nor one of `columns`."""
        for function in self._functions:
            function.check_keywords(columns)

    def __call__(self, samples: Sequence[Sample]) -> list[Score]:
        """Call each function once on all the samples. Async functions run at the same time."""
        if not samples:
            return []
        scores = [Score(math.nan, {}, np.zeros(len(sample.output_ids))) for sample in samples]
        calls = [function.start(samples) for function in self._functions]
        for function, call, name, weight in zip(self._functions, calls, self.names, self.weights, strict=True):
            call = function.finish(call)
            for score, rewards in zip(scores, self._token_rewards(function, call), strict=True):
                score.by_function[name] = math.nan if rewards is None else float(rewards.sum())
                if rewards is not None:
                    score.per_token += weight * rewards
                    score.total = float(score.per_token.sum())
            _keep_logged(function, call, scores)
        if any(math.isnan(score.total) for score in scores):
            notify_once("Some samples get None from every reward function, and teach nothing. See unscored_fraction.")
        return scores

    def _token_rewards(self, function: UserFunction, call: Call) -> list[np.ndarray | None]:
        """Return each sample's rewards, one for each response token, or None where the function gave none."""
        entries = function.one_for_each(call.result, call.samples, "rewards", none=self._accepts_none)
        is_scalar = all(entry.size == 1 for entry in entries)
        return [
            self._spread(function.name, entry.reshape(()) if is_scalar else entry, sample)
            for entry, sample in zip(entries, call.samples, strict=True)
        ]

    def _spread(self, name: str, entry: np.ndarray, sample: Sample) -> np.ndarray | None:
        """Place a number, or a list with one for each token, on the response's tokens."""
        if self._accepts_none and entry.ndim == 0 and np.isnan(entry):
            return None
        if not (np.abs(entry) <= np.finfo(np.float32).max).all():
            worst = entry.flat[np.abs(entry).argmax()]
            raise InputError(f"{name} gave {worst} for {sample}. Rewards must be finite.")
        rewards, tokenizer = np.zeros(len(sample.output_ids)), self._tokenizer
        if entry.ndim == 0:
            rewards[-1] = entry
        elif entry.ndim == 1 and len(entry) <= len(rewards):
            rewards[: len(entry)] = entry
        elif entry.ndim == 1 and tokenizer is not None and len(entry) <= len(tokenizer.encode(sample.output)):
            # trlX's functions count tokens by tokenizing the output again.
            notify_once(
                f"{name} gave more rewards than tokens were sampled, so the last token gets the rest. Text may "
                "tokenize another way than it was sampled: the keyword output_ids has the sampled tokens."
            )
            rewards[:] = entry[: len(rewards)]
            rewards[-1] += entry[len(rewards) :].sum()
        else:
            raise InputError(
                f"{name} gave {' x '.join(map(str, entry.shape))} rewards for the {len(rewards)} tokens in {sample}. "
                "Give one number, or at most one for each token in the keyword output_ids."
            )
        return rewards


def _keep_logged(function: UserFunction, call: Call, scores: Sequence[Score]) -> None:
    """Add to the scores what the function gave to `log_metric` and `log_extra`."""
    for name, values in call.metrics.items():
        scores[0].metrics.setdefault(name, []).extend(values)
    for column, values in call.extra.items():
        if len(values) != len(scores):
            counts = f"{counted(len(values), 'value')} of {column} for {counted(len(scores), 'sample')}"
            raise InputError(f"{function.name} gave log_extra {counts}. Give one for each.")
        for score, value in zip(scores, values, strict=True):
            score.extra[column] = value


def _is_classifier(function: Any) -> bool:
    """Whether this is a model's name, or a model whose `forward` reads token ids and none of the keywords."""
    if isinstance(function, torch.nn.Module) and isinstance(getattr(function, "config", None), PreTrainedConfig):
        return not any(parameter.name in KEYWORDS for parameter in parameters_of(function))
    return isinstance(function, str | os.PathLike)


def _name_of(function: Any) -> str:
    """Return the name under which a function's rewards are logged."""
    while isinstance(function, functools.partial):
        function = function.func
    if _is_classifier(function):
        path = function if isinstance(function, str | os.PathLike) else function.config.name_or_path
        return Path(path).name or type(function).__name__
    return getattr(function, "__name__", type(function).__name__)


def _numbered(names: Sequence[str]) -> list[str]:
    """Make names distinct, by numbering those that repeat an earlier one."""
    distinct, seen = [], Counter[str]()
    for name in names:
        seen[name] += 1
        while seen[name] > 1 and f"{name}_{seen[name]}" in names:
            seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return distinct


def _one_each(option: str, values: Any, default: Any, names: Sequence[str]) -> list[Any]:
    """Return an option's value for each function."""
    values = [default] * len(names) if values is None else _as_list(values)
    if len(values) != len(names):
        entries = counted(len(values), "entry", "entries")
        raise InputError(f"{option} has {entries}. Give one for each of {', '.join(names)}.")
    return values


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
