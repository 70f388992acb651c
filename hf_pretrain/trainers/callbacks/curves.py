"""Draws a run's log into `training_curves.png`, or the logs of several runs into one picture."""

import itertools
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback, TrainerState, TrainingArguments

from hf_pretrain.errors import reporting
from hf_pretrain.files.run_files import CURVES_NAME
from hf_pretrain.trainers.callbacks.figures import DEFAULT_FIGURES, Figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from matplotlib.text import Text

AXES = {"steps": "step", "tokens": "num_input_tokens_seen"}
"""What a curve can be drawn against, and its name in a log."""

_SECONDS_BETWEEN_DRAWINGS = 60
_MARKERS = "osD^vP"
_LONGEST_NAME = 64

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
            with reporting("Drawing the curves"):
                plot_log(state.log_history, Path(args.output_dir) / CURVES_NAME, self.figures)
        self._drawn_at = time.monotonic()

    on_train_end = draw


def plot_log(history: History, path: Path, figures: Figures = DEFAULT_FIGURES) -> None:
    """Plot the entries of a `log_history` against their steps, and save the picture."""
    draw_runs({"": history}, figures).savefig(path)


def draw_runs(runs: Mapping[str, History], figures: Figures = DEFAULT_FIGURES, x: str = "steps") -> "Figure":
    """Plot each named `log_history` against one of the `AXES`. If there are several runs, each has one colour."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter

    entries = [entry for history in runs.values() for entry in history]
    absent = {name for name in figures.optional_plots if not any(_is_finite(each.get(name)) for each in entries)}
    large = {name: title for name, title in figures.large_plots.items() if name not in absent} or figures.large_plots
    others = {**figures.small_plots, **figures.optional_plots}
    small = {name: title for name, title in others.items() if name not in {*large, *absent}}
    figure = Figure(figsize=(7 + max(len(small), 3), 6.5), dpi=110, layout="constrained")
    # Both rows are cut into the same columns, which each shares equally among its plots.
    columns = math.lcm(len(large), len(small) or 1)
    rows: list[Any] = [[name for name in row for _ in range(columns // len(row))] for row in (large, small) if row]
    panels = figure.subplot_mosaic(rows, height_ratios=[2, 1][: len(rows)])

    for index, (run, history) in enumerate(runs.items()):
        color, prefix = (f"C{index}", f"{run}: ") if len(runs) > 1 else (None, "")
        marker = "." if sum("loss" in entry for entry in history) < 30 else None
        for metric in large:
            # A run shorter than `logging_steps` has only its mean loss.
            training = _series(history, metric if any(metric in entry for entry in history) else f"train_{metric}", x)
            panels[metric].plot(*training, label=f"{prefix}training", color=color, marker=marker)
            for name, shape in zip(_evaluations(history, metric), itertools.cycle(_MARKERS)):
                source = name.removeprefix("eval").removesuffix(f"_{metric}").removeprefix("_")
                label = f"{prefix}{figures.evaluation_label} {source}".rstrip()
                style = {"linestyle": ":", "markersize": 4} if source else {"linestyle": "--" if color else "-"}
                panels[metric].plot(*_series(history, name, x), label=label, color=color, marker=shape, **style)
        for name in small:
            panels[name].plot(*_series(history, name, x), color=color, marker=marker)

    for metric in large:
        # Labels are set afterwards, since matplotlib hides one that starts with "_".
        lines = panels[metric].get_lines()
        legend = panels[metric].legend(lines, ["line"] * len(lines), frameon=False, ncols=1 + len(lines) // 13)
        for text, line in zip(legend.get_texts(), lines, strict=True):
            _write(text, str(line.get_label()))
    for name in small:
        values = _series(entries, name, x)[1]
        if name == "grad_norm" and any(values):  # One spike would flatten the rest.
            panels[name].set_yscale("log")
        else:
            panels[name].set_ylim(0, 1.05 * max(values, default=0) or 1)
    for name, title in {**large, **small}.items():
        panel = panels[name]
        _write(panel.title, title)
        panel.set(xlabel=x, xlim=(0, 1.02 * max([1, *_series(entries, AXES[x], x)[0]])))
        panel.locator_params("x", integer=True, nbins=5 if name in large or len(small) < 4 else 3)
        panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: _abbreviated(value)))
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    return figure


def _write(place: "Text", name: str) -> None:
    """Show a user's name as it is: not as mathematics or TeX, with escapes for what no font has, and cut to fit."""
    text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in name)
    if len(text) > _LONGEST_NAME:  # Names often differ only at one end.
        text = f"{text[: _LONGEST_NAME // 2]}…{text[-_LONGEST_NAME // 2 :]}"
    place.set(text=text, parse_math=False, usetex=False)


def _evaluations(history: History, metric: str) -> list[str]:
    """Return the names under which evaluations logged a metric: the total first, and then each source."""
    names = {name for entry in history for name in entry if name.startswith("eval_") and name.endswith(f"_{metric}")}
    return sorted(names, key=lambda name: (name != f"eval_{metric}", name))


def _series(history: History, name: str, x: str) -> tuple[list[float], list[float]]:
    """Return the steps or tokens at which a figure was logged and finite, and its values."""
    entries = [entry for entry in history if _is_finite(entry.get(name)) and _is_finite(entry.get(AXES[x]))]
    return [entry[AXES[x]] for entry in entries], [entry[name] for entry in entries]


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _abbreviated(count: float) -> str:
    """Write a count as in 500, 20k or 1.5B."""
    for size, letter in (1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"):
        if count >= size:
            return f"{count / size:g}{letter}"
    return f"{count:g}"
