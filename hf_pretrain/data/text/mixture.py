"""Weighted sources: how often each is used in an epoch, and the order in which their rows are mixed."""

import bisect
from collections.abc import Sequence

import numpy as np

from hf_pretrain.data.text.stores import DocumentStore, Joined, Span

_ROWS_IN_A_WINDOW = 4096


class Mixture(Joined):
    """Sources that repeat until each has its share of the tokens. The largest for its weight is used exactly once.

    As a store, it holds one epoch's worth of each source in turn. Training packs the `sources` themselves.
    """

    def __init__(self, sources: Sequence[DocumentStore], weights: Sequence[float]) -> None:
        self.sources, self.repeats = sources, repeats_of(sources, weights)
        super().__init__([_repeated(source, times) for source, times in zip(sources, self.repeats, strict=True)])


class Interleaving:
    """Mixes the rows of several sources evenly over an epoch, and keeps each source's rows in order.

    The epoch is cut into windows, each with its share of every source, and only one window is worked out at a time.

    Args:
        sizes: The rows that each source gives an epoch.
        seed: For `numpy.random.default_rng`.
    """

    def __init__(self, sizes: Sequence[int], seed: Sequence[int]) -> None:
        self._sizes, self._seed = np.array(sizes, dtype=np.int64), list(seed)
        self._windows = -(-sum(sizes) // _ROWS_IN_A_WINDOW)
        # Without these, every source with fewer rows than there are windows would have one in the last.
        self._phases = np.random.default_rng(self._seed).integers(self._windows, size=len(sizes))
        self._open(0)

    def row_at(self, position: int) -> tuple[int, int]:
        """Return the source of the row at this position, and the row's number among that source's."""
        place = self._seek(position)
        return int(self._sources[place]), int(self._numbers[place])

    def rows_before(self, position: int) -> list[int]:
        """Count each source's rows before this position."""
        if position == self._sizes.sum():
            return self._sizes.tolist()
        place = self._seek(position)
        return (self._before + np.bincount(self._sources[:place], minlength=len(self._sizes))).tolist()

    def _rows_before_window(self, window: int) -> np.ndarray:
        return (self._sizes * window + self._phases) // self._windows

    def _seek(self, position: int) -> int:
        """Open the window that holds this position, and return the place in it."""
        if position not in self._positions:
            windows = range(self._windows)
            self._open(bisect.bisect_right(windows, position, key=lambda w: self._rows_before_window(w).sum()) - 1)
        return position - self._positions.start

    def _open(self, window: int) -> None:
        self._before = self._rows_before_window(window)
        counts = self._rows_before_window(window + 1) - self._before
        sources = np.repeat(np.arange(len(counts)), counts)
        numbers = np.arange(len(sources)) - (np.cumsum(counts) - counts)[sources]
        # The nth of a source's rows falls anywhere in the nth part of the window.
        times = (numbers + np.random.default_rng([*self._seed, window + 1]).random(len(sources))) / counts[sources]
        order = np.argsort(times, kind="stable")
        self._sources, self._numbers = sources[order], (numbers + self._before[sources])[order]
        self._positions = range(self._before.sum(), self._before.sum() + len(sources))


def repeats_of(sources: Sequence[DocumentStore], weights: Sequence[float]) -> list[float]:
    """Return the times that each source is used in an epoch."""
    repeats = np.asarray(weights) / [source.num_tokens for source in sources]
    return (repeats / repeats.min()).tolist()


def shuffled_together(documents: Joined, weights: Sequence[float]) -> DocumentStore:
    """Return every repeat of every source as one store, for a run that began by shuffling them all together."""
    chosen, first = [], 0
    for source, times in zip(documents.stores, repeats_of(documents.stores, weights), strict=True):
        indices = np.arange(first, first := first + len(source))
        shuffled = np.random.default_rng(0).permutation(indices)
        part = shuffled[np.cumsum(documents.lengths[shuffled]) <= times % 1 * source.num_tokens]
        chosen += [np.tile(indices, int(times)), part]
    return documents.select(np.concatenate(chosen))


def _repeated(source: DocumentStore, times: float) -> Span:
    return Span(source, 0, int(times) * len(source) + source.document_at(int(times % 1 * source.num_tokens)))
