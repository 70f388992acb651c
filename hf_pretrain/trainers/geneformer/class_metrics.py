"""Accuracy and macro F1 as `evaluate` modules. They are defined here because `evaluate.load` would fetch code."""

import tempfile

import datasets
import evaluate
import numpy as np
from transformers import EvalPrediction

from hf_pretrain.data.rows import IGNORED_LABEL


class _ClassMetric(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features(dict.fromkeys(("predictions", "references"), datasets.Value("int64")))
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=features, format="numpy")


class Accuracy(_ClassMetric):
    """The share of predictions that are right."""

    def _compute(self, predictions: np.ndarray, references: np.ndarray) -> dict[str, float]:
        return {"accuracy": float(np.mean(predictions == references))}


class MacroF1(_ClassMetric):
    """The mean F1 of the classes that occur among the predictions or the references."""

    def _compute(self, predictions: np.ndarray, references: np.ndarray) -> dict[str, float]:
        mentions = np.bincount(np.concatenate([predictions, references]))
        hits = np.bincount(references[predictions == references], minlength=len(mentions))
        return {"macro_f1": float(np.mean(2 * hits[mentions > 0] / mentions[mentions > 0]))}


def accuracy_and_macro_f1(evaluation: EvalPrediction) -> dict[str, float]:
    """A `compute_metrics` for a classifier's logits."""
    labelled = evaluation.label_ids != IGNORED_LABEL
    if not labelled.any():
        return {}
    pairs = {"predictions": evaluation.predictions[labelled].argmax(-1), "references": evaluation.label_ids[labelled]}
    with tempfile.TemporaryDirectory() as folder:  # Even in memory, a metric makes folders in its cache.
        accuracy, macro_f1 = (metric(keep_in_memory=True, cache_dir=folder) for metric in (Accuracy, MacroF1))
        return accuracy.compute(**pairs) | macro_f1.compute(**pairs)
