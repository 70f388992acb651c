"""Opens .h5ad, .loom and 10x .h5 files, read-only.

They are read with h5py: even in backed mode anndata loads every layer and the whole table of cells.
"""

import contextlib
import functools
import html
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from hf_pretrain.data.cells import count_file
from hf_pretrain.data.cells.count_file import MAIN_LAYER, Column, CompressedMatrix, CountFile, DenseMatrix, Layer
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.limits import MOST_GENES

_LOOM_CELL_NAMES = ("CellID", "obs_names", "cell_name", "cell_id", "barcode", "Barcode", "index")
_LOOM_GENE_NAMES = ("Gene", "var_names")
_MOST_CELLS = 2**32 - 1

_Contents = tuple[dict[str, Layer], Column, Mapping[str, Column]]
"""A file's layers, cell names and cell attributes."""


@contextlib.contextmanager
def open_hdf5(path: Path, layer: str | None, fractional_counts: bool) -> Iterator[CountFile]:
    """Open an HDF5 file of counts. Its format is detected from its contents, not from its suffix."""
    try:
        import h5py
    except ImportError:
        raise InputError(f"{path}: reading it needs h5py. Run `pip install 'hf_pretrain[cells]'`.") from None
    with contextlib.ExitStack() as stack:
        with count_file.reading(path):
            file = count_file_in(stack.enter_context(h5py.File(path, "r")), path, layer, fractional_counts)
        yield file


def count_file_in(root: Any, path: Path, layer: str | None, fractional_counts: bool) -> CountFile:
    """Find the counts, the genes and the cells under the root group of an open file, and check that they fit."""
    if "obs" in root and "var" in root:
        layers, names, attributes = _read_h5ad(root)
    elif "row_attrs" in root:
        layers, names, attributes = _read_loom(root)
    else:
        layers, names, attributes = _read_10x(root, path, layer)
    matrix, gene_labels = count_file.choose_layer(path, layers, layer, fractional_counts)
    if {len(labels) for labels in gene_labels.values()} != {matrix.shape[1]}:
        raise InputError(f"{path}: does not name each of its {matrix.shape[1]:,} genes. Export it again.")
    _check_cells(path, matrix.shape[0], names, attributes)
    return CountFile(path, matrix, gene_labels, names, attributes)


def _check_cells(path: Path, cells: int, names: Column, attributes: Mapping[str, Column]) -> None:
    """Refuse a matrix whose number of cells contradicts their names or attributes. A shape costs a file nothing."""
    columns = {"names": names} | {f"values of {name}": column for name, column in attributes.items()}
    for what, column in columns.items():
        if isinstance(column, _Stored) and len(column) != cells:
            raise InputError(f"{path}: its matrix has {cells:,} cells, but {len(column):,} {what}. Export it again.")
    if cells > _MOST_CELLS:
        raise InputError(f"{path}: declares {cells:,} cells, over {_MOST_CELLS:,}. Export it again.")


def _read_h5ad(file: Any) -> _Contents:
    """Read the structure of an AnnData file. Its `.raw` counts as one more layer, with its own genes."""
    genes = _labels(_data_frame(file["var"]))
    matrices = {MAIN_LAYER: file.get("X"), **file.get("layers", {})}
    layers = {name: Layer(_h5ad_matrix(node), genes) for name, node in matrices.items() if node is not None}
    for prefix in ("raw/", "raw."):  # The second is from before anndata 0.7.
        if f"{prefix}X" in file:
            raw = Layer(_h5ad_matrix(file[f"{prefix}X"]), _labels(_data_frame(file[f"{prefix}var"])))
            layers[".raw" if "raw" in layers else "raw"] = raw
    cells = _data_frame(file["obs"])
    return layers, next(iter(cells.values())), cells


def _h5ad_matrix(node: Any) -> count_file.Matrix:
    """Wrap an AnnData matrix, which is a dataset if dense and a group if sparse."""
    if not _is_group(node):
        return DenseMatrix(node, cells_first=True)
    layout = _text(node.attrs.get("encoding-type") or node.attrs["h5sparse_format"])
    cells, genes = node.attrs["shape" if "shape" in node.attrs else "h5sparse_shape"]
    return CompressedMatrix(node, (int(cells), int(genes)), by_cell=layout.startswith("csr"))


def _data_frame(node: Any) -> dict[str, "_Stored"]:
    """Return readers for the columns of `obs` or `var`, with the index first."""
    if not _is_group(node):  # Before anndata 0.7: one array of records, with its categories in uns.
        uns = node.file.get("uns", {})
        return {name: _Stored(node.fields(name), uns.get(f"{name}_categories")) for name in node.dtype.names}
    columns = {}
    for name in map(_text, [node.attrs["_index"], *np.atleast_1d(node.attrs.get("column-order", ()))]):
        stored = node[name]
        if not _is_group(stored):  # In anndata 0.7 an attribute points to the categories.
            categories = stored.attrs.get("categories")
            owner = node if isinstance(categories, str | None) else node.file  # Zarr has paths for references.
            columns[name] = _Stored(stored, None if categories is None else owner[categories])
        elif "codes" in stored:
            columns[name] = _Stored(stored["codes"], stored["categories"])
        elif "mask" in stored:
            columns[name] = _Stored(stored["values"], missing=stored["mask"])
    return columns


