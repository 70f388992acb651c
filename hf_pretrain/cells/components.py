"""Principal components of cells, from their counts or their tokens. They start a new model, and are its baseline."""

import contextlib
from collections.abc import Collection, Sequence

import numpy as np
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

from hf_pretrain.data.cells.corpus import CellCorpus
from hf_pretrain.data.cells.ranking import TARGET_SUM
from hf_pretrain.data.cells.report import TokenizingReport
from hf_pretrain.data.cells.vocabulary import GeneVocabulary


def token_matrix(cells: Sequence[np.ndarray], vocab_size: int, special_ids: Collection[int]) -> sparse.csr_array:
    """Return which genes each cell holds, as (cells, vocab_size) with rows of unit length. Ranks play no part."""
    genes = [np.setdiff1d(cell, list(special_ids)) for cell in cells]
    starts = np.cumsum([0, *map(len, genes)])
    return normalize(sparse.csr_array((np.ones(starts[-1]), np.concatenate(genes), starts), (len(cells), vocab_size)))


def log_count_matrix(corpus: CellCorpus, vocabulary: GeneVocabulary, rows: np.ndarray) -> sparse.csr_array:
    """Read log(1 + counts per 10,000) of the vocabulary's genes, as (rows, tokens).

    Args:
        rows: Ascending row numbers among the cells that tokenizing keeps.
    """
    numbers = {gene: vocabulary.token_ids[gene] for gene in vocabulary.medians or ()}
    parts, start = [], 0
    with contextlib.closing(corpus.read("Reading counts", numbers, TokenizingReport(len(corpus.paths)))) as blocks:
        for _, entries, totals in blocks:
            cells, places = np.unique(entries["cell"], return_inverse=True)
            values = np.log1p(entries["count"] / totals * TARGET_SUM)
            block = sparse.csr_array((values, (places, entries["gene"])), (len(cells), len(vocabulary)))
            parts.append(block[rows[(start <= rows) & (rows < start + len(cells))] - start])
            start += len(cells)
    return sparse.vstack(parts, format="csr")


def fit_components(matrix: sparse.csr_array, count: int) -> PCA:
    """Find up to `count` principal components, without making the matrix dense. Equal matrices give equal ones."""
    return PCA(min(count, min(matrix.shape) - 1), svd_solver="arpack", random_state=0).fit(matrix)
