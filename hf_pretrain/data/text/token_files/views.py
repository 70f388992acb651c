"""Holds out, filters and streams a store's documents, with no memory or time at start-up for each document."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

import numpy as np

from hf_pretrain.data.text.columns import Example
from hf_pretrain.data.text.shards import HELD_OUT_SHARE, Raw, Shard
from hf_pretrain.data.text.stores import Document, DocumentStore, Joined, Span, joint_digest
from hf_pretrain.data.text.token_files.arrays import ITEMS_AT_ONCE, FileArray
from hf_pretrain.data.text.tokenizing import Encoder, LengthFilter
from hf_pretrain.files import cache
from hf_pretrain.files.reading_options import ReadingOptions

_MOST_TOKENS_HELD_OUT = 1 << 17
_HELD_OUT_SLICES = 64
_MOST_DOCUMENTS_IN_A_SLICE = 1 << 12

_KEPT = "kept.i64"
_MOST_SHARDS = 1 << 12
_FEWEST_DOCUMENTS_IN_A_SHARD = 1 << 8
_DOCUMENTS_AT_ONCE = 16
_BYTES_OF_TEXT_IN_A_TOKEN = 4  # Without weights, a stream mixes its sources by the sizes of their text.


def tokens_to_hold_out(num_tokens: int, at_least_some: bool) -> int:
    """Return the most tokens to evaluate on: under 1%, or with `at_least_some` up to a tenth of very few."""
    budget = min(int(HELD_OUT_SHARE * num_tokens), _MOST_TOKENS_HELD_OUT)
    if at_least_some:
        budget = max(budget, min(num_tokens // 10, 2))
    return budget if budget >= 2 else 0  # It takes two tokens to predict one.


def split_held_out(store: DocumentStore, budget: int) -> tuple[DocumentStore, DocumentStore]:
    """Return the documents to train on, and up to `budget` tokens to evaluate on, in slices spread over the store.

    If no document is short enough, the store's last tokens are held out.
    """
    firsts = [len(store) * part // _HELD_OUT_SLICES for part in range(_HELD_OUT_SLICES + 1)]
    cuts, used = [], 0
    for part, (first, stop) in enumerate(itertools.pairwise(firsts), 1):
        offsets = store.offsets(first, min(stop, first + _MOST_DOCUMENTS_IN_A_SLICE))
        # What one slice leaves of its share goes to the next, so that long documents get their turn.
        count = int(np.searchsorted(offsets, offsets[0] + budget * part // _HELD_OUT_SLICES - used, side="right")) - 1
        if (tokens := int(offsets[count] - offsets[0])) > count:
            cuts += [first, first + count]
            used += tokens
    if not cuts:
        cut = store.num_tokens - budget
        return _TokenRange(store, 0, cut), _TokenRange(store, cut, store.num_tokens)
    slices = [*itertools.starmap(range, itertools.pairwise([0, *cuts, len(store)]))]
    return _Slices(store, [*filter(None, slices[::2])]), _Slices(store, slices[1::2])


class _Slices(Joined):
    """Several ranges of one store's documents. A row is read in one call, whichever ranges it draws on."""

    def __init__(self, store: DocumentStore, slices: list[range]) -> None:
        super().__init__([Span(store, each.start, each.stop) for each in slices])
        self._store = store
        self._shifts = [each.start - first for each, first in zip(slices, self._firsts, strict=False)]

    def read(self, indices: Collection[int], starts: Iterable[int], stops: Iterable[int]) -> list[Document]:
        shifted = [index + self._shifts[self._owner(index)] for index in map(int, indices)]
        return self._store.read(shifted, starts, stops)


class _TokenRange(DocumentStore):
    """A store's tokens from `start` to `stop`. The documents at the two ends are cut there."""

    def __init__(self, store: DocumentStore, start: int, stop: int) -> None:
        self._store, self._start, self._stop = store, start, stop
        self._first, self._last = store.document_at(start), store.document_at(stop - 1)
        self.digest = joint_digest([store.digest, f"tokens {start} to {stop}"])

    def __len__(self) -> int:
        return self._last - self._first + 1

    def offsets(self, start: int, stop: int) -> np.ndarray:
        return self._store.offsets(self._first + start, self._first + stop).clip(self._start, self._stop) - self._start

    def read(self, indices: Collection[int], starts: Iterable[int], stops: Iterable[int]) -> list[Document]:
        documents = np.fromiter(indices, dtype=np.int64) + self._first
        before = np.array([self._store.offset(document) for document in documents], dtype=np.int64)
        skipped = np.maximum(self._start - before, 0)
        lengths = np.minimum(list(stops), self._stop - before - skipped)
        return self._store.read(documents, skipped + list(starts), skipped + lengths)


