"""Decides which documents share a row, from their lengths alone.

Best-fit decreasing, run on the histogram of lengths: rows with equal room left are filled together, so the Python
work grows with the row length and not with the number of documents.
"""

import bisect
from typing import NamedTuple

import numpy as np


class Pieces(NamedTuple):
    """Parallel arrays: each piece's document, and its span in that document."""

    document: np.ndarray
    start: np.ndarray
    stop: np.ndarray


class PackingPlan:
    """Rows of at most `max_length` tokens. Only a document longer than a row is cut, and nothing is left out."""

    def __init__(self, lengths: np.ndarray, max_length: int) -> None:
        self._pieces = _cut(lengths, max_length)
        self._lengths = self._pieces.stop - self._pieces.start
        # A slot is a place in a row for a piece of a certain length. Slots are numbered from longest to shortest.
        self._row_of_slot = _best_fit(np.bincount(self._lengths, minlength=max_length + 1))
        self.num_rows = int(self._row_of_slot.max(initial=-1)) + 1
        self.arrange(None)

    def arrange(self, rng: np.random.Generator | None) -> None:
        """Shuffle the rows, the places within each, and which piece of a length takes which slot of that length.

        The slots stay as they are, so every arrangement has the same number of rows.
        """
        order = np.arange if rng is None else rng.permutation
        shuffled = order(len(self._lengths))
        piece_of_slot = shuffled[np.argsort(-self._lengths[shuffled], kind="stable")]
        row_of_piece = np.empty_like(piece_of_slot)
        row_of_piece[piece_of_slot] = order(self.num_rows)[self._row_of_slot]
        self._pieces_by_row = shuffled[np.argsort(row_of_piece[shuffled], kind="stable")]
        self._row_offsets = np.concatenate([[0], np.cumsum(np.bincount(row_of_piece, minlength=self.num_rows))])

    def row(self, index: int) -> Pieces:
        chosen = self._pieces_by_row[self._row_offsets[index] : self._row_offsets[index + 1]]
        return Pieces(*(column[chosen] for column in self._pieces))


def _cut(lengths: np.ndarray, max_length: int) -> Pieces:
    counts = -(-lengths // max_length)
    document = np.repeat(np.arange(len(lengths)), counts)
    start = (np.arange(len(document)) - (np.cumsum(counts) - counts)[document]) * max_length
    return Pieces(document, start, np.minimum(start + max_length, lengths[document]))


def _best_fit(histogram: np.ndarray) -> np.ndarray:
    """The row of each slot, given the number of pieces of each length up to a full row."""
    max_length = len(histogram) - 1
    open_rows: list[tuple[int, np.ndarray]] = []  # Room left and the rows that have it, by ascending room.
    placed = [np.zeros(0, dtype=np.int64)]
    num_rows = 0

    def keep_open(room: int, rows: np.ndarray) -> None:
        if room and len(rows):
            bisect.insort(open_rows, (room, rows), key=lambda group: group[0])

    for length in np.flatnonzero(histogram)[::-1].tolist():
        waiting = int(histogram[length])
        while waiting:
            tightest = bisect.bisect_left(open_rows, length, key=lambda group: group[0])
            if tightest < len(open_rows):
                room, rows = open_rows.pop(tightest)
            else:
                room, rows = max_length, num_rows + np.arange(-(-waiting // (max_length // length)))
                num_rows += len(rows)
            per_row = min(room // length, waiting)
            taken = min(waiting // per_row, len(rows))
            placed.append(np.repeat(rows[:taken], per_row))
            waiting -= taken * per_row
            keep_open(room - per_row * length, rows[:taken])
            keep_open(room, rows[taken:])
    return np.concatenate(placed)
