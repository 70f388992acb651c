"""What every trainer of a model on cells needs: the vocabulary, checks of the cells, their order, and saving."""

import math
import os
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import TrainingArguments

from hf_pretrain.data.cells import checks
from hf_pretrain.data.cells.rows import CellRows, Collate, LengthGroupedSampler, SeededCollator, shuffled
from hf_pretrain.data.cells.vocabulary import DictionarySource, GeneVocabulary, check_folder, find_vocabulary
from hf_pretrain.data.rows import BOUNDARY_COLUMNS, IGNORED_LABEL, LOSS_MASKS, Batch, data_seed
from hf_pretrain.distributed.processes import first_process_first
from hf_pretrain.errors import notify_once
from hf_pretrain.ops.varlen_attention import without_cudnn_attention
from hf_pretrain.trainers.base import BaseTrainer
from hf_pretrain.trainers.base.checks import check_keywords
from hf_pretrain.trainers.cells.svd_start import start_from_svd

# Ignored columns are recognized only by name, since cells often have numeric metadata such as counts or coordinates.
_LOSS_COLUMNS = (*LOSS_MASKS, *BOUNDARY_COLUMNS, "weight", "weights", "sample_weight", "loss_weight", "loss_weights")


class Survey(NamedTuple):
    """What one look through a dataset found."""

    dataset: Any
    """Surveys are cached by `id(dataset)`, and this reference keeps that id from being reused."""
    lengths: np.ndarray
    """(cells,): the number of tokens in each."""
    token_counts: np.ndarray
    """(vocabulary size,): how often each id occurs, in a sample if the dataset is large."""
    columns: Mapping[str, Any]
    """The columns of the longest cell. Empty if the rows are plain lists of ids."""


