"""Draws a classifier's confusion matrix and ROC curves. Each takes a panel's title and predictions, side by side."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from sklearn.metrics import auc

from hf_pretrain.cells.class_scores import Predictions
from hf_pretrain.cells.drawing import add_legend, commonest, label_text, plain_text, save_figure

_MOST_IN_MATRIX, _MOST_CURVES = 40, 20


def draw_confusion(path: Path, panels: Mapping[str, Predictions], classes: Sequence[str]) -> Figure:
    """Save confusion matrices with counts as text, shaded by the share of the true class, and return the figure."""
    shown = _classes_shown(panels, _MOST_IN_MATRIX)
    names = [label_text(classes[number]) for number in shown]
    side = max(3.2, 0.45 * len(shown)) + 0.075 * max(map(len, names))
    size = 12 if len(shown) < 5 else 8
    with plain_text():
        figure = _figure(len(panels) * (side + 0.8) + 1.2, side + 0.7)
        for panel, (title, predictions) in zip(
            figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
        ):
            counts = predictions.confusion()
            shares = (counts / counts.sum(1, keepdims=True).clip(1))[np.ix_(shown, shown)]
            image = panel.imshow(shares, cmap="Blues", vmin=0, vmax=1)
            for (row, column), count in np.ndenumerate(counts[np.ix_(shown, shown)]):
                if count:
                    colour = "white" if shares[row, column] > 0.55 else "black"
                    text = panel.text(column, row, f"{count:,}", ha="center", va="center", color=colour, fontsize=size)
                    text.set_in_layout(False)
            panel.set_xticks(range(len(shown)), names, rotation=45, ha="right", rotation_mode="anchor")
            panel.set_yticks(range(len(shown)), names)
            panel.set(title=title + _part(len(shown), classes), xlabel="Predicted class", ylabel="True class")
        figure.colorbar(image, label="Share of the true class")
        save_figure(figure, path)
    return figure


def draw_roc_curves(path: Path, panels: Mapping[str, Predictions], classes: Sequence[str]) -> Figure:
    """Save each class's curve against the rest, and return the figure.

    Two classes have one curve, which gets those of the folds behind it.
    """
    shown = [1] if len(classes) == 2 else _classes_shown(panels, _MOST_CURVES)
    legend_width = 0 if len(shown) < 5 else 1.4 + 0.07 * max(len(label_text(classes[number])) for number in shown)
    with plain_text():
        figure = _figure(len(panels) * (5.6 + legend_width), 5.6)
        for panel, (title, predictions) in zip(
            figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
        ):
            panel.plot([0, 1], [0, 1], color="0.7", linestyle=":", linewidth=1)
            lines = _draw_folds(panel, predictions) if len(classes) == 2 else []
            curves = predictions.roc_curves()
            for order, number in enumerate(number for number in shown if number in curves):
                style = {"color": colormaps["tab10"](order % 10), "linestyle": "-" if order < 10 else "--"}
                (line,) = panel.plot(*curves[number], linewidth=1.8, **style)
                lines.append((line, f"{label_text(classes[number])} (AUC {auc(*curves[number]):.3f})"))
            place = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if legend_width else {"loc": "lower right"}
            add_legend(panel, lines, fontsize=9, **place)
            panel.set(xlabel="False positive rate", ylabel="True positive rate", aspect="equal")
            panel.set_title(title + (_part(len(shown), classes) if len(classes) > 2 else ""))
            panel.spines[["top", "right"]].set_visible(False)
        save_figure(figure, path)
    return figure


def _draw_folds(panel: Any, predictions: Predictions) -> list[tuple[Any, str]]:
    """Draw the second class's curve in each fold, and return one entry for the legend."""
    folds = (predictions.where(predictions.folds == fold) for fold in np.unique(predictions.folds) if fold)
    curves = [found[1] for fold in folds if (found := fold.roc_curves())]
    if len(curves) < 2:
        return []
    lines = [panel.plot(*curve, color="0.6", linewidth=0.7)[0] for curve in curves]
    areas = [auc(*curve) for curve in curves]
    return [(lines[0], f"{len(curves)} folds (AUC {np.mean(areas):.3f} ± {np.std(areas, ddof=1):.3f})")]


def _figure(width: float, height: float) -> Figure:
    with rc_context({"figure.constrained_layout.w_pad": 0.15, "figure.constrained_layout.h_pad": 0.15}):
        return Figure(figsize=(width, height), layout="compressed")


def _classes_shown(panels: Mapping[str, Predictions], most: int) -> list[int]:
    """Return the numbers of the first panel's `most` commonest classes, in order."""
    first = next(iter(panels.values()))
    return commonest(np.bincount(first.labels, minlength=first.probabilities.shape[1]), most)


def _part(shown: int, classes: Sequence[str]) -> str:
    return f"\nThe {shown} commonest of {len(classes):,} classes" if shown < len(classes) else ""
