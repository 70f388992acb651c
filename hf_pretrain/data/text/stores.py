"""`DocumentStore`: tokenized documents with random access, and views that cut and join stores without copying them.

A store is asked for a range of its index at a time, so that one on disk costs no memory for each document.
"""

import abc
import bisect
import contextlib
import functools
import hashlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from hf_pretrain.data.text.columns import PAIRED_NOTICE
from hf_pretrain.errors import InputError, notify_once

_LENGTHS_AT_ONCE = 1 << 20


class Document(NamedTuple):
    """One document, or a piece of one. Both arrays are (tokens,), and the labels are not shifted."""

    input_ids: np.ndarray
    labels: np.ndarray

    def piece(self, start: int, stop: int) -> Self:
        return type(self)(self.input_ids[start:stop], self.labels[start:stop])


class DocumentStore(abc.ABC):
    """Tokenized documents, numbered from 0. A store is pickled for loader workers, so it must not pickle its files."""

    digest: str | None = None
    """Identifies the documents, wherever their files lie. Checkpoints record it."""
    older_readings: Callable[[], Iterable["DocumentStore"]] | None = None
    """Set by `Corpus`. Yields the documents in each of the ways that earlier releases read them."""
    notice: str | None = PAIRED_NOTICE
    """What `as_recorded` says when it chooses this reading."""
    start_token_id: int | None = None
    """Set by `Corpus`. The token that it put before each text."""
    source_sizes: dict[str, int] | None = None
    """Set by `Corpus`. The number of consecutive documents from each of its paths."""
    highest_id: tuple[int, str] | None = None
    """Set by `Corpus`. The highest id in any record that came tokenized, and that record's file and place."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def offsets(self, start: int, stop: int) -> np.ndarray:
        """Count the tokens before each document from `start` to `stop`, both included: int64 (stop - start + 1,)."""

    @abc.abstractmethod
    def read(self, indices: Collection[int], starts: Iterable[int], stops: Iterable[int]) -> list[Document]:
        """Return the tokens from `start` to `stop` of each document. A `stop` may be past its end.

        The arrays are of any integer type, and may be read-only views of a file.
        """

    def offset(self, index: int) -> int:
        """Count the tokens before a document."""
        return int(self.offsets(index, index)[0])

    @property
    def num_tokens(self) -> int:
        return self.offset(len(self))

    def document_at(self, token: int) -> int:
        """Return the document that holds this token, counted over all documents. Past the end, return their number."""
        return bisect.bisect_right(range(len(self) + 1), token, key=self.offset) - 1

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """The tokens in every document. This takes memory for each, so training uses `offsets`."""
        return np.diff(self.offsets(0, len(self)))

    @functools.cached_property
    def dataset(self) -> Any:
        """The documents as a `datasets.Dataset` in Arrow's format, all in memory. Labels equal to the ids are null."""
        from datasets import Dataset, Features, List, Value

        documents = self.read(range(len(self)), [0] * len(self), self.lengths)
        columns = {
            "input_ids": [document.input_ids for document in documents],
            "labels": [None if np.array_equal(*document) else document.labels for document in documents],
        }
        return Dataset.from_dict(columns, Features(dict.fromkeys(columns, List(Value("int32"))))).with_format("arrow")

    def lengths_in_parts(self) -> Iterator[np.ndarray]:
        """Yield `lengths` a part at a time."""
        for start in range(0, len(self), _LENGTHS_AT_ONCE):
            yield np.diff(self.offsets(start, min(start + _LENGTHS_AT_ONCE, len(self))))

    def first_of_each_example(self) -> np.ndarray:
        """Return the indices of the documents that start an example."""
        return np.arange(len(self))

    def select(self, indices: np.ndarray) -> "DocumentStore":
        """Return a view of the documents at these indices, which may repeat."""
        return Selection(self, indices)

    def as_recorded(self, digest: object) -> "DocumentStore":
        """Return the older reading that has the `digest` that a run recorded, or else `self`."""
        if digest != self.digest and self.older_readings is not None:
            with contextlib.suppress(InputError):  # No run can have begun with a reading that fails.
                for older in self.older_readings():
                    if older.digest == digest:
                        if older.notice:
                            notify_once(older.notice)
                        return older
        return self


