"""Evaluates a policy on held-out prompts, and formats a table of its samples."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from hf_pretrain.trainers.rl.prompts import Prompt
from hf_pretrain.trainers.rl.sampling import Experience, kl_estimate
from hf_pretrain.trainers.rl.scoring import Sample, UserFunction

_ROWS_SHOWN = 5
_LINES_IN_A_CELL = 4
_TEXT_WIDTHS = {"prompt": 32, "output": 56}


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


def summarize(
    results: Sequence[Result], metric_fn: UserFunction | None
) -> tuple[dict[str, float], list[dict[str, Any]]]:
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


def table(rows: Sequence[dict[str, Any]]) -> str:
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
