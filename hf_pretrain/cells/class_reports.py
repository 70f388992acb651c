"""Writes what a classifier made of the held-out cells or genes: predictions by name, confusion matrix, ROC curves."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hf_pretrain.cells import class_plots
from hf_pretrain.cells.class_scores import Predictions
from hf_pretrain.data.cells.tasks import Task
from hf_pretrain.errors import notify_once, reporting
from hf_pretrain.files.tables import write_csv
from hf_pretrain.files.writing import atomic_write

PREDICTIONS_NAME = "held_out_predictions.csv"
ALL_GENES_NAME = "all_genes_predictions.csv"
_SCORE_FORMATS = {"accuracy": "accuracy {:.1%}", "macro_f1": "macro F1 {:.3f}", "roc_auc": "ROC AUC {:.3f}"}


def scores_of(task: Task, predictions: Predictions) -> dict[str, float]:
    """Score the cells, or the occurrences of genes and, as `gene_accuracy` and so on, each gene's mean."""
    by_gene = predictions.by_item().scores() if task.unit == "gene" else {}
    return predictions.scores() | {f"gene_{name}": value for name, value in by_gene.items()}


def summary_of(task: Task, predictions: Predictions) -> str:
    """Return the scores as a line or two to print."""
    lines = []
    for unit, part in _by_unit(task, predictions).items():
        scores = ", ".join(_SCORE_FORMATS[name].format(value) for name, value in part.scores().items())
        lines.append(f"On {_title(unit, part)}: {scores}")
    return "\n".join(lines)


def write_report(folder: Path, task: Task, predictions: Predictions) -> None:
    """Write the tables and the pictures."""
    parts = _by_unit(task, predictions)
    each = next(iter(parts.values()))
    columns: dict[str, Any] = {"fold": each.folds} if each.folds.any() else {}
    if task.unit == "gene":
        columns["cells"] = np.unique(predictions.items, return_counts=True)[1]
    columns["label"] = np.array(task.classes, object)[each.labels]
    write_csv(_table(task, each.items, columns, each.probabilities), folder / PREDICTIONS_NAME)
    write_csv((_confusion_table(task, *part) for part in parts.items()), folder / "held_out_confusion.csv")

    panels = {_title(unit, part): part for unit, part in parts.items()}
    with reporting("Drawing the confusion matrix"), atomic_write(folder / "held_out_confusion.png") as draft:
        class_plots.draw_confusion(draft, panels, task.classes)
    if len(np.unique(each.labels)) < 2:
        notify_once(f"The held-out {task.unit}s of {folder} are all of one class, so they have no ROC curve.")
        return
    with reporting("Drawing the ROC curves"), atomic_write(folder / "held_out_roc.png") as draft:
        class_plots.draw_roc_curves(draft, panels, task.classes)


def write_all_genes(folder: Path, task: Task, means: pd.DataFrame) -> None:
    """Write the result of `GeneClassifierTrainer.predict_genes`, with the classes that were given."""
    known = {**task.split.train_genes, **task.split.held_out_genes}
    columns = {
        "cells": means["cells"].to_numpy(),
        "trained_on": means.index.isin(task.split.train_genes),
        "label": [task.classes[known[gene]] if gene in known else "" for gene in means.index],
    }
    tokens = means.index.map(task.vocabulary.token_ids).to_numpy()
    write_csv(_table(task, tokens, columns, means.drop(columns="cells").to_numpy()), folder / ALL_GENES_NAME)


def _by_unit(task: Task, predictions: Predictions) -> dict[str, Predictions]:
    """Return the ways to count predictions. Common genes dominate their occurrences, so genes also count once each."""
    each = {f"{task.unit}s": predictions.by_item()}
    return each | {"occurrences": predictions} if task.unit == "gene" else each


def _title(unit: str, predictions: Predictions) -> str:
    what = "occurrences of them" if unit == "occurrences" else f"held-out {unit}"
    folds = len(np.unique(predictions.folds))
    return f"{len(predictions.items):,} {what}" + (f" in {folds} folds" if folds > 1 and unit != "occurrences" else "")


def _table(task: Task, items: np.ndarray, columns: dict[str, Any], probabilities: np.ndarray) -> pd.DataFrame:
    predicted = np.array(task.classes, object)[probabilities.argmax(1)]
    by_class = pd.DataFrame(probabilities, columns=[f"probability_{name}" for name in task.classes])
    return task.describe(items).assign(**columns, predicted_label=predicted).join(by_class)


def _confusion_table(task: Task, unit: str, predictions: Predictions) -> pd.DataFrame:
    counts = pd.DataFrame(predictions.confusion(), columns=[f"predicted_{name}" for name in task.classes])
    return pd.DataFrame({"counted": unit, "label": task.classes}).join(counts)
