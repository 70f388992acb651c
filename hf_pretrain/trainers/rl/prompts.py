"""Tokenizes a dataset of prompts, fits them to the model's context, and sets their order."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_pretrain.data.chat_prompts import Messages, is_messages
from hf_pretrain.data.prompt_encoding import PromptEncoder
from hf_pretrain.data.rows import Batch, Rows
from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.trainers.base.checks import context_length

# What a user's function may be passed besides the columns, so that no column may have one of these names.
TRL_KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
TRLX_KEYWORDS = ("samples", "prompts", "outputs", "tokenizer")
KEYWORDS = tuple(dict.fromkeys((*TRL_KEYWORDS, *TRLX_KEYWORDS, "output_ids", "finished")))
_ROLES = ("system", "developer", "user", "assistant", "tool")
_NOT_METADATA = ("prompt", "input_ids", "attention_mask")


@dataclass(frozen=True)
class Prompt:
    """One tokenized prompt, with the other columns of its row."""

    index: int  # Its row in the dataset.
    ids: list[int]
    metadata: dict[str, Any]
    was_cut: bool
    position: int  # Counts on across epochs. It seeds the response, whichever chunk or process samples it.
    given: str | Messages | None = None  # As in the dataset, unless that has only token ids.


class _Row(NamedTuple):
    """What is kept of a row: a `Prompt` without a position, and with its tokens in less memory."""

    number: int
    ids: np.ndarray
    metadata: dict[str, Any]
    was_cut: bool
    given: str | Messages | None


class PromptSet(Rows):
    """Tokenized prompts, addressed by position.

    Args:
        dataset: Strings, lists of messages, or rows with `prompt` or `input_ids`. A row's other columns are metadata.
        name: What messages call the dataset.
        seed: Shuffles each epoch. None keeps the dataset's order.
        longest: The most tokens in a prompt.
        start_token: Replaces an empty prompt.
        cut: Cut a longer prompt on the tokenizer's `truncation_side`, unless a chat would lose the opening of the
            assistant's turn. A prompt that is not cut is skipped.
        as_released: Tokenize and cut every prompt as release 0.1.0 did, for a run that it began.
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
        cut: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        as_released: bool = False,
    ) -> None:
        is_a_sequence = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if isinstance(dataset, str | IterableDataset) or hasattr(dataset, "keys") or not is_a_sequence:
            raise InputError(f"{name} is a {type(dataset).__name__}. Give a list or a map-style dataset of prompts.")
        self._name, self._seed, self._longest, self._cuts, self.as_released = name, seed, longest, cut, as_released
        self._start_token, self._vocab_size = start_token, vocab_size
        self._encoder = None if tokenizer is None else PromptEncoder(tokenizer, chat_template_kwargs, as_released)
        self._side = "right" if tokenizer is None else tokenizer.truncation_side
        self._bos = None if tokenizer is None or as_released else tokenizer.bos_token_id
        self.has_chats = False
        self._empty = 0

        rows = [self._read(dataset[index], index) for index in range(len(dataset))]
        self._rows = [row for row in rows if row is not None]
        self._skipped = len(rows) - len(self._rows)
        self.columns = list(dict.fromkeys(key for row in self._rows for key in row.metadata))
        self._check_and_report()

    def __len__(self) -> int:
        return len(self._rows)

    def dropped(self) -> dict[str, float]:
        """Count the prompts that were skipped, for the log."""
        return {"long_prompts": self._skipped} if self._skipped else {}

    def at(self, position: int) -> Prompt:
        """Return the prompt at `position`. Positions past the end continue into the next epoch."""
        epoch, index = divmod(position, len(self))
        row = self._rows[index if self._seed is None else _shuffled(len(self), self._seed, epoch)[index]]
        metadata = {column: row.metadata.get(column) for column in self.columns}
        return Prompt(row.number, row.ids.tolist(), metadata, row.was_cut, position, row.given)

    def batch(self, epoch: int, positions: Sequence[int]) -> Batch:
        """Return an evaluation batch. Its `count` leaves out positions past the end, which only pad the last batch."""
        return Batch(prompts=list(map(self.at, positions)), count=sum(position < len(self) for position in positions))

    def _read(self, row: Any, index: int) -> _Row | None:
        """Tokenize one row of the dataset and fit it to the limit. Return None if it must be skipped."""
        place, row = f"{self._name}[{index}]", row if isinstance(row, Mapping) else {"prompt": row}
        given = row.get("prompt")
        if is_messages(given):  # Arrow gives each message the others' keys, as None, and a template would act on them.
            given = [
                {key: value for key, value in turn.items() if value is not None or key == "content"} for turn in given
            ]
            for role in (turn.get("role") for turn in given if turn.get("role") not in _ROLES):
                notify_once(f"{self._name} has the role {role!r:.40}. A template may know only {', '.join(_ROLES)}.")
        elif not isinstance(given, str):
            given = None
        ids = self._token_ids(row, given, place)
        if not len(ids):
            if self._start_token is None:
                raise InputError(f"{place} is empty, and the model has no BOS or EOS token to start from.")
            ids, self._empty = np.array([self._start_token]), self._empty + 1

        header = 0
        if self._encoder and given is not None and not self.as_released and self._encoder.is_chat(given):
            header, self.has_chats = max(self._encoder.header_length, 1), True
        fitted = self._fitted(ids, header)
        metadata = {key: value for key, value in row.items() if key not in _NOT_METADATA}
        return None if fitted is None else _Row(index, fitted, metadata, len(fitted) < len(ids), given)

    def _token_ids(self, row: Mapping[str, Any], given: str | Messages | None, place: str) -> np.ndarray:
        """Tokenize or read one row's prompt, and check that the model knows its tokens."""
        if row.get("input_ids") is not None:
            ids = np.asarray(row["input_ids"])
            if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
                raise InputError(f"{place}: input_ids must be a list of whole numbers.")
            if row.get("attention_mask") is not None:
                ids = ids[np.asarray(row["attention_mask"], dtype=bool)]
        elif "prompt" not in row:
            hint = did_you_mean("prompt", map(str, row)) or f" It has {', '.join(map(str, row)) or 'no columns'}."
            raise InputError(f"{place} has no column named prompt or input_ids.{hint}")
        elif given is None:
            raise InputError(f"{place}: the prompt must be a string or a list of messages, not {row['prompt']!r:.60}.")
        elif self._encoder is None:
            raise InputError(f"{place} is text, which needs a tokenizer. Pass one as processing_class.")
        else:
            try:
                ids = np.asarray(self._encoder.encode(given))
            except InputError as fault:
                raise InputError(f"{place}: {fault}") from None
        if (outside := ids[(ids < 0) | (ids >= self._vocab_size)]).size:
            known = f"{self._vocab_size:,}"
            raise InputError(f"{place} has token {outside[0]}, and the model knows {known}. Use its tokenizer.")
        return ids.astype(np.int32)

    def _fitted(self, ids: np.ndarray, header: int) -> np.ndarray | None:
        """Cut the tokens to the limit, keeping a BOS and the last `header` tokens. Return None if that is not done."""
        longest = self._longest
        if not longest or len(ids) <= longest:
            return ids
        if not self._cuts or (header and (self._side == "right" or longest <= header + 1)):
            return None
        if self._side == "right":
            return ids[:longest]
        first = int(ids[0] == self._bos and longest > 1)
        return np.concatenate([ids[:first], ids[first - longest :]])

    def _check_and_report(self) -> None:
        """Refuse a set that cannot be used, and give a notice for each way in which prompts were changed."""
        name, longest = self._name, self._longest
        cure = "Raise seq_length, or shorten them or the responses."
        if not self._rows:
            too_long = f"Every prompt in {name} has more than the {longest} tokens that fit before a response. {cure}"
            raise InputError(too_long if self._skipped else f"{name} holds no prompts.")
        if clashes := [each for each in self.columns if each in (TRLX_KEYWORDS if self.as_released else KEYWORDS)]:
            raise InputError(f"{name} has a column {clashes[0]}, which is a keyword of reward functions. Rename it.")
        all_prompts = f"the {len(self) + self._skipped:,} prompts in {name}"
        if self._empty:
            notify_once(f"{self._empty:,} of {all_prompts} are empty, and start from a lone BOS or EOS.")
        if cut := sum(row.was_cut for row in self._rows):
            notify_once(f"{cut:,} of {all_prompts} are cut to {longest:,} tokens, on the {self._side}.")
        if self._skipped:
            notify_once(
                f"{self._skipped:,} of {all_prompts} have more than {longest:,} tokens, and are skipped. {cure}"
            )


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
