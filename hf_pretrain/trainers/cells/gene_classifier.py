"""Fine-tunes a BERT to predict the class of a gene wherever it occurs in a cell."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn
from transformers.trainer_utils import PredictionOutput

from hf_pretrain.data.cells.rows import CellRows, GeneClassCollator
from hf_pretrain.data.cells.vocabulary import is_special
from hf_pretrain.data.rows import IGNORED_LABEL, Batch
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.fastpaths.patching import swapped
from hf_pretrain.ops.devices import host_copy, upload
from hf_pretrain.trainers.cells.base import Survey
from hf_pretrain.trainers.cells.classifier import ClassifierTrainer


class GeneClassifierTrainer(ClassifierTrainer):
    """Trains a `BertForTokenClassification` on cells with `input_ids`. Every occurrence of a gene has its class.

    It takes the arguments of `CellClassifierTrainer`. Evaluation counts occurrences, and gives `compute_metrics` those
    alone: (cells, most occurrences in a cell, classes), with labels of -100 as padding.

    Args:
        train_genes: The class number of each gene to train on, by its name in the token dictionary.
        eval_genes: The same for the genes to evaluate on, which must be others. They need not be in other cells.
        svd_start: Start a new model from an SVD of the training cells. From random embeddings it would learn the
            training genes by heart, and nothing about the others.
    """

    _in_place = False  # Whether predictions are for every token, and stay at its position.
    _totals: torch.Tensor | None = None  # (vocabulary size, classes): the sums of `predict_genes`.

    def __init__(
        self,
        *args: Any,
        train_genes: Mapping[str, int] | None = None,
        eval_genes: Mapping[str, int] | None = None,
        svd_start: bool = False,
        **kwargs: Any,
    ) -> None:
        self.train_genes, self.eval_genes = dict(train_genes or {}), dict(eval_genes or {})
        if shared := sorted(self.train_genes.keys() & self.eval_genes.keys()):
            raise InputError(f"{shared[0]} is in train_genes and in eval_genes, so it would only be recalled.")
        super().__init__(*args, **kwargs)
        self._eval_collator = self._collator_for(self.eval_genes, "eval_genes")
        for name, dataset, genes in ("train", self.train_dataset, train_genes), ("eval", self.eval_dataset, eval_genes):
            if dataset is not None and not genes:
                raise InputError(f"A {name}_dataset needs {name}_genes: a mapping from gene ids to class numbers.")
        self.svd_start = svd_start
        self._start(self._bare_model)

    def card_data(self) -> dict[str, Any]:
        return super().card_data() | {"Genes trained on": len(self.train_genes), "Genes held out": len(self.eval_genes)}

    def _own_collator(self) -> GeneClassCollator:
        return self._collator_for(self.train_genes, "train_genes")

    def _collator_for(self, genes: Mapping[str, int], argument: str) -> GeneClassCollator:
        classes, count = np.full(len(self.vocabulary), IGNORED_LABEL), self._bare_model.config.num_labels
        for gene, number in genes.items():
            if gene not in self.vocabulary.token_ids or is_special(gene):
                raise InputError(f"{argument}: {gene!r:.40} is not a gene of the token dictionary.")
            if not (isinstance(number, Integral) and 0 <= number < count):
                raise InputError(f"{argument}: {gene} has {number!r:.40}. Give a class number from 0 to {count - 1}.")
            classes[self.vocabulary.token_ids[gene]] = number
        return GeneClassCollator(self.vocabulary.pad_id, classes)

    def _check_cells(self, dataset: Any, name: str, as_stored: bool = True) -> Survey:
        survey = super()._check_cells(dataset, name, as_stored)
        if "labels" in survey.columns:
            notify_once("The column `labels` is ignored: train_genes and eval_genes give the classes.")
        return survey

    def build_rows(self, dataset: Any, seed: int | None, training: bool) -> CellRows:
        rows = super().build_rows(dataset, seed, training)
        rows.collate = self.data_collator if training else self._eval_collator
        return rows

    def _tokens_read(self, inputs: dict[str, Any]) -> torch.Tensor:
        if self._in_place:
            return host_copy(inputs["attention_mask"]) != 0
        return host_copy(inputs["labels"]) != IGNORED_LABEL

    def _score(self, model: nn.Module, batch: dict[str, Any], keep_logits: bool) -> tuple[dict[str, Any], Any]:
        scores, logits = super()._score(model, batch, keep_logits)
        if self._totals is not None:
            probabilities = logits.double().softmax(-1) * (batch["labels"] != IGNORED_LABEL)[..., None]
            self._totals.index_add_(0, batch["input_ids"].flatten(), probabilities.flatten(0, 1))
        return scores, logits

    def prediction_step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        loss, logits, labels = super().prediction_step(model, inputs, prediction_loss_only or self._totals is not None)
        if logits is None or labels is None or self._in_place:
            return loss, logits, labels
        # Trainer keeps what this returns for all cells, and few of a cell's genes have a class.
        is_labelled = host_copy(inputs["labels"]) != IGNORED_LABEL
        width = max(1, int(is_labelled.sum(1).max()))
        places = upload((~is_labelled).argsort(dim=1, stable=True)[:, :width].contiguous(), logits.device)
        return loss, logits.take_along_dim(places[..., None], 1), labels.gather(1, places)

    def predict(self, *args: Any, **kwargs: Any) -> PredictionOutput:
        """Return the logits of every token, as (cells, length, classes). Only `eval_genes` have a label."""
        with swapped(self, "_in_place", True):
            return super().predict(*args, **kwargs)

    def predict_genes(self, dataset: Any) -> pd.DataFrame:
        """Return each gene's mean probability of each class over the cells that hold it, with or without a known class.

        The index is the gene, and the columns are `cells` and the class numbers. Every process must call this.
        """
        genes = [gene for gene in self.vocabulary.token_ids if not is_special(gene)]
        shape, processes = (len(self.vocabulary), self._bare_model.config.num_labels), self._engine.processes
        totals = torch.zeros(shape, dtype=torch.float64, device=self.args.device)
        with (
            swapped(self, "_eval_collator", self._collator_for(dict.fromkeys(genes, 0), "genes")),
            swapped(self, "_totals", totals),
        ):
            self.predict(dataset)
        sums = pd.DataFrame(processes.gather(totals)[:: processes.replica_size].sum(0).cpu().numpy())
        sums.index = pd.Index(list(self.vocabulary.token_ids), name="gene")
        cells = sums.sum(axis=1).round().astype(int)  # Each occurrence's probabilities add up to 1.
        return cells.to_frame("cells").join(sums.div(cells, axis=0))[cells > 0]