def filtered(store: DocumentStore, encoder: Encoder) -> tuple[DocumentStore, cache.Summary]:
    """Apply an encoder's `LengthFilter`. Return the documents, and a summary with the counts of what was "dropped"."""
    limits = encoder.length_filter
    summary: cache.Summary = {"dropped": {}, "highest_id": store.highest_id}
    if not limits.min_tokens and limits.long_documents == "keep":
        return store, summary
    key = ["kept documents", store.digest, dataclasses.astuple(limits), encoder.start_token_id]
    entry, counts = cache.cached(key, lambda entry: _list_kept(store, encoder, entry))
    kept = _KeptDocuments(store, FileArray.of(entry / _KEPT, "<i8"), limits)
    kept.digest, kept.start_token_id = joint_digest([repr(key)]), store.start_token_id
    return kept, summary | counts


class _KeptDocuments(DocumentStore):
    """The documents in a table that `_list_kept` wrote, cut as text would be."""

    def __init__(self, store: DocumentStore, table: FileArray, limits: LengthFilter) -> None:
        self._store, self._table = store, table
        self._cut = Encoder(None, limits)  # It is given no text.

    def __len__(self) -> int:
        return self._table.size // 2 - 1

    def offsets(self, start: int, stop: int) -> np.ndarray:
        return self._table.mapped()[::2][start : stop + 1]

    def read(self, indices: Collection[int], starts: Iterable[int], stops: Iterable[int]) -> list[Document]:
        kept = self._table.mapped()[1::2][list(indices)]
        if self._cut.length_filter.long_documents == "keep":
            return self._store.read(kept, starts, stops)
        documents, _ = self._cut([Example(*document) for document in _whole_documents(self._store, kept)])
        return [document.piece(*span) for document, *span in zip(documents, starts, stops, strict=True)]


def _list_kept(store: DocumentStore, encoder: Encoder, entry: Path) -> cache.Summary:
    """Write a pair for each document that is kept: the tokens before it, and its number. A last pair has the total."""
    limits, start_token, dropped, total = encoder.length_filter, encoder.start_token_id, Counter[str](), 0
    with (entry / _KEPT).open("wb") as output:
        for first in range(0, len(store), ITEMS_AT_ONCE):
            lengths = np.diff(store.offsets(first, min(first + ITEMS_AT_ONCE, len(store))))
            own_lengths = lengths.copy()
            if start_token is not None:  # It does not count towards `min_tokens`.
                doubtful = np.flatnonzero((lengths > 1) & (lengths <= limits.min_tokens))
                heads = store.read(doubtful + first, [0] * len(doubtful), [1] * len(doubtful))
                own_lengths[doubtful] -= np.array([head.input_ids[0] == start_token for head in heads], dtype=int)
            is_short = own_lengths < limits.min_tokens
            whole = lengths[~is_short]
            kept = whole if limits.long_documents == "keep" else np.minimum(whole, limits.max_length)
            pairs = np.stack([total + np.cumsum(kept) - kept, first + np.flatnonzero(~is_short)], axis=1)
            output.write(pairs.astype("<i8").tobytes())
            total += int(kept.sum())
            dropped.update(
                short_documents=int(is_short.sum()),
                short_document_tokens=int(own_lengths[is_short].sum()),
                cut_tokens=int((whole - kept).sum()),
            )
        output.write(np.array([total, len(store)], dtype="<i8").tobytes())
    return {"dropped": dropped}


class StoreShard(Shard):
    """A span of a store, which is its `origin`, as a shard of a stream."""

    def place(self, number: int, options: ReadingOptions) -> str:
        return self.name

    def ends(self) -> tuple[bytes, bytes]:
        return str(self.origin.digest).encode(), b""

    def read(
        self,
        options: ReadingOptions,
        dropped: Counter[str],
        after: int = 0,
        wanted: Callable[[int], bool] | None = None,
    ) -> Iterator[tuple[int, Raw]]:
        numbers = filter(wanted, range(after + 1, len(self.origin) + 1))
        while batch := list(itertools.islice(numbers, _DOCUMENTS_AT_ONCE)):
            for number, document in zip(batch, _whole_documents(self.origin, np.array(batch) - 1), strict=True):
                if len(document.input_ids):
                    yield number, Example(*document)
                else:
                    dropped["empty_documents"] += 1


def as_shards(store: DocumentStore, name: str) -> list[Shard]:
    """Cut a store into shards, which a stream shuffles and shares among its workers."""
    step = max(-(-len(store) // _MOST_SHARDS), _FEWEST_DOCUMENTS_IN_A_SHARD)
    spans = (Span(store, start, min(start + step, len(store))) for start in range(0, len(store), step))
    return [StoreShard(name, span.num_tokens * _BYTES_OF_TEXT_IN_A_TOKEN, span) for span in spans]


def _whole_documents(store: DocumentStore, indices: np.ndarray) -> list[Document]:
    """Read documents as int64, as the other readers of a stream do."""
    documents = store.read(indices.tolist(), [0] * len(indices), [store.num_tokens] * len(indices))
    return [Document(*(column.astype(np.int64) for column in document)) for document in documents]
