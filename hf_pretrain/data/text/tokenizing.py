"""Turns the datasets that a trainer is given into tokenised documents."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.text.columns import notify_of_ignored_columns
from hf_pretrain.data.text.documents import Documents, notify_of_ignored_arrow_columns
from hf_pretrain.errors import InputError


def encode_texts(texts: Sequence[str], tokenizer: PreTrainedTokenizerBase, legacy: bool = False) -> list[list[int]]:
    """Each text's ids as the tokenizer frames them, with at most one BOS at the start and an EOS at the end.

    Args:
        legacy: Keep a repeated BOS, for a run that began with it. Without it the documents would pack differently.
    """
    if tokenizer.eos_token_id is None:
        raise InputError("The tokenizer has no EOS token to end documents with. Set its `eos_token`.")
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"A document's `text` is {text!r:.40}, not a string. Filter such rows out of the dataset.")
    encoded = tokenizer(list(texts), return_attention_mask=False, verbose=False)["input_ids"] if texts else []
    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    for ids in encoded:
        while not legacy and ids[:2] == [bos, bos]:  # A chat template writes one, and the tokenizer adds another.
            del ids[0]
    return [ids if ids[-1:] == [eos] else [*ids, eos] for ids in encoded]


def texts_of(examples: Iterable[Mapping[str, Any]]) -> list[Any]:
    texts = []
    for example in examples:
        notify_of_ignored_columns(example, used=["text"])
        texts.append(example.get("text"))
    return texts


def is_raw_text(example: Any, tokenizer: PreTrainedTokenizerBase | None) -> bool:
    if not isinstance(example, Mapping) or "input_ids" in example or "text" not in example:
        return False
    if tokenizer is None:
        raise InputError("The dataset has `text` but no `input_ids`. Pass a tokenizer as `processing_class`.")
    return True


def as_documents(
    dataset: Any, tokenizer: PreTrainedTokenizerBase | None, split: bool = True, legacy: bool = False
) -> Documents:
    """`input_ids` are taken as they are, and `text` is tokenised. The options are those of `Documents`."""
    from datasets import Dataset, DatasetDict

    if isinstance(dataset, Documents):
        return dataset
    if isinstance(dataset, DatasetDict):
        raise InputError(f"The dataset has the splits {list(dataset)}. Pass one of them.")
    if len(dataset) and is_raw_text(dataset[0], tokenizer):
        if not isinstance(dataset, Dataset) or dataset.format["type"] == "custom":
            dataset = Dataset.from_dict({"text": texts_of(dataset[index] for index in range(len(dataset)))})
        notify_of_ignored_arrow_columns(dataset, used=["text"])
        dataset = dataset.with_format(None).map(
            lambda texts: {"input_ids": encode_texts(texts, tokenizer, legacy)},
            input_columns="text",
            remove_columns=dataset.column_names,
            batched=True,
            desc="Tokenising",
        )
    return Documents(dataset, split=split, legacy=legacy)
