"""Geneformer's rank-value encoding, and the gene medians that it needs.

A cell becomes the list of its detected genes, in descending order of count / median. Ties go to the lower token id.
Geneformer also divides by the cell's total count, which changes no order and so is left out.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hf_pretrain.data.cells.count_file import ENTRY
from hf_pretrain.data.cells.vocabulary import GeneVocabulary

TARGET_SUM = 10_000
"""Medians are taken over counts that are scaled to this total in each cell."""
EXACT_VALUES = 1 << 22
_BINS_PER_DOUBLING = 32
_LOWEST_POWER, _HIGHEST_POWER = -10, 14  # Counts per 10,000, from about 0.001 to over 10,000.
_BINS = (_HIGHEST_POWER - _LOWEST_POWER) * _BINS_PER_DOUBLING


class RankedCells(NamedTuple):
    """A block of tokenized cells, laid out like an Arrow list array."""

    cells: np.ndarray
    """(cells,): the row in its file of each cell that has a token."""
    tokens: np.ndarray
    """(tokens,): the token ids of all those cells, concatenated."""
    offsets: np.ndarray
    """(cells + 1,): where each cell starts in `tokens`, and where the last one ends."""
    genes_cut: np.ndarray
    """(cells,): how many genes each cell lost to the maximum length."""

    def columns(self) -> dict[str, Any]:
        """Return the `input_ids` and `length` columns of a tokenized dataset."""
        input_ids = pa.ListArray.from_arrays(self.offsets.astype(np.int32), self.tokens)
        return {"input_ids": input_ids, "length": np.diff(self.offsets)}


def sum_by_gene(entries: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Renumber the genes of `entries`, add up repeated ones, and sort by cell and then by gene.

    `numbers` is (columns of the file,): each column's new number, or -1 to drop it.
    """
    genes = numbers[entries["gene"]]
    known = genes >= 0
    # One 64-bit key for each (cell, gene), so that a single sort groups and orders them.
    keys = entries["cell"][known].astype(np.uint64) << 32 | genes[known].astype(np.uint64)
    keys, places = np.unique(keys, return_inverse=True)
    summed = np.empty(len(keys), ENTRY)
    summed["cell"], summed["gene"] = keys >> 32, keys & 0xFFFFFFFF
    summed["count"] = np.bincount(places, entries["count"][known])
    return summed


class Ranker:
    """Turns counts into token ids, at most `max_length` for each cell, including any `<cls>` and `<eos>`."""

    def __init__(self, vocabulary: GeneVocabulary, max_length: int) -> None:
        medians = vocabulary.medians or {}
        self.token_ids = {gene: vocabulary.token_ids[gene] for gene in medians}
        self.dtype = np.dtype(np.int16 if len(vocabulary) <= 1 << 15 else np.int32)
        self._medians = np.full(len(vocabulary), np.nan)
        self._medians[list(self.token_ids.values())] = list(medians.values())
        ends = np.array([] if vocabulary.cls_id is None else [vocabulary.cls_id, vocabulary.eos_id], self.dtype)
        self._first, self._last = ends[:1], ends[1:]  # Both are empty for V1.
        self.max_length, self._max_genes = max_length, max_length - len(ends)

    def rank(self, entries: np.ndarray) -> RankedCells:
        """Tokenize the cells in `entries`, which come from `sum_by_gene` with genes numbered by token id.

        They arrive sorted by token id, so a stable sort breaks the ties.
        """
        cells, starts, sizes = np.unique(entries["cell"], return_index=True, return_counts=True)
        tokens = entries["gene"].astype(self.dtype)
        keys = -entries["count"] / self._medians[tokens]
        pieces = [tokens[:0]]
        for start, stop in zip(starts.tolist(), (starts + sizes).tolist(), strict=True):
            order = keys[start:stop].argsort(kind="stable")[: self._max_genes]
            pieces += [self._first, tokens[start:stop][order], self._last]
        kept = sizes.clip(max=self._max_genes)
        offsets = np.concatenate([[0], np.cumsum(kept + len(self._first) + len(self._last))])
        return RankedCells(cells, np.concatenate(pieces), offsets, sizes - kept)


class GeneMedians:
    """Estimates each gene's median value, in memory that does not grow with the number of cells.

    The first four million values are kept, and give exact medians. Past that, each gene gets a 3 KiB histogram with 32
    bins for each doubling. This puts its median within 2.2% of the exact one, whatever the order of the cells.
    """

    def __init__(self, genes: int) -> None:
        self._genes = genes
        self._kept: list[tuple[np.ndarray, np.ndarray]] = []
        self._seen = 0
        self._histograms: np.ndarray | None = None

    def add(self, genes: np.ndarray, values: np.ndarray) -> None:
        """Record positive `values`. `genes` has the same shape, and holds the number of each value's gene."""
        self._kept.append((genes.astype(np.int32), values))
        self._seen += len(values)
        if self._seen <= EXACT_VALUES:
            return
        if self._histograms is None:
            self._histograms = np.zeros((self._genes, _BINS), np.uint32)
        while self._kept:
            genes, values = self._kept.pop()
            bins = ((np.log2(values) - _LOWEST_POWER) * _BINS_PER_DOUBLING).clip(0, _BINS - 1).astype(np.int64)
            np.add.at(self._histograms.reshape(-1), genes.astype(np.int64) * _BINS + bins, np.uint32(1))

    def result(self) -> np.ndarray:
        """Return the medians as (genes,), with NaN for a gene that has no value."""
        if self._histograms is not None:
            return np.array([_histogram_median(histogram) for histogram in self._histograms])
        medians = np.full(self._genes, np.nan)
        if self._seen:
            genes, values = map(np.concatenate, zip(*self._kept, strict=True))
            values = values[np.lexsort((values, genes))]
            sizes = np.bincount(genes, minlength=self._genes)
            detected = sizes > 0
            starts, sizes = (sizes.cumsum() - sizes)[detected], sizes[detected]
            medians[detected] = (values[starts + (sizes - 1) // 2] + values[starts + sizes // 2]) / 2
        return medians


def _histogram_median(histogram: np.ndarray) -> float:
    """Return a histogram's median. It interpolates inside a bin, so that few genes share a median."""
    ends = histogram.cumsum(dtype=np.int64)
    size = ends[-1]
    if not size:
        return np.nan
    middle = np.array([(size - 1) // 2, size // 2]) + 0.5
    bins = np.searchsorted(ends, middle)
    places = bins + 1 - (ends[bins] - middle) / histogram[bins]
    return np.exp2(places / _BINS_PER_DOUBLING + _LOWEST_POWER).mean()
