"""Rows cut from one long sequence of tokens. A window of n + 1 tokens gives n inputs and n targets."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch

from hf_pretrain.data.rows import IGNORED_LABEL, Batch, Rows
from hf_pretrain.data.text.documents import Documents
from hf_pretrain.errors import InputError, notify_once

_MAX_TOKENS_HELD_OUT = 1_000_000


class TokenSequence:
    """Documents read as one sequence of tokens, or a slice of that sequence."""

    def __init__(self, documents: Documents, name: str = "The data") -> None:
        self.documents = documents
        self.name = name
        self.digest = documents.digest
        self._offsets = np.concatenate([[0], np.cumsum(documents.lengths)])
        self._span = range(int(self._offsets[-1]))

    def __len__(self) -> int:
        return len(self._span)

    def hold_out(self) -> tuple[Self, Self]:
        """Split off the last 1%, up to a million tokens. Return the part to train on, and that end to evaluate on."""
        size = min(len(self) // 100, _MAX_TOKENS_HELD_OUT)
        if size < 2:
            raise InputError(
                f"{self.name}: too short. 1% of its {len(self)} tokens leaves nothing to evaluate on. Add text, "
                "or pass --eval_data or --eval_strategy no."
            )
        notify_once(f"The last {size:,} of {len(self):,} tokens are held out for evaluation.")
        head, tail = copy.copy(self), copy.copy(self)
        head._span, tail._span = self._span[:-size], self._span[-size:]
        return head, tail

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the ids from `start` to `stop`, or fewer at the end of the sequence."""
        span = self._span[start:stop]
        if not span:
            return np.zeros(0, dtype=np.int64)
        first, last = np.searchsorted(self._offsets, [span[0], span[-1]], side="right") - 1
        offsets = self._offsets[first : last + 1]
        pieces = self.documents.read(range(first, last + 1), np.maximum(span.start - offsets, 0), span.stop - offsets)
        return np.concatenate([piece.input_ids for piece in pieces])


class _Windows(Rows):
    """The base of rows that are windows of a `TokenSequence`."""

    tokens: TokenSequence
    max_length: int

    def _cut(self, starts: Sequence[int]) -> Batch:
        """Return the windows at these starts as `input_ids`, `labels` and `shift_labels`, each (rows, max_length)."""
        input_ids = np.zeros((len(starts), self.max_length), dtype=np.int64)
        labels, targets = np.full_like(input_ids, IGNORED_LABEL), np.full_like(input_ids, IGNORED_LABEL)
        lengths = []
        for row, start in enumerate(starts):
            window = self.tokens.read(start, start + self.max_length + 1)
            if (length := len(window) - 1) > 0:
                input_ids[row, :length] = labels[row, :length] = window[:-1]
                targets[row, :length] = window[1:]
                lengths.append(length)
        columns = {"input_ids": input_ids, "labels": labels, "shift_labels": targets}
        batch = Batch({name: torch.from_numpy(column) for name, column in columns.items()})
        batch.lengths = lengths
        return batch


class RandomWindows(_Windows):
    """Windows that start anywhere, drawn with replacement. An epoch is `rows_per_epoch` of them."""

    def __init__(self, tokens: TokenSequence, max_length: int, rows_per_epoch: int, seed: int = 0) -> None:
        if len(tokens) <= max_length:
            raise InputError(
                f"{tokens.name}: too short. It gives {len(tokens):,} tokens to train on, and one window takes "
                f"{max_length + 1:,}. Add text, or lower --max_length."
            )
        self.tokens, self.max_length, self.rows_per_epoch, self.seed = tokens, max_length, rows_per_epoch, seed
        self.digest = tokens.digest and f"{len(tokens):,} tokens ({tokens.digest}), window seed {seed}"

    def __len__(self) -> int:
        return self.rows_per_epoch

    def batch(self, epoch: int, positions: Sequence[int]) -> Batch:
        return self._cut([self._start(epoch, position) for position in positions])

    def _start(self, epoch: int, position: int) -> int:
        """Return where a row's window starts. Past the end of the epoch, the window is empty."""
        if position >= len(self):
            return len(self.tokens)
        return int(np.random.default_rng([self.seed, epoch, position]).integers(len(self.tokens) - self.max_length))


class ConsecutiveWindows(_Windows):
    """Windows end to end, so that every token but the first is a target exactly once."""

    def __init__(self, tokens: TokenSequence, max_length: int) -> None:
        if len(tokens) < 2:
            raise InputError(f"{tokens.name}: too short to evaluate on. It takes at least two tokens.")
        self.tokens, self.max_length = tokens, max_length

    def __len__(self) -> int:
        return -(-(len(self.tokens) - 1) // self.max_length)

    def batch(self, epoch: int, positions: Sequence[int]) -> Batch:
        return self._cut([position * self.max_length for position in positions])