class CellTrainer(BaseTrainer):
    """The base of trainers whose rows each hold one cell's `input_ids`. A subclass defines the labels and the loss.

    It takes Trainer's arguments, and the keywords that `GeneformerTrainer` describes apart from those for masking.
    """

    _attention_is_causal = False
    _compiles_itself = True
    _groups_by_length = True
    svd_start = False  # A subclass that offers it calls `_start` at the end of its constructor.

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        *trainer_args: Any,
        token_dictionary: DictionarySource | GeneVocabulary | None = None,
        gene_medians: DictionarySource | None = None,
        example_lengths_file: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        check_keywords(kwargs, *(vars(cls)["__init__"] for cls in type(self).__mro__ if "__init__" in vars(cls)))
        super().__init__(model, args, data_collator, *trainer_args, **kwargs)
        config = self._bare_model.config
        dataset = self.eval_dataset if self.train_dataset is None else self.train_dataset
        self.vocabulary = find_vocabulary(token_dictionary, gene_medians, self.processing_class, dataset, config)
        checks.check_model(config, self.vocabulary)
        if self.vocabulary.eos_id is not None:  # Trainer would do the same, with a warning.
            config.eos_token_id = self.vocabulary.eos_id
        if self.processing_class is None:
            self.processing_class: Any = self.vocabulary.tokenizer()
            self.callback_handler.processing_class = self.processing_class
        self.data_collator: Any = self._build_collator(data_collator)

        self._surveys: dict[int, Survey] = {}
        held_out = self.eval_dataset if isinstance(self.eval_dataset, dict) else {"": self.eval_dataset}
        for dataset in self.train_dataset, *held_out.values():
            if dataset is not None:
                self._survey(dataset)
        if example_lengths_file is not None and self.train_dataset is not None:
            with first_process_first():
                if self.is_world_process_zero():  # In one process only: the list for 27 million cells takes a gigabyte.
                    checks.check_lengths_file(example_lengths_file, self._survey(self.train_dataset).lengths)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        if getattr(self, "is_in_train", False):  # The constructor does this for its own model.
            self._start(model)
        return model

    def _start(self, model: Any) -> None:
        """Apply `svd_start`. A resumed run does too, before its checkpoint is loaded, which may lack frozen weights."""
        if self.svd_start and self.train_dataset is not None:
            self.svd_start = start_from_svd(model, self.train_dataset, self.vocabulary, self._engine.processes)

    def _build_collator(self, given: Any) -> Any:
        """Return the trainer's `data_collator`, given the user's or None. The vocabulary is known by then."""
        raise NotImplementedError

    def _score(self, model: nn.Module, batch: dict[str, Any], keep_logits: bool) -> tuple[dict[str, Any], Any]:
        """Return scalar tensors summed over a batch's labels, with its loss as "nats", and its logits if kept."""
        raise NotImplementedError

    @property
    def _collate(self) -> Collate:
        """The collator in the form that `CellRows` calls, with seeds."""
        return self.data_collator

    def _survey(self, dataset: Any) -> Survey:
        """Return the dataset's survey, checking the dataset the first time that it is seen."""
        if id(dataset) not in self._surveys:
            name = "the training data" if dataset is self.train_dataset else "the evaluation data"
            self._surveys[id(dataset)] = self._check_cells(dataset, name)
        return self._surveys[id(dataset)]

    def _check_cells(self, dataset: Any, name: str, as_stored: bool = False) -> Survey:
        """Check that the cells fit the vocabulary and the model. `name` and `as_stored` go to `count_tokens`."""
        lengths = checks.cell_lengths(dataset)
        check_folder(dataset, self.vocabulary)
        counts = checks.count_tokens(checks.sample_cells(dataset, lengths), self.vocabulary, name, as_stored)
        if not len(lengths):
            return Survey(dataset, lengths, counts, {})

        config, row = self._bare_model.config, int(lengths.argmax())
        longest = dataset[row]
        columns = longest if isinstance(longest, Mapping) else {}
        is_own_collator = not isinstance(self._collate, SeededCollator)
        # A user's collator may truncate. It is tried only on a cell that is too long, as a call may change its state.
        if is_own_collator or lengths[row] > getattr(config, "max_position_embeddings", math.inf):
            checks.check_positions(self._collate([longest], [(0, 0, 0)]), config, f"The cell in row {row:,} of {name}")
        for column in _LOSS_COLUMNS:
            if is_own_collator and columns.get(column) is not None:
                notify_once(f"The column `{column}` is ignored, and does not change the loss.")
        return Survey(dataset, lengths, counts, columns)

    def build_rows(self, dataset: Any, seed: int | None, training: bool) -> CellRows:
        """Return the cells in the order of `train_sampling_strategy`, or in their own for evaluation."""
        args, lengths = self.args, self._survey(dataset).lengths
        if not training:
            return CellRows(dataset, self._collate, order=None, seed=None)
        if seed is None:  # The cells keep their order, but the collator's seeds still change with the epoch.
            return CellRows(dataset, self._collate, None, data_seed(args))
        if args.train_sampling_strategy != "group_by_length":
            return CellRows(dataset, self._collate, partial(shuffled, len(lengths), seed), seed)
        per_step = args.train_batch_size * args.gradient_accumulation_steps
        sampler = LengthGroupedSampler(lengths, per_step, world_size=self._engine.processes.replicas, seed=seed)
        return CellRows(dataset, self._collate, sampler.order, seed)

    def count_labels(self, batch: Batch) -> int:
        """Count the labels, and check the batch: a large corpus was only sampled, and a collator may add anything."""
        checks.check_batch_ids(batch, len(self.vocabulary))
        checks.check_positions(batch, self._bare_model.config, "A cell")
        return int((batch["labels"] != IGNORED_LABEL).sum())

    def _check_held_out(self, batch: Batch) -> None:
        self.count_labels(batch)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        # Both contexts also cover the backward pass, in which checkpointed layers run again.
        noise = self._noise_by_document(model, inputs) if self._scales_noise_by_cell else nullcontext()
        with without_cudnn_attention(), noise:
            return super().training_step(model, inputs, num_items_in_batch)

    @property
    def _scales_noise_by_cell(self) -> bool:
        """Whether NEFTune's noise follows each cell's length. A run that began with Trainer's noise keeps that."""
        return not self._resumption.checkpoint or self._resumption.earlier.get("noise_by_cell", False)

    def _settings_to_record(self) -> dict[str, Any]:
        return super()._settings_to_record() | {"noise_by_cell": self._scales_noise_by_cell}

    def prediction_step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        """Add a batch's scores to the evaluation's sums, and return its mean loss, its logits and its labels."""
        num_labels, batch = self.count_labels(inputs), self.on_device(inputs)
        with torch.no_grad(), self.compute_loss_context_manager(), without_cudnn_attention():
            scores, logits = self._score(model, batch, keep_logits=not prediction_loss_only)
        # On a GPU the sums stay there, and are read once at the end.
        sums: dict[str, Any] = {name: each.double() if each.is_cuda else each.item() for name, each in scores.items()}
        self.add_to_evaluation(**sums, labels=num_labels)
        loss = scores["nats"] / max(num_labels, 1)
        return (loss, None, None) if prediction_loss_only else (loss, logits, batch["labels"])

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Save the vocabulary, and then the model. Trainer may push the folder as soon as the weights are in it."""
        if self.args.should_save:
            folder = Path(output_dir or self.args.output_dir)
            with self._checkpointer.explaining_a_failed_write(folder):
                self.vocabulary.save(folder)
            if self.vocabulary.medians is None:
                notify_once("The model is saved without the medians that tokenize new cells. Pass gene_medians.")
        super().save_model(output_dir, *args, **kwargs)
