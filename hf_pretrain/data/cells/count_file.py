"""An open file of counts in any format, and how its matrix is read in blocks of cells, in bounded memory.

A matrix that is not stored cell by cell is regrouped on disk, at 16 bytes for each entry.
"""

import contextlib
import errno
import tempfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from hf_pretrain.data.cells.report import progress_bar
from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.files.limits import MOST_GENES

MAIN_LAYER = "X"
_USUAL_COUNT_LAYERS = {"counts", "count", "raw", "raw_counts", "counts_raw", "rawcounts", "umi", "umis", "umi_counts"}
_GENE_TYPE = "Gene Expression"

ENTRY = np.dtype([("cell", np.uint32), ("gene", np.uint32), ("count", np.float64)])
"""One value of a matrix. Counts are passed around as one-dimensional arrays of these."""
BLOCK_ENTRIES = 1 << 19
_POINTERS_AT_ONCE = 1 << 16
_DENSE_VALUES_PER_ENTRY = 8  # About one value in eight of a dense matrix is assumed to be nonzero.
_MOST_PARTS = 64  # Temporary files in one round of regrouping.

Column = Callable[[slice], pa.Array]
"""A function that reads a range of rows of one cell attribute."""


class Block(NamedTuple):
    """All entries of the cells from `start` to `stop`, in any order. They may repeat, or be zero."""

    start: int
    stop: int
    entries: np.ndarray


class Matrix(Protocol):
    """A matrix of counts in a file."""

    @property
    def shape(self) -> tuple[int, int]:
        """(cells, genes)."""

    def sample(self) -> np.ndarray:
        """Return a few of the values, cheaply."""

    def blocks(self, scratch: Path) -> Iterator[Block]:
        """Yield blocks that cover every cell, in order. Temporary files go into `scratch`."""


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

        Every value is checked, since only part of a merged file may be normalized.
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
    except (OSError, LookupError, ValueError, TypeError, RuntimeError, EOFError, zlib.error) as error:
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


