"""What every file of counts offers, whatever its format, and which of its matrices holds the raw counts."""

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
"""Reads some rows of one attribute of the cells."""


class Layer(NamedTuple):
    matrix: Matrix
    gene_labels: Mapping[str, list[str]]
    """Each column of text about the genes, by its name. The file's own index comes first."""


@dataclass(frozen=True)
class CountFile:
    path: Path
    matrix: Matrix
    gene_labels: Mapping[str, list[str]]
    cell_names: Column
    attributes: Mapping[str, Column]

    def is_gene(self) -> np.ndarray:
        """False for the antibodies, guides and peaks that 10x lists among the genes."""
        for labels in self.gene_labels.values():
            if _GENE_TYPE in labels:
                # Merging files leaves some genes without a type.
                return np.array([" ".join(label.split()).title() in (_GENE_TYPE, "", "Nan") for label in labels])
        return np.ones(self.matrix.shape[1], bool)

    def blocks(self, scratch: Path, fractional_counts: bool) -> Generator[Block, None, None]:
        """Blocks with every value checked, since a merged file may be normalised only in part."""
        is_gene = self.is_gene()
        with reading(self.path):
            for start, stop, entries in self.matrix.blocks(scratch):
                entries = entries.compress(is_gene[entries["gene"]] & (entries["count"] != 0))
                if fault := _find_fault(entries["count"], fractional_counts):
                    cell = entries["cell"][fault.position]
                    raise InputError(f"{self.path}, cell {cell + 1:,}: {fault.cause}. {fault.cure}")
                yield Block(start, stop, entries)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame `path` for what the libraries raise on a damaged file."""
    try:
        yield
    except (OSError, LookupError, ValueError, TypeError, RuntimeError) as error:
        if isinstance(error, InputError) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        if isinstance(error, BlockingIOError):
            raise InputError(f"{path}: another program has it open for writing. Close it there.") from None
        raise InputError(f"{path}: cannot be read: {str(error).strip()}. Copy or export it again.") from error


def choose_layer(path: Path, layers: Mapping[str, Layer], requested: str | None, fractional_counts: bool) -> Layer:
    """The requested layer, or the main one, or else one with a usual name for raw counts."""
    if requested is not None and requested not in layers:
        raise InputError(
            f"{path}: has no layer {requested}, only {', '.join(layers)}.{did_you_mean(requested, layers)}"
        )
    name = requested or MAIN_LAYER
    fault = _Fault(0, "no values", "Give a file with raw counts.")
    if name in layers:
        if not (found := _find_fault(layers[name].matrix.sample(), fractional_counts)):
            return layers[name]
        fault = found
    others = [other for other, layer in layers.items() if not _find_fault(layer.matrix.sample(), False)]
    if requested is None and (usual := [other for other in others if other.lower() in _USUAL_COUNT_LAYERS]):
        chosen = max(usual, key=lambda other: layers[other].matrix.shape[1])  # .raw may have genes that X has lost.
        notify_once(f"{path}: {name} does not hold raw counts, so they are read from {chosen}. --layer overrides this.")
        return layers[chosen]
    cure = f"Whole numbers are in {', '.join(others)}: choose one with --layer." if others else fault.cure
    raise InputError(f"{path}: {name} holds {fault.cause}. {cure}")


class _Fault(NamedTuple):
    position: int
    cause: str
    cure: str


def _find_fault(values: np.ndarray, fractional_counts: bool) -> _Fault | None:
    cure = "Give raw counts, in X, in .raw or in a layer named with --layer."
    values = values.astype(np.float64)
    if len(wrong := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        return _Fault(wrong[0], f"the value {values[wrong[0]]:.4g}, which no count can be (scaled data?)", cure)
    if not fractional_counts and len(wrong := np.flatnonzero(values != np.rint(values))):
        cause = f"fractions such as {values[wrong[0]]:.6g}, so it looks normalised or log-transformed"
        return _Fault(wrong[0], cause, f"{cure} For estimated counts, pass --fractional_counts.")
    return None
