"""A dataset of prompts as token ids, and the order in which they come up."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset
from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.rows import Batch, Rows
from hf_pretrain.errors import InputError, did_you_mean, notify_once

KEYWORDS = ("samples", "prompts", "outputs", "tokenizer")  # What a user's function is offered beside the metadata.
_NOT_METADATA = ("prompt", "input_ids", "attention_mask")


@dataclass(frozen=True)
class Prompt:
    index: int  # In the dataset.
    ids: list[int]
    metadata: dict[str, Any]
    was_cut: bool
    position: int  # In the endless order. It seeds the response, which is then the same in any chunk or process.


class PromptSet(Rows):
    """Strings, or rows with `prompt` or `input_ids`. A row's other columns are metadata.

    Args:
        seed: Shuffles each pass. None keeps the dataset's order.
        longest: Prompts are cut to this many tokens, on the tokenizer's `truncation_side`.
        start_token: Stands in for an empty prompt.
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
        if clash := next((column for column in self.columns if column in KEYWORDS), None):
            raise InputError(f"{name} has a column {clash}, which is one of reward_fn's own keywords. Rename it.")
        if empty:
            notify_once(
                f"{empty:,} of the {len(self):,} prompts in {name} are empty, and start from a lone BOS or EOS."
            )
        if longest and (cut := sum(len(ids) > longest for ids in self._ids)):
            notify_once(
                f"{cut:,} of the {len(self):,} prompts in {name} are cut to {longest:,} tokens, on the {self._side}."
            )

    def __len__(self) -> int:
        return len(self._ids)

    def at(self, position: int) -> Prompt:
        epoch, index = divmod(position, len(self))
        if self._seed is not None:
            index = int(_shuffled(len(self), self._seed, epoch)[index])
        whole = ids = self._ids[index]
        if self._longest:
            ids = ids[-self._longest :] if self._side == "left" else ids[: self._longest]
        metadata = {column: self._metadata[index].get(column) for column in self.columns}
        return Prompt(index, ids.tolist(), metadata, len(ids) < len(whole), position)

    def batch(self, epoch: int, positions: Sequence[int]) -> Batch:
        """For evaluation. Prompts past the end keep a sharded model's processes in step, and do not count."""
        return Batch(prompts=list(map(self.at, positions)), count=sum(position < len(self) for position in positions))

    @property
    def _side(self) -> str:
        return "right" if self._tokenizer is None else self._tokenizer.truncation_side

    def _token_ids(self, row: Mapping[str, Any], index: int, vocab_size: int) -> np.ndarray:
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
        if (outside := ids[(ids < 0) | (ids >= vocab_size)]).size:
            raise InputError(
                f"{place} has token {outside[0]}, and the model knows {vocab_size:,}. Use the model's own tokenizer."
            )
        return ids.astype(np.int32)


@functools.lru_cache(maxsize=1)
def _shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)
