"""Writes embeddings of cells or genes as an AnnData file, with their names and attributes."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from hf_pretrain.errors import InputError, notify_once

_FORMAT_VERSION = 1
_NULLABLE_DTYPES = {"b": pd.BooleanDtype(), "i": pd.Int64Dtype(), "u": pd.UInt64Dtype()}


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
