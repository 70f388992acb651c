"""What a perturbation does to a cell's ranked tokens. No model is involved.

All copies of a cell move the same number of genes, so they have one length and are built by indexing.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

Perturbation = Literal["delete", "overexpress"]
_NEAREST_RANKS = 10  # A control is drawn from this many genes around the one that it stands for.


class Copies(NamedTuple):
    """Perturbed copies of a cell. Each field is (copies, length)."""

    input_ids: np.ndarray
    places: np.ndarray
    """Each token's position in the original, where `compared` is true."""
    compared: np.ndarray
    """True at the genes that are in both versions and were not perturbed."""


@dataclass(frozen=True)
class Edits:
    """Several perturbations of one cell, each of which moves the same number of genes.

    Args:
        tokens: The cell, followed by the genes that are to be inserted.
        length: The number of the cell's own tokens.
        is_gene: For each of `tokens`, false if it is special.
        moved: (copies, genes): the positions in `tokens` of the genes that each copy deletes or puts first.
    """

    perturbation: Perturbation
    tokens: np.ndarray
    length: int
    is_gene: np.ndarray
    moved: np.ndarray

    def __len__(self) -> int:
        return len(self.moved)

    @property
    def original(self) -> np.ndarray:
        """The cell as it is compared: (1, length)."""
        return self.tokens[None, : self.length]

    @property
    def spares_a_gene(self) -> bool:
        """Whether each copy has a gene that is not perturbed."""
        return bool(self.is_gene[: self.length].sum() > (self.moved[:1] < self.length).sum())

    def copies(self, rows: slice) -> Copies:
        moved = self.moved[rows]
        stays = np.tile(np.arange(len(self.tokens)) < self.length, (len(moved), 1))
        np.put_along_axis(stays, moved, False, axis=1)
        places = stays.nonzero()[1].reshape(len(moved), -1)
        compared = self.is_gene[places]
        if self.perturbation == "overexpress":
            front = int(self.is_gene.argmax())
            places = np.hstack([places[:, :front], moved, places[:, front:]])
            compared = np.hstack([compared[:, :front], np.zeros(moved.shape, bool), compared[:, front:]])
        return Copies(self.tokens[places], places * compared, compared)


@dataclass(frozen=True)
class Editor:
    """Plans one kind of perturbation for any cell. A plan is None for a cell that it does not apply to.

    Args:
        is_gene: For each token of the vocabulary, false if it is special.
        max_length: The model's positions.
    """

    perturbation: Perturbation
    is_gene: np.ndarray
    max_length: int
    has_cls: bool = False

    def screen(self, cell: np.ndarray, candidates: np.ndarray, anchor: int | None) -> Edits | None:
        """Plan a copy for each gene of the cell at which the boolean `candidates` is true, with any `anchor` token."""
        is_gene = self.is_gene[cell]
        chosen = candidates[cell]
        if anchor is None:
            if self.perturbation == "overexpress":
                chosen[is_gene.argmax()] = False  # It is first already.
            moved = np.flatnonzero(chosen)[:, None]
        elif anchor in cell:
            others = np.flatnonzero(chosen & (cell != anchor))
            moved = np.column_stack([np.full_like(others, (cell == anchor).argmax()), others])
        else:
            return None
        return self._unless_empty(Edits(self.perturbation, cell, len(cell), is_gene, moved))

    def joint(self, cell: np.ndarray, genes: np.ndarray) -> Edits | None:
        """Plan one copy, in which all of `genes` are perturbed."""
        is_absent = ~np.isin(genes, cell)
        absent = genes[is_absent]
        if len(absent) and self.perturbation == "delete":
            return None
        # Genes that the new ones push off the end leave the original too, so that their loss is not scored.
        if (overflow := len(cell) + len(absent) - self.max_length) > 0:
            others = np.flatnonzero(self.is_gene[cell] & ~np.isin(cell, genes))
            if overflow >= len(others):
                return None
            cell = np.delete(cell, others[-overflow:])
        tokens = np.concatenate([cell, absent])
        moved = (tokens == genes[:, None]).argmax(1)[None]
        return self._unless_empty(Edits(self.perturbation, tokens, len(cell), self.is_gene[tokens], moved))

    def with_control(self, edits: Edits, frequencies: np.ndarray, random: np.random.Generator) -> Edits:
        """Add a copy to a joint plan that perturbs as many random genes, if the cell has enough others.

        A gene of the cell is matched by one of nearby rank. One that it lacks is matched by another that it lacks, in
        proportion to `frequencies`, which has a weight for each token of the vocabulary.
        """
        listed = edits.moved[0]
        is_new, control = listed >= edits.length, listed.copy()
        free = np.setdiff1d(np.flatnonzero(edits.is_gene), listed)
        weights = frequencies.astype(float)
        weights[edits.tokens] = 0
        if len(free) < np.count_nonzero(~is_new) or np.count_nonzero(weights) < is_new.sum():
            return edits
        for at in random.permutation(np.flatnonzero(~is_new)):
            control[at] = random.choice(free[np.argsort(abs(free - listed[at]), kind="stable")[:_NEAREST_RANKS]])
            free = free[free != control[at]]
        tokens = edits.tokens
        if is_new.any():
            drawn = random.choice(len(weights), is_new.sum(), replace=False, p=weights / weights.sum())
            control[is_new], tokens = len(tokens) + np.arange(len(drawn)), np.concatenate([tokens, drawn])
        return Edits(self.perturbation, tokens, edits.length, self.is_gene[tokens], np.stack([listed, control]))

    def _unless_empty(self, edits: Edits) -> Edits | None:
        """Return None for a plan without copies, or one that leaves nothing of the cell to embed."""
        empties = self.perturbation == "delete" and not edits.spares_a_gene and not self.has_cls
        return None if empties or not len(edits) else edits
