"""Tokenized documents in the cache: an Arrow file, and an index that finds each document in it without reading it.

The index has three int64 for each document: the tokens before it, and where its ids and its labels start in the Arrow
file, counted in int32. A last row holds the number of tokens.
"""

import functools
import hashlib
import io
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from hf_pretrain.data.text.stores import Document, DocumentStore, Span, offsets_of
from hf_pretrain.files import cache
from hf_pretrain.files.mapping import map_file

_TOKENS, _INDEX = "tokens.arrow", "index.bin"
_SAME_AS_IDS = -1
_DOCUMENTS_AT_ONCE = 256


class CachedDocuments(DocumentStore):
    """The documents in a cache entry. Its files are mapped at first use, and hold no file descriptor.

    Args:
        index: The index's file, or its contents.
    """

    def __init__(self, tokens: Path, index: Path | bytes, digest: str) -> None:
        self._files, self.digest = (tokens.absolute(), index.absolute() if isinstance(index, Path) else index), digest

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_values", "_index")}

    @functools.cached_property
    def _values(self) -> np.ndarray:
        return np.frombuffer(map_file(self._files[0]), np.int32)

    @functools.cached_property
    def _index(self) -> np.ndarray:
        index = self._files[1]
        return np.frombuffer(map_file(index) if isinstance(index, Path) else index, np.int64).reshape(-1, 3)

    def __len__(self) -> int:
        return len(self._index) - 1

    def offsets(self, start: int, stop: int) -> np.ndarray:
        return self._index[start : stop + 1, 0]

    def read(self, indices: Collection[int], starts: Iterable[int], stops: Iterable[int]) -> list[Document]:
        pieces, values = [], self._values
        for index, start, stop in zip(indices, starts, stops, strict=True):
            (before, ids_at, labels_at), (after, _, _) = self._index[index : index + 2].tolist()
            stop = min(stop, after - before)
            ids = labels = values[ids_at + start : ids_at + stop].astype(np.int64)
            if labels_at != _SAME_AS_IDS:
                labels = values[labels_at + start : labels_at + stop].astype(np.int64)
            pieces.append(Document(ids, labels))
        return pieces


def write_tokens(entry: Path, batches: Iterable[Sequence[Document]]) -> str:
    """Write batches of documents and their index into a cache entry, and return a digest of their contents."""
    import pyarrow as pa

    schema = pa.schema(dict.fromkeys(Document._fields, pa.list_(pa.int32())))
    digest = hashlib.sha256()
    with (entry / _TOKENS).open("wb") as file, pa.ipc.new_stream(file, schema) as writer:
        for documents in filter(len, batches):
            writer.write_batch(pa.record_batch(_stored_columns(documents, digest), schema=schema))
    with (entry / _INDEX).open("wb") as file:
        _write_index(entry / _TOKENS, file)
    return digest.hexdigest()[:16]


def open_tokens(entry: Path, digest: str) -> DocumentStore:
    """Return the documents that `write_tokens` wrote."""
    return CachedDocuments(entry / _TOKENS, entry / _INDEX, digest)


def cached_tokens(key: Any, write: Callable[[Path], cache.Summary]) -> tuple[DocumentStore, cache.Summary]:
    """Return the documents under `key`, and their summary. `write` puts in it the "digest" of `write_tokens`."""
    entry, summary = cache.cached(key, write)
    if "entry" in summary:
        return open_tokens(entry, summary["digest"]), summary
    if (sources := open_released_entry(entry, summary)) is None:
        return cached_tokens(key, write)
    return sources[0], summary


def open_released_entry(entry: Path, summary: cache.Summary) -> list[DocumentStore] | None:
    """Return each source in an entry that has no index and no checksums. If it is damaged, remove it and return None.

    The entry stays as it is. It is read once, to check its digest and to write its index into an entry of its own.
    """
    tokens = entry / _TOKENS

    def survey(index: Path | bytes) -> cache.Summary:
        whole = CachedDocuments(tokens, index, summary["digest"])
        if digest_of(whole) != whole.digest:
            raise _Damaged
        sources = _split(whole, summary.get("documents"))
        return {"digests": [source.digest if source is whole else digest_of(source) for source in sources]}

    def write(side_entry: Path) -> cache.Summary:
        with (side_entry / _INDEX).open("wb") as file:
            _write_index(tokens, file)
        return survey(side_entry / _INDEX)

    index: Path | bytes
    try:
        if not tokens.is_file() or tokens.stat().st_size % 8:
            raise _Damaged
        if cache.can_serve(key := ["token index", cache.file_stamps([tokens])]):
            side_entry, found = cache.cached(key, write)
            index = side_entry / _INDEX
        else:
            _write_index(tokens, memory := io.BytesIO())
            found = survey(index := memory.getvalue())
    except _Damaged:
        cache.notify_of_damage(entry)
        cache.remove(entry)
        return None
    sources = _split(CachedDocuments(tokens, index, summary["digest"]), summary.get("documents"))
    for source, digest in zip(sources, found["digests"], strict=True):
        source.digest = digest
    return sources


def digest_of(documents: DocumentStore) -> str:
    """Read all of the documents, and return the digest that `write_tokens` would."""
    digest = hashlib.sha256()
    for start in range(0, len(documents), _DOCUMENTS_AT_ONCE):
        indices = range(start, min(start + _DOCUMENTS_AT_ONCE, len(documents)))
        lengths = np.diff(documents.offsets(indices.start, indices.stop))
        _stored_columns(documents.read(indices, [0] * len(indices), lengths), digest)
    return digest.hexdigest()[:16]


class _Damaged(Exception):
    """The Arrow file is not as it was written."""


def _stored_columns(documents: Sequence[Document], digest: Any) -> list[list[Any]]:
    """Return the ids and the labels as they are stored, and add them to `digest`. Labels equal to the ids are None."""
    ids = [document.input_ids.astype(np.int32) for document in documents]
    labels = [None if one.labels is one.input_ids or np.array_equal(*one) else one.labels for one in documents]
    labels = [column if column is None else column.astype(np.int32) for column in labels]
    for own_ids, own_labels in zip(ids, labels, strict=True):
        digest.update(own_ids)
        digest.update(b"|" if own_labels is None else own_labels)
    return [ids, labels]


def _write_index(tokens: Path, index: BinaryIO) -> None:
    import pyarrow as pa

    def places(column: Any) -> np.ndarray:
        values = column.values.buffers()[1]
        first = (values.address - contents.address) // 4 if values else 0
        starts = first + column.offsets.to_numpy()[:-1].astype(np.int64)
        return np.where(column.is_valid().to_numpy(zero_copy_only=False), starts, _SAME_AS_IDS)

    def batches() -> Iterable[Any]:
        try:
            for batch in pa.ipc.open_stream(contents):
                batch.validate(full=True)
                yield batch["input_ids"], batch["labels"]
        except (OSError, KeyError, pa.ArrowException):
            raise _Damaged from None

    contents, before = map_file(tokens), 0
    for ids, labels in batches():
        offsets = before + ids.offsets.to_numpy().astype(np.int64)
        index.write(np.stack([offsets[:-1], places(ids), places(labels)], axis=1).tobytes())
        before = offsets[-1]
    index.write(np.array([before, 0, 0], np.int64).tobytes())


def _split(documents: DocumentStore, counts: list[int] | None) -> list[DocumentStore]:
    if counts is None or len(counts) == 1:
        return [documents]
    return [Span(documents, start, stop) for start, stop in itertools.pairwise(offsets_of(np.array(counts)).tolist())]
