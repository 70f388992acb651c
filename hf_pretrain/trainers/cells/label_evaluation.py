"""Scores a model's embeddings of labelled cells during pretraining, beside principal components of the same cells."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from scipy import sparse
from torch import Tensor

from hf_pretrain.cells.components import token_matrix
from hf_pretrain.cells.label_scores import (
    BASELINES,
    MAX_SCORED_CELLS,
    baseline_accuracies,
    label_accuracies,
    why_unscorable,
)
from hf_pretrain.data.cells.checks import tokens_of
from hf_pretrain.data.cells.rows import pad_cells
from hf_pretrain.data.cells.splits import categories, fixed_sample
from hf_pretrain.data.cells.vocabulary import GeneVocabulary
from hf_pretrain.distributed.processes import ProcessGroup
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.trainers.cells.contrast import Embed

LogCounts = Callable[[Dataset, np.ndarray], Any]
"""Takes a dataset and ascending row numbers, and returns those cells' log counts as a sparse (rows, genes)."""


class LabelEvaluation:
    """Predicts held-out cells' labels from those of training cells, or from each other's if those have none.

    Args:
        label: The column with the classes.
        log_counts: Without it, the baseline is made from the tokens.
    """

    def __init__(
        self,
        label: str,
        held_out: Any,
        train: Any,
        vocabulary: GeneVocabulary,
        processes: ProcessGroup,
        log_counts: LogCounts | None,
    ) -> None:
        if not isinstance(held_out, Dataset):
            raise InputError(f"label needs a datasets.Dataset to evaluate on, not a {type(held_out).__name__}.")
        self._vocabulary, self._processes, self._log_counts = vocabulary, processes, log_counts
        self._baseline = "token_pca" if log_counts is None else "pca"
        self._parts: list[tuple[Dataset, np.ndarray]] = []
        """The scored rows of the held-out cells, and then those of the training cells."""
        self._labels = np.empty(0, str)
        self._add(held_out, label)
        if not (count := len(self._labels)):
            raise InputError(f"No evaluation cell has a value of {label}. Choose another label.")
        if train is not held_out and label in getattr(train, "column_names", ()):
            self._add(train, label)
        self._held_out = np.arange(len(self._labels)) < count if len(self._labels) > count else None
        if reason := why_unscorable(self._labels):
            raise InputError(f"label {label}: {reason}.")
        self._cells = [tokens_of(dataset[int(row)]) for dataset, rows in self._parts for row in rows]
        source = "each other" if self._held_out is None else f"{len(self._labels) - count:,} training cells"
        notify_once(
            f"Evaluation predicts the {label} of {count:,} cells from {source}. The figures named {self._baseline}_ "
            f"are those of {BASELINES[self._baseline]}."
        )

    def __call__(self, embed: Embed, batch_size: int) -> dict[str, float]:
        """Return the model's accuracies and the baseline's. Every process must call this."""
        processes = self._processes
        own = torch.stack([embed(*batch) for batch in self._own_batches(batch_size)])
        states = processes.gather(own)[:: processes.replica_size].flatten(0, 2)[: len(self._cells)].cpu().numpy()
        return processes.once(lambda: label_accuracies(states, self._labels, self._held_out) | self._baseline_scores)

    def _add(self, dataset: Dataset, label: str) -> None:
        codes, classes = categories(dataset, label)
        rows = fixed_sample(np.flatnonzero(codes >= 0), MAX_SCORED_CELLS)
        if len(rows):
            self._parts.append((dataset, rows))
            self._labels = np.concatenate([self._labels, np.array(classes)[codes[rows]]])

    def _own_batches(self, size: int) -> Iterator[tuple[dict[str, Tensor], Tensor]]:
        """Yield this replica's share of the cells. The last cell is repeated, so that all run equally many batches."""
        processes, vocabulary, last = self._processes, self._vocabulary, len(self._cells) - 1
        share = (last // (size * processes.replicas) + 1) * size
        for start in range(processes.replica * share, (processes.replica + 1) * share, size):
            inputs = pad_cells([self._cells[min(row, last)] for row in range(start, start + size)], vocabulary.pad_id)
            yield inputs, ~torch.isin(inputs["input_ids"], torch.tensor(vocabulary.special_ids))

    @cached_property
    def _baseline_scores(self) -> dict[str, float]:
        if self._log_counts is None:
            matrix = token_matrix(self._cells, len(self._vocabulary), self._vocabulary.special_ids)
        else:
            matrix = sparse.vstack([self._log_counts(*part) for part in self._parts], format="csr")
        return baseline_accuracies(self._baseline, matrix, self._labels, self._held_out)
