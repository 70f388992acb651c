"""Writes cell embeddings as an AnnData file with the cells' names and attributes, and draws them as a scatter plot."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from hf_pretrain.cells.drawing import add_legend, commonest, label_text, plain_text, save_figure
from hf_pretrain.errors import InputError, notify_once

_FORMAT_VERSION = 1
_NULLABLE_DTYPES = {"b": pd.BooleanDtype(), "i": pd.Int64Dtype(), "u": pd.UInt64Dtype()}
_GREY = "0.8"
_STRONG_THEN_PALE = [colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]
_COLOURS = [colour for colour in _STRONG_THEN_PALE if len(set(colour[:3])) > 1]  # Grey is for cells without a colour.


def require_anndata() -> Any:
    """Import and return anndata, or raise an error that says how to install it."""
    try:
        import anndata
    except ImportError:
        raise InputError("Writing an .h5ad needs anndata. Run `pip install 'hf_pretrain[cells]'`.") from None
    return anndata


def cell_table(names: pa.Array, attributes: Mapping[str, pa.Array]) -> pd.DataFrame:
    """Return the cells' attributes as a data frame for `obs`, using only types that an .h5ad can store."""
    columns = {}
    for name, values in attributes.items():
        if pa.types.is_nested(values.type):
            notify_once(f"The attribute {name} has several values for each cell, and is left out.")
        elif pa.types.is_floating(values.type):
            columns[name] = values.to_numpy(zero_copy_only=False)
        elif pa.types.is_integer(values.type) or pa.types.is_boolean(values.type):
            kind = _NULLABLE_DTYPES[np.dtype(values.type.to_pandas_dtype()).kind]
            columns[name] = pd.array(values.to_pylist(), kind) if values.null_count else values.to_numpy(False)
        else:
            columns[name] = pd.Categorical(values.cast(pa.string()).to_numpy(zero_copy_only=False))
    return pd.DataFrame(columns, index=pd.Index(names.fill_null("").to_pylist(), dtype=object))


def add_results(
    table: pd.DataFrame, embedded: np.ndarray, probabilities: np.ndarray | None, classes: Sequence[str]
) -> pd.DataFrame:
    """Return `table` with the column `embedded`, and with a classifier's predictions if there are any.

    Args:
        embedded: A boolean (cells,), true where a cell has an embedding.
        probabilities: (cells, classes), or None.
    """
    results: dict[str, Any] = {"embedded": embedded}
    if probabilities is not None:
        best = pd.Series(np.array(classes, object)[probabilities.argmax(1)]).where(embedded)
        results["predicted_label"] = pd.Categorical(best, categories=list(dict.fromkeys(classes)))
        results["predicted_probability"] = probabilities.max(1)
    return _renamed(table, {name: f"input_{name}" for name in results if name in table}).assign(**results)


def write_embeddings(
    path: Path, embeddings: np.ndarray, table: pd.DataFrame, matrices: Mapping[str, np.ndarray], **settings: Any
) -> None:
    """Write an .h5ad with `embeddings` as X, `table` as obs, `matrices` in obsm and `settings` in uns."""
    invalid = [name for name in table if "/" in name or name == "_index"]  # In HDF5, a slash separates groups.
    table = _renamed(table, {name: "input_index" if name == "_index" else name.replace("/", "_") for name in invalid})
    if table.index.has_duplicates:
        notify_once("Some cells share a name. Tell them apart by their position, which is that of the input.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Observation names are not unique")
        described = {"embedding": {"format_version": _FORMAT_VERSION, **settings}}
        require_anndata().AnnData(embeddings, obs=table, obsm=dict(matrices), uns=described).write_h5ad(path)


def _renamed(table: pd.DataFrame, names: Mapping[str, str]) -> pd.DataFrame:
    """Rename columns with a notice, appending underscores to a new name that is taken."""
    for old, new in names.items():
        while new in table:
            new += "_"
        notify_once(f"The attribute {old} is written as {new}.")
        table = table.rename(columns={old: new})
    return table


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
        legend.append((f"{others:,} others ({counts.sum() - counts[coloured].sum():,})", _GREY))
    if missing := int((codes < 0).sum()):
        legend.append((f"no value ({missing:,})", _GREY))
    return palette[codes], legend
