"""Draws a run's log into `training_curves.png`."""

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState, TrainingArguments

from hf_pretrain.files.run_files import CURVES_NAME
from hf_pretrain.trainers.callbacks.figures import DEFAULT_FIGURES, Figures

_SECONDS_BETWEEN_DRAWINGS = 60

History = Sequence[Mapping[str, Any]]


class TrainingCurves(TrainerCallback):
    """Draws at the end, and about once a minute before it, so that a long run can be watched."""

    def __init__(self, figures: Figures = DEFAULT_FIGURES) -> None:
        self.figures = figures

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._drawn_at = time.monotonic()

    def on_log(self, args: TrainingArguments, state: TrainerState, *others: Any, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"] and time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_DRAWINGS:
            self.draw(args, state)

    def draw(self, args: TrainingArguments, state: TrainerState, *others: Any, **kwargs: Any) -> None:
        if args.should_save:
            plot_log(state.log_history, Path(args.output_dir) / CURVES_NAME, self.figures)
        self._drawn_at = time.monotonic()

    on_train_end = draw


def plot_log(history: History, path: Path, figures: Figures = DEFAULT_FIGURES) -> None:
    """Plot the entries of a `log_history` against their steps, and save the picture."""
    from matplotlib.figure import Figure

    large, small = figures.large_plots, figures.small_plots
    figure = Figure(figsize=(7 + max(len(small), 3), 6.5), layout="constrained")
    # Both rows are cut into the same columns, which each shares equally among its plots.
    columns = math.lcm(len(large), len(small) or 1)
    rows: list[Any] = [[name for name in row for _ in range(columns // len(row))] for row in (large, small) if row]
    panels = figure.subplot_mosaic(rows, height_ratios=[2, 1][: len(rows)])

    # A run shorter than `logging_steps` has only its mean loss.
    num_logs = sum("loss" in entry for entry in history)
    marker = "." if num_logs < 30 else None
    for metric, title in large.items():
        panel = panels[metric]
        panel.plot(*_series(history, metric if num_logs else f"train_{metric}"), label="training", marker=marker)
        for name in sorted({name for entry in history for name in entry}):
            if name.startswith("eval_") and name.endswith(f"_{metric}"):
                label = name.removesuffix(f"_{metric}").replace("eval", figures.evaluation_label, 1)
                panel.plot(*_series(history, name), label=label, marker="o")
        panel.set_title(title)
        panel.legend(frameon=False)

    for name, title in small.items():
        steps, values = _series(history, name)
        panels[name].plot(steps, values, marker=marker)
        panels[name].set_title(title)
        if name == "grad_norm" and any(values):  # One spike would flatten the rest.
            panels[name].set_yscale("log")
        else:
            panels[name].set_ylim(0, 1.05 * max(values, default=0) or 1)
    for panel in panels.values():
        panel.set(xlabel="step", xlim=(0, 1.02 * max([1, *(entry["step"] for entry in history)])))
        panel.locator_params("x", integer=True, nbins=5)
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _series(history: History, name: str) -> tuple[list[int], list[float]]:
    """Return the steps at which a figure was logged and finite, and its values."""
    entries = [entry for entry in history if isinstance(entry.get(name), int | float) and math.isfinite(entry[name])]
    return [entry["step"] for entry in entries], [entry[name] for entry in entries]
