"""Draws cell embeddings as a scatter plot: two principal components, or a UMAP where those would show too little."""

import importlib.util
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from hf_pretrain.cells.drawing import add_legend, commonest, label_text, plain_text, save_figure
from hf_pretrain.data.cells.splits import fixed_sample
from hf_pretrain.errors import InputError, counted, notify_once

_INSTALL = "`pip install 'hf_pretrain[umap]'`"
_ENOUGH_VARIANCE = 0.9
_MIN_CELLS, _MAX_CELLS = 500, 50_000
_NEIGHBOURS = 15
_GREY = "0.8"
_STRONG_THEN_PALE = [colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]
_COLOURS = [colour for colour in _STRONG_THEN_PALE if len(set(colour[:3])) > 1]  # Grey is for cells without a colour.


def principal_components(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Project `values` of shape (rows, features) onto their first `count` principal components.

    Returns:
        The coordinates as (rows, count), and each component's share of the variance as (count,).
    """
    centred = values - values.mean(0, dtype=np.float64).astype(values.dtype)
    variances, axes = np.linalg.eigh((centred.T @ centred).astype(np.float64))
    axes = axes[:, ::-1][:, :count]
    # An eigenvector's sign is arbitrary. Fixing it gives the same picture on every machine.
    axes = axes * np.sign(axes[np.abs(axes).argmax(0), range(axes.shape[1])])
    return centred @ axes.astype(values.dtype), variances[::-1][:count].clip(min=0) / (variances.sum() or 1)


def require_umap() -> None:
    """Raise an error that says how to install UMAP, without the seconds that importing it takes."""
    if importlib.util.find_spec("umap") is None:
        raise InputError(f"--layout umap needs umap-learn. Run {_INSTALL}.")


def draws_umap(layout: str, cells: int, shares: np.ndarray) -> bool:
    """Whether to draw by UMAP, given `--layout` and the first two principal components' shares of the variance."""
    if layout == "umap" and cells <= _NEIGHBOURS:
        notify_once(f"UMAP needs more than {_NEIGHBOURS} cells, so the picture shows principal components.")
        return False
    if layout != "auto":
        return layout == "umap"
    if cells < _MIN_CELLS or shares.sum() >= _ENOUGH_VARIANCE:
        return False
    if importlib.util.find_spec("umap") is None:
        notify_once(
            f"The picture's two components hold {shares.sum():.0%} of the variance. For a UMAP, run {_INSTALL}."
        )
        return False
    return True


def umap_points(embeddings: np.ndarray) -> np.ndarray:
    """Return the UMAP of (cells, dimensions) as (cells, 2), with NaN for a cell without an embedding or not sampled."""
    embedded = np.flatnonzero(np.isfinite(embeddings).all(1))
    rows = fixed_sample(embedded, _MAX_CELLS)
    if len(rows) < len(embedded):
        notify_once(f"The UMAP shows {len(rows):,} of the {len(embedded):,} cells, chosen at random.")
    notify_once(f"Laying out {len(rows):,} cells by UMAP, which can take minutes. --layout pca is quicker.")
    points = np.full((len(embeddings), 2), np.nan, np.float32)
    with warnings.catch_warnings(action="ignore"):  # About its own optional parts and its start, which it handles.
        from umap import UMAP

        # scanpy's settings, so that the picture looks as the field expects. The seed needs a single thread.
        points[rows] = UMAP(_NEIGHBOURS, min_dist=0.5, random_state=0, n_jobs=1).fit_transform(embeddings[rows])
    return points


def draw_cells(path: Path, points: np.ndarray, shares: np.ndarray | None, attribute: pd.Series | None = None) -> Figure:
    """Save a scatter plot of the cells, and return its figure.

    Args:
        points: (cells, 2).
        shares: (2,): each principal component's share of the variance, or None if the points are a UMAP.
        attribute: The values that colour the cells.
    """
    # Draw in random order. In file order, the last sample would hide the others.
    order = np.random.default_rng(0).permutation(len(points))
    style: dict[str, Any] = {"s": float(np.clip(30_000 / len(points), 0.5, 30)), "linewidths": 0}
    x, y = points[order].T

    with plain_text():
        figure = Figure(figsize=(10, 6.5), layout="constrained")
        panel = figure.subplots()
        if shares is None:  # Its coordinates have no scale.
            panel.set(xlabel="UMAP 1", ylabel="UMAP 2", xticks=[], yticks=[])
        else:
            panel.set(xlabel=f"PC 1 ({shares[0]:.0%} of the variance)", ylabel=f"PC 2 ({shares[1]:.0%})")
        panel.set_title(f"Embeddings of {len(points):,} cells")
        panel.spines[["top", "right"]].set_visible(False)
        if attribute is None:
            panel.scatter(x, y, **style)
        elif _is_continuous(attribute):
            values = attribute.to_numpy(float, na_value=np.nan)[order]
            scale = colormaps["viridis"].with_extremes(bad=_GREY)
            dots = panel.scatter(x, y, c=values, cmap=scale, plotnonfinite=True, **style)
            figure.colorbar(dots, label=label_text(attribute.name))
        else:
            colours, legend = _colour_categories(attribute)
            panel.scatter(x, y, c=colours[order], **style)
            entries = [(Line2D([], [], marker="o", linestyle="", color=colour), label) for label, colour in legend]
            add_legend(figure, entries, loc="outside right upper").set_title(label_text(attribute.name))
        save_figure(figure, path)
    return figure


def _is_continuous(attribute: pd.Series) -> bool:
    """Whether to colour by a scale. A few distinct integers are treated as categories, such as clusters."""
    if attribute.dtype.kind not in "iuf":
        return False
    values = attribute.dropna()
    return values.nunique() > len(_COLOURS) or bool((values % 1 != 0).any())


def _colour_categories(attribute: pd.Series) -> tuple[np.ndarray, list[tuple[str, Any]]]:
    """Return each cell's RGBA colour as (cells, 4), and the legend. Only the commonest categories get a colour."""
    codes, names = pd.factorize(attribute, sort=True)
    counts = np.bincount(codes[codes >= 0], minlength=len(names))
    coloured = commonest(counts, len(_COLOURS))
    palette = np.tile([float(_GREY)] * 3 + [1], (len(names) + 1, 1))  # The code of a missing value is -1.
    legend: list[tuple[str, Any]] = []
    for code, colour in zip(coloured, _COLOURS, strict=False):
        palette[code] = colour
        legend.append((f"{label_text(names[code])} ({counts[code]:,})", colour))
    if others := len(names) - len(coloured):
        legend.append((f"{counted(others, 'other')} ({counts.sum() - counts[coloured].sum():,})", _GREY))
    if missing := int((codes < 0).sum()):
        legend.append((f"no value ({missing:,})", _GREY))
    return palette[codes], legend
