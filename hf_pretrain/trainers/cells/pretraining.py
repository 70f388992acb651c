"""Masked-gene pretraining on cells whose genes are listed by rank."""

import math
import os
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import Trainer, TrainingArguments

from hf_pretrain.data.cells import checks
from hf_pretrain.data.cells.checks import cell_lengths, check_lengths_file, sample_cells
from hf_pretrain.data.cells.dictionary_files import DictionarySource
from hf_pretrain.data.cells.rows import (
    CellRows,
    Collate,
    CollatedBatches,
    LengthGroupedSampler,
    MaskedBatches,
    Masking,
    shuffled,
)
from hf_pretrain.data.cells.vocabulary import GeneVocabulary
from hf_pretrain.data.cells.vocabulary_search import check_folder, find_vocabulary
from hf_pretrain.data.rows import BOUNDARY_COLUMNS, IGNORED_LABEL, LOSS_MASKS, Batch
from hf_pretrain.distributed.processes import first_process_first
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.fastpaths.masked_lm import MaskedLM
from hf_pretrain.ops.varlen_attention import without_cudnn_attention
from hf_pretrain.trainers.base import BaseTrainer
from hf_pretrain.trainers.base.checks import check_keywords
from hf_pretrain.trainers.callbacks.figures import Figures, perplexity

_DEFAULT_PROBABILITY = 0.15
_PRIOR_COUNT = 0.5  # For each gene, so that one unseen in training has a finite unigram loss.


class _Survey(NamedTuple):
    dataset: Any  # Holding it keeps its id from being reused.
    lengths: np.ndarray
    token_counts: np.ndarray


