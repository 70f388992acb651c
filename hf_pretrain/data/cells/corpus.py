"""Reads many files as one stream of cells, with their counts and attributes, and counts all that is dropped."""

import os
from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hf_pretrain.data.cells.count_file import Block, Column, CountFile, reading
from hf_pretrain.data.cells.gene_matching import GeneMatcher, check_overlap
from hf_pretrain.data.cells.inputs import open_counts
from hf_pretrain.data.cells.ranking import RankedCells, Ranker, sum_by_gene
from hf_pretrain.data.cells.report import TokenizingReport, progress_bar, unknown_attribute
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.count_options import FILTER_PASS, CountOptions

_FILTER_ROWS_CHECKED = 1 << 16
_SUBSET_SHARE = 0.25  # A file with less of the vocabulary than this probably holds only selected genes.
_SOURCE_FILE = "source_file"
_RESERVED_COLUMNS = ("input_ids", "length", "cell_name")
_FILTER_VALUES = {
    **dict.fromkeys(["1", "1.0", "true", "t", "yes", "pass"], True),
    **dict.fromkeys(["0", "0.0", "false", "f", "no", "fail", "", "nan", "none"], False),
}


class Counts(NamedTuple):
    """The counts of a block of cells from one file."""

    file: CountFile
    entries: np.ndarray
    """As `sum_by_gene` returns them, and never empty."""
    totals: np.ndarray
    """(entries,): the total count of each entry's cell, over known and unknown genes."""


_CountBlocks = Generator[Counts, None, None]


class CellCorpus:
    """The cells of several files. Call `check` once, and then `read` or `rank` for each pass over the counts.

    Args:
        known: The vocabulary's genes, or None if a vocabulary is still to be fitted.
        scratch: A folder for temporary files.
    """

    def __init__(self, paths: list[Path], options: CountOptions, known: Collection[str] | None, scratch: Path) -> None:
        self.paths, self.options, self.scratch = paths, options, scratch
        self.filter_column = None if options.no_filter else options.filter_column
        self.matcher = GeneMatcher(known, options)
        self.genes: set[str] = set()
        self.size, self.report = 0, TokenizingReport(files=len(paths))

    def open(self, path: Path) -> AbstractContextManager[CountFile]:
        return open_counts(path, self.options.layer, self.options.fractional_counts)

    def check(self, attributes: "CellAttributes") -> None:
        """Raise the errors that can be found without reading the counts, and collect `genes` and `size`."""
        with progress_bar("Checking", len(self.paths), "files") as progress:
            for path in self.paths:
                self._check_file(path, attributes)
                progress.update()

    def read(self, activity: str | None, numbers: Mapping[str, int], report: TokenizingReport) -> _CountBlocks:
        """Yield the counts of the cells that pass the filter, in blocks, and add what is dropped to `report`.

        Args:
            activity: The label of the progress bar, or None for no bar.
            numbers: The genes to keep, and the number that each gets in the entries.
        """
        fractional = self.options.fractional_counts
        with progress_bar(activity, self.size, "cells") as progress:
            for path in self.paths:
                with self.open(path) as file, closing(file.blocks(self.scratch, fractional)) as blocks:
                    column_numbers = np.array([numbers.get(gene, -1) for gene in self.matcher.match(file)])
                    for block in blocks:
                        counts = self._filter_block(file, block, column_numbers, report)
                        if len(counts.entries):
                            yield counts
                        progress.update(block.stop - block.start)

    def rank(self, activity: str | None, ranker: Ranker) -> Generator[tuple[CountFile, RankedCells], None, None]:
        """Yield blocks of tokenized cells with their file, and complete `report`. It is an error if there are none."""
        report = self.report
        report.max_length = ranker.max_length
        report.known_genes = len(self.genes.intersection(ranker.token_ids))
        report.unknown_genes = len(self.genes) - report.known_genes
        with closing(self.read(activity, ranker.token_ids, report)) as blocks:
            for file, entries, _ in blocks:
                ranked = ranker.rank(entries)
                report.cells += len(ranked.cells)
                report.tokens += len(ranked.tokens)
                report.truncated_cells += int(np.count_nonzero(ranked.genes_cut))
                report.truncated_tokens += int(ranked.genes_cut.sum())
                yield file, ranked
        report.require_cells(report.cells)

    def _check_file(self, path: Path, attributes: "CellAttributes") -> None:
        with self.open(path) as file:
            cells, columns = file.matrix.shape
            if not cells or not columns:
                raise InputError(f"{path}: has {cells:,} cells and {columns:,} genes. Leave it out.")
            named = list(filter(None, self.matcher.match(file)))
            attributes.check(file)
            passed_filter(file, self.filter_column, slice(0, min(cells, _FILTER_ROWS_CHECKED)))
        genes = set(named)
        if self.matcher.known is None:
            check_overlap(path, genes, self.genes)
        elif len(genes) < _SUBSET_SHARE * len(self.matcher.known):
            notify_once(
                f"{path} has only {len(genes):,} genes, and the vocabulary {len(self.matcher.known):,}. If variable "
                "genes were selected, the ranks will mislead: give the counts of all genes, as in --layer raw."
            )
        self.genes |= genes
        self.size += cells
        self.report.other_features += columns - len(named)
        self.report.repeated_columns += len(named) - len(genes)

    def _filter_block(self, file: CountFile, block: Block, numbers: np.ndarray, report: TokenizingReport) -> Counts:
        """Drop the cells that fail the filter and the genes numbered -1, and count both in `report`."""
        start, stop, entries = block
        passed = passed_filter(file, self.filter_column, slice(start, stop))
        if not passed.all():
            entries = entries.compress(passed[entries["cell"] - start])
        totals = np.bincount(entries["cell"] - start, entries["count"], minlength=stop - start)
        known = sum_by_gene(entries, numbers)
        cells = known["cell"] - start
        report.filtered_cells += int(np.count_nonzero(~passed))
        report.empty_cells += int(np.count_nonzero(passed) - np.count_nonzero(np.bincount(cells)))
        report.counts += float(totals.sum())
        report.unknown_counts += float(totals.sum() - known["count"].sum())
        return Counts(file, known, totals[cells])


