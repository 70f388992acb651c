"""Calls the user's `reward_fn` and `metric_fn`, and checks what they return."""

import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.ops.varlen_attention import without_cudnn_attention
from hf_pretrain.trainers.rl.prompts import KEYWORDS, Prompt

_IF_NAMED = ("output_ids", "finished")  # Passed only to a function that names them, and not to `**kwargs`.


@dataclass(frozen=True)
class Sample:
    """A prompt and its response as text, or as lists of token ids if there is no tokenizer."""

    source: Prompt
    prompt: Any
    output: Any
    output_ids: list[int]
    finished: bool

    def __str__(self) -> str:
        return f"the sample of prompt {self.source.index} ({_short(self.prompt)} + {_short(self.output)})"


class UserFunction:
    """Wraps `reward_fn` or `metric_fn`, and passes it only the keywords that it accepts. They are trlX's."""

    def __init__(self, function: Callable[..., Any], name: str, tokenizer: Any) -> None:
        if not callable(function):
            raise InputError(f"{name} must be a function such as `lambda samples: [...]`, not {function!r:.60}.")
        self._function, self._name, self._tokenizer = function, name, tokenizer
        signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
        parameters = signature.parameters.values()
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        variadic = inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL
        self._named = {each.name: each for each in parameters if each.kind not in variadic}

    def check_keywords(self, columns: Sequence[str]) -> None:
        """Raise if the function requires an argument that is neither a standard keyword nor one of `columns`."""
        offered = [*KEYWORDS, *_IF_NAMED, *columns]
        listed = ", ".join(offered)
        for name, parameter in self._named.items():
            can_be_passed = name in offered and parameter.kind is not parameter.POSITIONAL_ONLY
            if parameter.default is parameter.empty and not can_be_passed:
                hint = "" if name in offered else did_you_mean(name, offered)
                raise InputError(f"{self._name} needs {name}, but is called by keyword with {listed}.{hint}")

    def rewards(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        """Return each sample's rewards, one for each response token. A single number goes to the last token."""
        entries, tokenizer = self._one_for_each(self._call(samples), samples, "rewards"), self._tokenizer
        is_scalar = all(entry.size == 1 for entry in entries)
        rewards = [np.zeros(len(sample.output_ids)) for sample in samples]
        for sample, entry, reward in zip(samples, entries, rewards, strict=True):
            if not (np.abs(entry) <= np.finfo(np.float32).max).all():
                worst = entry.flat[np.abs(entry).argmax()]
                raise InputError(f"{self._name} gave {worst} for {sample}. Rewards must be finite.")
            if is_scalar or entry.ndim == 0:
                reward[-1] = entry.item()
            elif entry.ndim == 1 and len(entry) <= len(reward):
                reward[: len(entry)] = entry
            elif entry.ndim == 1 and tokenizer is not None and len(entry) <= len(tokenizer.encode(sample.output)):
                # trlX's functions count tokens by tokenizing the output again.
                notify_once(
                    f"{self._name} gave more rewards than tokens were sampled, so the last token gets the rest. Text "
                    "may tokenize another way than it was sampled: the keyword output_ids has the sampled tokens."
                )
                reward[:] = entry[: len(reward)]
                reward[-1] += entry[len(reward) :].sum()
            else:
                raise InputError(
                    f"{self._name} gave {' x '.join(map(str, entry.shape))} rewards for the {len(reward)} tokens in "
                    f"{sample}. Give one number, or at most one for each token in the keyword output_ids."
                )
        return rewards

    def metrics(self, samples: Sequence[Sample]) -> dict[str, float | list[float]]:
        """Return the function's metrics by name. Each is one number, or a list with one for each sample."""
        result = self._call(samples)
        if not isinstance(result, Mapping):
            raise InputError(f"{self._name} must return a dictionary of names and numbers, not {result!r:.60}.")
        metrics: dict[str, float | list[float]] = {}
        for name, values in result.items():
            array = _numbers(values)
            if array is not None and array.ndim == 0:
                metrics[name] = array.item()
            else:
                entries = self._one_for_each(values, samples, f"values of {name}")
                metrics[name] = [float(entry.mean()) for entry in entries]
        return metrics

    def _one_for_each(self, result: Any, samples: Sequence[Sample], what: str) -> list[np.ndarray]:
        """Check that `result` has a numeric entry for each sample, and return the entries as arrays."""
        if isinstance(result, str | Mapping) or not np.iterable(result):
            raise InputError(f"{self._name} must give a list of {what}, one for each sample, not {result!r:.60}.")
        entries = list(result)
        if len(entries) != len(samples):
            too_few = len(entries) < len(samples)
            where = f"None is left for {samples[len(entries)]}" if too_few else f"The last is {samples[-1]}"
            raise InputError(f"{self._name} gave {len(entries)} {what} for {len(samples)} samples. {where}.")
        arrays = []
        for sample, entry in zip(samples, entries, strict=True):
            if (array := _numbers(entry)) is None:
                raise InputError(f"{self._name} gave {entry!r:.60} for {sample}. The {what} must be numbers.")
            arrays.append(array)
        return arrays

    def _call(self, samples: Sequence[Sample]) -> Any:
        """Run the function. If it raises, raise an `InputError` that names the line and the sample."""
        try:
            with without_cudnn_attention():  # A model behind the function sees new lengths in every call.
                return self._run(samples)
        except InputError:
            raise
        except Exception as error:  # The user's function may raise anything.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise InputError(
                f"{self._name} raised {type(error).__name__} ({error}) at {frame.filename}, line {frame.lineno}, on "
                f"{self._find_failing(samples, type(error))}."
            ) from error

    def _run(self, samples: Sequence[Sample]) -> Any:
        """Build the keywords and call the function. A lazy result is evaluated here, so that its errors are caught."""
        keywords = {
            "samples": [sample.prompt + sample.output for sample in samples],
            "prompts": [sample.prompt for sample in samples],
            "outputs": [sample.output for sample in samples],
            "tokenizer": self._tokenizer,
        }
        if "output_ids" in self._named:
            keywords["output_ids"] = [list(sample.output_ids) for sample in samples]
        if "finished" in self._named:
            keywords["finished"] = [sample.finished for sample in samples]
        for column in samples[0].source.metadata:
            keywords[column] = [sample.source.metadata[column] for sample in samples]
        accepted = {key: value for key, value in keywords.items() if self._takes_any or key in self._named}
        result = self._function(**accepted)
        return list(result) if inspect.isgenerator(result) or isinstance(result, map) else result

    def _find_failing(self, samples: Sequence[Sample], kind: type[Exception]) -> str:
        """Describe the sample that makes the function raise `kind`, found by bisection."""
        while len(samples) > 1:
            halves = samples[: len(samples) // 2], samples[len(samples) // 2 :]
            failing = next((half for half in halves if self._raises(half, kind)), None)
            if failing is None:
                return f"{len(samples)} samples, of which the first is {samples[0]}"
            samples = failing
        return str(samples[0])

    def _raises(self, samples: Sequence[Sample], kind: type[Exception]) -> bool:
        try:
            self._run(samples)
        except Exception as error:
            return type(error) is kind
        return False


def _numbers(value: Any) -> np.ndarray | None:
    """Convert `value` to a float64 array, or return None if it is ragged or not numeric."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().double().numpy()
    if isinstance(value, list | tuple):
        value = [each.tolist() if isinstance(each, torch.Tensor) else each for each in value]
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    return array.astype(np.float64) if array.dtype.kind in "biuf" else None


def _short(text: Any) -> str:
    shown = repr(text)
    return shown if len(shown) <= 100 else f"{shown[:60]} ... {shown[-35:]}"