class Span(DocumentStore):
    """A store's documents from `start` to `stop`. Past its end they begin again, so a span can repeat a store."""

    def __init__(self, store: DocumentStore, start: int, stop: int) -> None:
        self.store, self._span = store, range(start, stop)
        self.digest = joint_digest([store.digest, str(self._span)])
        self._tokens_before = self._unrolled_offset(start)

    def __len__(self) -> int:
        return len(self._span)

    def offsets(self, start: int, stop: int) -> np.ndarray:
        start, stop, size = start + self._span.start, stop + self._span.start, len(self.store)
        parts = [np.array([self._unrolled_offset(start)])]
        while start < stop:
            laps, first = divmod(start, size)
            last = min(size, first + stop - start)
            parts.append(self.store.offsets(first, last)[1:] + (laps and laps * self.store.num_tokens))
            start += last - first
        return np.concatenate(parts) - self._tokens_before

    def read(self, indices: Collection[int], starts: Iterable[int], stops: Iterable[int]) -> list[Document]:
        size = len(self.store)
        return self.store.read([self._span[index] % size for index in indices], starts, stops)

    def _unrolled_offset(self, index: int) -> int:
        laps, rest = divmod(index, len(self.store) or 1)
        return self.store.offset(rest) + (laps and laps * self.store.num_tokens)


class Joined(DocumentStore):
    """The documents of several stores, one store after another."""

    def __init__(self, stores: Sequence[DocumentStore]) -> None:
        self.stores = stores
        self.digest = stores[0].digest if len(stores) == 1 else joint_digest([store.digest for store in stores])
        self._firsts = [0, *itertools.accumulate(map(len, stores))]
        self._tokens_before = [0, *itertools.accumulate(store.num_tokens for store in stores)]

    def __len__(self) -> int:
        return self._firsts[-1]

    @property
    def num_tokens(self) -> int:
        return self._tokens_before[-1]

    def offsets(self, start: int, stop: int) -> np.ndarray:
        parts = []
        while start <= min(stop, len(self) - 1):
            owner = self._owner(start)
            first, last = self._firsts[owner], min(stop, self._firsts[owner + 1] - 1)
            parts.append(self.stores[owner].offsets(start - first, last - first) + self._tokens_before[owner])
            start = last + 1
        return np.concatenate([*parts, self._tokens_before[-1:]] if stop == len(self) else parts)

    def read(self, indices: Collection[int], starts: Iterable[int], stops: Iterable[int]) -> list[Document]:
        if len(self.stores) == 1:
            return self.stores[0].read(indices, starts, stops)
        pieces = []
        spans = zip(indices, starts, stops, strict=True)
        for owner, group in itertools.groupby(spans, key=lambda span: self._owner(span[0])):
            own_indices, own_starts, own_stops = zip(*group, strict=True)
            first = self._firsts[owner]
            pieces += self.stores[owner].read([index - first for index in own_indices], own_starts, own_stops)
        return pieces

    def _owner(self, index: int) -> int:
        return bisect.bisect_right(self._firsts, index) - 1


class Selection(DocumentStore):
    """A store's documents at some indices. It takes memory for each document, and keeps the store's digest."""

    def __init__(self, store: DocumentStore, indices: np.ndarray) -> None:
        self._store, self._indices = store, indices
        self._offsets = offsets_of(store.lengths[indices])
        self.digest, self.notice, self.start_token_id = store.digest, store.notice, store.start_token_id

    def __len__(self) -> int:
        return len(self._indices)

    def offsets(self, start: int, stop: int) -> np.ndarray:
        return self._offsets[start : stop + 1]

    def read(self, indices: Collection[int], starts: Iterable[int], stops: Iterable[int]) -> list[Document]:
        return self._store.read(self._indices[list(indices)], starts, stops)


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Return the running total of `lengths`, from 0: int64 (len(lengths) + 1,)."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def joint_digest(parts: Sequence[str | None]) -> str | None:
    """Return one digest for several, or None if any is missing."""
    return None if None in parts else hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:16]