def as_entries(cells: np.ndarray, genes: np.ndarray, counts: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Pack three arrays of equal length into an array of `ENTRY`, checking the indices against `shape`."""
    if len(cells) and (min(cells.min(), genes.min()) < 0 or cells.max() >= shape[0] or genes.max() >= shape[1]):
        raise ValueError(f"an entry lies outside its {shape[0]:,} cells and {shape[1]:,} genes")
    entries = np.empty(len(cells), ENTRY)
    entries["cell"], entries["gene"], entries["count"] = cells, genes, counts
    return entries


@dataclass(frozen=True)
class CompressedMatrix:
    """A CSR or CSC matrix, stored as an HDF5 or Zarr group with the arrays `data`, `indices` and `indptr`."""

    arrays: Any
    shape: tuple[int, int]
    by_cell: bool

    def sample(self) -> np.ndarray:
        return self.arrays["data"][: BLOCK_ENTRIES // 8]

    def blocks(self, scratch: Path) -> Iterator[Block]:
        if len(self.arrays["indptr"]) != self.shape[0 if self.by_cell else 1] + 1:
            raise ValueError("the sparse matrix's pointers do not fit its shape")
        stored = len(self.arrays["data"])
        if self.arrays["indptr"][-1] > stored or stored > max(self.shape[0] * self.shape[1], BLOCK_ENTRIES):
            raise ValueError("the sparse matrix's number of values does not fit its pointers and its shape")
        if self.by_cell:
            return self._cell_by_cell()
        return regroup(self._gene_by_gene(), range(self.shape[0]), len(self.arrays["data"]), scratch)

    def _cell_by_cell(self) -> Iterator[Block]:
        """Yield blocks of as many cells as fit in `BLOCK_ENTRIES`, and at least one."""
        data, indices, indptr = (self.arrays[name] for name in ("data", "indices", "indptr"))
        start = 0
        while start < self.shape[0]:
            pointers = indptr[start : start + _POINTERS_AT_ONCE + 1].astype(np.int64)
            if pointers.min() < 0 or pointers.max() > len(data) or np.diff(pointers).max() > 4 * MOST_GENES:
                raise ValueError("the sparse matrix's pointers do not fit its values")
            size = max(1, int(np.searchsorted(pointers, pointers[0] + BLOCK_ENTRIES, side="right")) - 1)
            span = slice(pointers[0], pointers[size])
            cells = np.repeat(np.arange(start, start + size), np.diff(pointers[: size + 1]))
            yield Block(start, start + size, as_entries(cells, indices[span], data[span], self.shape))
            start += size

    def _gene_by_gene(self) -> Iterator[np.ndarray]:
        """Yield the entries in stored order, `BLOCK_ENTRIES` at a time."""
        data, indices, pointers = self.arrays["data"], self.arrays["indices"], self.arrays["indptr"][:].astype(np.int64)
        for start in range(0, pointers[-1], BLOCK_ENTRIES):
            stop = min(start + BLOCK_ENTRIES, pointers[-1])
            genes = np.repeat(np.arange(self.shape[1]), np.diff(pointers.clip(start, stop)))
            yield as_entries(indices[start:stop], genes, data[start:stop], self.shape)


@dataclass(frozen=True)
class DenseMatrix:
    """A two-dimensional HDF5 or Zarr array. It is read in complete chunks, so that none is decompressed twice."""

    values: Any
    cells_first: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self._oriented(self.values.shape)

    def sample(self) -> np.ndarray:
        return next(self._tiles(*self._tile_shape()), np.empty(0, ENTRY))["count"]

    def blocks(self, scratch: Path) -> Iterator[Block]:
        (cells, genes), (height, width) = self.shape, self._tile_shape()
        tiles = self._tiles(height, width)
        if width < genes:
            yield from regroup(tiles, range(cells), cells * genes // _DENSE_VALUES_PER_ENTRY, scratch)
        else:
            for start, tile in zip(range(0, cells, height), tiles, strict=True):
                yield Block(start, min(start + height, cells), tile)

    def _oriented(self, pair: Any) -> Any:
        """Swap a pair between (cells, genes) order and the stored order."""
        return pair if self.cells_first else pair[::-1]

    def _tile_shape(self) -> tuple[int, int]:
        """Return the (cells, genes) to read at once: a multiple of the chunk shape, with all genes if they fit."""
        values = BLOCK_ENTRIES * _DENSE_VALUES_PER_ENTRY
        unchunked = (1, min(self.values.shape[1], values))
        chunk_height, chunk_width = (max(1, size) for size in self._oriented(self.values.chunks or unchunked))
        height = max(1, values // max(1, self.shape[1]) // chunk_height) * chunk_height
        if height * self.shape[1] <= values:
            return height, max(1, self.shape[1])
        return height, max(1, values // height // chunk_width) * chunk_width

    def _tiles(self, height: int, width: int) -> Iterator[np.ndarray]:
        """Yield the nonzero entries of each tile of `height` cells and `width` genes."""
        for top in range(0, self.shape[0], height):
            for left in range(0, self.shape[1], width):
                tile = self.values[self._oriented((slice(top, top + height), slice(left, left + width)))]
                detected = np.nonzero(tile)
                cells, genes = self._oriented(detected)
                yield as_entries(cells + top, genes + left, tile[detected], self.shape)


def regroup(pieces: Iterable[np.ndarray], cells: range, expected_entries: int, scratch: Path) -> Iterator[Block]:
    """Sort entries that come in any order into blocks of cells.

    All of them are read before the first block is ready, so that step has its own progress bar.
    """

    def counted() -> Iterator[np.ndarray]:
        with progress_bar("Sorting by cell", expected_entries, "counts", leave=False) as progress:
            for piece in pieces:
                yield piece
                progress.update(len(piece))

    return _regroup(counted(), cells, expected_entries, scratch)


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
        cause = f"fractions such as {values[wrong[0]]:.6g}, so it looks normalized or log-transformed"
        return _BadValue(wrong[0], cause, f"{advice} For estimated counts, pass --fractional_counts.")
    return None


def _regroup(pieces: Iterable[np.ndarray], cells: range, expected_entries: int, scratch: Path) -> Iterator[Block]:
    """Split entries into files by ranges of cells, and split again each file that is too large for one block."""
    num_parts = min(_MOST_PARTS, 1 + 2 * expected_entries // BLOCK_ENTRIES)
    width = max(1, -(-len(cells) // num_parts))
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        parts = [cells[start : start + width] for start in range(0, len(cells), width)]
        paths = [Path(folder, str(part.start)) for part in parts]
        for piece in pieces:
            _append_to_parts(piece, ((piece["cell"] - cells.start) // width).astype(np.uint8), paths)
        for part, path in zip(parts, paths, strict=True):
            path.touch()
            entries = path.stat().st_size // ENTRY.itemsize
            if entries <= BLOCK_ENTRIES or len(part) == 1:
                yield Block(part.start, part.stop, np.fromfile(path, ENTRY))
            else:
                yield from _regroup(_read_pieces(path), part, entries, scratch)
            path.unlink()


def _append_to_parts(entries: np.ndarray, destinations: np.ndarray, paths: list[Path]) -> None:
    """Append each entry to the file `paths[destination]`."""
    ends = np.bincount(destinations, minlength=len(paths)).cumsum()
    groups = np.split(entries.take(destinations.argsort(kind="stable")), ends[:-1])
    for path, group in zip(paths, groups, strict=True):
        with path.open("ab") as file:
            file.write(group.tobytes())


def _read_pieces(path: Path) -> Iterator[np.ndarray]:
    with path.open("rb") as file:
        while len(piece := np.fromfile(file, ENTRY, BLOCK_ENTRIES)):
            yield piece
