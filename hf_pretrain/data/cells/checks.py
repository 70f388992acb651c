"""Checks that a model and tokenised cells fit a vocabulary.

V1 and V2 give most genes different ids, and every V2 id is in range for a V1 model, so a mix-up raises nothing itself.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from transformers import PreTrainedConfig

from hf_pretrain.data.cells.lengths import Piece, cell_lengths, sample_cells
from hf_pretrain.data.cells.vocabulary import GeneVocabulary
from hf_pretrain.errors import InputError, notify_once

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
