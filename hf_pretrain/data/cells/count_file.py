"""The interface of an open file of counts in any format, and the choice of the matrix that holds its raw counts."""

import contextlib
import errno
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hf_pretrain.data.cells.matrices import Block, Matrix
from hf_pretrain.errors import InputError, did_you_mean, notify_once

MAIN_LAYER = "X"
_USUAL_COUNT_LAYERS = {"counts", "count", "raw", "raw_counts", "counts_raw", "rawcounts", "umi", "umis", "umi_counts"}
_GENE_TYPE = "Gene Expression"

Column = Callable[[slice], pa.Array]
"""A function that reads a range of rows of one cell attribute."""


class Layer(NamedTuple):
    """One of a file's matrices, with the labels of its genes."""

    matrix: Matrix
    gene_labels: Mapping[str, list[str]]
    """The text columns that describe the genes, by name. The file's own index comes first."""


@dataclass(frozen=True)
class CountFile:
    """An open file: its matrix of raw counts, the labels of its genes, and the names and attributes of its cells."""

    path: Path
    matrix: Matrix
    gene_labels: Mapping[str, list[str]]
    cell_names: Column
    attributes: Mapping[str, Column]

    def is_gene(self) -> np.ndarray:
        """Return a boolean (columns,), false for the antibodies, guides and peaks that 10x lists among the genes."""
        for labels in self.gene_labels.values():
            if _GENE_TYPE in labels:
                # Merging files leaves some genes without a type.
                return np.array([" ".join(label.split()).title() in (_GENE_TYPE, "", "Nan") for label in labels])
        return np.ones(self.matrix.shape[1], bool)

    def blocks(self, scratch: Path, fractional_counts: bool) -> Generator[Block, None, None]:
        """Yield the nonzero counts of genes in blocks of cells.

        Every value is checked, since only part of a merged file may be normalised.
        """
        is_gene = self.is_gene()
        with reading(self.path):
            for start, stop, entries in self.matrix.blocks(scratch):
                entries = entries.compress(is_gene[entries["gene"]] & (entries["count"] != 0))
                if bad := _find_bad_value(entries["count"], fractional_counts):
                    cell = entries["cell"][bad.position]
                    raise InputError(f"{self.path}, cell {cell + 1:,}: {bad.cause}. {bad.advice}")
                yield Block(start, stop, entries)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn what the libraries raise on a damaged file into an `InputError` that names `path`."""
    try:
        yield
    except (OSError, LookupError, ValueError, TypeError, RuntimeError) as error:
        if isinstance(error, InputError) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        if isinstance(error, BlockingIOError):
            raise InputError(f"{path}: another program has it open for writing. Close it there.") from None
        raise InputError(f"{path}: cannot be read: {str(error).strip()}. Copy or export it again.") from error


def choose_layer(path: Path, layers: Mapping[str, Layer], requested: str | None, fractional_counts: bool) -> Layer:
    """Return the requested layer, or else X, or else a layer with a usual name for raw counts."""
    if requested is not None and requested not in layers:
        raise InputError(
            f"{path}: has no layer {requested}, only {', '.join(layers)}.{did_you_mean(requested, layers)}"
        )
    name = requested or MAIN_LAYER
    bad = _BadValue(0, "no values", "Give a file with raw counts.")
    if name in layers:
        found = _find_bad_value(layers[name].matrix.sample(), fractional_counts)
        if found is None:
            return layers[name]
        bad = found
    others = [other for other, layer in layers.items() if not _find_bad_value(layer.matrix.sample(), False)]
    usual = [other for other in others if other.lower() in _USUAL_COUNT_LAYERS]
    if requested is None and usual:
        chosen = max(usual, key=lambda other: layers[other].matrix.shape[1])  # .raw may have genes that X has lost.
        notify_once(f"{path}: {name} does not hold raw counts, so they are read from {chosen}. --layer overrides this.")
        return layers[chosen]
    advice = f"Whole numbers are in {', '.join(others)}: choose one with --layer." if others else bad.advice
    raise InputError(f"{path}: {name} holds {bad.cause}. {advice}")


class _BadValue(NamedTuple):
    """A value that cannot be a raw count: its index, and the two parts of the error message."""

    position: int
    cause: str
    advice: str


def _find_bad_value(values: np.ndarray, fractional_counts: bool) -> _BadValue | None:
    """Return the first value that is negative or not finite, or else the first fraction unless allowed."""
    advice = "Give raw counts, in X, in .raw or in a layer named with --layer."
    values = values.astype(np.float64)
    wrong = np.flatnonzero(~np.isfinite(values) | (values < 0))
    if len(wrong):
        return _BadValue(wrong[0], f"the value {values[wrong[0]]:.4g}, which no count can be (scaled data?)", advice)
    wrong = np.flatnonzero(values != np.rint(values))
    if len(wrong) and not fractional_counts:
        cause = f"fractions such as {values[wrong[0]]:.6g}, so it looks normalised or log-transformed"
        return _BadValue(wrong[0], cause, f"{advice} For estimated counts, pass --fractional_counts.")
    return None
