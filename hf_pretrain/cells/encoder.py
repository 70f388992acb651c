"""A cell model cut off at one layer, with the cells that it reads: the base of perturbation and gene embeddings."""

from collections.abc import Iterator

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor, nn
from transformers import BertModel

from hf_pretrain.cells.embeddings import check_dataset, check_mode_and_layer, notify_of_cut_cells
from hf_pretrain.data.cells.checks import check_ids, check_model
from hf_pretrain.data.cells.report import first_few
from hf_pretrain.data.cells.tokenized import cut_batches, subset
from hf_pretrain.data.cells.vocabulary import DictionarySource, GeneVocabulary, as_vocabulary
from hf_pretrain.errors import InputError, check_range, notify_once
from hf_pretrain.fastpaths.bert_copies import CopyEncoder
from hf_pretrain.ops.devices import upload

_CPU_TOKENS_PER_BATCH, _GPU_TOKENS_PER_BATCH = 4096, 65536


class CellEncoder:
    """Computes the states of genes and the vectors of cells at one layer. Puts the model in eval mode.

    Args:
        model: A BERT with any head or none.
        layer: 0 is the last layer's output, and -1 the one before it.
        tokens_per_batch: Limits the memory used. The default depends on the device.
    """

    def __init__(
        self,
        model: nn.Module,
        token_dictionary: DictionarySource | GeneVocabulary,
        layer: int = -1,
        tokens_per_batch: int | None = None,
    ) -> None:
        bert = next((part for part in model.eval().modules() if isinstance(part, BertModel)), None)
        if bert is None:
            raise InputError(f"The model is a {type(model).__name__}. Give a Geneformer model, which is a BERT.")
        self.bert, self.vocabulary = bert, as_vocabulary(token_dictionary)
        check_model(bert.config, self.vocabulary)
        check_mode_and_layer(bert.config, self.vocabulary, "cell", layer)
        if tokens_per_batch is None:
            tokens_per_batch = _CPU_TOKENS_PER_BATCH if bert.device.type == "cpu" else _GPU_TOKENS_PER_BATCH
        check_range("tokens_per_batch", tokens_per_batch, int, at_least=1)
        if bert.dtype.itemsize < 4:
            notify_once(f"The model is in {bert.dtype}, whose rounding can exceed the effect of a single gene.")

        self.tokens_per_batch, self.max_length = tokens_per_batch, bert.config.max_position_embeddings
        self.has_cls = self.vocabulary.cls_id is not None
        self.names = np.array(list(self.vocabulary.token_ids), object)
        """Each token's gene id."""
        self.is_gene = ~np.isin(np.arange(len(self.names)), self.vocabulary.special_ids)
        self.device = torch.device("cpu") if bert.device.type == "mps" else bert.device
        """Where the float64 arithmetic runs, which Apple's GPUs lack."""
        self._encode = CopyEncoder(bert, bert.config.num_hidden_layers + layer)

    def states(self, input_ids: np.ndarray, *, cls_only: bool = False) -> Tensor:
        """Return the hidden states of (rows, length) ids, in float64. With `cls_only`, those of the first token."""
        return self._encode(torch.from_numpy(input_ids), first_only=cls_only).to(self.device).double()

    def vectors(self, input_ids: np.ndarray, states: Tensor) -> Tensor:
        """Return each cell's vector as (rows, width): the state of <cls> in V2, and the mean of its genes' in V1."""
        if self.has_cls:
            return states[:, 0]
        is_gene = self.is_gene[input_ids]
        return (self.upload(is_gene / is_gene.sum(1, keepdims=True))[:, None] @ states)[:, 0]

    def upload(self, values: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(values), self.device)

    def rows_per_batch(self, length: int) -> int:
        return max(1, self.tokens_per_batch // length)

    def check(self, cells: Dataset) -> None:
        """Require `cells` to be a dataset that was tokenized for this model."""
        check_dataset(cells, self.vocabulary)
        notify_of_cut_cells(cells, self.max_length)

    def read(self, cells: Dataset, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the row and the token ids of each cell at the rising `rows` that has a gene, without any padding."""
        wanted = np.zeros(len(cells), bool)
        wanted[rows] = True
        chosen, numbers = subset(cells, wanted).select_columns("input_ids"), iter(rows.tolist())
        for batch in cut_batches(chosen, self.max_length, self.vocabulary.eos_id):
            for stored, row in zip(batch["input_ids"].to_numpy(zero_copy_only=False), numbers, strict=False):
                tokens = stored[stored != self.vocabulary.pad_id].astype(np.int64)
                check_ids(tokens, len(self.names), f"cell {row} of the dataset")
                if self.is_gene[tokens].any():
                    yield row, tokens

    def count_cells(self, cells: Dataset, rows: np.ndarray) -> np.ndarray:
        """Return the number of cells at `rows` that hold each token, which is 0 for the special ones."""
        counts = np.zeros(len(self.names), np.int64)
        for _, tokens in self.read(cells, rows):
            counts[tokens] += 1
        return counts * self.is_gene

    def tokens_of(self, genes: list[str]) -> np.ndarray:
        """Return the token ids of a list of gene ids, in order and without repeats."""
        known = self.vocabulary.token_ids
        if unknown := [str(gene) for gene in genes if gene not in known or not self.is_gene[known[gene]]]:
            raise InputError(
                f"Not genes of the token dictionary: {first_few(unknown, 10)}. "
                f"Give ids such as {self.names[self.is_gene][0]}."
            )
        return np.array([known[gene] for gene in dict.fromkeys(genes)], np.int64)


def sample_rows(rows: np.ndarray, max_cells: int | None, seed: int) -> np.ndarray:
    """Return at most `max_cells` of the rising `rows`, drawn by the user's `seed` and still in order."""
    check_range("seed", seed, int, at_least=0)
    if max_cells is None:
        return rows
    check_range("max_cells", max_cells, int, at_least=1)
    return np.sort(np.random.default_rng(seed).permutation(rows)[:max_cells])