class GeneformerTrainer(BaseTrainer):
    """Takes Trainer's arguments, and masks, orders and pads cells by itself. Each row holds one cell's `input_ids`.

    Args:
        token_dictionary: Genes to ids: a dict, its pickle or JSON file, or a `GeneVocabulary`. By default that of
            `processing_class`, or the one saved with the dataset or the model.
        gene_medians: To save with the model, in the same forms and with the same default.
        example_lengths_file: Only checked, since the dataset has the lengths.
        mlm_probability: The share of genes to predict.
        final_learning_rate: Decay exponentially to this rate, in place of `lr_scheduler_type`.
    """

    _attention_is_causal = False
    _compiles_itself = True
    _groups_by_length = True
    figures = Figures(minimized=("loss", "perplexity"))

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
        **trainer_kwargs: Any,
    ) -> None:
        check_keywords(trainer_kwargs, Trainer, BaseTrainer, GeneformerTrainer)
        if not mlm:
            raise InputError("mlm=False asks for next-token prediction. Use CausalLMTrainer for that.")
        super().__init__(
            model, args, data_collator, *trainer_args, final_learning_rate=final_learning_rate, **trainer_kwargs
        )
        config = self._bare_model.config
        self.vocabulary = find_vocabulary(
            token_dictionary, gene_medians, self.processing_class, self._main_dataset, config
        )
        checks.check_model(config, self.vocabulary)
        if self.vocabulary.eos_id is not None:  # Trainer would do the same, with a warning.
            config.eos_token_id = self.vocabulary.eos_id
        if self.processing_class is None:
            self.processing_class: Any = self.vocabulary.tokenizer()
            self.callback_handler.processing_class = self.processing_class
        self.data_collator: Any = self._collator_from(data_collator, mlm_probability)

        self._surveys: dict[int, _Survey] = {}
        held_out = self.eval_dataset if isinstance(self.eval_dataset, dict) else {"": self.eval_dataset}
        for dataset in self.train_dataset, *held_out.values():
            if dataset is not None:
                self._survey(dataset)
        if example_lengths_file is not None and self.train_dataset is not None:
            with first_process_first():
                if self.is_world_process_zero():  # One is enough: the list for 27 million cells takes a gigabyte.
                    check_lengths_file(example_lengths_file, self._survey(self.train_dataset).lengths)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """The vocabulary goes first, because Trainer may push the folder as soon as the weights are in it."""
        if self.args.should_save:
            folder = Path(output_dir or self.args.output_dir)
            with self._checkpointer.explaining_a_failed_write(folder):
                self.vocabulary.save(folder)
            if self.vocabulary.medians is None:
                notify_once("The model is saved without the medians that tokenise new cells. Pass gene_medians.")
        super().save_model(output_dir, *args, **kwargs)

    def card_settings(self) -> dict[str, Any]:
        masking = getattr(self._collate, "masking", None)
        return {"mlm_probability": masking and masking.probability}

    # Data

    @property
    def _main_dataset(self) -> Any:
        return self.eval_dataset if self.train_dataset is None else self.train_dataset

    def _collator_from(self, collator: Any, probability: float) -> Any:
        vocabulary = self.vocabulary
        if collator is None:
            masking = Masking(len(vocabulary), vocabulary.mask_id, vocabulary.special_ids, probability)
            return MaskedBatches(masking, vocabulary.pad_id)
        if probability != _DEFAULT_PROBABILITY:
            notify_once("mlm_probability is ignored, because the data_collator does the masking.")
        if getattr(collator, "seed", None) is not None:
            notify_once("The data_collator has its own seed, so evaluating or resuming will not repeat its masks.")
        return collator

    @property
    def _collate(self) -> Collate:
        if isinstance(self.data_collator, MaskedBatches):
            return self.data_collator
        return CollatedBatches(self._without_unused_columns(self.data_collator))

    def _survey(self, dataset: Any) -> _Survey:
        if id(dataset) not in self._surveys:
            name = "the training data" if dataset is self.train_dataset else "the evaluation data"
            config, masks_itself = self._bare_model.config, isinstance(self._collate, MaskedBatches)
            lengths = cell_lengths(dataset)
            check_folder(dataset, self.vocabulary)
            counts = checks.count_tokens(sample_cells(dataset, lengths), self.vocabulary, name, masks_itself)
            if masks_itself:
                checks.check_unmasked(counts, self.vocabulary, name)
            if len(lengths):
                row = int(lengths.argmax())
                longest = dataset[row]
                # A user's collator may cut the cell. It is asked only then, since a call may change its state.
                is_ours = not isinstance(self._collate, CollatedBatches)
                if is_ours or lengths[row] > getattr(config, "max_position_embeddings", math.inf):
                    batch = self._collate([longest], [(0, 0, 0)])
                    checks.check_positions(batch, config, f"The cell in row {row:,} of {name}")
                if masks_itself and isinstance(longest, Mapping) and "labels" in longest:
                    notify_once("The dataset's labels are ignored. To use them, pass a data_collator.")
                if is_ours and isinstance(longest, Mapping):
                    _notify_of_loss_columns(longest)
            self._surveys[id(dataset)] = _Survey(dataset, lengths, counts)
        return self._surveys[id(dataset)]

    def build_rows(self, dataset: Any, seed: int | None, training: bool) -> CellRows:
        args, lengths = self.args, self._survey(dataset).lengths
        if not training:
            return CellRows(dataset, self._collate, order=None, seed=None)
        if seed is None:  # The cells keep their order, but the masks still change with the epoch.
            return CellRows(dataset, self._collate, None, args.seed if args.data_seed is None else args.data_seed)
        if args.train_sampling_strategy != "group_by_length":
            return CellRows(dataset, self._collate, partial(shuffled, len(lengths), seed), seed)
        per_step = args.train_batch_size * args.gradient_accumulation_steps
        sampler = LengthGroupedSampler(lengths, per_step, world_size=self._engine.processes.replicas, seed=seed)
        return CellRows(dataset, self._collate, sampler.order, seed)

    def count_labels(self, batch: Batch) -> int:
        return len(self._checked_targets(batch))

    def _checked_targets(self, batch: Batch) -> torch.Tensor:
        """The survey reads only a sample of a large corpus, and a user's collator may add anything."""
        targets = batch["labels"][batch["labels"] != IGNORED_LABEL]
        checks.check_ids(torch.cat([batch["input_ids"].flatten(), targets]), len(self.vocabulary), "a batch")
        checks.check_positions(batch, self._bare_model.config, "A cell")
        return targets

    # Loss

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        # Around the backward pass too, in which checkpointed layers run again.
        noise = self._noise_by_document(model, inputs) if self._scales_noise_by_cell else nullcontext()
        with without_cudnn_attention(), noise:
            return super().training_step(model, inputs, num_items_in_batch)

    @property
    def _scales_noise_by_cell(self) -> bool:
        """False in a resumed run that began with Trainer's noise."""
        return not self._resumption.checkpoint or self._resumption.earlier.get("noise_by_cell", False)

    def _settings_to_record(self) -> dict[str, Any]:
        return super()._settings_to_record() | {"noise_by_cell": self._scales_noise_by_cell}

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: float | None = None,
    ) -> Any:
        """The mean loss, weighted by this batch's share of the step's labels, which BERT itself leaves out."""
        run = MaskedLM(model, self._bare_model, inputs, self._compiler)
        if self.compute_loss_func is not None:
            outputs = run.outputs()
            loss = (
                self.compute_loss_func(outputs, run.labels, num_items_in_batch=num_items_in_batch)
                * self._engine.processes.replicas
            )
        else:
            total, outputs = run.loss(self.args.label_smoothing_factor, keep_outputs=return_outputs)
            num_labels = len(run.targets)
            loss = total / max(num_labels, 1) * self.share_of_step(num_labels, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """The output layer, which is most of a small model, is useful only where there is a label."""
        if not (tokens := sum(getattr(inputs, "lengths", ()))):
            return 0
        config, head = self._bare_model.config, self._bare_model.get_output_embeddings()
        per_token = (6 if head.weight.requires_grad else 4) * config.vocab_size * config.hidden_size
        unlabelled = tokens - int((inputs["labels"] != IGNORED_LABEL).sum())
        return super().floating_point_ops(inputs) - per_token * unlabelled

    # Evaluation

    def prediction_step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        targets = self._checked_targets(inputs).cpu().numpy()
        run = MaskedLM(model, self._bare_model, self.on_device(inputs), self._compiler)
        with torch.no_grad(), self.compute_loss_context_manager(), without_cudnn_attention():
            (nats, right), logits = run.score(not prediction_loss_only, has_own_loss=self.compute_loss_func is None)
        unigram = float(self._unigram_losses[targets].sum())
        self.add_to_evaluation(
            nats=self._summand(nats), right=self._summand(right), unigram=unigram, labels=len(targets)
        )
        loss = nats / max(len(targets), 1)
        return (loss, None, None) if prediction_loss_only else (loss, logits, run.labels)

    @staticmethod
    def _summand(value: torch.Tensor) -> Any:
        """For `add_to_evaluation`. On a GPU the sum stays there, and is read once at the end."""
        return value.double() if value.is_cuda else value.item()

    @cached_property
    def _unigram_losses(self) -> np.ndarray:
        """For each id, the loss of guessing by the genes' frequencies in training, or else in the first data seen."""
        counts = next(iter(self._surveys.values())).token_counts + _PRIOR_COUNT
        counts[list(self.vocabulary.special_ids)] = _PRIOR_COUNT
        return np.log(counts.sum() / counts)

    def summarize_evaluation(self, sums: dict[str, float]) -> dict[str, float]:
        if not sums["labels"]:
            notify_once("No gene of the evaluation data is masked, so its metrics are NaN. Give more cells.")
        names = {"loss": "nats", "unigram_loss": "unigram", "masked_accuracy": "right"}
        metrics = {metric: float(sums[total]) / (sums["labels"] or math.nan) for metric, total in names.items()}
        return metrics | {"perplexity": perplexity(metrics["loss"])}


def _notify_of_loss_columns(cell: Mapping[str, Any]) -> None:
    """Only by name: cells often carry lists of numbers, such as their counts or coordinates, that are metadata."""
    for name in (*LOSS_MASKS, *BOUNDARY_COLUMNS, "weight", "weights", "sample_weight", "loss_weight", "loss_weights"):
        if cell.get(name) is not None:
            notify_once(f"The column `{name}` is ignored, and does not change the loss.")


GeneformerPretrainer = GeneformerTrainer