def _read_loom(file: Any) -> _Contents:
    """Read the structure of a loom file, whose rows are genes. Cells without names are numbered."""

    def columns(group: Any) -> dict[str, _Stored]:
        return {name: _Stored(node, escaped=True) for name, node in group.items() if getattr(node, "ndim", 0) == 1}

    cells, genes = columns(file["col_attrs"]), _labels(columns(file["row_attrs"]))
    genes = {name: genes[name] for name in _LOOM_GENE_NAMES if name in genes} | genes
    matrices = {MAIN_LAYER: file["matrix"], **file.get("layers", {})}
    layers = {name: Layer(DenseMatrix(node, cells_first=False), genes) for name, node in matrices.items()}
    numbers = range(file["matrix"].shape[1])
    names = [cells[name] for name in _LOOM_CELL_NAMES if name in cells]
    return layers, names[0] if names else lambda rows: pa.array(numbers[rows]), cells


def _read_10x(file: Any, path: Path, genome: str | None) -> _Contents:
    """Read the structure of a 10x file. Cell Ranger 2 writes a group for each genome, and later versions one."""
    groups = {name: node for name, node in file.items() if _is_group(node) and {"indptr", "barcodes"} <= node.keys()}
    if not groups:
        raise InputError(f"{path}: not an AnnData, loom or 10x file of counts. Export it as .h5ad.")
    if len(groups) > 1 and genome not in groups:
        raise InputError(f"{path}: holds the genomes {', '.join(groups)}. Choose one with --layer.")
    name = genome if genome is not None and genome in groups else MAIN_LAYER
    group = groups.get(name, next(iter(groups.values())))
    table = group.get("features", group)
    genes = {key: _Stored(table[key]) for key in ("id", "name", "feature_type", "genes", "gene_names") if key in table}
    labels = _genes_of_probes(table, path) if "gene_id" in table else _labels(genes)
    gene_count, cell_count = map(int, group["shape"][:])
    matrix = CompressedMatrix(group, (cell_count, gene_count), by_cell=True)
    return {name: Layer(matrix, labels)}, _Stored(group["barcodes"]), {}


def _genes_of_probes(table: Any, path: Path) -> dict[str, list[str]]:
    """Label each row of a probe matrix with its gene. Like any columns of one gene, they are then added up."""
    keys = {"id": "gene_id", "name": "gene_name", "feature_type": "feature_type"}
    labels = _labels({name: _Stored(table[key]) for name, key in keys.items() if key in table})
    retired = [gene.startswith("DEPRECATED") for gene in labels["id"]]
    left_out = f" Left out, as their gene id begins with DEPRECATED: {sum(retired):,}." if any(retired) else ""
    notify_once(f"{path} has a row for each of {len(retired):,} probes. They are added up by gene.{left_out}")
    return {
        name: ["" if is_retired else label for label, is_retired in zip(column, retired, strict=True)]
        for name, column in labels.items()
    }


@dataclass
class _Stored:
    """A `Column` in an HDF5 file. Its length is known without reading it.

    Args:
        categories: If given, `values` are indices into these, and -1 marks a missing value.
        missing: A boolean dataset that marks the missing values.
        escaped: Decode the XML entities in which loom stores non-ASCII characters.
    """

    values: Any
    categories: Any = None
    missing: Any = None
    escaped: bool = False

    def __len__(self) -> int:
        return len(self.values)

    def __call__(self, rows: slice) -> pa.Array:
        if self.categories is not None:
            codes = self.values[rows]
            return self._decoded.take(pa.array(codes, mask=codes < 0))
        values = _arrow(self.values[rows], None if self.missing is None else self.missing[rows])
        if self.escaped and values.type == pa.string():
            return pa.array(map(html.unescape, values.to_pylist()), pa.string())
        return values

    @functools.cached_property
    def _decoded(self) -> pa.Array:
        stored = self.categories["values"] if _is_group(self.categories) else self.categories
        if stored.size > max(len(self), MOST_GENES):
            raise ValueError(f"a column of {len(self):,} values declares {stored.size:,} categories")
        return _arrow(np.atleast_1d(stored[()]))


def _arrow(values: np.ndarray, missing: np.ndarray | None = None) -> pa.Array:
    """Convert values to one of four Arrow types: bool, int64, float64 or string."""
    if values.dtype.kind in "biuf":
        return pa.array(values.astype({"b": bool, "f": np.float64}.get(values.dtype.kind, np.int64)), mask=missing)
    return pa.array([_text(value) for value in values], pa.string(), mask=missing)


def _labels(columns: Mapping[str, _Stored]) -> dict[str, list[str]]:
    """Read the text columns in full, with "" for a missing value."""
    if (count := max(map(len, columns.values()), default=0)) > MOST_GENES:
        raise ValueError(f"it declares {count:,} genes, over {MOST_GENES:,}")
    arrays = {name: column(slice(None)) for name, column in columns.items()}
    return {name: array.fill_null("").to_pylist() for name, array in arrays.items() if array.type == pa.string()}


def _text(value: object) -> str:
    """Convert a stored value to a string."""
    if isinstance(value, np.ndarray) and value.size == 1:  # R has no scalars.
        value = value.item()
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _is_group(node: Any) -> bool:
    return isinstance(node, Mapping)
