"""Rank-value encoding: a cell is its detected genes, by falling count / median, with ties by token id.

Geneformer also divides by the cell's total, which changes no order and so is left out.
"""

from typing import NamedTuple

import numpy as np

from hf_pretrain.data.cells.matrices import ENTRY
from hf_pretrain.data.cells.vocabulary import GeneVocabulary


class RankedCells(NamedTuple):
    cells: np.ndarray
    """The place in its file of each cell that has a token."""
    tokens: np.ndarray
    offsets: np.ndarray
    genes_cut: np.ndarray


def sum_by_gene(entries: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Renumber the genes, drop those numbered -1, add up repeats, and sort by cell and then gene."""
    genes = numbers[entries["gene"]]
    known = genes >= 0
    keys = entries["cell"][known].astype(np.uint64) << 32 | genes[known].astype(np.uint64)
    keys, places = np.unique(keys, return_inverse=True)
    summed = np.empty(len(keys), ENTRY)
    summed["cell"], summed["gene"] = keys >> 32, keys & 0xFFFFFFFF
    summed["count"] = np.bincount(places, entries["count"][known])
    return summed


class Ranker:
    def __init__(self, vocabulary: GeneVocabulary, max_length: int) -> None:
        medians = vocabulary.medians or {}
        self.token_ids = {gene: vocabulary.token_ids[gene] for gene in medians}
        self.dtype = np.dtype(np.int16 if len(vocabulary) <= 1 << 15 else np.int32)
        self._medians = np.full(len(vocabulary), np.nan)
        self._medians[list(self.token_ids.values())] = list(medians.values())
        self._first, self._last = (
            np.array([] if token is None else [token], self.dtype) for token in (vocabulary.cls_id, vocabulary.eos_id)
        )
        self._most_genes = max_length - len(self._first) - len(self._last)

    def rank(self, entries: np.ndarray) -> RankedCells:
        """`entries` are from `sum_by_gene`, numbered by token id, so a stable sort settles the ties."""
        cells, starts, sizes = np.unique(entries["cell"], return_index=True, return_counts=True)
        tokens = entries["gene"].astype(self.dtype)
        keys = -entries["count"] / self._medians[tokens]
        pieces = [tokens[:0]]
        for start, stop in zip(starts.tolist(), (starts + sizes).tolist(), strict=True):
            order = keys[start:stop].argsort(kind="stable")[: self._most_genes]
            pieces += [self._first, tokens[start:stop][order], self._last]
        kept = sizes.clip(max=self._most_genes)
        offsets = np.concatenate([[0], np.cumsum(kept + len(self._first) + len(self._last))])
        return RankedCells(cells, np.concatenate(pieces), offsets, sizes - kept)
