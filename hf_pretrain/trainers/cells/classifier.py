"""Fine-tuning on one class for each cell."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import datasets
import evaluate
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import EvalPrediction
from transformers.trainer_utils import PredictionOutput

from hf_pretrain.data.cells.checks import tokens_of
from hf_pretrain.data.cells.rows import Collate, Seed
from hf_pretrain.data.rows import IGNORED_LABEL, Batch
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.fastpaths.unpadded_bert import calling_unpadded, model_obstacle
from hf_pretrain.ops.transfers import host_copy
from hf_pretrain.ops.varlen_attention import without_cudnn_attention
from hf_pretrain.trainers.base import BaseTrainer
from hf_pretrain.trainers.cells.pretraining import GeneformerTrainer


class CellClassifierTrainer(GeneformerTrainer):
    """Trains a `BertForSequenceClassification` on cells with `input_ids` and a class number in `labels`.

    It finds the vocabulary, checks the cells and orders them as `GeneformerTrainer` does, and masks nothing. Without
    a `compute_metrics`, evaluation reports accuracy and macro F1.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.compute_loss_func is not None:
            raise InputError("CellClassifierTrainer takes no compute_loss_func. Override compute_loss.")
        if self.compute_metrics is None:
            if self.args.batch_eval_metrics:
                raise InputError("Macro F1 needs all predictions at once. Turn batch_eval_metrics off.")
            self.compute_metrics: Any = accuracy_and_macro_f1

    def _collator_from(self, collator: Any, probability: float) -> Any:
        if collator is not None:
            raise InputError("CellClassifierTrainer pads the cells itself. Pass no data_collator.")
        return _LabelledBatches(self.vocabulary.pad_id, self._bare_model.config.num_labels)

    @property
    def _collate(self) -> Collate:
        return self.data_collator

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: float | None = None,
    ) -> Any:
        outputs = self._classify(model, inputs)
        labels, smoothing = inputs["labels"], self.args.label_smoothing_factor
        total = F.cross_entropy(outputs.logits.float(), labels, reduction="sum", label_smoothing=smoothing)
        num_labels = int((host_copy(labels) != IGNORED_LABEL).sum())
        loss = total / max(num_labels, 1) * self.share_of_step(num_labels, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def _classify(self, model: nn.Module, inputs: dict[str, Any]) -> Any:
        """The head reads only the first token, so the last layer need compute no other."""
        encoder = self._bare_model.base_model
        if obstacle := model_obstacle(encoder):
            notify_once(f"{type(self._bare_model).__name__} runs on padded batches, which is slower: {obstacle}.")
            path = self._compiler.compiling_blocks(self._bare_model)
        else:
            first = torch.zeros(inputs["input_ids"].shape, dtype=torch.bool)
            first[:, 0] = True
            path = calling_unpadded(model, encoder, self._compiler, wanted=first)
        with path:
            return model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return BaseTrainer.floating_point_ops(self, inputs)

    def predict(self, *args: Any, **kwargs: Any) -> PredictionOutput:
        """The logits of each cell, in order. A cell without `labels` gets the label -100, and is not scored."""
        self.data_collator.needs_labels = False
        try:
            return super().predict(*args, **kwargs)
        finally:
            self.data_collator.needs_labels = True

    def prediction_step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        num_labels, batch = self.count_labels(inputs), self.on_device(inputs)
        with torch.no_grad(), self.compute_loss_context_manager(), without_cudnn_attention():
            logits = self._classify(model, batch).logits.float()
        nats = F.cross_entropy(logits, batch["labels"], reduction="sum")
        self.add_to_evaluation(nats=self._summand(nats), labels=num_labels)
        loss = nats / max(num_labels, 1)
        return (loss, None, None) if prediction_loss_only else (loss, logits, batch["labels"])

    def summarize_evaluation(self, sums: dict[str, float]) -> dict[str, float]:
        return {"loss": float(sums["nats"]) / (sums["labels"] or math.nan)}


class _LabelledBatches:
    def __init__(self, pad_id: int, num_classes: int) -> None:
        self.pad_id, self.num_classes = pad_id, num_classes
        self.needs_labels = True

    def __call__(self, examples: Sequence[Any], seeds: Sequence[Seed] = ()) -> dict[str, torch.Tensor]:
        cells = [torch.from_numpy(tokens_of(example)) for example in examples]
        labels = [example.get("labels") if isinstance(example, Mapping) else None for example in examples]
        for cell, label in zip(cells, labels, strict=True):
            is_valid = not self.needs_labels if label is None else label in range(self.num_classes)
            if not (is_valid and len(cell)):
                raise InputError(
                    f"A cell has {len(cell):,} tokens, and {label!r:.40} in `labels`. Each needs a token, and a class "
                    f"number from 0 to {self.num_classes - 1}."
                )
        input_ids = pad_sequence(cells, batch_first=True, padding_value=self.pad_id)
        mask = (input_ids != self.pad_id).long()
        classes = torch.tensor([IGNORED_LABEL if label is None else label for label in labels], dtype=torch.long)
        return {"input_ids": input_ids, "attention_mask": mask, "labels": classes}


# Accuracy and macro F1 as `evaluate` modules. They are defined here because `evaluate.load` would fetch code.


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
