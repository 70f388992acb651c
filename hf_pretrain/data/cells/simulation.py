"""Simulates a small dataset of cells, so that a recipe can run without data.

The cells have types that a model can learn to tell apart, but they teach it nothing about biology.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa

from hf_pretrain.data.cells.matrices import as_entries
from hf_pretrain.data.cells.ranking import TARGET_SUM, Ranker
from hf_pretrain.data.cells.tokenized import write_dataset
from hf_pretrain.data.cells.vocabulary import GeneVocabulary, number_tokens

CELLS, GENES, TYPES = 2000, 600, 6
_MARKERS, _MARKER_GAIN = 40, 8  # Marker genes of each type, and the factor by which it raises their expression.
_MEDIAN_DEPTH, _DISPERSION = 250, 0.3  # Total count of a typical cell, and the negative binomial's dispersion.


def write_simulated_cells(folder: Path, cls_and_eos: bool = False) -> None:
    """Write a tokenized dataset with the attribute `cell_type`, and its vocabulary. Both are always the same.

    Args:
        cls_and_eos: Whether to put V2's `<cls>` and `<eos>` around each cell.
    """
    counts, types = _simulate_counts(np.random.default_rng(0))
    per_10k = np.where(counts > 0, counts / counts.sum(1, keepdims=True) * TARGET_SUM, np.nan)
    medians = {f"SIM{gene:04}": median for gene, median in enumerate(np.nanmedian(per_10k, axis=0).tolist())}
    vocabulary = GeneVocabulary.load(number_tokens(medians, cls_and_eos), medians)

    cells, genes = counts.nonzero()
    token_ids = genes + len(vocabulary.special_ids)  # The special tokens come first.
    entries = as_entries(cells, token_ids, counts[cells, genes], (CELLS, len(vocabulary)))
    ranked = Ranker(vocabulary, len(vocabulary)).rank(entries)
    columns = ranked.columns() | {
        "cell_name": [f"simulated-{cell}" for cell in ranked.cells],
        "cell_type": [f"simulated type {number + 1}" for number in types[ranked.cells]],
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_dataset([pa.record_batch(columns)], folder)
    vocabulary.save(folder)


def _simulate_counts(generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw negative binomial counts, with a different sequencing depth for each cell.

    Returns:
        The counts as (cells, genes), and each cell's type as (cells,).
    """
    rates = np.tile(generator.lognormal(size=GENES), (TYPES, 1))
    for type_rates in rates:
        type_rates[generator.choice(GENES, _MARKERS, replace=False)] *= _MARKER_GAIN
    types = generator.choice(TYPES, CELLS, p=generator.dirichlet([5] * TYPES))
    depths = _MEDIAN_DEPTH * generator.lognormal(sigma=0.2, size=(CELLS, 1))
    means = depths * (rates / rates.sum(1, keepdims=True))[types]
    # A Poisson distribution with a gamma-distributed rate is a negative binomial.
    return generator.poisson(generator.gamma(1 / _DISPERSION, means * _DISPERSION)), types
