"""Masked-gene pretraining on cells whose genes are listed by rank."""

import math
import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import TrainingArguments
from transformers.trainer_utils import EvalLoopOutput

from hf_pretrain.data.cells import checks
from hf_pretrain.data.cells.rows import Collate, Masking, MaskingCollator, SeededCollator
from hf_pretrain.data.cells.vocabulary import DictionarySource, GeneVocabulary
from hf_pretrain.data.rows import IGNORED_LABEL, Batch, data_seed
from hf_pretrain.errors import InputError, check_range, notify_once
from hf_pretrain.fastpaths.masked_lm import MaskedLM
from hf_pretrain.ops.devices import host_copy
from hf_pretrain.ops.varlen_attention import without_cudnn_attention
from hf_pretrain.trainers.callbacks.figures import Figures, perplexity
from hf_pretrain.trainers.cells.base import CellTrainer, Survey
from hf_pretrain.trainers.cells.contrast import HALVES, Contrast, Halves
from hf_pretrain.trainers.cells.label_evaluation import LabelEvaluation, LogCounts

_DEFAULT_PROBABILITY = 0.15
_PRIOR_COUNT = 0.5  # Added to each gene's count, so that a gene unseen in training has a finite unigram loss.


class GeneformerTrainer(CellTrainer):
    """Pretrains a BERT to predict masked genes. Takes Trainer's arguments, and masks, orders and pads the cells.

    Each row of a dataset holds one cell's `input_ids`.

    Args:
        token_dictionary: Genes to ids: a dict, its pickle or JSON file, or a `GeneVocabulary`. By default that of
            `processing_class`, or the one saved with the dataset or the model.
        gene_medians: Genes to medians, to save with the model. A dict or its file, by default from the same places.
        example_lengths_file: The original trainer's list of lengths. It is only checked, since the dataset has them.
        mlm_probability: The share of genes to predict.
        final_learning_rate: Decay exponentially to this rate, in place of `lr_scheduler_type`.
        svd_start: Start a new model's gene embeddings from an SVD of the training cells.
        contrastive_weight: The weight of a loss that matches two random halves of each cell among a step's cells.
        label: A column of classes. Evaluation then reports how well the embeddings, and PCA, predict it.
        log_counts: Gives that PCA the log counts of a dataset's rows. Without it, PCA gets the cells' tokens.
    """

    figures = Figures(minimized=("loss", "perplexity"), optional_plots={"contrastive_loss": "Contrastive loss"})

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        *trainer_args: Any,
        token_dictionary: DictionarySource | GeneVocabulary | None = None,
        gene_medians: DictionarySource | None = None,
        example_lengths_file: str | os.PathLike[str] | None = None,
        mlm: bool = True,
        mlm_probability: float = _DEFAULT_PROBABILITY,
        final_learning_rate: float | None = None,
        svd_start: bool = False,
        contrastive_weight: float = 0.0,
        label: str | None = None,
        log_counts: LogCounts | None = None,
        **trainer_kwargs: Any,
    ) -> None:
        if not mlm:
            raise InputError("mlm=False asks for next-token prediction. Use CausalLMTrainer for that.")
        check_range("contrastive_weight", contrastive_weight, float, at_least=0)
        self._mlm_probability, self.svd_start, self.contrastive_weight = mlm_probability, svd_start, contrastive_weight
        trainer_kwargs.update(token_dictionary=token_dictionary, gene_medians=gene_medians)
        trainer_kwargs.update(example_lengths_file=example_lengths_file, final_learning_rate=final_learning_rate)
        super().__init__(model, args, data_collator, *trainer_args, **trainer_kwargs)
        self._contrast = Contrast(self._engine.processes, self.vocabulary.special_ids)
        self._label, self._log_counts = label, log_counts
        self._label_evaluations: dict[int, LabelEvaluation] = {}
        for survey in self._surveys.values() if label else ():
            if survey.dataset is not self.train_dataset:
                self._label_evaluation(survey.dataset)  # A mistake shows before training.
        self._start(self._bare_model)

    def card_settings(self) -> dict[str, Any]:
        settings = {"mlm_probability": self.data_collator.masking.probability} if self._masks_cells else {}
        return settings | {
            name: value for name in ("svd_start", "contrastive_weight") if (value := getattr(self, name))
        }

    def _settings_to_record(self) -> dict[str, Any]:
        return super()._settings_to_record() | {"contrastive_weight": self.contrastive_weight}

    # Data

    def _build_collator(self, given: Any) -> Any:
        vocabulary = self.vocabulary
        if given is None:
            masking = Masking(len(vocabulary), vocabulary.mask_id, vocabulary.special_ids, self._mlm_probability)
            return MaskingCollator(masking, vocabulary.pad_id)
        if self._mlm_probability != _DEFAULT_PROBABILITY:
            notify_once("mlm_probability is ignored, because the data_collator does the masking.")
        if getattr(given, "seed", None) is not None:
            notify_once("The data_collator has its own seed, so evaluating or resuming will not repeat its masks.")
        return given

    @property
    def _masks_cells(self) -> bool:
        """Whether the trainer does the masking, rather than a user's collator."""
        return isinstance(self.data_collator, MaskingCollator)

    @property
    def _collate(self) -> Collate:
        if self._masks_cells:
            return self.data_collator
        return SeededCollator(self._without_unused_columns(self.data_collator))

    def _check_cells(self, dataset: Any, name: str, as_stored: bool = False) -> Survey:
        survey = super()._check_cells(dataset, name, as_stored=self._masks_cells)
        if self._masks_cells:
            checks.check_unmasked(survey.token_counts, self.vocabulary, name)
            if "labels" in survey.columns:
                notify_once("The dataset's labels are ignored. To use them, pass a data_collator.")
        return survey

    def count_labels(self, batch: Batch) -> int:
        checks.check_ids(batch["labels"][batch["labels"] != IGNORED_LABEL], len(self.vocabulary), "a batch")
        return super().count_labels(batch)

    # Loss

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], float]:
        batches, num_labels = super().get_batch_samples(epoch_iterator, num_batches, device)
        if self.contrastive_weight and batches:
            batches = self._contrast.begin_step(batches, (data_seed(self.args), self.state.global_step), self._embed)
        return batches, num_labels

    def _embed(self, inputs: dict[str, torch.Tensor], averaged: torch.Tensor) -> torch.Tensor:
        """Return each row's mean state at the `averaged` tokens, without dropout. Every process must call this."""
        model = self.model if self._engine.wrapper is None else self._engine.wrapper
        model.eval()
        batch = self.on_device(Batch(inputs, labels=torch.full_like(inputs["input_ids"], IGNORED_LABEL)))
        with torch.no_grad(), self.compute_loss_context_manager(), without_cudnn_attention():
            run = MaskedLM(model, self._bare_model, batch, self._compiler, averaged)
            run.score(keep_logits=False, has_own_loss=False)
        return run.mean_states

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: float | None = None
    ) -> Any:
        """Return the mean loss, weighted by this batch's share of the step's labels. BERT does not weight it."""
        inputs = dict(inputs)
        halves: Halves | None = inputs.pop(HALVES, None)
        run = MaskedLM(model, self._bare_model, inputs, self._compiler, halves.averaged if halves else None)
        if self.compute_loss_func is not None:
            outputs = run.outputs()
            loss = self.compute_loss_func(outputs, run.labels, num_items_in_batch=num_items_in_batch)
            loss = loss * self._engine.processes.replicas  # Their gradients are averaged.
        else:
            total, outputs = run.loss(self.args.label_smoothing_factor, keep_outputs=return_outputs)
            num_labels = len(run.targets)
            loss = total / max(num_labels, 1) * self.share_of_step(num_labels, num_items_in_batch)
        if halves:
            contrastive = self._contrast.loss(halves, run.mean_states)
            # Only its gradient is added, so the logged loss stays the masked one, which evaluation reports too.
            loss = loss + self.contrastive_weight * (contrastive - contrastive.detach())
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(self._contrast.report())
        super().log(logs, start_time)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """Count the output layer, which is most of a small model, only at the positions that have a label."""
        tokens = sum(getattr(inputs, "lengths", ()))
        if not tokens:
            return 0
        config, head = self._bare_model.config, self._bare_model.get_output_embeddings()
        # 2 FLOPs for each weight in the forward pass, 2 for the input's gradient, and 2 for the weight's if it trains.
        per_token = (6 if head.weight.requires_grad else 4) * config.vocab_size * config.hidden_size
        unlabelled = tokens - int((inputs["labels"] != IGNORED_LABEL).sum())
        return super().floating_point_ops(inputs) - per_token * unlabelled

    # Evaluation

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        output = super().evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        if self._label and description == "Evaluation":  # Cells for `predict` need no label.
            evaluation = self._label_evaluation(getattr(dataloader.dataset, "dataset", None))
            with self._compiler.in_charge(), self._engine.evaluating():
                scores = evaluation(self._embed, self.args.eval_batch_size)
            output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in scores.items()})
        return output

    def _label_evaluation(self, dataset: Any) -> LabelEvaluation:
        """Return the dataset's evaluation by label. The dataset's survey keeps its id from being reused."""
        if id(dataset) not in self._label_evaluations:
            self._label_evaluations[id(dataset)] = LabelEvaluation(
                str(self._label), dataset, self.train_dataset, self.vocabulary, self._engine.processes, self._log_counts
            )
        return self._label_evaluations[id(dataset)]

    def _score(self, model: nn.Module, batch: dict[str, Any], keep_logits: bool) -> tuple[dict[str, Any], Any]:
        run = MaskedLM(model, self._bare_model, batch, self._compiler)
        (nats, right), logits = run.score(keep_logits, has_own_loss=self.compute_loss_func is None)
        targets = host_copy(run.labels)[run.labelled].numpy()
        return {"nats": nats, "right": right, "unigram": torch.tensor(self._unigram_losses[targets].sum())}, logits

    @cached_property
    def _unigram_losses(self) -> np.ndarray:
        """(vocabulary size,): each id's loss when predicted by gene frequency in the first dataset surveyed.

        That is the training data if there is any.
        """
        counts = next(iter(self._surveys.values())).token_counts + _PRIOR_COUNT
        counts[list(self.vocabulary.special_ids)] = _PRIOR_COUNT
        return np.log(counts.sum() / counts)

    def summarize_evaluation(self, sums: dict[str, float]) -> dict[str, float]:
        if not sums["labels"]:
            notify_once("No gene of the evaluation data is masked, so its metrics are NaN. Give more cells.")
        names = {"loss": "nats", "unigram_loss": "unigram", "masked_accuracy": "right"}
        metrics = {metric: float(sums[total]) / (sums["labels"] or math.nan) for metric, total in names.items()}
        return metrics | {"perplexity": perplexity(metrics["loss"])}


GeneformerPretrainer = GeneformerTrainer
