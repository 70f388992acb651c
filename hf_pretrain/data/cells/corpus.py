"""The cells of many files as one stream of checked counts, with all that is dropped on the way counted."""

import contextlib
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hf_pretrain.data.cells.attributes import CellAttributes, passed_filter
from hf_pretrain.data.cells.count_file import CountFile
from hf_pretrain.data.cells.gene_matching import GeneMatcher, check_overlap
from hf_pretrain.data.cells.inputs import open_counts
from hf_pretrain.data.cells.matrices import Block
from hf_pretrain.data.cells.progress import progress_bar
from hf_pretrain.data.cells.ranking import sum_by_gene
from hf_pretrain.data.cells.report import TokenizingReport
from hf_pretrain.errors import InputError, notify_once

_FILTER_ROWS_CHECKED = 1 << 16
_SUBSET_SHARE = 0.25


class Counts(NamedTuple):
    file: CountFile
    entries: np.ndarray
    """As from `sum_by_gene`, and never empty."""
    totals: np.ndarray
    """For each entry, its cell's count over all genes, known or not."""


@dataclass
class CellCorpus:
    paths: list[Path]
    layer: str | None
    filter_column: str | None
    fractional_counts: bool
    matcher: GeneMatcher
    scratch: Path
    size: int = 0

    def check(self, attributes: CellAttributes, report: TokenizingReport) -> set[str]:
        """Find the mistakes that show without reading the counts, and return the genes of all files."""
        every_gene: set[str] = set()
        with progress_bar("Checking", len(self.paths), "files") as progress:
            for path in self.paths:
                every_gene |= self._check_file(path, every_gene, attributes, report)
                progress.update()
        return every_gene

    def _check_file(
        self, path: Path, earlier: set[str], attributes: CellAttributes, report: TokenizingReport
    ) -> set[str]:
        with open_counts(path, self.layer, self.fractional_counts) as file:
            cells, columns = file.matrix.shape
            if not cells or not columns:
                raise InputError(f"{path}: has {cells:,} cells and {columns:,} genes. Leave it out.")
            named = list(filter(None, self.matcher.match(file)))
            attributes.check(file)
            passed_filter(file, self.filter_column, slice(0, min(cells, _FILTER_ROWS_CHECKED)))
        genes = set(named)
        if self.matcher.known is None:
            check_overlap(path, genes, earlier)
        elif len(genes) < _SUBSET_SHARE * len(self.matcher.known):
            notify_once(
                f"{path} has only {len(genes):,} genes, and the vocabulary {len(self.matcher.known):,}. If variable "
                "genes were selected, the ranks will mislead: give the counts of all genes, as in --layer raw."
            )
        self.size += cells
        report.other_features += columns - len(named)
        report.repeated_columns += len(named) - len(genes)
        return genes

    def read(
        self, activity: str | None, numbers: Mapping[str, int], report: TokenizingReport
    ) -> Generator[Counts, None, None]:
        """The counts of the genes in `numbers`, under those numbers, for the cells that passed the filter."""
        with progress_bar(activity, self.size, "cells") as progress:
            for path in self.paths:
                with (
                    open_counts(path, self.layer, self.fractional_counts) as file,
                    contextlib.closing(file.blocks(self.scratch, self.fractional_counts)) as blocks,
                ):
                    column_numbers = np.array([numbers.get(gene, -1) for gene in self.matcher.match(file)])
                    for block in blocks:
                        counts = self._counts(file, block, column_numbers, report)
                        if len(counts.entries):
                            yield counts
                        progress.update(block.stop - block.start)

    def _counts(self, file: CountFile, block: Block, numbers: np.ndarray, report: TokenizingReport) -> Counts:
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
