"""Calls a user's reward or metric function with the keywords that it takes, and says on which sample it fails.

There are two conventions. TRL's functions read `completions`, and get `prompts` as they are in the dataset. trlX's read
`samples` or `outputs`, and get `prompts` as the policy read them. A function's own parameters show which it follows.
"""

import asyncio
import contextlib
import copy
import dataclasses
import functools
import inspect
import os
import threading
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import TrainerState

from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.ops.varlen_attention import without_cudnn_attention
from hf_pretrain.trainers.rl.prompts import KEYWORDS, TRL_KEYWORDS, TRLX_KEYWORDS, Prompt


@dataclass(frozen=True)
class Sample:
    """A prompt and its response as text, or as lists of token ids if there is no tokenizer."""

    source: Prompt
    prompt: Any
    output: Any
    output_ids: list[int]
    finished: bool

    @property
    def given_prompt(self) -> Any:
        """The prompt as it is in the dataset. One that was given as token ids is decoded."""
        return self.prompt if self.source.given is None else self.source.given

    def __str__(self) -> str:
        return f"the sample of prompt {self.source.index} ({_short(self.prompt)} + {_short(self.output)})"


@dataclass
class Call:
    """One call of a function: its samples, its result, and what it gave to `log_metric` and `log_extra`."""

    samples: Sequence[Sample]
    result: Any = None  # A `Future` while an async function runs.
    metrics: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    extra: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[name].append(float(value))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        self.extra[column].extend(values.tolist() if isinstance(values, torch.Tensor | np.ndarray) else values)


class UserFunction:
    """Wraps a reward or metric function, which may be async.

    Args:
        name: What messages call it.
        state: Returns the keyword `trainer_state`.
        trlx: Take a function whose parameters show neither convention for one of trlX's.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        tokenizer: Any,
        *,
        state: Callable[[], TrainerState] = TrainerState,
        trlx: bool = True,
    ) -> None:
        if not callable(function):
            raise InputError(f"{name} must be a function such as `lambda completions: [...]`, not {function!r:.60}.")
        self._function, self.name, self._tokenizer, self._state = function, name, tokenizer, state
        parameters = parameters_of(function)
        variadic = inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL
        self._named = {each.name: each for each in parameters if each.kind not in variadic}
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)

        reads_trlx = not self._named.keys().isdisjoint(["samples", "outputs"])
        reads_trl = not self._named.keys().isdisjoint(["completions", "completion_ids"])
        self.is_trlx = reads_trlx or (trlx and not reads_trl)
        self._unnamed_keywords = {*(TRLX_KEYWORDS if self.is_trlx else ()), *(() if reads_trlx else TRL_KEYWORDS)}

    def check_keywords(self, columns: Sequence[str]) -> None:
        """Raise if the function requires an argument that is neither a standard keyword nor one of `columns`."""
        offered = [*KEYWORDS, *columns]
        listed = ", ".join(offered)
        for name, parameter in self._named.items():
            can_be_passed = name in offered and parameter.kind is not parameter.POSITIONAL_ONLY
            if parameter.default is parameter.empty and not can_be_passed:
                hint = "" if name in offered else did_you_mean(name, offered)
                raise InputError(f"{self.name} needs {name}, but is called by keyword with {listed}.{hint}")

    def start(self, samples: Sequence[Sample]) -> Call:
        """Call the function. An async one goes on in the background, and a failure is kept for `finish`."""
        call = Call(samples)
        try:
            with without_cudnn_attention():  # A model behind the function sees new lengths in every call.
                result = self._function(**self._keywords(call))
                if inspect.isawaitable(result):
                    result = asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop(os.getpid()))
                call.result = list(result) if inspect.isgenerator(result) or isinstance(result, map) else result
        except Exception as error:  # The user's function may raise anything.
            call.result = Future()
            call.result.set_exception(error)
        return call

    def finish(self, call: Call) -> Call:
        """Wait for the result. If the function raised, raise an `InputError` that names the line and the sample."""
        error = _failure_of(call)
        if error is not None and (retried := self._with_eos_for_empty_outputs(call.samples)):
            call, error = retried, None
        if error is None:
            return dataclasses.replace(call, result=call.result.result()) if isinstance(call.result, Future) else call
        if isinstance(error, InputError):
            raise error
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise InputError(
            f"{self.name} raised {type(error).__name__} ({error}) at {frame.filename}, line {frame.lineno}, on "
            f"{self._find_failing(call.samples, type(error))}."
        ) from error

    def metrics(self, samples: Sequence[Sample]) -> dict[str, float | list[float]]:
        """Return the function's metrics by name. Each is one number, or a list with one for each sample."""
        result = self.finish(self.start(samples)).result
        if not isinstance(result, Mapping):
            raise InputError(f"{self.name} must return a dictionary of names and numbers, not {result!r:.60}.")
        metrics: dict[str, float | list[float]] = {}
        for name, values in result.items():
            array = _numbers(values)
            if array is not None and array.ndim == 0:
                metrics[name] = array.item()
            else:
                entries = self.one_for_each(values, samples, f"values of {name}")
                metrics[name] = [float(entry.mean()) for entry in entries]
        return metrics

    def one_for_each(self, result: Any, samples: Sequence[Sample], what: str, none: bool = False) -> list[np.ndarray]:
        """Check that `result` has a numeric entry for each sample, and return the entries as arrays.

        Args:
            none: Accept None, as NaN.
        """
        if isinstance(result, str | Mapping) or not np.iterable(result):
            raise InputError(f"{self.name} must give a list of {what}, one for each sample, not {result!r:.60}.")
        entries = list(result)
        if len(entries) != len(samples):
            too_few = len(entries) < len(samples)
            where = f"None is left for {samples[len(entries)]}" if too_few else f"The last is {samples[-1]}"
            raise InputError(f"{self.name} gave {len(entries)} {what} for {len(samples)} samples. {where}.")
        arrays = []
        for sample, entry in zip(samples, entries, strict=True):
            if (array := _numbers(np.nan if none and entry is None else entry)) is None:
                raise InputError(f"{self.name} gave {entry!r:.60} for {sample}. The {what} must be numbers.")
            arrays.append(array)
        return arrays

    def _keywords(self, call: Call) -> dict[str, Any]:
        """Build the keywords that the function takes. Prompts and ids are copies, which it may change."""
        samples = call.samples
        builders: dict[str, Callable[[], Any]] = {
            "prompts": lambda: [copy.deepcopy(s.prompt if self.is_trlx else s.given_prompt) for s in samples],
            "completions": lambda: [_completion(sample, self._tokenizer) for sample in samples],
            "completion_ids": lambda: [list(sample.output_ids) for sample in samples],
            "trainer_state": self._state,
            "log_metric": lambda: call.log_metric,
            "log_extra": lambda: call.log_extra,
            "samples": lambda: [sample.prompt + sample.output for sample in samples],
            "outputs": lambda: [sample.output for sample in samples],
            "output_ids": lambda: [list(sample.output_ids) for sample in samples],
            "finished": lambda: [sample.finished for sample in samples],
            "tokenizer": lambda: self._tokenizer,
        }
        columns = samples[0].source.metadata
        taken = {*self._named, *self._unnamed_keywords, *columns} if self._takes_any else self._named
        keywords = {name: build() for name, build in builders.items() if name in taken}
        return keywords | {name: [s.source.metadata[name] for s in samples] for name in columns if name in taken}

    def _with_eos_for_empty_outputs(self, samples: Sequence[Sample]) -> Call | None:
        """If empty outputs are what the function fails on, call it again with the EOS's text in their place.

        trlX ends outputs with that text, so its per-token rewards count on at least one token.
        """
        eos = getattr(self._tokenizer, "eos_token", None)
        empty = [sample for sample in samples if not sample.output]
        if not (self.is_trlx and eos and empty) or _failure_of(self.start(empty)) is None:
            return None
        call = self.start([dataclasses.replace(sample, output=sample.output or eos) for sample in samples])
        if _failure_of(call) is not None:
            return None
        notify_once(f"{self.name} fails on an empty output, so such an output is given to it as {eos}, as in trlX.")
        return call

    def _find_failing(self, samples: Sequence[Sample], kind: type[BaseException]) -> str:
        """Describe the sample that makes the function raise `kind`, found by bisection."""
        while len(samples) > 1:
            halves = samples[: len(samples) // 2], samples[len(samples) // 2 :]
            failing = next((half for half in halves if type(_failure_of(self.start(half))) is kind), None)
            if failing is None:
                return f"{len(samples)} samples, of which the first is {samples[0]}"
            samples = failing
        return str(samples[0])


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return the parameters of a function, or of a module's `forward`."""
    return [
        *inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function).parameters.values()
    ]


