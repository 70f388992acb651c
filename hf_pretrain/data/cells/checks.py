"""Measures tokenized cells, and checks that they and the model fit the vocabulary.

V1 and V2 number most genes differently, and every V2 id is in range for a V1 model. Without these checks, mixing the
two would train without any error.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from datasets import Dataset
from transformers import PreTrainedConfig

from hf_pretrain.data.cells.vocabulary import GeneVocabulary, is_pickle, read_pickle
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.limits import MIB

_MOST_TOKENS_READ = 2**27
_CELLS_AT_ONCE = 2048
_ADVICE = "Give the token dictionary that the cells were tokenized with, or tokenize them again."
_V2_ENDS = 2, 3  # The ids of <cls> and <eos>.
_USUAL_ROUNDINGS = 8, 16, 32, 64, 128, 256  # vocab_size is often rounded up to a multiple of one of these.
_FIRST_CELLS = 256


class CellSample(NamedTuple):
    """Some cells: their token ids concatenated as (tokens,), and their lengths as (cells,)."""

    tokens: np.ndarray
    lengths: np.ndarray


def tokens_of(example: Any) -> np.ndarray:
    """Return one cell's token ids as int64 (length,).

    `example` is a mapping with `input_ids`, or the ids themselves, as for transformers' masking collator.
    """
    if isinstance(example, list | np.ndarray | torch.Tensor):
        example = {"input_ids": example}
    if not isinstance(example, Mapping) or example.get("input_ids") is None:
        found = f"has {', '.join(example)}" if isinstance(example, Mapping) else f"is a {type(example).__name__}"
        raise InputError(f"A cell has no `input_ids`: it {found}. Make the dataset with `hf-pretrain tokenize-cells`.")
    tokens = np.asarray(example["input_ids"])
    if tokens.ndim != 1 or (len(tokens) and tokens.dtype.kind not in "iu"):
        raise InputError(f"A cell's `input_ids` are {tokens.dtype} of shape {tokens.shape}. Give a list of token ids.")
    return tokens.astype(np.int64)


def cell_lengths(dataset: Any) -> np.ndarray:
    """Return each cell's number of tokens. An Arrow dataset has them in its offsets, and any other is read."""
    if isinstance(dataset, Mapping):
        raise InputError(f"The dataset has the splits {', '.join(map(str, dataset))}. Pass one of them.")
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or isinstance(dataset, str):
        raise InputError(f"Cells are read by index, which a {type(dataset).__name__} cannot do. Use load_from_disk.")
    stored = _arrow_cells(dataset)
    if stored is None:
        return np.fromiter((len(tokens_of(dataset[row])) for row in range(len(dataset))), np.int32, len(dataset))

    column, rows = stored
    lengths = pc.list_value_length(column).fill_null(-1).to_numpy()
    lengths = lengths if rows is None else lengths[rows]
    if lengths.min(initial=0) < 0:
        raise InputError(f"Row {lengths.argmin():,} of the dataset has no `input_ids`. Filter such rows out.")
    return lengths.astype(np.int16) if lengths.max(initial=0) < 2**15 else lengths


