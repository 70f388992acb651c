"""Computes an embedding of each cell with a trained Geneformer model.

The cells come from a tokenized dataset or from files of counts. Either source has a row for every cell of the input,
even one that tokenizing drops, so that the results line up with the input.
"""

import contextlib
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset
from scipy import sparse
from transformers import BertForSequenceClassification, PreTrainedConfig, PreTrainedModel

from hf_pretrain.cells.components import log_count_matrix, token_matrix
from hf_pretrain.data.cells.checks import check_first_cells, check_ids, check_model
from hf_pretrain.data.cells.corpus import CellAttributes, CellCorpus, common_type
from hf_pretrain.data.cells.count_file import reading
from hf_pretrain.data.cells.ranking import Ranker
from hf_pretrain.data.cells.report import progress_bar
from hf_pretrain.data.cells.rows import pad_cells
from hf_pretrain.data.cells.tokenized import attribute_names, attribute_of, count_longer, cut_batches
from hf_pretrain.data.cells.vocabulary import DictionarySource, GeneVocabulary, as_vocabulary, require_medians
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.fastpaths.unpadded_bert import model_fallback_reason, unpadded
from hf_pretrain.files.count_options import CountOptions
from hf_pretrain.ops.devices import upload
from hf_pretrain.ops.varlen_attention import without_cudnn_attention

Mode = Literal["cell", "cls"]
Blocks = Generator[tuple[np.ndarray, list[np.ndarray]], None, None]
"""Yields row numbers, and the token ids of the cell in each of those rows."""


class CellOutputs(NamedTuple):
    """Results with one row for each cell of the input. A cell without tokens has a row of NaN."""

    embeddings: np.ndarray
    """(cells, hidden size)."""
    probabilities: np.ndarray | None
    """(cells, classes) if the model is a classifier, and otherwise None."""


class DatasetSource:
    """The cells of a tokenized dataset, cut to `max_length` tokens."""

    baseline = "token_pca"

    def __init__(self, dataset: Dataset, vocabulary: GeneVocabulary, max_length: int) -> None:
        self.dataset, self.vocabulary, self.max_length = dataset, vocabulary, max_length

    def __len__(self) -> int:
        return len(self.dataset)

    def names_and_attributes(self) -> tuple[pa.Array, dict[str, pa.Array]]:
        """Return each cell's name, or its row number if it has none, and the other columns."""
        attributes = {name: attribute_of(self.dataset, name) for name in attribute_names(self.dataset)}
        return attributes.pop("cell_name", pa.array(np.arange(len(self)))).cast(pa.string()), attributes

    def baseline_matrix(self, rows: np.ndarray) -> sparse.csr_array:
        """Return the `token_matrix` of the cells in `rows`, uncut."""
        cells = self.dataset.select_columns("input_ids").with_format(None)[rows.tolist()]["input_ids"]
        return token_matrix(cells, len(self.vocabulary), self.vocabulary.special_ids)

    def blocks(self) -> Blocks:
        """Yield the cells that have any tokens, in order."""
        notify_of_cut_cells(self.dataset, self.max_length)
        start = 0
        for batch in cut_batches(self.dataset.select_columns("input_ids"), self.max_length, self.vocabulary.eos_id):
            rows = np.flatnonzero(batch["length"].to_numpy())
            yield start + rows, list(batch["input_ids"].to_numpy(zero_copy_only=False)[rows])
            start += len(batch)


