"""Reads a matrix of counts in blocks of complete cells, in bounded memory, whether stored by cell or by gene.

A matrix that is not stored cell by cell is regrouped on disk, at 16 bytes for each entry.
"""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from hf_pretrain.data.cells.report import progress_bar

ENTRY = np.dtype([("cell", np.uint32), ("gene", np.uint32), ("count", np.float64)])
"""One value of a matrix. Counts are passed around as one-dimensional arrays of these."""
BLOCK_ENTRIES = 1 << 19
_POINTERS_AT_ONCE = 1 << 16
_DENSE_VALUES_PER_ENTRY = 8  # About one value in eight of a dense matrix is assumed to be nonzero.
_MOST_PARTS = 64  # Temporary files in one round of regrouping.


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


def as_entries(cells: np.ndarray, genes: np.ndarray, counts: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Pack three arrays of equal length into an array of `ENTRY`, checking the indices against `shape`."""
    if len(cells) and (min(cells.min(), genes.min()) < 0 or cells.max() >= shape[0] or genes.max() >= shape[1]):
        raise ValueError(f"an entry lies outside its {shape[0]:,} cells and {shape[1]:,} genes")
    entries = np.empty(len(cells), ENTRY)
    entries["cell"], entries["gene"], entries["count"] = cells, genes, counts
    return entries


@dataclass(frozen=True)
class CompressedMatrix:
    """A CSR or CSC matrix, stored as an HDF5 group with the arrays `data`, `indices` and `indptr`."""

    arrays: Any
    shape: tuple[int, int]
    by_cell: bool

    def sample(self) -> np.ndarray:
        return self.arrays["data"][: BLOCK_ENTRIES // 8]

    def blocks(self, scratch: Path) -> Iterator[Block]:
        if len(self.arrays["indptr"]) != self.shape[0 if self.by_cell else 1] + 1:
            raise ValueError("the sparse matrix's pointers do not fit its shape")
        if self.by_cell:
            return self._cell_by_cell()
        return regroup(self._gene_by_gene(), range(self.shape[0]), len(self.arrays["data"]), scratch)

    def _cell_by_cell(self) -> Iterator[Block]:
        """Yield blocks of as many cells as fit in `BLOCK_ENTRIES`, and at least one."""
        data, indices, indptr = (self.arrays[name] for name in ("data", "indices", "indptr"))
        start = 0
        while start < self.shape[0]:
            pointers = indptr[start : start + _POINTERS_AT_ONCE + 1].astype(np.int64)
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
    """A two-dimensional HDF5 dataset. It is read in complete chunks, so that none is decompressed twice."""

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
