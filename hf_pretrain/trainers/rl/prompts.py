"""Tokenizes a dataset of prompts, sets their order, and finds the tokens that start and end a text."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_pretrain.data.rows import Batch, Rows
from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.trainers.base.checks import context_length

KEYWORDS = ("samples", "prompts", "outputs", "tokenizer")  # Passed to a user's function, so no column may use them.
_NOT_METADATA = ("prompt", "input_ids", "attention_mask")


@dataclass(frozen=True)
class Prompt:
    """One tokenized prompt, with the other columns of its row."""

    index: int  # Its row in the dataset.
    ids: list[int]
    metadata: dict[str, Any]
    was_cut: bool
    position: int  # Counts on across epochs. It seeds the response, whichever chunk or process samples it.


class PromptSet(Rows):
    """Tokenized prompts, addressed by position.

    Args:
        dataset: Strings, or rows with `prompt` or `input_ids`. A row's other columns are metadata.
        name: What messages call the dataset.
        seed: Shuffles each epoch. None keeps the dataset's order.
        longest: Prompts are cut to this many tokens, on the tokenizer's `truncation_side`.
        start_token: Replaces an empty prompt.
    """

    def __init__(
        self,
        dataset: Any,
        name: str,
        tokenizer: PreTrainedTokenizerBase | None,
        *,
        seed: int | None,
        longest: int | None,
        start_token: int | None,
        vocab_size: int,
    ) -> None:
        is_a_sequence = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if isinstance(dataset, str | IterableDataset) or hasattr(dataset, "keys") or not is_a_sequence:
            raise InputError(f"{name} is a {type(dataset).__name__}. Give a list or a map-style dataset of prompts.")
        self._name, self._tokenizer, self._seed, self._longest = name, tokenizer, seed, longest
        self._side = "right" if tokenizer is None else tokenizer.truncation_side
        self._ids: list[np.ndarray] = []
        self._metadata: list[dict[str, Any]] = []
        empty = 0
        for index in range(len(dataset)):
            row = dataset[index]
            row = row if isinstance(row, Mapping) else {"prompt": row}
            ids = self._token_ids(row, index, vocab_size)
            if not len(ids) and start_token is None:
                raise InputError(f"{name}[{index}] is empty, and the model has no BOS or EOS token to start from.")
            empty += not len(ids)
            self._ids.append(ids if len(ids) else np.array([start_token]))
            self._metadata.append({key: value for key, value in row.items() if key not in _NOT_METADATA})

        self.columns = list(dict.fromkeys(key for metadata in self._metadata for key in metadata))
        if not self._ids:
            raise InputError(f"{name} holds no prompts.")
        if clashes := [column for column in self.columns if column in KEYWORDS]:
            raise InputError(f"{name} has a column {clashes[0]}, which is one of reward_fn's own keywords. Rename it.")
        all_prompts = f"the {len(self):,} prompts in {name}"
        if empty:
            notify_once(f"{empty:,} of {all_prompts} are empty, and start from a lone BOS or EOS.")
        cut = sum(len(ids) > longest for ids in self._ids) if longest else 0
        if cut:
            notify_once(f"{cut:,} of {all_prompts} are cut to {longest:,} tokens, on the {self._side}.")

    def __len__(self) -> int:
        return len(self._ids)

    def at(self, position: int) -> Prompt:
        """Return the prompt at `position`. Positions past the end continue into the next epoch."""
        epoch, index = divmod(position, len(self))
        if self._seed is not None:
            index = int(_shuffled(len(self), self._seed, epoch)[index])
        full = ids = self._ids[index]
        if self._longest:
            ids = ids[-self._longest :] if self._side == "left" else ids[: self._longest]
        metadata = {column: self._metadata[index].get(column) for column in self.columns}
        return Prompt(index, ids.tolist(), metadata, len(ids) < len(full), position)

    def batch(self, epoch: int, positions: Sequence[int]) -> Batch:
        """Return an evaluation batch. Its `count` leaves out positions past the end, which only pad the last batch."""
        return Batch(prompts=list(map(self.at, positions)), count=sum(position < len(self) for position in positions))

    def _token_ids(self, row: Mapping[str, Any], index: int, vocab_size: int) -> np.ndarray:
        """Tokenize or read one row's prompt, and check that the model knows its tokens."""
        place = f"{self._name}[{index}]"
        if row.get("input_ids") is not None:
            ids = np.asarray(row["input_ids"])
            if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
                raise InputError(f"{place}: input_ids must be a list of whole numbers.")
            if row.get("attention_mask") is not None:
                ids = ids[np.asarray(row["attention_mask"], dtype=bool)]
        elif "prompt" not in row:
            hint = did_you_mean("prompt", map(str, row)) or f" It has {', '.join(map(str, row)) or 'no columns'}."
            raise InputError(f"{place} has no column named prompt or input_ids.{hint}")
        elif not isinstance(row["prompt"], str):
            raise InputError(f"{place}: the prompt must be a string, not {row['prompt']!r:.60}.")
        elif self._tokenizer is None:
            raise InputError(f"{place} is text, which needs a tokenizer. Pass one as processing_class.")
        else:
            ids = np.asarray(self._tokenizer.encode(row["prompt"], add_special_tokens=False, verbose=False))
        outside = ids[(ids < 0) | (ids >= vocab_size)]
        if outside.size:
            raise InputError(f"{place} has token {outside[0]}, and the model knows {vocab_size:,}. Use its tokenizer.")
        return ids.astype(np.int32)


def end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, vocab_size: int) -> tuple[int, ...]:
    """Return the tokens that end a response: the tokenizer's EOS, and those at which `generate` would stop."""
    listed = getattr(getattr(model, "generation_config", model.config), "eos_token_id", None)
    tokens = {getattr(tokenizer, "eos_token_id", None), *(listed if isinstance(listed, list | tuple) else [listed])}
    return tuple(sorted(token for token in tokens if token is not None and 0 <= token < vocab_size))


def start_token(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, vocab_size: int) -> int | None:
    """Return the token that replaces an empty prompt: BOS or else EOS, from the tokenizer or else the model."""
    names = "bos_token_id", "eos_token_id"
    tokens = [getattr(owner, name, None) for owner in (tokenizer, model.config) for name in names]
    return next((token for token in tokens if isinstance(token, int) and 0 <= token < vocab_size), None)


def longest_prompt(model: PreTrainedModel, seq_length: int | None, max_new_tokens: int) -> int | None:
    """Return the most prompt tokens that leave room for a response, or None if there is no limit."""
    context = context_length(model)
    if context and seq_length and seq_length > context:
        notify_once(f"seq_length is lowered to the model's context of {context:,} tokens.")
    length = min((limit for limit in (seq_length, context) if limit), default=None)
    if length is not None and length <= max_new_tokens:
        raise InputError(f"max_new_tokens of {max_new_tokens} leaves no room for a prompt in {length}. Lower it.")
    return length and length - max_new_tokens


@functools.lru_cache(maxsize=1)
def _shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)
