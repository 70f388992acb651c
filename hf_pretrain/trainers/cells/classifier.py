"""Fine-tunes a BERT to predict one class for each cell."""

import math
import tempfile
from typing import Any

import datasets
import evaluate
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from transformers import EvalPrediction
from transformers.trainer_utils import PredictionOutput

from hf_pretrain.data.cells.rows import ClassCollator
from hf_pretrain.data.rows import IGNORED_LABEL
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.fastpaths.patching import swapped
from hf_pretrain.fastpaths.unpadded_bert import calling_unpadded, model_fallback_reason
from hf_pretrain.ops.devices import host_copy
from hf_pretrain.trainers.cells.base import CellTrainer


class CellClassifierTrainer(CellTrainer):
    """Trains a `BertForSequenceClassification` on cells with `input_ids` and a class number in `labels`.

    It takes Trainer's arguments, and `GeneformerTrainer`'s keywords, of which it ignores those for masking. Without a
    `compute_metrics`, evaluation reports accuracy and macro F1.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for name in "mlm", "mlm_probability":  # Accepted so that a pretraining script's keywords can be reused.
            if kwargs.pop(name, None) is not None:
                notify_once(f"{name} is ignored, because a classifier masks nothing.")
        super().__init__(*args, **kwargs)
        if self.compute_loss_func is not None:
            raise InputError("CellClassifierTrainer takes no compute_loss_func. Override compute_loss.")
        if self.compute_metrics is None:
            if self.args.batch_eval_metrics:
                raise InputError("Macro F1 needs all predictions at once. Turn batch_eval_metrics off.")
            self.compute_metrics: Any = accuracy_and_macro_f1

    def card_data(self) -> dict[str, Any]:
        return {"Classes": list(self._bare_model.config.id2label.values())}

    def _build_collator(self, given: Any) -> ClassCollator:
        if given is not None:
            raise InputError("CellClassifierTrainer pads the cells itself. Pass no data_collator.")
        return ClassCollator(self.vocabulary.pad_id, self._bare_model.config.num_labels)

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: float | None = None
    ) -> Any:
        """Return the mean cross-entropy, weighted by this batch's share of the step's cells."""
        outputs = self._classify(model, inputs)
        labels, smoothing = inputs["labels"], self.args.label_smoothing_factor
        total = F.cross_entropy(outputs.logits.float(), labels, reduction="sum", label_smoothing=smoothing)
        num_labels = int((host_copy(labels) != IGNORED_LABEL).sum())
        loss = total / max(num_labels, 1) * self.share_of_step(num_labels, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def _classify(self, model: nn.Module, inputs: dict[str, Any]) -> Any:
        """Run the model without padding, and its last layer only for the first token, which is all the head reads."""
        encoder = self._bare_model.base_model
        if reason := model_fallback_reason(encoder):
            notify_once(f"{type(self._bare_model).__name__} runs on padded batches, which is slower: {reason}.")
            path = self._compiler.compiling_blocks(self._bare_model)
        else:
            first = torch.zeros(inputs["input_ids"].shape, dtype=torch.bool)
            first[:, 0] = True
            path = calling_unpadded(model, encoder, self._compiler, wanted=first)
        with path:
            return model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])

    def predict(self, *args: Any, **kwargs: Any) -> PredictionOutput:
        """Return each cell's logits, in order. A cell without `labels` gets the label -100, and is not scored."""
        with swapped(self.data_collator, "needs_labels", False):
            return super().predict(*args, **kwargs)

    def _score(self, model: nn.Module, batch: dict[str, Any], keep_logits: bool) -> tuple[dict[str, Any], Any]:
        logits = self._classify(model, batch).logits.float()
        return {"nats": F.cross_entropy(logits, batch["labels"], reduction="sum")}, logits

    def summarize_evaluation(self, sums: dict[str, float]) -> dict[str, float]:
        return {"loss": float(sums["nats"]) / (sums["labels"] or math.nan)}


class _ClassMetric(evaluate.Metric):
    """The base of `evaluate` metrics on class numbers. They are defined here since `evaluate.load` fetches code."""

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
    """Score logits of shape (cells, classes) against the cells that have a label. For `compute_metrics`."""
    labelled = evaluation.label_ids != IGNORED_LABEL
    if not labelled.any():
        return {}
    pairs = {"predictions": evaluation.predictions[labelled].argmax(-1), "references": evaluation.label_ids[labelled]}
    with tempfile.TemporaryDirectory() as folder:  # Even in memory, a metric makes folders in its cache.
        accuracy, macro_f1 = (metric(keep_in_memory=True, cache_dir=folder) for metric in (Accuracy, MacroF1))
        return accuracy.compute(**pairs) | macro_f1.compute(**pairs)
