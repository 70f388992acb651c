"""Draws a run's log into `training_curves.png`."""

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

CURVES_NAME = "training_curves.png"
_SECONDS_BETWEEN_DRAWINGS = 60
_LARGE_PANELS = {"loss": "Loss"}
_SMALL_PANELS = {
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens per second",
}
_LARGE_PPO_PANELS = {"reward": "Reward", "kl": "KL from the reference (nats a response)"}
_SMALL_PPO_PANELS = {
    "clip_fraction": "Clip fraction",
    "value_loss": "Value loss",
    "response_length": "Tokens in a response",
    "samples_per_second": "Samples per second",
}

History = Sequence[Mapping[str, Any]]


class TrainingCurves(TrainerCallback):
    """Draws at the end, and about once a minute before it, so that a long run can be watched."""

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._drawn_at = time.monotonic()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"] and time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_DRAWINGS:
            self.on_train_end(args, state, control)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if args.should_save:
            draw_curves(state.log_history, Path(args.output_dir) / CURVES_NAME)
        self._drawn_at = time.monotonic()


def draw_curves(history: History, path: Path) -> None:
    from matplotlib.figure import Figure

    has_reward = any("reward" in entry or "eval_reward" in entry for entry in history)
    large, small = (_LARGE_PPO_PANELS, _SMALL_PPO_PANELS) if has_reward else (_LARGE_PANELS, _SMALL_PANELS)
    figure = Figure(figsize=(11 if has_reward else 10, 6.5), layout="constrained")
    top_row: list[Any] = [name for name in large for _ in range(len(small) // len(large))]
    panels = figure.subplot_mosaic([top_row, list(small)], height_ratios=[2, 1])

    # A run shorter than `logging_steps` has only its mean loss.
    num_logs = sum("loss" in entry for entry in history)
    marker = "." if num_logs < 30 else None
    for metric, title in large.items():
        panel = panels[metric]
        panel.plot(*_series(history, metric if num_logs else f"train_{metric}"), label="training", marker=marker)
        for name in sorted({name for entry in history for name in entry}):
            if name.startswith("eval_") and name.endswith(f"_{metric}"):
                label = name.removesuffix(f"_{metric}").replace("eval", "evaluation" if has_reward else "held-out", 1)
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
    entries = [entry for entry in history if isinstance(entry.get(name), int | float) and math.isfinite(entry[name])]
    return [entry["step"] for entry in entries], [entry[name] for entry in entries]
