"""Splits the genes of each class for a gene classifier.

Genes are split, and not cells: a model that had seen a gene's class in one cell would recall it in every other. A
held-out gene stays in the training cells, without a label.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from datasets import Dataset

from hf_pretrain.data.cells.checks import check_ids
from hf_pretrain.data.cells.gene_names import GeneNames
from hf_pretrain.data.cells.report import first_few
from hf_pretrain.data.cells.splits import assign_folds, fixed_sample, hold_out_by_class, sorted_classes
from hf_pretrain.data.cells.tasks import Split, Task
from hf_pretrain.data.cells.tokenized import TokenizedCells, subset
from hf_pretrain.errors import InputError, counted, notify_once

_CELLS_AT_ONCE = 2048


class _Occurrences(NamedTuple):
    """Where some genes are in a dataset: the row and the token id of each occurrence, in the dataset's order."""

    dataset: Dataset
    rows: np.ndarray
    tokens: np.ndarray

    def of(self, genes: np.ndarray) -> tuple[Dataset, np.ndarray]:
        """Return the cells that hold any of these token ids, and the ids as they occur in them."""
        wanted = np.isin(self.tokens, genes)
        holds_one = np.bincount(self.rows[wanted], minlength=len(self.dataset)) > 0
        return subset(self.dataset, holds_one), self.tokens[wanted]


def gene_task(
    cells: TokenizedCells,
    others: TokenizedCells | None,
    gene_classes: Mapping[str, Iterable[str]],
    names: GeneNames,
    *,
    share: float,
    num_folds: int,
    max_cells: int,
) -> Task:
    """Hold out `share` of each class's genes, or split them into `num_folds` folds.

    Args:
        others: The cells to score the held-out genes in, if not `cells`.
        gene_classes: The genes of each class, by their names in the vocabulary.
        max_cells: A larger dataset is sampled down to this many cells, which are the same for every seed.
    """
    vocabulary, classes = cells.vocabulary, sorted_classes(gene_classes)
    genes, labels = np.array(list(vocabulary.token_ids), object), np.full(len(vocabulary), -1)
    for number, name in enumerate(classes):
        labels[[vocabulary.token_ids[gene] for gene in gene_classes[name]]] = number
    training = _find(_sample(cells.dataset, max_cells, "--data"), labels >= 0)
    scoring = _find(_sample(others.dataset, max_cells, "--eval_data"), labels >= 0) if others else training

    tokens = np.intersect1d(training.tokens, scoring.tokens)
    if absent := [names.symbol(gene) or gene for gene in genes[np.setdiff1d(np.flatnonzero(labels >= 0), tokens)]]:
        notify_once(
            f"{counted(len(absent), 'listed gene is', 'listed genes are')} in no cell"
            f"{' of --data or of --eval_data' if others else ''}, within --max_length, and left out: "
            f"{first_few(absent)}."
        )
    sizes = np.bincount(labels[tokens], minlength=len(classes))
    _check_sizes(classes, sizes, num_folds)

    def split_off(held: np.ndarray) -> Split:
        trained_on, held_out = ({genes[each]: int(labels[each]) for each in tokens[part]} for part in (~held, held))
        train, _ = training.of(tokens[~held])
        if left_out := len(training.dataset) - len(train):
            notify_once(f"{left_out:,} of {len(training.dataset):,} cells hold no gene to train on, and are left out.")
        if not held.any():
            return Split(train, train_genes=trained_on)
        return Split(train, *scoring.of(tokens[held]), trained_on, held_out)

    if num_folds:
        fold_of = assign_folds(labels[tokens], num_folds)
        split, folds = split_off(fold_of < 0), [split_off(fold_of == fold) for fold in range(num_folds)]
    else:
        if not share:
            raise InputError("--held_out 0 leaves no gene to score on. Raise it, or give --folds to use every gene.")
        split, folds = split_off(hold_out_by_class(labels[tokens], share, at_least=1)), []
    held_out = f"in {num_folds} folds" if num_folds else f"of which {len(split.held_out_genes):,} are held out"
    listed = first_few([f"{name} ({size:,})" for name, size in zip(classes, sizes, strict=True)], 10)
    notify_once(f"{len(tokens):,} genes, {held_out}, of {len(classes):,} classes: {listed}.")

    def describe(token_ids: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame({"gene": genes[token_ids], "symbol": [*map(names.symbol, genes[token_ids])]})

    fingerprints = {"data": cells.digest, "genes": split.digest, "vocabulary": vocabulary.digest}
    return Task("gene", classes, vocabulary, split, folds, describe, fingerprints, scoring.dataset)


def _sample(dataset: Dataset, size: int, option: str) -> Dataset:
    if len(dataset) <= size:
        return dataset
    notify_once(f"{size:,} of the {len(dataset):,} cells of {option} are used. --max_cells sets how many.")
    chosen = np.zeros(len(dataset), bool)
    chosen[fixed_sample(np.arange(len(dataset)), size)] = True
    return subset(dataset, chosen)


def _find(dataset: Dataset, is_wanted: np.ndarray) -> _Occurrences:
    """Find the genes for which the boolean (vocabulary size,) `is_wanted` is true."""
    dataset, rows, tokens = dataset.select_columns("input_ids"), [], []
    for number, table in enumerate(dataset.with_format("arrow").iter(_CELLS_AT_ONCE)):
        cells = table["input_ids"].combine_chunks()
        ids = cells.flatten().to_numpy(zero_copy_only=False)
        check_ids(ids, len(is_wanted), "the cells")
        rows.append(pc.list_parent_indices(cells).to_numpy()[is_wanted[ids]] + number * _CELLS_AT_ONCE)
        tokens.append(ids[is_wanted[ids]])
    return _Occurrences(dataset, np.concatenate(rows), np.concatenate(tokens))


def _check_sizes(classes: list[str], sizes: np.ndarray, num_folds: int) -> None:
    """Require genes of each class on both sides of every split."""
    needed, smallest = num_folds or 2, sizes.argmin()
    if sizes[smallest] < needed:
        cure = "or lower --folds" if num_folds and sizes[smallest] > 1 else "or leave the class out"
        raise InputError(
            f"--gene_classes: the cells hold {counted(sizes[smallest], 'gene')} of the class {classes[smallest]}, and "
            f"{needed} are needed. List more of its genes, raise --max_length, {cure}."
        )
