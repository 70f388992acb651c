"""What a run reports: training's running means and timings, and evaluation's metrics and table of samples."""

import contextlib
import copy
import textwrap
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_pretrain.distributed.processes import ProcessGroup
from hf_pretrain.ops.devices import wait_for_device
from hf_pretrain.trainers.rl.prompts import Prompt
from hf_pretrain.trainers.rl.sampling import Experience, kl_estimate
from hf_pretrain.trainers.rl.scoring import Sample, UserFunction

PHASES = ("generate", "score", "reference", "update")  # The parts of a round that are timed.
_ROWS_SHOWN = 5
_LINES_IN_A_CELL = 4
_TEXT_WIDTHS = {"prompt": 32, "output": 56}

Row = dict[str, Any]  # One evaluated sample, by column.


class Meters(TrainerCallback):
    """Running means, maxima and phase timings.

    A metric with no new values since the last log keeps its value, so that every log has the reward and the KL.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.restore({})

    def add(self, count: float, **sums: Any) -> None:
        """Add to running means: each keyword is a sum over `count` items. Tensors are not read until `report`."""
        for name, value in sums.items():
            self._sums[name] += value
            self._counts[name] += count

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
        for name in sums:
            total, count = map(sum, zip(*(each[name] for each in all_sums), strict=True))
            if name in PHASES:
                seconds[f"{name}_seconds"] = total / processes.replicas
                self.latest[f"{name}_samples_per_second"] = count * processes.replicas / max(total, 1e-9)
            else:
                self.latest[name] = total / count
        self.latest |= {name: max(each[name] for each in all_peaks) for name in peaks}
        rates = [self.latest.get(f"{phase}_samples_per_second", 0.0) for phase in PHASES]
        if all(rates):
            self.latest["samples_per_second"] = 1 / sum(1 / rate for rate in rates)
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
    reward: float
    kl: float


def evaluate_prompts(experience: Experience, prompts: Sequence[Prompt], count: int, batch_size: int) -> list[Result]:
    """Sample a response to each prompt, and return the results of the first `count`. The rest are padding.

    Args:
        batch_size: Rows in a pass of the reference. The training batch size is known to fit in memory.
    """
    rollouts, samples = experience.generate(prompts)
    scores = experience.score(samples[:count])
    indices = range(len(prompts))
    batches = [indices[start : start + batch_size] for start in indices[::batch_size]]
    log_ratios = experience.log_ratios(rollouts, batches)
    return [
        Result(sample, float(score.sum()), kl_estimate(log_ratio).sum().item())
        for sample, score, log_ratio in zip(samples, scores, log_ratios, strict=False)
    ]


def summarize(results: Sequence[Result], metric_fn: UserFunction | None) -> tuple[dict[str, float], list[Row]]:
    """Return the mean of each metric, and a table row for each sample."""
    samples = [result.sample for result in results]
    columns: dict[str, Any] = {"reward": [result.reward for result in results], "kl": [result.kl for result in results]}
    figures = columns | {
        "reward_std": np.std(columns["reward"]),
        "response_length": [len(sample.output_ids) for sample in samples],
        "finished_fraction": [sample.finished for sample in samples],
        "empty_outputs": sum(not sample.output for sample in samples),
        "truncated_prompts": sum(sample.source.was_cut for sample in samples),
    }
    user_metrics = metric_fn.metrics(samples) if metric_fn else {}
    for name, values in user_metrics.items():
        name = f"metric_{name}" if name in figures or name in _TEXT_WIDTHS else name  # Keep the built-in one too.
        figures[name] = values
        if isinstance(values, list):
            columns[name] = values
    rows = [
        {"prompt": sample.prompt, "output": sample.output} | {name: values[index] for name, values in columns.items()}
        for index, sample in enumerate(samples)
    ]
    return {name: float(np.mean(values)) for name, values in figures.items()}, rows


def table(rows: Sequence[Row]) -> str:
    """Format the first few rows as a text table."""
    # `cells[row][column]` is a list of lines.
    cells = [[[str(name)] for name in rows[0]]]
    cells += [[_lines(name, value) for name, value in row.items()] for row in rows[:_ROWS_SHOWN]]
    widths = [max(len(line) for cell in column for line in cell) for column in zip(*cells, strict=True)]
    cells.insert(1, [["-" * width] for width in widths])
    lines = (line for row in cells for line in zip_longest(*row, fillvalue=""))
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _lines(name: str, value: Any) -> list[str]:
    """Format one cell as lines of text."""
    if name not in _TEXT_WIDTHS:
        return [f"{value:.3f}"]
    # Escape control characters, which a model may write and a terminal would obey.
    text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(value))
    return textwrap.wrap(text, _TEXT_WIDTHS[name], max_lines=_LINES_IN_A_CELL, placeholder=" ...") or [""]