def completion_text(sample: Sample, tokenizer: Any) -> Any:
    """Return the response as it decodes alone. `output` continues the prompt, and so may start with one more space."""
    if tokenizer is None:
        return list(sample.output)
    if not sample.output.startswith(" "):
        return sample.output
    alone = tokenizer.decode(sample.output_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return sample.output if alone.startswith(sample.output) else sample.output[1:]


def _completion(sample: Sample, tokenizer: Any) -> Any:
    """Return the response in its prompt's form: text, or a list with the assistant's message."""
    if not isinstance(sample.source.given, list):
        return completion_text(sample, tokenizer)
    if getattr(tokenizer, "response_template", None):  # It splits off reasoning and tool calls.
        with contextlib.suppress(ValueError, TypeError):  # A policy may write what cannot be parsed.
            message = tokenizer.parse_response(sample.output_ids, prefix=sample.source.ids)
            content = message.get("content") or ""
            content = content.removesuffix(tokenizer.eos_token or "") if isinstance(content, str) else content
            return [{"role": "assistant", **message, "content": content}]
    return [{"role": "assistant", "content": completion_text(sample, tokenizer)}]


def _failure_of(call: Call) -> BaseException | None:
    """Wait for the call to end, and return what it raised."""
    return call.result.exception() if isinstance(call.result, Future) else None


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


@functools.cache
def _event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Return this process's loop for async functions.

    It has its own thread, since a notebook already runs a loop in the main one. It is never closed, since a function's
    connections and locks belong to the loop in which it first used them.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async rewards", daemon=True).start()
    return loop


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
