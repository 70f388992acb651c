"""Draws cells on their first two principal components."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from hf_pretrain.errors import notify_once

_GREY = "0.8"
_STRONG_THEN_PALE = [colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]
_COLOURS = [colour for colour in _STRONG_THEN_PALE if len(set(colour[:3])) > 1]  # Grey is for cells without a colour.
_LONGEST_LABEL = 48


def draw_cells(path: Path, points: np.ndarray, shares: np.ndarray, attribute: pd.Series | None = None) -> Figure:
    """`shares` are the two axes' shares of the variance, and `attribute` colours the cells."""
    # In file order, the last sample would hide the others.
    order = np.random.default_rng(0).permutation(len(points))
    style: dict[str, Any] = {"s": float(np.clip(30_000 / len(points), 0.5, 30)), "linewidths": 0}
    x, y = points[order].T

    # Labels are the user's text, in which a dollar sign starts no formula.
    with rc_context({"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}):
        figure = Figure(figsize=(10, 6.5), layout="constrained")
        panel = figure.subplots()
        panel.set(xlabel=f"PC 1 ({shares[0]:.0%} of the variance)", ylabel=f"PC 2 ({shares[1]:.0%})")
        panel.set_title(f"Embeddings of {len(points):,} cells")
        panel.spines[["top", "right"]].set_visible(False)
        if attribute is None:
            panel.scatter(x, y, **style)
        elif _is_quantity(attribute):
            values = attribute.to_numpy(float, na_value=np.nan)[order]
            scale = colormaps["viridis"].with_extremes(bad=_GREY)
            dots = panel.scatter(x, y, c=values, cmap=scale, plotnonfinite=True, **style)
            figure.colorbar(dots, label=_shown(attribute.name))
        else:
            colours, legend = _colour_categories(attribute)
            panel.scatter(x, y, c=colours[order], **style)
            handles = [Line2D([], [], marker="o", linestyle="", color=colour) for _, colour in legend]
            key = figure.legend(handles, [""] * len(legend), loc="outside right upper", frameon=False)
            key.set_title(_shown(attribute.name))
            for text, (label, _) in zip(key.get_texts(), legend, strict=True):
                text.set_text(label)  # Given to `legend`, a label with a leading underscore may be hidden.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            figure.savefig(path, dpi=130)
    if any("Glyph" in str(warning.message) for warning in caught):
        notify_once("The picture's font lacks some characters of the labels. Set font.family in a matplotlibrc file.")
    return figure


def _is_quantity(attribute: pd.Series) -> bool:
    """A few distinct whole numbers are taken for cluster or batch numbers."""
    if attribute.dtype.kind not in "iuf":
        return False
    values = attribute.dropna()
    return values.nunique() > len(_COLOURS) or bool((values % 1 != 0).any())


def _colour_categories(attribute: pd.Series) -> tuple[np.ndarray, list[tuple[str, Any]]]:
    """Each cell's colour, and the legend. The commonest categories get a colour, and the rest are grey."""
    codes, names = pd.factorize(attribute, sort=True)
    counts = np.bincount(codes[codes >= 0], minlength=len(names))
    coloured = np.sort(np.argsort(-counts, kind="stable")[: len(_COLOURS)])
    palette = np.tile([float(_GREY)] * 3 + [1], (len(names) + 1, 1))  # The code of a missing value is -1.
    legend: list[tuple[str, Any]] = []
    for code, colour in zip(coloured, _COLOURS, strict=False):
        palette[code] = colour
        legend.append((f"{_shown(names[code])} ({counts[code]:,})", colour))
    if others := len(names) - len(coloured):
        legend.append((f"{others:,} others ({counts.sum() - counts[coloured].sum():,})", _GREY))
    if missing := int((codes < 0).sum()):
        legend.append((f"no value ({missing:,})", _GREY))
    return palette[codes], legend


def _shown(value: object) -> str:
    text = " ".join((f"{value:.0f}" if isinstance(value, float) and value.is_integer() else str(value)).split())
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}…"
