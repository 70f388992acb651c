"""Measures how well embeddings tell labelled cells apart, and how well principal components of the same cells do."""

import math
import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from hf_pretrain.cells.components import fit_components
from hf_pretrain.cells.embeddings import CountsSource, DatasetSource
from hf_pretrain.data.cells.splits import fixed_sample, is_missing
from hf_pretrain.errors import InputError, counted

NEIGHBOURS, FOLDS, COMPONENTS = 15, 5, 50
MAX_SCORED_CELLS = 5000
_MIN_CELLS, _MIN_MEAN_CLASS_SIZE = 30, 5
BASELINES = {
    "pca": f"{COMPONENTS} principal components of the log counts",
    "token_pca": f"{COMPONENTS} principal components of which genes are among each cell's tokens",
}
"""What the embeddings are compared with, by the prefix of its scores. The second is for when there are no counts."""


def why_unscorable(labels: np.ndarray) -> str | None:
    """Return why accuracies on these cells' labels would mean nothing, or None."""
    classes = len(np.unique(labels))
    if len(labels) < max(_MIN_CELLS, _MIN_MEAN_CLASS_SIZE * classes) or classes < 2:
        return (
            f"{counted(len(labels), 'labelled cell is', 'labelled cells are')} in "
            f"{counted(classes, 'class', 'classes')}. Scoring needs {_MIN_CELLS} cells and 2 classes, "
            f"with an average of {_MIN_MEAN_CLASS_SIZE} cells in each"
        )
    return None


def label_accuracies(features: np.ndarray, labels: np.ndarray, held_out: np.ndarray | None = None) -> dict[str, float]:
    """Return the accuracy of a vote among the nearest neighbours, and that of a logistic regression, or probe.

    Args:
        features: (cells, dimensions).
        held_out: A boolean (cells,), true at the cells to predict from the others. By default every cell is predicted,
            in five folds that keep the classes' shares.
    """
    if not np.isfinite(features).all():
        return {"neighbour_accuracy": math.nan, "probe_accuracy": math.nan}
    by_neighbours, by_probe = [], []
    for tested in _folds(labels) if held_out is None else [held_out]:
        known = features[~tested], labels[~tested]
        neighbours = KNeighborsClassifier(min(NEIGHBOURS, len(known[0]))).fit(*known)
        probe = neighbours  # A regression needs two classes, and a fold may hold the only cell of the second.
        if len(np.unique(known[1])) > 1:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(*known)
        by_neighbours.extend(neighbours.predict(features[tested]) == labels[tested])
        by_probe.extend(probe.predict(features[tested]) == labels[tested])
    return {"neighbour_accuracy": float(np.mean(by_neighbours)), "probe_accuracy": float(np.mean(by_probe))}


def baseline_accuracies(
    name: str, matrix: sparse.csr_array, labels: np.ndarray, held_out: np.ndarray | None = None
) -> dict[str, float]:
    """Return the `label_accuracies` of one of the `BASELINES`, with its name as their prefix."""
    scores = label_accuracies(baseline_features(matrix), labels, held_out)
    return {f"{name}_{kind}": value for kind, value in scores.items()}


def baseline_features(matrix: sparse.csr_array) -> np.ndarray:
    """Return the cells' principal components, given their `log_count_matrix` or `token_matrix`."""
    if not (matrix.max(0) - matrix.min(0)).count_nonzero():  # ARPACK fails if all cells are the same.
        return np.zeros((matrix.shape[0], 1))
    return fit_components(matrix, COMPONENTS).transform(matrix)


def labels_to_score(attribute: pd.Series, required: bool) -> pd.Series | None:
    """Return an attribute as text, with NA for no class. If it is unfit to score on, raise or return None."""
    labels = attribute.astype("string").str.strip()
    labels = labels.mask(labels.fillna("").map(is_missing).astype(bool))
    is_measured = attribute.dtype.kind == "f" and (attribute.dropna() % 1 != 0).any()
    reason = "it holds measurements, not classes" if is_measured else why_unscorable(labels.dropna().to_numpy(str))
    if reason and required:
        raise InputError(f"--label {attribute.name}: {reason}.")
    return None if reason else labels


def score_cells(source: DatasetSource | CountsSource, embeddings: np.ndarray, labels: pd.Series) -> dict[str, Any]:
    """Return the accuracies of a source's embeddings and of its baseline, on a sample of the labelled cells."""
    rows = fixed_sample(np.flatnonzero(labels.notna()), MAX_SCORED_CELLS)
    classes = labels.iloc[rows].to_numpy(str)
    scores = {"label": labels.name, "cells": len(rows), **label_accuracies(embeddings[rows], classes)}
    return scores | baseline_accuracies(source.baseline, source.baseline_matrix(rows), classes)


def describe_scores(scores: dict[str, Any], baseline: str) -> str:
    """Lay out the result of `score_cells` as a small table."""
    lines = [
        f"Predicting {scores['label']} for {scores['cells']:,} cells, in {FOLDS} folds:",
        f"  {NEIGHBOURS} neighbours  linear probe",
    ]
    for prefix, features in ("", "the embeddings"), (f"{baseline}_", BASELINES[baseline]):
        neighbours, probe = scores[f"{prefix}neighbour_accuracy"], scores[f"{prefix}probe_accuracy"]
        lines.append(f"  {neighbours:13.1%}  {probe:12.1%}  {features}")
    return "\n".join(lines)


def _folds(labels: np.ndarray) -> list[np.ndarray]:
    """Deal out the cells class by class. Unlike scikit-learn's splitter, this takes a class of one cell."""
    order = np.random.default_rng(0).permutation(len(labels))
    folds = np.empty(len(labels), int)
    folds[order[labels[order].argsort(kind="stable")]] = np.arange(len(labels)) % FOLDS
    return [folds == fold for fold in range(FOLDS)]