class CountsSource:
    """The cells in files of counts, tokenized as they are read. `corpus.report` is complete after `blocks`."""

    baseline = "pca"

    def __init__(
        self, paths: list[Path], vocabulary: GeneVocabulary, max_length: int, options: CountOptions, scratch: Path
    ) -> None:
        require_medians(vocabulary)
        self.vocabulary, self.ranker = vocabulary, Ranker(vocabulary, max_length)
        self.corpus = CellCorpus(paths, options, self.ranker.token_ids, scratch)
        self.corpus.check(CellAttributes((), paths))

        self._is_kept = np.zeros(len(self), bool)
        self._names: dict[Path, pa.Array] = {}
        self._attributes: list[dict[str, pa.Array]] = []
        for path in paths:
            with self.corpus.open(path) as file, reading(path):
                rows = slice(0, file.matrix.shape[0])
                self._names[path] = file.cell_names(rows).cast(pa.string())
                columns = {name: read(rows) for name, read in file.attributes.items() if read is not file.cell_names}
            source = {"source_file": pa.repeat(str(path), rows.stop)} if len(paths) > 1 else {}
            self._attributes.append(source | columns)

    def __len__(self) -> int:
        return self.corpus.size

    def names_and_attributes(self) -> tuple[pa.Array, dict[str, pa.Array]]:
        """Return each cell's name, and every attribute that any of the files has."""
        return pa.concat_arrays(self._names.values()), _joined(self._attributes, list(map(len, self._names.values())))

    def baseline_matrix(self, rows: np.ndarray) -> sparse.csr_array:
        """Read the `log_count_matrix` of ascending `rows`, which `blocks` has yielded."""
        return log_count_matrix(self.corpus, self.vocabulary, np.flatnonzero(self._is_kept).searchsorted(rows))

    def blocks(self) -> Blocks:
        """Yield the cells that pass the filter and have a known gene, in order."""
        starts = dict(zip(self._names, np.cumsum([0, *map(len, self._names.values())]), strict=False))
        with contextlib.closing(self.corpus.rank(None, self.ranker)) as blocks:
            for file, ranked in blocks:
                rows = starts[file.path] + ranked.cells
                self._is_kept[rows] = True
                yield rows, np.split(ranked.tokens, ranked.offsets[1:-1])


def check_mode_and_layer(config: PreTrainedConfig, vocabulary: GeneVocabulary, mode: Mode, layer: int) -> None:
    """Require the model to have the token and the layer that the embedding is taken from."""
    if mode not in ("cell", "cls"):
        raise InputError(f"The mode is {mode!r}, but must be cell or cls.")
    if mode == "cls" and vocabulary.cls_id is None:
        raise InputError("--emb_mode cls: this model's cells have no <cls> token. Use --emb_mode cell.")
    layers = config.num_hidden_layers
    if not -layers <= layer <= 0:
        raise InputError(
            f"--emb_layer {layer}: give 0 for the last layer, -1 for the one before it, and so on down to {-layers}."
        )


def check_dataset(cells: Dataset, vocabulary: GeneVocabulary) -> None:
    """Require `cells` to be a dataset that was tokenized with this vocabulary."""
    if not isinstance(cells, Dataset) or "input_ids" not in cells.column_names:
        raise InputError("Give the cells as one datasets.Dataset with `input_ids`, as load_from_disk returns it.")
    check_first_cells(cells, vocabulary, "the dataset")


def notify_of_cut_cells(cells: Dataset, max_length: int) -> None:
    if longer := count_longer(cells, max_length):
        notify_once(f"Cells cut to the model's {max_length:,} tokens: {longer:,}.")