def sample_cells(dataset: Any, lengths: np.ndarray) -> Iterator[CellSample]:
    """Yield all the cells in any order, or evenly spaced ones if the corpus is too large to read at every start."""
    step = max(1, -(-int(lengths.sum()) // _MOST_TOKENS_READ))
    chosen = np.arange(0, len(lengths), step)
    stored = _arrow_cells(dataset)
    if stored is None:
        for part in _in_parts(chosen):
            yield CellSample(np.concatenate([tokens_of(dataset[int(row)]) for row in part]), lengths[part])
        return

    column, rows = stored
    chosen = chosen if rows is None else np.sort(rows[chosen].astype(np.int64))
    ends = np.cumsum([len(chunk) for chunk in column.chunks])
    # Chunk by chunk, since `take` on the whole column would first join all of it in memory.
    for chunk, end, inside in zip(column.chunks, ends, np.split(chosen, chosen.searchsorted(ends)), strict=False):
        for part in _in_parts(inside - (end - len(chunk))):
            cells = chunk.take(part)
            tokens = cells.flatten()
            if tokens.null_count:
                raise InputError("A cell has a missing value among its `input_ids`. Filter such rows out.")
            yield CellSample(tokens.to_numpy(), cells.value_lengths().to_numpy())


def check_lengths_file(file: str | os.PathLike[str], lengths: np.ndarray) -> None:
    """Give a notice if a pickled list differs from `lengths`. The original trainer grouped cells by that list."""
    path = Path(file).expanduser()
    is_pickle(path, largest=256 * MIB)  # Raises for a file that is unreadable, too large or a Git LFS pointer.
    advice = "Leave example_lengths_file out: it is not needed."
    listed = read_pickle(path, "a pickled list of lengths", advice, lambda data: np.fromiter(data, np.int64))
    if len(listed) != len(lengths):
        problem = f"has {len(listed):,} lengths for {len(lengths):,} cells"
    elif (listed == lengths).all():
        return
    elif (listed[1:] >= listed[:-1]).all() or (listed[1:] <= listed[:-1]).all():
        problem = "is sorted, not in the dataset's order"
    else:
        wrong = listed != lengths
        problem = f"is wrong for {wrong.sum():,} of {len(lengths):,} cells, first in row {wrong.argmax():,}"
    notify_once(f"{path}: the lengths file {problem}. The cells' true lengths are used, and no file is needed.")


def _arrow_cells(dataset: Any) -> tuple[Any, np.ndarray | None] | None:
    """Return an Arrow dataset's stored `input_ids` and its `table_rows`, or None for any other dataset."""
    if not isinstance(dataset, Dataset) or dataset.format["type"] == "custom" or "input_ids" not in dataset.features:
        return None
    column = dataset.data.column("input_ids")
    if not (isinstance(column.type, pa.ListType | pa.LargeListType) and pa.types.is_integer(column.type.value_type)):
        return None
    return column, table_rows(dataset)


def table_rows(dataset: Any) -> np.ndarray | None:
    """Return each example's row in `dataset.data` after `select`, `filter` or `shuffle`, or None if unchanged.

    This reads a private attribute of `datasets`, because the public ways to apply the mapping copy every cell.
    """
    return None if dataset._indices is None else dataset._indices.column(0).to_numpy()


def _in_parts(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + _CELLS_AT_ONCE] for start in range(0, len(rows), _CELLS_AT_ONCE))


def check_model(config: PreTrainedConfig, vocabulary: GeneVocabulary) -> None:
    """Require the model's `vocab_size` and `pad_token_id` to fit the vocabulary."""
    size = len(vocabulary)
    if config.vocab_size != size:
        sizes = f"The model's vocab_size is {config.vocab_size:,}, but the token dictionary has {size:,} tokens"
        if all(config.vocab_size != size + -size % multiple for multiple in _USUAL_ROUNDINGS):
            raise InputError(f"{sizes}. Give the model's own dictionary, or build it with vocab_size={size}.")
        notify_once(f"{sizes}. The rest is taken to be rounding, and stays unused.")
    if config.pad_token_id not in (None, vocabulary.pad_id):
        raise InputError(
            f"The model's pad_token_id is {config.pad_token_id}, but <pad> is {vocabulary.pad_id} in the token "
            f"dictionary. Build it with pad_token_id={vocabulary.pad_id}."
        )


def check_first_cells(dataset: Any, vocabulary: GeneVocabulary, name: str) -> None:
    """Check the ids of the first cells of a `datasets.Dataset`, which is enough to tell V1 from V2."""
    cells = dataset.select_columns("input_ids").with_format(None)[:_FIRST_CELLS]["input_ids"]
    count_tokens(sample_cells(cells, cell_lengths(cells)), vocabulary, name, as_stored=True)


def count_tokens(samples: Iterable[CellSample], vocabulary: GeneVocabulary, name: str, as_stored: bool) -> np.ndarray:
    """Return how often each id occurs, as (vocabulary size,). Raise if another dictionary made the cells.

    Args:
        name: What to call the cells in an error.
        as_stored: Whether the model gets the cells as they are stored. A user's collator might add `<cls>` itself.
    """
    counts = np.zeros(len(vocabulary), np.int64)
    first, last = _V2_ENDS if vocabulary.cls_id is None else (vocabulary.cls_id, vocabulary.eos_id)
    cells = with_cls = with_both = 0
    for sample in samples:
        check_ids(sample.tokens, len(vocabulary), name)
        counts += np.bincount(sample.tokens.astype(np.intp), minlength=len(counts))
        lengths = sample.lengths[sample.lengths > 0]
        ends = lengths.cumsum()
        has_cls = sample.tokens[ends - lengths] == first
        cells, with_cls = cells + len(lengths), with_cls + has_cls.sum()
        with_both += (has_cls & (sample.tokens[ends - 1] == last) & (lengths > 2)).sum()

    if vocabulary.cls_id is None and with_both == cells > 1:
        raise InputError(
            f"Every cell of {name} starts with id {first} and ends with id {last}, which are V2's <cls> and <eos>, "
            f"but the token dictionary has neither. {_ADVICE}"
        )
    if as_stored and vocabulary.cls_id is not None and with_cls < cells:
        raise InputError(f"The token dictionary has <cls>, but cells of {name} do not start with it. {_ADVICE}")
    return counts


def check_unmasked(counts: np.ndarray, vocabulary: GeneVocabulary, name: str) -> None:
    """Refuse cells that contain the id of `<mask>`, given the result of `count_tokens`."""
    if counts[vocabulary.mask_id]:
        raise InputError(f"Cells of {name} hold id {vocabulary.mask_id}, which is the dictionary's <mask>. {_ADVICE}")


def check_ids(ids: Any, size: int, name: str) -> None:
    """Require all `ids` to be below `size`. On a GPU, a larger one fails with an assertion that names nothing."""
    lowest, highest = (int(ids.min()), int(ids.max())) if len(ids) else (0, 0)
    if lowest < 0 or highest >= size:
        raise InputError(
            f"There is a token id {lowest if lowest < 0 else highest} in {name}, "
            f"but the token dictionary has {size:,} tokens. {_ADVICE}"
        )


def check_batch_ids(batch: Any, size: int) -> None:
    """Run `check_ids` on a batch, and name the dataset's row if the batch knows it."""
    ids = batch["input_ids"]
    try:
        check_ids(ids, size, "a batch")
    except InputError:
        for row, number in zip(ids, getattr(batch, "row_numbers", ()), strict=False):
            check_ids(row, size, f"a batch, from cell {number + 1:,} of the dataset")
        raise


def check_positions(batch: Any, config: PreTrainedConfig, name: str) -> None:
    """Require the model to have a position embedding for every token of the batch."""
    positions = batch.get("position_ids")
    length = batch["input_ids"].shape[1] if positions is None else int(positions.max()) + 1
    limit = getattr(config, "max_position_embeddings", length)
    if length > limit:
        raise InputError(
            f"{name} has {length:,} tokens, but the model has {limit:,} positions. "
            f"Cut the cells to {limit:,} tokens, or raise max_position_embeddings."
        )
