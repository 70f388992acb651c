"""What a trainer must know of tokenised cells before it starts: how long each is, and which tokens they hold."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig

from hf_pretrain.data.cells.dictionary_files import DataUnpickler, is_pickle
from hf_pretrain.data.cells.vocabulary import GeneVocabulary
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


# Checks that a model and tokenised cells fit a vocabulary.
#
# V1 and V2 number most genes differently, and every V2 id is in range for a V1 model, so a mix-up raises no error.


_CURE = "Give the token dictionary that the cells were tokenised with, or tokenise them again."
_V2_ENDS = 2, 3
_USUAL_ROUNDINGS = 8, 16, 32, 64, 128, 256
_FIRST_CELLS = 256


def check_model(config: PreTrainedConfig, vocabulary: GeneVocabulary) -> None:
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
    """A quick look at a `datasets.Dataset`, which is enough to tell V1 from V2."""
    cells = dataset.select_columns("input_ids").with_format(None)[:_FIRST_CELLS]["input_ids"]
    count_tokens(sample_cells(cells, cell_lengths(cells)), vocabulary, name, as_stored=True)


def count_tokens(pieces: Iterable[Piece], vocabulary: GeneVocabulary, name: str, as_stored: bool) -> np.ndarray:
    """How often each id occurs. Refuses cells that another dictionary made.

    Args:
        as_stored: Whether the model will see the cells' own ends, which a user's collator might add to.
    """
    counts = np.zeros(len(vocabulary), np.int64)
    first, last = _V2_ENDS if vocabulary.cls_id is None else (vocabulary.cls_id, vocabulary.eos_id)
    cells = opened = enclosed = 0
    for piece in pieces:
        check_ids(piece.tokens, len(vocabulary), name)
        counts += np.bincount(piece.tokens.astype(np.intp), minlength=len(counts))
        lengths = piece.lengths[piece.lengths > 0]
        ends = lengths.cumsum()
        starts_right = piece.tokens[ends - lengths] == first
        cells, opened = cells + len(lengths), opened + starts_right.sum()
        enclosed += (starts_right & (piece.tokens[ends - 1] == last) & (lengths > 2)).sum()

    if vocabulary.cls_id is None and enclosed == cells > 1:
        raise InputError(
            f"Every cell of {name} starts with id {first} and ends with id {last}, which are V2's <cls> and <eos>, "
            f"but the token dictionary has neither. {_CURE}"
        )
    if as_stored and vocabulary.cls_id is not None and opened < cells:
        raise InputError(f"The token dictionary has <cls>, but cells of {name} do not start with it. {_CURE}")
    return counts


def check_unmasked(counts: np.ndarray, vocabulary: GeneVocabulary, name: str) -> None:
    if counts[vocabulary.mask_id]:
        raise InputError(f"Cells of {name} hold id {vocabulary.mask_id}, which is the dictionary's <mask>. {_CURE}")


def check_ids(ids: Any, size: int, name: str) -> None:
    """An id outside the embedding would end a GPU run with an assertion that names nothing."""
    lowest, highest = (int(ids.min()), int(ids.max())) if len(ids) else (0, 0)
    if lowest < 0 or highest >= size:
        raise InputError(
            f"There is a token id {lowest if lowest < 0 else highest} in {name}, "
            f"but the token dictionary has {size:,} tokens. {_CURE}"
        )


def check_positions(batch: Any, config: PreTrainedConfig, name: str) -> None:
    positions = batch.get("position_ids")
    length = batch["input_ids"].shape[1] if positions is None else int(positions.max()) + 1
    if length > (most := getattr(config, "max_position_embeddings", length)):
        raise InputError(
            f"{name} has {length:,} tokens, but the model has {most:,} positions. "
            f"Cut the cells to {most:,} tokens, or raise max_position_embeddings."
        )