class CellAttributes:
    """The attribute columns of a tokenized dataset, each with one type across all files.

    Call `check` on every file before calling `read` on any.

    Args:
        wanted: The attributes to keep, or a mapping from each to the name of its column.
    """

    def __init__(self, wanted: Iterable[str] | Mapping[str, str], paths: Sequence[Path]) -> None:
        if isinstance(wanted, str):
            wanted = [wanted]
        if not isinstance(wanted, Mapping):
            wanted = {name: name for name in wanted}
        for name, column in wanted.items():
            if not column or [*_RESERVED_COLUMNS, *wanted.values()].count(column) > 1:
                raise InputError(f"attribute {name}: the name {column!r} is not free. Rename it: {name}=my_{name}.")
        self._sources = {column: name for name, column in wanted.items()}
        self._folder = os.path.commonpath([path.absolute().parent for path in paths])
        self.types: dict[str, pa.DataType] = {"cell_name": pa.string()}

    def check(self, file: CountFile) -> None:
        """Require the file to have every attribute, and widen the columns' types to fit its values."""
        for column, name in self._sources.items():
            with reading(file.path):
                found = self._find(file, name)(slice(0, 1)).type
            self.types[column] = common_type({found, self.types.get(column, found)})

    def read(self, file: CountFile, cells: np.ndarray) -> dict[str, pa.Array]:
        """Return the columns for `cells`, which are row numbers in ascending order and close together."""
        rows = slice(int(cells[0]), int(cells[-1]) + 1)
        columns = {"cell_name": file.cell_names} | {key: self._find(file, name) for key, name in self._sources.items()}
        with reading(file.path):
            return {key: read(rows).take(cells - cells[0]).cast(self.types[key]) for key, read in columns.items()}

    def _find(self, file: CountFile, name: str) -> Column:
        """Return the reader of an attribute. `source_file` is made from the path unless the file has its own."""
        if name == _SOURCE_FILE and name not in file.attributes:
            source = file.path.absolute().relative_to(self._folder).as_posix()
            return lambda rows: pa.repeat(source, rows.stop - rows.start)
        return _attribute(file, name, _SOURCE_FILE)


def common_type(types: set[pa.DataType]) -> pa.DataType:
    """Return a type that can hold an attribute which different files store in `types`."""
    if len(types) == 1:
        return next(iter(types))
    return pa.float64() if types == {pa.int64(), pa.float64()} else pa.string()


def passed_filter(file: CountFile, column: str | None, rows: slice) -> np.ndarray:
    """Return a boolean (rows,): which cells to keep. A file may lack `filter_pass`, but no other filter column."""
    if column is None or (column == FILTER_PASS and column not in file.attributes):
        return np.ones(rows.stop - rows.start, bool)
    with reading(file.path):
        values = _attribute(file, column)(rows).dictionary_encode(null_encoding="encode")
    keep_by_value = []
    for value in values.dictionary.to_pylist():
        keep = _FILTER_VALUES.get(str(value).strip().lower())
        if keep is None:
            raise InputError(
                f"{file.path}: {column} holds {value!r:.40}. Use 1 to keep a cell and 0 to drop, or pass --no_filter."
            )
        keep_by_value.append(keep)
    return np.array(keep_by_value, bool)[values.indices.to_numpy()]


def _attribute(file: CountFile, name: str, *others: str) -> Column:
    """Return the reader of one of a file's attributes. The error for a missing one also suggests `others`."""
    if name not in file.attributes:
        raise unknown_attribute(name, [*(key for key in file.attributes if key != "_index"), *others], file.path)
    return file.attributes[name]
