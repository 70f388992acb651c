"""BERT's masking, for cells."""

from collections.abc import Collection, Sequence

import numpy as np

from hf_pretrain.data.rows import IGNORED_LABEL
from hf_pretrain.errors import InputError

_HIDDEN_SHARE, _REPLACED_SHARE = 0.8, 0.1


class Masking:
    """Chooses each gene with `probability`. Of those, 80% become the mask token, 10% any gene, and 10% stay.

    A special token is never chosen, and never put in a gene's place.
    """

    def __init__(self, vocab_size: int, mask_id: int, special_ids: Collection[int], probability: float) -> None:
        if not 0 < probability <= 1:
            raise InputError(f"mlm_probability is {probability}. Give a share above 0 and up to 1, such as 0.15.")
        self.mask_id, self.special_ids, self.probability = mask_id, list(special_ids), probability
        self.gene_ids = np.setdiff1d(np.arange(vocab_size), self.special_ids)

    def __call__(self, cell: np.ndarray, seed: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """One cell's inputs and labels, which depend on nothing but the cell and `seed`."""
        generator = np.random.default_rng(seed)
        draws = generator.random(len(cell)) / self.probability
        chosen = (draws < 1) & ~np.isin(cell, self.special_ids)
        hidden = chosen & (draws < _HIDDEN_SHARE)
        replaced = chosen & ~hidden & (draws < _HIDDEN_SHARE + _REPLACED_SHARE)
        inputs = np.where(hidden, self.mask_id, cell)
        inputs[replaced] = generator.choice(self.gene_ids, replaced.sum())
        return inputs, np.where(chosen, cell, IGNORED_LABEL)
