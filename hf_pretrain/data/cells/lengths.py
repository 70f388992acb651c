"""What a trainer must know of tokenised cells before it starts: how long each is, and which tokens they hold."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hf_pretrain.data.cells.dictionary_files import DataUnpickler, is_pickle
from hf_pretrain.errors import InputError, notify_once

_MOST_TOKENS_READ = 2**27
_CELLS_AT_ONCE = 2048


@dataclass(frozen=True)
class Piece:
    """The tokens of some cells, end to end."""

    tokens: np.ndarray
    lengths: np.ndarray


def tokens_of(example: Any) -> np.ndarray:
    """A row is a mapping with `input_ids`, or the ids themselves, as for transformers' masking collator."""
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
    """Each row's number of tokens. An Arrow dataset has them in its offsets, and any other is read through."""
    if isinstance(dataset, Mapping):
        raise InputError(f"The dataset has the splits {', '.join(map(str, dataset))}. Pass one of them.")
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or isinstance(dataset, str):
        raise InputError(f"Cells are read by index, which a {type(dataset).__name__} cannot do. Use load_from_disk.")
    if (stored := _arrow_cells(dataset)) is None:
        return np.fromiter((len(tokens_of(dataset[row])) for row in range(len(dataset))), np.int32, len(dataset))

    import pyarrow.compute as pc

    column, rows = stored
    lengths = pc.list_value_length(column).fill_null(-1).to_numpy()
    lengths = lengths if rows is None else lengths[rows]
    if lengths.min(initial=0) < 0:
        raise InputError(f"Row {lengths.argmin():,} of the dataset has no `input_ids`. Filter such rows out.")
    return lengths.astype(np.int16) if lengths.max(initial=0) < 2**15 else lengths


def sample_cells(dataset: Any, lengths: np.ndarray) -> Iterator[Piece]:
    """All the cells, or evenly spaced ones of a corpus too large to read at every start. They come in any order."""
    step = max(1, -(-int(lengths.sum()) // _MOST_TOKENS_READ))
    chosen = np.arange(0, len(lengths), step)
    if (stored := _arrow_cells(dataset)) is None:
        for part in _in_parts(chosen):
            yield Piece(np.concatenate([tokens_of(dataset[int(row)]) for row in part]), lengths[part])
        return

    column, rows = stored
    chosen = chosen if rows is None else np.sort(rows[chosen].astype(np.int64))
    ends = np.cumsum([len(chunk) for chunk in column.chunks])
    # Chunk by chunk, since `take` on the whole column would first join all of it in memory.
    for chunk, end, inside in zip(column.chunks, ends, np.split(chosen, chosen.searchsorted(ends)), strict=False):
        for part in _in_parts(inside - (end - len(chunk))):
            cells = chunk.take(part)
            if (tokens := cells.flatten()).null_count:
                raise InputError("A cell has a missing value among its `input_ids`. Filter such rows out.")
            yield Piece(tokens.to_numpy(), cells.value_lengths().to_numpy())


def check_lengths_file(file: str | os.PathLike[str], lengths: np.ndarray) -> None:
    """Say so if the file does not hold `lengths`. The original trainer would have grouped the wrong cells by it."""
    path = Path(file).expanduser()
    is_pickle(path)
    with path.open("rb") as stream:
        try:
            listed = np.fromiter(DataUnpickler(stream).load(), np.int64)
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise InputError(
                f"{path}: not a pickled list of lengths: {error}. Leave example_lengths_file out: it is not needed."
            ) from None
    if len(listed) != len(lengths):
        fault = f"has {len(listed):,} lengths for {len(lengths):,} cells"
    elif not (wrong := listed != lengths).any():
        return
    elif (listed[1:] >= listed[:-1]).all() or (listed[1:] <= listed[:-1]).all():
        fault = "is sorted, not in the dataset's order"
    else:
        fault = f"is wrong for {wrong.sum():,} of {len(lengths):,} cells, first in row {wrong.argmax():,}"
    notify_once(f"{path}: the lengths file {fault}. The cells' true lengths are used, and no file is needed.")


def _arrow_cells(dataset: Any) -> tuple[Any, np.ndarray | None] | None:
    """The stored column, and the rows of it that `shuffle`, `select` or `filter` left. None for any other dataset."""
    import pyarrow as pa
    from datasets import Dataset

    if not isinstance(dataset, Dataset) or dataset.format["type"] == "custom" or "input_ids" not in dataset.features:
        return None
    column = dataset.data.column("input_ids")
    if not (isinstance(column.type, pa.ListType | pa.LargeListType) and pa.types.is_integer(column.type.value_type)):
        return None
    # The public ways to apply this mapping copy every cell.
    return column, table_rows(dataset)


def table_rows(dataset: Any) -> np.ndarray | None:
    """Each example's row in `dataset.data`, after `select`, `filter` or `shuffle`. None if they are in its order."""
    return None if dataset._indices is None else dataset._indices.column(0).to_numpy()


def _in_parts(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + _CELLS_AT_ONCE] for start in range(0, len(rows), _CELLS_AT_ONCE))
