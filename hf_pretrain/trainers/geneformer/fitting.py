"""Finds a run's vocabulary, and checks that it is the model's and the data's.

V1 and V2 give most genes different ids, and every V2 id is in range for a V1 model, so a mix-up raises nothing itself.
"""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hf_pretrain.data.cells.dictionary_files import DictionarySource
from hf_pretrain.data.cells.lengths import Piece
from hf_pretrain.data.cells.vocabulary import GeneVocabulary
from hf_pretrain.errors import InputError, notify_once

_CURE = "Give the token dictionary that the cells were tokenised with."
_V2_ENDS = 2, 3
_USUAL_ROUNDINGS = 8, 16, 32, 64, 128, 256


def find_vocabulary(
    token_dictionary: DictionarySource | GeneVocabulary | None,
    gene_medians: DictionarySource | None,
    tokenizer: Any,
    dataset: Any,
    config: PreTrainedConfig,
) -> GeneVocabulary:
    """The one given, or else that of the tokenizer, the dataset's folder or the model's. Medians are found likewise."""
    given = token_dictionary
    if given is not None and not isinstance(given, GeneVocabulary):
        given = GeneVocabulary.load(given)
    of_tokenizer = GeneVocabulary.from_tokenizer(tokenizer) if isinstance(tokenizer, PreTrainedTokenizerBase) else None
    of_model = GeneVocabulary.from_folder(config.name_or_path) if config.name_or_path else None
    found = [each for each in (given, of_tokenizer, _saved_with(dataset), of_model) if each is not None]
    if not found:
        raise InputError("No gene vocabulary is saved with the dataset or the model. Pass token_dictionary.")
    vocabulary = found[0]
    for other, place in (of_tokenizer, "processing_class"), (of_model, config.name_or_path):
        if other is not None and other.token_ids != vocabulary.token_ids:
            raise InputError(f"{place}: has other gene ids than the token dictionary. Tokenise the cells with its own.")
    if gene_medians is not None:
        return GeneVocabulary.load(vocabulary.token_ids, gene_medians)
    medians = (each.medians for each in found if each.medians and each.token_ids == vocabulary.token_ids)
    return dataclasses.replace(vocabulary, medians=next(medians, None))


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


def check_folder(dataset: Any, vocabulary: GeneVocabulary) -> None:
    file = _first_file(dataset)
    if file and file.name.startswith("data-"):  # What `map` wrote may hold other ids than the folder's own files.
        saved = _saved_with(dataset)
        if saved is not None and saved.token_ids != vocabulary.token_ids:
            raise InputError(f"{file.parent}: was tokenised with other gene ids than the token dictionary's. {_CURE}")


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
    if as_stored and counts[vocabulary.mask_id]:
        raise InputError(f"Cells of {name} hold id {vocabulary.mask_id}, which is the dictionary's <mask>. {_CURE}")
    return counts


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


def _saved_with(dataset: Any) -> GeneVocabulary | None:
    file = _first_file(dataset)
    return GeneVocabulary.from_folder(file.parent) if file else None


def _first_file(dataset: Any) -> Path | None:
    files = getattr(dataset, "cache_files", None)
    return Path(files[0]["filename"]) if files and isinstance(files, list) else None