@torch.inference_mode()
def embed_cells(
    model: PreTrainedModel,
    cells: Dataset | DatasetSource | CountsSource,
    vocabulary: DictionarySource | GeneVocabulary,
    *,
    mode: Mode = "cell",
    layer: int = -1,
    tokens_per_batch: int = 4096,
) -> CellOutputs:
    """Embed `cells`, a dataset with `input_ids`, and return the results in its order. Puts the model in eval mode.

    Args:
        vocabulary: The model's token dictionary: a dict, its pickle or JSON file, or a `GeneVocabulary`.
        mode: "cell" averages the hidden states of a cell's genes, and "cls" takes that of its first token.
        layer: 0 is the last layer's output, and -1 the one before it.
        tokens_per_batch: Limits the memory used. It counts padding too.
    """
    config, vocabulary = model.eval().config, as_vocabulary(vocabulary)
    check_mode_and_layer(config, vocabulary, mode, layer)
    check_model(config, vocabulary)
    if isinstance(cells, DatasetSource | CountsSource):
        source = cells
    else:
        check_dataset(cells, vocabulary)
        source = DatasetSource(cells, vocabulary, config.max_position_embeddings)
    is_classifier = isinstance(model, BertForSequenceClassification)
    depth = config.num_hidden_layers + layer
    special_ids = torch.tensor(vocabulary.special_ids, device=model.device)
    embeddings = np.full((len(source), config.hidden_size), np.nan, np.float32)
    probabilities = np.full((len(source), config.num_labels), np.nan, np.float32) if is_classifier else None

    with contextlib.closing(padded_batches(source, vocabulary, tokens_per_batch)) as batches, without_cudnn_attention():
        for rows, input_ids in batches:
            input_ids = upload(input_ids, model.device)
            inputs = {"input_ids": input_ids, "attention_mask": input_ids != vocabulary.pad_id}
            if probabilities is None:
                states = hidden_states(model.base_model, depth, inputs).float()
            else:  # A classifier's outputs come from two different layers, which only the stock forward pass returns.
                outputs = model(**inputs, output_hidden_states=True)
                states = outputs.hidden_states[depth].float()
                probabilities[rows] = outputs.logits.float().softmax(-1).cpu().numpy()
            is_gene = ~torch.isin(input_ids, special_ids)[..., None]
            pooled = states[:, 0] if mode == "cls" else (states * is_gene).sum(1) / is_gene.sum(1).clamp(min=1)
            embeddings[rows] = pooled.cpu().numpy()
    return CellOutputs(embeddings, probabilities)


def hidden_states(bert: PreTrainedModel, depth: int, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    """Run only the first `depth` layers, and return their output as (batch, length, hidden size)."""
    # On a GPU, the unpadded encoder would wait for the device to read each batch's lengths.
    is_unpadded = bert.device.type == "cpu" and model_fallback_reason(bert) is None
    layers = bert.encoder.layer
    bert.encoder.layer = layers[:depth]
    try:
        with unpadded(bert) if is_unpadded else contextlib.nullcontext():
            return bert(**inputs, output_hidden_states=False).last_hidden_state
    finally:
        bert.encoder.layer = layers


def padded_batches(
    source: DatasetSource | CountsSource, vocabulary: GeneVocabulary, tokens_per_batch: int
) -> Generator[tuple[np.ndarray, torch.Tensor], None, None]:
    """Yield row numbers as (batch,) and padded token ids as (batch, length), grouping cells of similar length.

    A batch has at least one cell, even if that exceeds `tokens_per_batch`.
    """
    with progress_bar("Embedding", len(source), "cells") as progress, contextlib.closing(source.blocks()) as blocks:
        for rows, cells in blocks:
            waiting = np.argsort([-len(cell) for cell in cells], kind="stable")
            while len(waiting):
                batch_size = max(1, tokens_per_batch // len(cells[waiting[0]]))
                taken, waiting = waiting[:batch_size], waiting[batch_size:]
                input_ids = pad_cells([cells[at] for at in taken], vocabulary.pad_id)["input_ids"]
                check_ids(input_ids, len(vocabulary), "the cells")
                yield rows[taken], input_ids
                progress.update(len(taken))


def _joined(files: Sequence[Mapping[str, pa.Array]], sizes: Sequence[int]) -> dict[str, pa.Array]:
    """Concatenate the files' attributes, with nulls for the cells of a file that lacks one."""
    joined = {}
    for name in dict.fromkeys(name for file in files for name in file):
        kind = common_type({file[name].type for file in files if name in file})
        parts = [file.get(name, pa.nulls(size)).cast(kind) for file, size in zip(files, sizes, strict=True)]
        joined[name] = pa.concat_arrays(parts)
    return joined
