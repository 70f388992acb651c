"""What a classifier is to learn: the classes, the cells to train on and to score on, and names for what is scored."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd
from datasets import Dataset

from hf_pretrain.data.cells.checks import table_rows
from hf_pretrain.data.cells.splits import fold_cells, label_cells
from hf_pretrain.data.cells.tokenized import TokenizedCells, attribute_of, subset
from hf_pretrain.data.cells.vocabulary import GeneVocabulary


@dataclass(frozen=True)
class Split:
    """The data of one training."""

    train: Dataset
    held_out: Dataset | None = None
    items: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """(predictions,): what each prediction on `held_out` is for, in order: a cell's row, or a gene's token id."""
    train_genes: Mapping[str, int] = field(default_factory=dict)
    held_out_genes: Mapping[str, int] = field(default_factory=dict)
    """For a gene classifier, these two give the class number of each gene."""

    @property
    def digest(self) -> str:
        """A short hash of what is held out, and of the genes' classes."""
        genes = repr([sorted(self.train_genes.items()), sorted(self.held_out_genes.items())])
        return hashlib.sha256(np.unique(self.items).astype("<i8").tobytes() + genes.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Task:
    """A classification of cells or of genes."""

    unit: Literal["cell", "gene"]
    classes: list[str]
    vocabulary: GeneVocabulary
    split: Split
    """For the model that is saved. If there are folds, it holds nothing out."""
    folds: list[Split]
    describe: Callable[[np.ndarray], pd.DataFrame]
    """Returns the columns that name these items."""
    fingerprints: Mapping[str, Any]
    """What must stay the same for a run to go on."""
    cells_for_all_genes: Dataset | None = None
    """For a gene classifier, the cells in which the saved model classifies every gene."""


def cell_task(
    cells: TokenizedCells,
    others: TokenizedCells | None,
    share: float,
    label: str,
    group: str | None = None,
    num_folds: int = 0,
    named: Dataset | None = None,
) -> Task:
    """Split the cells as `label_cells` does, or into `num_folds` folds.

    Args:
        named: The cells that are scored, with more attributes to name them by.
    """
    if num_folds:
        dataset, classes, fold_of = fold_cells(cells, label, group, num_folds)
        split = Split(subset(dataset, fold_of >= 0))
        masks = (fold_of == fold for fold in range(num_folds))
        folds = [_split(subset(dataset, (fold_of >= 0) & ~held), subset(dataset, held)) for held in masks]
    else:
        train, held_out, classes = label_cells(cells, others, share, label, group)
        split, folds = _split(train, held_out), []
    source = named or (others or cells).dataset
    attributes = {"cell_name": "cell_name", "source_file": "source_file", "group": group}

    def describe(rows: np.ndarray) -> pd.DataFrame:
        found = {column: name for column, name in attributes.items() if name and name in source.column_names}
        values = {column: attribute_of(source, name).take(rows).to_pylist() for column, name in found.items()}
        return pd.DataFrame({"cell": rows}).join(pd.DataFrame(values, dtype=object))

    fingerprints = {"data": cells.digest, "cells": len(split.train), "vocabulary": cells.vocabulary.digest}
    return Task("cell", classes, cells.vocabulary, split, folds, describe, fingerprints)


def _split(train: Dataset, held_out: Dataset) -> Split:
    return Split(train, held_out, np.asarray(table_rows(held_out), np.int64))
