"""What a run reports: training's running means and timings, and evaluation's metrics and table of samples."""

import contextlib
import copy
import dataclasses
import itertools
import math
import os
import re
import textwrap
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_pretrain.distributed.processes import ProcessGroup
from hf_pretrain.ops.devices import wait_for_device
from hf_pretrain.trainers.rl.scoring import Score
from hf_pretrain.trainers.rl.user_functions import Sample, UserFunction

PHASES = ("generate", "score", "reference", "update")  # The parts of a round that are timed.
_ROWS_SHOWN = 5
_LINES_IN_A_CELL = 4
_TEXT_WIDTHS = {"prompt": 32, "output": 56}
# Names that the trainers log or time. A user's metric of such a name gets a prefix, so as not to be mixed with theirs.
_BUILT_IN = re.compile(
    r"loss|step|epoch|learning_rate|grad_norm|reward(_std|_scale)?|kl(_coef)?|entropy|ratio|response_length|"
    r"(finished|unscored|clip)_fraction|frac_reward_zero_std|(policy|value)_loss|generate|score|reference|update|"
    r"rewards/.*/(mean|std)|clip_ratio/.*|completions/(\w+_length|clipped_ratio)"
)

Row = dict[str, Any]  # One evaluated sample, by column.


class Meters(TrainerCallback):
    """Running means, maxima and phase timings.

    A metric with no new values since the last log keeps its value, so that every log has the reward and the KL.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.restore({})

    def add(self, count: float, /, **sums: Any) -> None:
        """Add to running means: each keyword is a sum over `count` items. Tensors are not read until `report`."""
        for name, value in sums.items():
            self._sums[name] += value
            self._counts[name] += count

    def add_scores(self, scores: Sequence[Score], processes: ProcessGroup) -> None:
        """Add the figures of each reward function, over all replicas' scores. Every process must call this."""
        light = [dataclasses.replace(score, per_token=np.zeros(0), extra={}) for score in scores]
        self.add(1, **score_figures(processes.from_all_replicas(light)))

    def add_peak(self, name: str, value: Any) -> None:
        """Add to a running maximum."""
        self._peaks[name].append(value)

    @contextlib.contextmanager
    def timing(self, phase: str, samples: float) -> Iterator[None]:
        """Time the block as one of `PHASES`, in which this many samples are processed."""
        self._finish_update()
        started = time.perf_counter()
        yield
        wait_for_device(self._device)
        self.add(samples, **{phase: time.perf_counter() - started})

    def start_update(self, samples: float) -> None:
        """Start timing an optimizer step. `samples` is its batch size over the times that a sample is trained on."""
        self._update = samples, time.perf_counter()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """Stop timing the step. Work still queued on a GPU counts towards the next, unless something else follows."""
        samples, started = self._update
        self.add(samples, update=time.perf_counter() - started)
        if control.should_log or control.should_evaluate or control.should_save:
            self._finish_update()

    def _finish_update(self) -> None:
        """Wait for the device, and count the wait as part of the last update."""
        started = time.perf_counter()
        wait_for_device(self._device)
        if "update" in self._sums:
            self._sums["update"] += time.perf_counter() - started

    def report(self, processes: ProcessGroup) -> dict[str, float]:
        """Return the metrics over all replicas, and start a new interval. Every process must call this."""
        pending = self.to_save()
        sums, peaks = pending["sums"], pending["peaks"]
        self.restore({"latest": self.latest})
        all_sums, all_peaks = zip(*processes.from_all_replicas([(sums, peaks)]), strict=True)

        seconds = {f"{phase}_seconds": 0.0 for phase in PHASES}
        for name in dict.fromkeys(name for each in all_sums for name in each):
            total, count = map(sum, zip(*(each[name] for each in all_sums if name in each), strict=True))
            if name in PHASES:
                seconds[f"{name}_seconds"] = total / processes.replicas
                self.latest[f"{name}_samples_per_second"] = count * processes.replicas / max(total, 1e-9)
            elif count:
                self.latest[name] = total / count
        for name in dict.fromkeys(name for each in all_peaks for name in each):
            self.latest[name] = max(each[name] for each in all_peaks if name in each)
        rates = {phase: rate for phase in PHASES if (rate := self.latest.get(f"{phase}_samples_per_second"))}
        if rates.keys() >= set(PHASES) - {"reference"}:  # A run without a KL term has no reference.
            self.latest["samples_per_second"] = 1 / sum(1 / rate for rate in rates.values())
        return self.latest | seconds

    def snapshot(self) -> "Meters":
        """Return a copy that later additions do not reach. Unlike `to_save`, it does not wait for the device."""
        frozen = copy.copy(self)
        frozen._sums, frozen._counts = copy.copy(self._sums), copy.copy(self._counts)
        return frozen

    def to_save(self) -> dict[str, Any]:
        """Return the state as JSON data. It has the open interval too, so resuming does not change the next log."""
        return {
            "latest": self.latest,
            "sums": {name: (float(value), self._counts[name]) for name, value in self._sums.items()},
            "peaks": {name: max(map(float, values)) for name, values in self._peaks.items()},
        }

    def restore(self, saved: dict[str, Any]) -> None:
        """Replace the state with one from `to_save`. An empty dictionary resets it."""
        self.latest: dict[str, float] = saved.get("latest", {})
        self._sums: dict[str, Any] = defaultdict(float)
        self._counts: dict[str, float] = defaultdict(float)
        self._peaks: dict[str, list[Any]] = defaultdict(list)
        for name, (total, count) in saved.get("sums", {}).items():
            self.add(count, **{name: total})
        for name, peak in saved.get("peaks", {}).items():
            self.add_peak(name, peak)


