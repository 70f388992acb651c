"""Embeddings that summarize many cells: those of cell states, which perturbation aims at, and those of genes."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from datasets import Dataset
from torch import nn

from hf_pretrain.cells.encoder import CellEncoder, sample_rows
from hf_pretrain.data.cells.checks import cell_lengths
from hf_pretrain.data.cells.report import progress_bar, unknown_attribute
from hf_pretrain.data.cells.tokenized import attribute_names, attribute_of
from hf_pretrain.data.cells.vocabulary import DictionarySource, GeneVocabulary
from hf_pretrain.errors import InputError

Summary = Literal["mean", "median"]
_CELLS_SORTED_AT_ONCE = 4096


def state_embeddings(
    model: nn.Module,
    cells: Dataset,
    token_dictionary: DictionarySource | GeneVocabulary,
    attribute: str,
    *,
    layer: int = -1,
    summary: Summary = "mean",
    max_cells: int | None = 1000,
    seed: int = 42,
    tokens_per_batch: int | None = None,
) -> dict[Any, np.ndarray]:
    """Return a vector for each value of the column `attribute`, to give to `perturb_cells` as `states`.

    A cell's vector is the state of its <cls> in V2, and the mean state of its genes in V1.

    Args:
        summary: How a state's cells are combined in each dimension. Of two middle values, the median is the lower.
        max_cells: The most cells to use for a state, drawn by `seed`.
    """
    encoder = CellEncoder(model, token_dictionary, layer, tokens_per_batch)
    encoder.check(cells)
    if attribute not in (names := attribute_names(cells)):
        raise unknown_attribute(attribute, names)
    values = attribute_of(cells, attribute)
    if pa.types.is_nested(values.type):
        raise InputError(f"The attribute {attribute} has several values for each cell, so it cannot name a state.")
    usable = np.flatnonzero((cell_lengths(cells) > 0) & ~values.is_null(nan_is_null=True).to_numpy(False))
    states = values.take(usable).dictionary_encode()
    rows = {
        name: sample_rows(usable[states.indices.to_numpy() == code], max_cells, seed)
        for code, name in enumerate(states.dictionary.to_pylist())
    }
    return summarize_states(encoder, cells, rows, summary)


def summarize_states(
    encoder: CellEncoder, cells: Dataset, rows: Mapping[Any, np.ndarray], summary: Summary
) -> dict[Any, np.ndarray]:
    """Return the mean or median vector of the cells at each state's `rows`."""
    if summary not in ("mean", "median"):
        raise InputError(f"The summary is {summary!r}, but must be mean or median.")
    states = {}
    for name, own_rows in rows.items():
        batches = _equal_lengths(encoder, cells, own_rows, f"Embedding {name}")
        parts = [encoder.vectors(ids, encoder.states(ids, cls_only=encoder.has_cls)) for ids in batches]
        if not parts:
            raise InputError(f"No cell of the state {name} has a gene.")
        vectors = torch.cat(parts).cpu()
        states[name] = (vectors.mean(0) if summary == "mean" else vectors.median(0).values).numpy()
    return states


def embed_genes(
    model: nn.Module,
    cells: Dataset,
    token_dictionary: DictionarySource | GeneVocabulary,
    *,
    layer: int = -1,
    tokens_per_batch: int | None = None,
) -> pd.DataFrame:
    """Return each gene's mean hidden state over the cells that hold it, with a row for each such gene, by its id."""
    encoder = CellEncoder(model, token_dictionary, layer, tokens_per_batch)
    encoder.check(cells)
    return average_genes(encoder, cells, np.arange(len(cells)))[0]


def average_genes(encoder: CellEncoder, cells: Dataset, rows: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    """Return what `embed_genes` does for the cells at `rows`, and the number of cells behind each of its rows."""
    counts = np.zeros(len(encoder.names), np.int64)
    sums = torch.zeros(len(counts), encoder.bert.config.hidden_size, dtype=torch.float64, device=encoder.device)
    for input_ids in _equal_lengths(encoder, cells, rows, "Embedding"):
        sums.index_add_(0, encoder.upload(input_ids.ravel()), encoder.states(input_ids).flatten(0, 1))
        np.add.at(counts, input_ids, 1)
    seen = np.flatnonzero(counts * encoder.is_gene)
    means = (sums.cpu().numpy()[seen] / counts[seen, None]).astype(np.float32)
    return pd.DataFrame(means, index=pd.Index(encoder.names[seen], name="gene")), counts[seen]


def _equal_lengths(encoder: CellEncoder, cells: Dataset, rows: np.ndarray, activity: str) -> Iterator[np.ndarray]:
    """Yield the cells' token ids in batches of (rows, length) that need no padding, in no particular order."""
    waiting = (tokens for _, tokens in encoder.read(cells, rows))
    with progress_bar(activity, len(rows), "cells") as progress:
        while block := sorted(itertools.islice(waiting, _CELLS_SORTED_AT_ONCE), key=len):
            for length, alike in itertools.groupby(block, len):
                while batch := list(itertools.islice(alike, encoder.rows_per_batch(length))):
                    yield np.stack(batch)
                    progress.update(len(batch))
