"""Finds a run's vocabulary among its arguments, its dataset's folder and its model's, which must all agree."""

import dataclasses
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hf_pretrain.data.cells.dictionary_files import DictionarySource
from hf_pretrain.data.cells.vocabulary import GeneVocabulary
from hf_pretrain.errors import InputError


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
            raise InputError(f"{place}: has other gene ids than the token dictionary. Tokenize the cells with its own.")
    if gene_medians is not None:
        return GeneVocabulary.load(vocabulary.token_ids, gene_medians)
    medians = (each.medians for each in found if each.medians and each.token_ids == vocabulary.token_ids)
    return dataclasses.replace(vocabulary, medians=next(medians, None))


def check_folder(dataset: Any, vocabulary: GeneVocabulary) -> None:
    file = _first_file(dataset)
    if file and file.name.startswith("data-"):  # What `map` wrote may hold other ids than the folder's own files.
        saved = _saved_with(dataset)
        if saved is not None and saved.token_ids != vocabulary.token_ids:
            raise InputError(f"{file.parent}: was tokenized with other gene ids than the dictionary's. Give its own.")


def _saved_with(dataset: Any) -> GeneVocabulary | None:
    file = _first_file(dataset)
    return GeneVocabulary.from_folder(file.parent) if file else None


def _first_file(dataset: Any) -> Path | None:
    files = getattr(dataset, "cache_files", None)
    return Path(files[0]["filename"]) if files and isinstance(files, list) else None
