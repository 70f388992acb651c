"""Scores a classifier's predictions for held-out cells or genes, and stores them so that folds can be pooled."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from scipy.special import softmax
from sklearn import metrics
from transformers import EvalPrediction

from hf_pretrain.data.rows import IGNORED_LABEL
from hf_pretrain.errors import InputError
from hf_pretrain.files.writing import atomic_write

_FORMAT = {b"format_version": b"1"}


class Predictions(NamedTuple):
    """A row for each cell, or for each occurrence of a gene."""

    items: np.ndarray
    """(rows,): the cell's row in its dataset, or the gene's token id."""
    labels: np.ndarray
    """(rows,): the true class numbers."""
    probabilities: np.ndarray
    """(rows, classes)."""
    folds: np.ndarray
    """(rows,): the fold that held the item out, from 1, or 0 without cross-validation."""

    @classmethod
    def of(cls, evaluation: EvalPrediction, items: np.ndarray, fold: int = 0) -> Self:
        """Take the rows that have a label from a trainer's evaluation."""
        labels, logits = np.asarray(evaluation.label_ids), np.asarray(evaluation.predictions)
        is_scored = labels != IGNORED_LABEL
        if is_scored.sum() != len(items):
            raise RuntimeError(f"The evaluation has {is_scored.sum():,} predictions for {len(items):,} items.")
        probabilities = softmax(logits[is_scored].astype(np.float64), axis=1)
        return cls(items, labels[is_scored], probabilities, np.full(len(items), fold))

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def where(self, rows: np.ndarray) -> Self:
        return type(self)(*(column[rows] for column in self))

    def by_item(self) -> Self:
        """Return one row for each item, in their order, with its mean probabilities."""
        _, first, inverse, counts = np.unique(self.items, return_index=True, return_inverse=True, return_counts=True)
        sums = np.column_stack([np.bincount(inverse, column) for column in self.probabilities.T])
        return self.where(first)._replace(probabilities=sums / counts[:, None])

    @property
    def predicted(self) -> np.ndarray:
        return self.probabilities.argmax(1)

    def confusion(self) -> np.ndarray:
        """Return counts as (true class, predicted class)."""
        return metrics.confusion_matrix(self.labels, self.predicted, labels=np.arange(self.probabilities.shape[1]))

    def roc_curves(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """Return the false and true positive rates of each class against the rest, for the classes that have both."""
        present = np.unique(self.labels).tolist()
        if len(present) < 2 or not np.isfinite(self.probabilities).all():
            return {}
        return {each: metrics.roc_curve(self.labels == each, self.probabilities[:, each])[:2] for each in present}

    def scores(self) -> dict[str, float]:
        """Return accuracy, macro F1 and, if two classes occur, the mean area under their ROC curves."""
        scores = {
            "accuracy": float(metrics.accuracy_score(self.labels, self.predicted)),
            "macro_f1": float(metrics.f1_score(self.labels, self.predicted, average="macro")),
        }
        areas = [metrics.auc(*curve) for curve in self.roc_curves().values()]
        return scores | {"roc_auc": float(np.mean(areas))} if areas else scores

    def save(self, path: Path) -> None:
        probabilities = pa.FixedSizeListArray.from_arrays(self.probabilities.ravel(), self.probabilities.shape[1])
        table = pa.table(self._asdict() | {"probabilities": probabilities}, metadata=_FORMAT)
        with atomic_write(path) as draft, draft.open("wb") as file, pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            table = pa.ipc.open_file(path.read_bytes()).read_all()
        except (OSError, pa.ArrowException):
            raise InputError(f"{path}: is missing or damaged. Delete {path.parent} to train that fold again.") from None
        if table.schema.metadata != _FORMAT:
            raise InputError(f"{path}: is from a newer hf_pretrain. Upgrade.")
        columns = {name: table[name].to_numpy() for name in cls._fields if name != "probabilities"}
        values = table["probabilities"].combine_chunks().flatten().to_numpy()
        return cls(**columns, probabilities=values.reshape(len(table), -1))