@dataclass(frozen=True)
class Result:
    """One evaluated sample, with its reward and its KL from the reference, each summed over the response."""

    sample: Sample
    reward: float  # NaN if every function gave None.
    kl: float | None  # Without a reference, NaN, or None to leave it out.
    score: Score | None = None


def score_figures(scores: Sequence[Score]) -> dict[str, float]:
    """Return each function's mean and deviation where it gave a reward, and the means of what the functions logged."""
    figures = {"unscored_fraction": float(np.mean([math.isnan(score.total) for score in scores]))}
    for name in scores[0].by_function:
        if given := _present([score.by_function[name] for score in scores]):
            figures[f"rewards/{name}/mean"] = float(np.mean(given))
            figures[f"rewards/{name}/std"] = float(np.std(given, ddof=1)) if len(given) > 1 else 0.0
    for name in dict.fromkeys(name for score in scores for name in score.metrics):
        if given := _present([value for score in scores for value in score.metrics.get(name, ())]):
            figures[f"metric_{name}" if _BUILT_IN.fullmatch(name) else name] = float(np.mean(given))
    return figures


def summarize(results: Sequence[Result], metric_fn: UserFunction | None) -> tuple[dict[str, float], list[Row]]:
    """Return the mean of each metric, and a table row for each sample."""
    samples, scores = [each.sample for each in results], [each.score for each in results if each.score]
    columns: dict[str, Any] = {"reward": [result.reward for result in results]}
    if results[0].kl is not None:
        columns["kl"] = [result.kl for result in results]
    rewards = _present(columns["reward"]) or [math.nan]
    figures: dict[str, Any] = columns | {
        "reward": rewards,
        "reward_std": np.std(rewards),
        "response_length": [len(sample.output_ids) for sample in samples],
        "finished_fraction": [sample.finished for sample in samples],
        "empty_outputs": sum(not sample.output for sample in samples),
        "truncated_prompts": sum(sample.source.was_cut for sample in samples),
    }
    if scores:
        figures |= score_figures(scores)
        if len(scores[0].by_function) > 1:
            columns |= {f"rewards/{name}": [s.by_function[name] for s in scores] for name in scores[0].by_function}
    user_metrics = metric_fn.metrics(samples) if metric_fn else {}
    for name, values in user_metrics.items():
        name = f"metric_{name}" if name in figures or name in _TEXT_WIDTHS else name  # Keep the built-in one too.
        figures[name] = values
        if isinstance(values, list):
            columns[name] = values
    return {name: float(np.mean(values)) for name, values in figures.items()}, table_rows(samples, columns)


def table_rows(samples: Sequence[Sample], columns: Mapping[str, Sequence[float]]) -> list[Row]:
    """Return a row for each sample, with its prompt, its output and its value in each of `columns`."""
    return [
        {"prompt": sample.prompt, "output": sample.output} | {name: values[index] for name, values in columns.items()}
        for index, sample in enumerate(samples)
    ]


def table(rows: Sequence[Row], count: int = _ROWS_SHOWN) -> str:
    """Format `count` rows as a text table. Rows of different prompts come first, and show where these differ."""
    prompts = [str(row["prompt"]).strip() for row in rows]  # A chat template leaves line breaks around them.
    seen: dict[str, Iterator[int]] = defaultdict(itertools.count)
    repeats = [next(seen[prompt]) for prompt in prompts]
    chosen = sorted(sorted(range(len(rows)), key=repeats.__getitem__)[:count])
    shortened = _distinctive([prompts[index] for index in chosen], _TEXT_WIDTHS["prompt"])
    outputs = _distinctive([str(rows[index]["output"]) for index in chosen], _TEXT_WIDTHS["output"])
    shown = [rows[i] | {"prompt": p, "output": o} for i, p, o in zip(chosen, shortened, outputs, strict=True)]

    # `cells[row][column]` is a list of lines.
    cells = [[[_printable(name)] for name in rows[0]]]
    cells += [[_lines(name, value) for name, value in row.items()] for row in shown]
    widths = [max(len(line) for cell in column for line in cell) for column in zip(*cells, strict=True)]
    cells.insert(1, [["-" * width] for width in widths])
    lines = (line for row in cells for line in itertools.zip_longest(*row, fillvalue=""))
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _distinctive(texts: Sequence[str], width: int) -> list[str]:
    """Shorten each text that overflows its cell, by leaving out the start that it shares with another of them."""
    room, shortened = width * (_LINES_IN_A_CELL - 1), []  # Wrapping at spaces leaves lines partly empty.
    for text in texts:
        shared = max((len(os.path.commonprefix([text, other])) for other in texts if other != text), default=0)  # noqa: RUF071
        if len(_printable(text)) > room and shared > width:
            start = min(shared - width // 2, max(len(text) - room // 2, 0))
            text = "..." + text[max(start, shared - room // 2) :]
        shortened.append(text)
    return shortened


def _lines(name: str, value: Any) -> list[str]:
    """Format one cell as lines of text."""
    if name not in _TEXT_WIDTHS:
        return ["-" if math.isnan(value) else f"{value:.3f}"]
    return textwrap.wrap(_printable(value), _TEXT_WIDTHS[name], max_lines=_LINES_IN_A_CELL, placeholder=" ...") or [""]


def _printable(value: Any) -> str:
    """Escape control characters, which a model may write and a terminal would obey."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(value))


def _present(values: Sequence[float]) -> list[float]:
    return [value for value in values if not math.isnan(value)]
