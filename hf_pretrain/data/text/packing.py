"""Packs documents into rows of one length, with positions and labels that keep the documents apart.

The packing is best-fit decreasing, run on the histogram of lengths: rows with equal room left are filled together, so
the Python work grows with the row length and not with the number of documents.
"""

import bisect
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from hf_pretrain.data.rows import IGNORED_LABEL, Batch
from hf_pretrain.data.text.documents import read_documents
from hf_pretrain.data.text.stores import Document, offsets_of
from hf_pretrain.errors import InputError
from hf_pretrain.models.decoder_masks import flash_boundaries


class Pieces(NamedTuple):
    """Parallel arrays: each piece's document, and its span in that document."""

    document: np.ndarray
    start: np.ndarray
    stop: np.ndarray


class PackingPlan:
    """Assigns documents to rows of at most `max_length` tokens, from their lengths alone.

    Only a document longer than a row is cut, and no token is dropped.

    Args:
        passes: Go through the documents this many times, and finish each pass before the next begins.
    """

    def __init__(self, lengths: np.ndarray, max_length: int, passes: int = 1) -> None:
        self._pieces, self._passes = _cut(lengths, max_length), passes
        self._lengths = self._pieces.stop - self._pieces.start
        # A slot is a place in a row for a piece of a certain length. A pass's are numbered from longest to shortest.
        histogram = np.bincount(self._lengths, minlength=max_length + 1)
        self._row_of_slot, self._stage_of_row = _best_fit_in_passes(histogram, passes)
        self.num_rows = len(self._stage_of_row)

    def arrange(self, rng: np.random.Generator | None) -> None:
        """Shuffle the rows, the places within each, and which piece of a length takes which slot of that length.

        The slots stay as they are, so every arrangement has the same number of rows.
        """
        self._arrangement = self._arranged(np.arange if rng is None else rng.permutation)

    @functools.cached_property
    def _arrangement(self) -> tuple[np.ndarray, np.ndarray]:
        return self._arranged(np.arange)

    def _arranged(self, order: Callable[[int], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the pieces in the order of the rows, and where each row starts among them."""
        shuffled = np.stack([order(len(self._lengths)) for _ in range(self._passes)])
        place_of_row = np.argsort(np.lexsort((order(self.num_rows), self._stage_of_row)))
        rows = np.empty_like(shuffled)
        by_length = np.argsort(-self._lengths[shuffled], kind="stable")
        np.put_along_axis(rows, by_length, place_of_row[self._row_of_slot].reshape(rows.shape), axis=1)
        pieces_by_row = shuffled.ravel()[np.argsort(rows.ravel(), kind="stable")]
        return pieces_by_row, offsets_of(np.bincount(rows.ravel(), minlength=self.num_rows))

    def tokens_per_row(self) -> np.ndarray:
        """Count the tokens in each row: (rows,)."""
        pieces, offsets = self._arrangement
        return np.diff(offsets_of(self._lengths[pieces])[offsets])

    def row(self, index: int) -> Pieces:
        """Return the pieces in a row, in order."""
        pieces, offsets = self._arrangement
        chosen = pieces[offsets[index] : offsets[index + 1]]
        return Pieces(*(column[chosen] for column in self._pieces))


@dataclass
class PackingCollator:
    """Packs a list of documents into as few rows of `max_length` as it can, for any Trainer.

    Each document's positions start at 0 and its first token has no label. transformers finds the boundaries from the
    positions only when there is no attention mask and no cache, so the batch has no mask and sets `use_cache=False`.
    With `isolate_documents=False` a row is one continuous text. A stock model with flash attention finds boundaries
    only in a batch of one row, unless `return_flash_attn_kwargs` is set.

    Loss masks decide the labels, and an example that came packed keeps its boundaries. The stock Trainer hides the
    masks and `seq_lengths` from its collator unless `remove_unused_columns=False`.
    """

    max_length: int
    pad_token_id: int | None = None
    isolate_documents: bool = True
    return_flash_attn_kwargs: bool = False

    def __post_init__(self) -> None:
        if self.max_length < 2:
            raise InputError(f"max_length is {self.max_length}, but a row needs two tokens to predict one.")

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> Batch:
        documents = read_documents(examples, split=self.isolate_documents)
        return self.lay_out(self.pack(documents) or [[]])

    def pack(self, documents: Sequence[Document], rng: np.random.Generator | None = None) -> list[list[Document]]:
        """Group documents into rows, which are shuffled if there is an `rng`."""
        plan = PackingPlan(np.array([len(document.input_ids) for document in documents], dtype=int), self.max_length)
        if rng is not None:
            plan.arrange(rng)
        rows = (zip(*plan.row(index), strict=True) for index in range(plan.num_rows))
        return [[documents[index].piece(start, stop) for index, start, stop in row] for row in rows]

    def lay_out(self, rows: Sequence[Sequence[Document]]) -> Batch:
        """Return rows as a batch of `input_ids`, `labels` and `position_ids`, each (rows, max_length)."""
        input_ids = np.full((len(rows), self.max_length), self.pad_token_id or 0, dtype=np.int64)
        labels = np.full_like(input_ids, IGNORED_LABEL)
        position_ids = np.tile(np.arange(self.max_length), (len(rows), 1))
        lengths, document_starts = [], np.zeros((len(rows), self.max_length + 1), dtype=bool)
        for row, documents in enumerate(rows):
            document_starts[row, np.cumsum([0, *(len(document.input_ids) for document in documents)])] = True
            if documents and not self.isolate_documents:
                documents = [Document(*map(np.concatenate, zip(*documents, strict=True)))]
            start = 0
            for document in documents:
                stop = start + len(document.input_ids)
                input_ids[row, start:stop] = document.input_ids
                labels[row, start + 1 : stop] = document.labels[1:]
                position_ids[row, start:stop] -= start
                lengths.append(stop - start)
                start = stop
            if self.isolate_documents:
                position_ids[row, start:] -= start  # The padding is a document of its own.
        columns = {"input_ids": input_ids, "labels": labels, "position_ids": position_ids}
        batch = Batch({name: torch.from_numpy(column) for name, column in columns.items()}, use_cache=False)
        if self.return_flash_attn_kwargs:
            batch.update(flash_boundaries(batch["position_ids"]))
        batch.lengths, batch.document_starts = lengths, document_starts[:, :-1]
        return batch


def _cut(lengths: np.ndarray, max_length: int) -> Pieces:
    """Cut each document into pieces of `max_length` tokens and a shorter last one."""
    counts = -(-lengths // max_length)
    document = np.repeat(np.arange(len(lengths)), counts)
    start = (np.arange(len(document)) - (np.cumsum(counts) - counts)[document]) * max_length
    return Pieces(document, start, np.minimum(start + max_length, lengths[document]))


def _best_fit(histogram: np.ndarray) -> np.ndarray:
    """Return the row of each slot. `histogram[n]` is the number of pieces of length n, up to a full row."""
    max_length = len(histogram) - 1
    open_rows: list[tuple[int, range]] = []  # Room left and the rows that have it, by ascending room.
    placed: list[tuple[int, int, int]] = []  # The first of some consecutive rows, their number, and the slots in each.
    num_rows, room_of = 0, operator.itemgetter(0)

    def keep_open(room: int, rows: range) -> None:
        if room and rows:
            bisect.insort(open_rows, (room, rows), key=room_of)

    lengths = np.flatnonzero(histogram)[::-1]
    for length, waiting in zip(lengths.tolist(), histogram[lengths].tolist(), strict=True):
        while waiting:
            tightest = bisect.bisect_left(open_rows, length, key=room_of)
            if tightest < len(open_rows):
                room, rows = open_rows.pop(tightest)
            else:
                room, rows = max_length, range(num_rows, num_rows + -(-waiting // (max_length // length)))
                num_rows = rows.stop
            per_row = min(room // length, waiting)
            taken = min(waiting // per_row, len(rows))
            placed.append((rows.start, taken, per_row))
            waiting -= taken * per_row
            keep_open(room - per_row * length, rows[:taken])
            keep_open(room, rows[taken:])
    firsts, counts, slots = np.array(placed, dtype=np.int64).reshape(-1, 3).T
    filled = np.repeat(firsts - offsets_of(counts)[:-1], counts) + np.arange(counts.sum())
    return np.repeat(filled, np.repeat(slots, counts))


def _best_fit_in_passes(histogram: np.ndarray, passes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the row of each slot, pass after pass, and each row's stage. Rows may be shuffled only within a stage.

    A pass's emptiest row has a stage of its own, after the others, and the next pass begins by filling it.
    """
    max_length = len(histogram) - 1
    lengths = np.flatnonzero(histogram)[::-1].tolist()
    row_of_slot, stages = [], list[int]()
    shared_row, room = 0, 0
    for number in range(passes):
        left, topping = histogram.copy(), list[int]()
        for length in lengths if room else ():
            taken = min(room // length, int(left[length]))
            topping += [length] * taken
            left[length] -= taken
            room -= taken * length
        rows, slot_lengths = _best_fit(left), np.repeat(lengths, left[lengths])
        longest_first = np.argsort(-np.append(slot_lengths, topping), kind="stable")
        row_of_slot.append(np.append(rows + len(stages), np.full(len(topping), shared_row))[longest_first])
        if len(rows):
            tokens = np.bincount(rows, slot_lengths)
            shared_row, room = len(stages) + int(tokens.argmin()), max_length - int(tokens.min())
            stages += [2 * number] * len(tokens)
            stages[shared_row] += number < passes - 1
    return np.concatenate(row_of_slot), np.array(stages, dtype=np.int64)
