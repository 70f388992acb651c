"""Fine-tunes a BERT to predict one class for each cell. Its base is also that of the gene classifier."""

import math
import tempfile
from typing import Any

import datasets
import evaluate
import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import accuracy_score, f1_score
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


class ClassifierTrainer(CellTrainer):
    """The base of trainers with a cross-entropy over classes. A subclass says which tokens the head reads."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for name in "mlm", "mlm_probability":  # Accepted so that a pretraining script's keywords can be reused.
            if kwargs.pop(name, None) is not None:
                notify_once(f"{name} is ignored, because a classifier masks nothing.")
        super().__init__(*args, **kwargs)
        if self.compute_loss_func is not None:
            raise InputError(f"{type(self).__name__} takes no compute_loss_func. Override compute_loss.")
        if self.compute_metrics is None:
            if self.args.batch_eval_metrics:
                raise InputError("Macro F1 needs all predictions at once. Turn batch_eval_metrics off.")
            if not self.args.eval_do_concat_batches:
                notify_once("eval_do_concat_batches is turned on, because macro F1 needs all predictions at once.")
                self.args.eval_do_concat_batches = True
            self.compute_metrics: Any = accuracy_and_macro_f1

    def card_data(self) -> dict[str, Any]:
        return {"Classes": list(self._bare_model.config.id2label.values())}

    def _own_collator(self) -> Any:
        """Return the collator that pads the cells and adds their labels."""
        raise NotImplementedError

    def _tokens_read(self, inputs: dict[str, Any]) -> torch.Tensor:
        """Return a boolean (batch, length) on the host: the tokens whose states are needed."""
        raise NotImplementedError

    def _build_collator(self, given: Any) -> Any:
        if given is not None:
            raise InputError(f"{type(self).__name__} pads the cells itself. Pass no data_collator.")
        return self._own_collator()

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: float | None = None
    ) -> Any:
        """Return the mean cross-entropy, weighted by this batch's share of the step's labels."""
        outputs = self._classify(model, inputs)
        labels, smoothing = inputs["labels"], self.args.label_smoothing_factor
        total = _summed_loss(outputs.logits.float(), labels, smoothing)
        num_labels = int((host_copy(labels) != IGNORED_LABEL).sum())
        loss = total / max(num_labels, 1) * self.share_of_step(num_labels, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def _classify(self, model: nn.Module, inputs: dict[str, Any]) -> Any:
        """Run the model without padding, and its last layer only for the tokens that the head reads."""
        encoder = self._bare_model.base_model
        if reason := model_fallback_reason(encoder):
            notify_once(f"{type(self._bare_model).__name__} runs on padded batches, which is slower: {reason}.")
            path = self._compiler.compiling_blocks(self._bare_model)
        else:
            path = calling_unpadded(model, encoder, self._compiler, wanted=self._tokens_read(inputs))
        with path:
            return model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])

    def _score(self, model: nn.Module, batch: dict[str, Any], keep_logits: bool) -> tuple[dict[str, Any], Any]:
        logits = self._classify(model, batch).logits.float()
        return {"nats": _summed_loss(logits, batch["labels"])}, logits

    def summarize_evaluation(self, sums: dict[str, float]) -> dict[str, float]:
        return {"loss": float(sums["nats"]) / (sums["labels"] or math.nan)}


class CellClassifierTrainer(ClassifierTrainer):
    """Trains a `BertForSequenceClassification` on cells with `input_ids` and a class number in `labels`.

    It takes Trainer's arguments, and `GeneformerTrainer`'s keywords, of which it ignores those for masking. Without a
    `compute_metrics`, evaluation reports accuracy and macro F1.
    """

    def _own_collator(self) -> ClassCollator:
        return ClassCollator(self.vocabulary.pad_id, self._bare_model.config.num_labels)

    def _tokens_read(self, inputs: dict[str, Any]) -> torch.Tensor:
        first = torch.zeros(inputs["input_ids"].shape, dtype=torch.bool)
        first[:, 0] = True
        return first

    def predict(self, *args: Any, **kwargs: Any) -> PredictionOutput:
        """Return each cell's logits, in order. A cell without `labels` gets the label -100, and is not scored."""
        with swapped(self.data_collator, "needs_labels", False):
            return super().predict(*args, **kwargs)


def _summed_loss(logits: torch.Tensor, labels: torch.Tensor, smoothing: float = 0.0) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="sum", label_smoothing=smoothing)


class _ClassMetric(evaluate.Metric):
    """The base of `evaluate` metrics on class numbers. They are defined here since `evaluate.load` fetches code."""

    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features(dict.fromkeys(("predictions", "references"), datasets.Value("int64")))
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=features, format="numpy")


class Accuracy(_ClassMetric):
    """The share of predictions that are right."""

    def _compute(self, predictions: np.ndarray, references: np.ndarray) -> dict[str, float]:
        return {"accuracy": float(accuracy_score(references, predictions))}


class MacroF1(_ClassMetric):
    """The mean F1 of the classes that occur among the predictions or the references."""

    def _compute(self, predictions: np.ndarray, references: np.ndarray) -> dict[str, float]:
        return {"macro_f1": float(f1_score(references, predictions, average="macro"))}


def accuracy_and_macro_f1(evaluation: EvalPrediction) -> dict[str, float]:
    """Score logits of shape (..., classes) wherever there is a label. For `compute_metrics`."""
    labelled = evaluation.label_ids != IGNORED_LABEL
    if not labelled.any():
        return {}
    pairs = {"predictions": evaluation.predictions[labelled].argmax(-1), "references": evaluation.label_ids[labelled]}
    with tempfile.TemporaryDirectory() as folder:  # Even in memory, a metric makes folders in its cache.
        accuracy, macro_f1 = (metric(keep_in_memory=True, cache_dir=folder) for metric in (Accuracy, MacroF1))
        return accuracy.compute(**pairs) | macro_f1.compute(**pairs)
