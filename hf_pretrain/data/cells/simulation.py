"""Made-up cells, so that a recipe runs without data. They teach a model nothing about biology."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from hf_pretrain.data.cells.matrices import ENTRY
from hf_pretrain.data.cells.ranking import Ranker
from hf_pretrain.data.cells.tokenized import write_dataset
from hf_pretrain.data.cells.vocabulary import CLS, EOS, MASK, PAD, GeneVocabulary

CELLS, GENES, TYPES = 2000, 600, 6
_MARKERS, _MARKER_GAIN = 40, 8
_USUAL_DEPTH, _DISPERSION = 250, 0.3


def write_simulated_cells(folder: Path, cls_and_eos: bool = False) -> None:
    """A tokenised dataset with the attribute `cell_type`, the same every time."""
    counts, types = _simulate_counts(np.random.default_rng(0))
    per_10k = np.where(counts > 0, counts / counts.sum(1, keepdims=True) * 10_000, np.nan)
    medians = {f"SIM{gene:04}": median for gene, median in enumerate(np.nanmedian(per_10k, axis=0).tolist())}
    specials = [PAD, MASK, CLS, EOS] if cls_and_eos else [PAD, MASK]
    vocabulary = GeneVocabulary.load({token: number for number, token in enumerate([*specials, *medians])}, medians)

    cells, genes = counts.nonzero()
    entries = np.empty(len(cells), ENTRY)
    entries["cell"], entries["gene"], entries["count"] = cells, genes + len(specials), counts[cells, genes]
    ranked = Ranker(vocabulary, len(vocabulary)).rank(entries)
    columns = {
        "input_ids": pa.ListArray.from_arrays(ranked.offsets.astype(np.int32), ranked.tokens),
        "length": np.diff(ranked.offsets),
        "cell_name": [f"simulated-{cell}" for cell in ranked.cells],
        "cell_type": [f"simulated type {number + 1}" for number in types[ranked.cells]],
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_dataset([pa.record_batch(columns)], folder)
    vocabulary.save(folder)


def _simulate_counts(generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Negative binomial counts at uneven depths. Each type raises its own marker genes."""
    rates = np.tile(generator.lognormal(size=GENES), (TYPES, 1))
    for own in rates:
        own[generator.choice(GENES, _MARKERS, replace=False)] *= _MARKER_GAIN
    types = generator.choice(TYPES, CELLS, p=generator.dirichlet([5] * TYPES))
    depths = _USUAL_DEPTH * generator.lognormal(sigma=0.2, size=(CELLS, 1))
    means = depths * (rates / rates.sum(1, keepdims=True))[types]
    return generator.poisson(generator.gamma(1 / _DISPERSION, means * _DISPERSION)), types
