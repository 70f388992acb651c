"""Turns the datasets that a trainer is given into tokenised documents."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.text.documents import Documents
from hf_pretrain.errors import InputError


def encode_texts(texts: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
    """Each text's ids as the tokenizer frames them, ending in one EOS."""
    if tokenizer.eos_token_id is None:
        raise InputError("The tokenizer has no EOS token to end documents with. Set its `eos_token`.")
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"A document's `text` is {text!r:.40}, not a string. Filter such rows out of the dataset.")
    encoded = tokenizer(list(texts), return_attention_mask=False, verbose=False)["input_ids"] if texts else []
    return [ids if ids[-1:] == [tokenizer.eos_token_id] else [*ids, tokenizer.eos_token_id] for ids in encoded]


def is_raw_text(example: Any, tokenizer: PreTrainedTokenizerBase | None) -> bool:
    if not isinstance(example, Mapping) or "input_ids" in example or "text" not in example:
        return False
    if tokenizer is None:
        raise InputError("The dataset has `text` but no `input_ids`. Pass a tokenizer as `processing_class`.")
    return True


def as_documents(dataset: Any, tokenizer: PreTrainedTokenizerBase | None) -> Documents:
    """`input_ids` are taken as they are, and `text` is tokenised."""
    from datasets import Dataset, DatasetDict

    if isinstance(dataset, Documents):
        return dataset
    if isinstance(dataset, DatasetDict):
        raise InputError(f"The dataset has the splits {list(dataset)}. Pass one of them.")
    if len(dataset) and is_raw_text(dataset[0], tokenizer):
        if not isinstance(dataset, Dataset) or dataset.format["type"] == "custom":
            dataset = Dataset.from_dict({"text": [dataset[index]["text"] for index in range(len(dataset))]})
        dataset = dataset.with_format(None).map(
            lambda texts: {"input_ids": encode_texts(texts, tokenizer)},
            input_columns="text",
            remove_columns=dataset.column_names,
            batched=True,
            desc="Tokenising",
        )
    return Documents(dataset)
