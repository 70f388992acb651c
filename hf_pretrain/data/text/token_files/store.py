"""Opens token files as documents. One scan checks the files and finds their separators, and the cache keeps that."""

import bisect
import itertools
import threading
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.rows import IGNORED_LABEL
from hf_pretrain.data.text.stores import Document, DocumentStore, Joined, joint_digest
from hf_pretrain.data.text.token_files.arrays import FileArray
from hf_pretrain.data.text.token_files.layouts import EndsIndex, Index, TokenFile
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files import cache

_ENDS = "ends.i64"
_SCANS_AT_ONCE = 8  # Reading, NumPy and the checksum all release the GIL.
_TOKENS_TO_FIND_A_SEPARATOR = 1 << 22
_PIECE_WITHOUT_SEPARATOR = 1 << 20

Progress = Callable[[int], object]


class Vocabulary(NamedTuple):
    """What reading token files needs of a tokenizer."""

    size: int
    bos: int | None
    eos: int | None

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase) -> Self:
        size = max(len(tokenizer), max(tokenizer.get_vocab().values()) + 1)  # Ids need not be consecutive.
        return cls(size, tokenizer.bos_token_id, tokenizer.eos_token_id)


class MappedDocuments(DocumentStore):
    """The documents in one token file, or in consecutive shards that they may straddle."""

    def __init__(self, files: Sequence[TokenFile], index: Index, digest: str | None) -> None:
        self.files, self._index, self.digest = files, index, digest
        self._tokens_before = [0, *itertools.accumulate(file.ids.size for file in files)]
        self._is_plain = files[0].loss_mask is None and files[0].ids.dtype.kind != "f"

    def __len__(self) -> int:
        return len(self._index)

    @property
    def num_tokens(self) -> int:
        return self._tokens_before[-1]

    def offsets(self, start: int, stop: int) -> np.ndarray:
        return self._index.offsets(start, stop)

    def read(self, indices: Collection[int], starts: Iterable[int], stops: Iterable[int]) -> list[Document]:
        return [*map(self.piece, indices, starts, stops)]

    def piece(self, document: int, start: int, stop: int) -> Document:
        """Return a document's tokens from `start` to `stop`: where possible, a view of the file in its own type."""
        first, end = self._index.bounds(document)
        start, stop = first + start, end if first + stop > end else first + stop
        file = self.files[0]
        ids = file.ids.mapped()[start:stop] if len(self.files) == 1 else self._across_shards(start, stop)
        if self._is_plain:
            return Document(ids, ids)
        ids = ids.astype(np.int64)
        if file.loss_mask is None:
            return Document(ids, ids)
        return Document(ids, np.where(file.loss_mask.mapped()[start:stop], ids, IGNORED_LABEL))

    def _across_shards(self, start: int, stop: int) -> np.ndarray:
        shard = bisect.bisect_right(self._tokens_before, start, hi=len(self.files)) - 1
        at, size = start - self._tokens_before[shard], max(stop - start, 0)
        ids = self.files[shard].ids.mapped()[at : at + size]
        while len(ids) < size:
            shard += 1
            ids = np.append(ids, self.files[shard].ids.mapped()[: size - len(ids)])
        return ids


class JoinedFiles(Joined):
    """The documents of all of a source's files. A row's few documents are quicker to read one by one than by file."""

    stores: Sequence[MappedDocuments]

    def read(self, indices: Collection[int], starts: Iterable[int], stops: Iterable[int]) -> list[Document]:
        pieces, firsts = [], self._firsts
        for index, start, stop in zip(indices, starts, stops, strict=True):
            owner = bisect.bisect_right(firsts, index) - 1
            pieces.append(self.stores[owner].piece(index - firsts[owner], start, stop))
        return pieces


def open_each(
    series: Sequence[Sequence[TokenFile]], vocabulary: Vocabulary, progress: Progress
) -> list[MappedDocuments]:
    """Open each file, or series of shards without an index, several at a time. `progress` is told of scanned tokens."""
    stopped = threading.Event()

    def report(tokens: int) -> None:
        if stopped.is_set():
            raise CancelledError
        progress(tokens)

    with ThreadPoolExecutor(_SCANS_AT_ONCE) as pool:
        try:
            return list(pool.map(lambda files: _open_documents(files, vocabulary, report), series))
        finally:
            stopped.set()  # An error or Ctrl-C must not wait for the other scans.


def _open_documents(files: Sequence[TokenFile], vocabulary: Vocabulary, progress: Progress) -> MappedDocuments:
    index = files[0].index
    if index is not None and files[0].digest is not None:
        return MappedDocuments(files, index, files[0].digest)
    special = [vocabulary.bos, vocabulary.eos] if index is None else None
    stamps = cache.file_stamps(path for file in files for path in file.paths)
    key = ["token files", stamps, files[0].ids.dtype.str, special]
    entry, summary = cache.cached(key, lambda entry: _scan(files, vocabulary, entry, progress))
    highest_id, place = summary["highest_id"]
    if highest_id >= vocabulary.size:  # The scan was made for another tokenizer.
        for file in files:
            for first, ids in file.ids.parts():
                _check_ids(file.ids, first, ids, vocabulary.size)
    if index is None:
        index = EndsIndex(entry / _ENDS)
        if summary["separator"] is None:
            notify_once(
                f"{files[0].path}: has no EOS or BOS of this tokenizer between documents, so it is read as one long "
                "text. If it has separators, it was made with another tokenizer."
            )
    documents = MappedDocuments(files, index, summary["digest"])
    documents.highest_id = highest_id, place
    return documents


class _Separator(NamedTuple):
    token: int
    leads: bool


def _scan(files: Sequence[TokenFile], vocabulary: Vocabulary, entry: Path, progress: Progress) -> cache.Summary:
    """Read the files once, in bounded memory. Without an index, write the ends of their documents into the entry."""
    index, separator, highest = files[0].index, None, (-1, "")
    checksum = 0  # It only has to tell data apart, and a CRC keeps up with the disk.

    def checked_parts() -> Iterator[np.ndarray]:
        nonlocal highest, checksum
        for file in files:
            for first, ids in file.ids.parts():
                if (top := _check_ids(file.ids, first, ids, vocabulary.size)) > highest[0]:
                    highest = top, _place(file.ids, first + int(ids.argmax()))
                checksum = zlib.crc32(ids.data, checksum)
                progress(len(ids))
                yield ids

    if index is None:
        separator = _find_separator(files, vocabulary)
        with (entry / _ENDS).open("wb") as output:
            output.writelines(ends.astype("<i8").data for ends in _ends_of_documents(checked_parts(), separator))
    else:
        index.check()
        for _ in checked_parts():
            pass
    for path in files[0].paths[1:]:
        for _, part in FileArray.of(path, "u1").parts():
            checksum = zlib.crc32(part.data, checksum)
    identity = checksum, sum(file.ids.size for file in files), files[0].ids.dtype.str, separator and tuple(separator)
    return {"digest": joint_digest([repr(identity)]), "highest_id": highest, "separator": separator}


def _check_ids(array: FileArray, first: int, ids: np.ndarray, vocab_size: int) -> int:
    """Raise `InputError` at the first number that is not an id of the vocabulary. Return the highest."""
    if ids.dtype.kind != "f" and ids.min() >= 0 and (highest := int(ids.max())) < vocab_size:
        return highest
    is_whole = ids == np.floor(ids)
    if (is_valid := is_whole & (ids >= 0) & (ids < vocab_size)).all():
        return int(ids.max())
    at = int(is_valid.argmin())
    place = _place(array, first + at)
    if not is_whole[at]:
        raise InputError(f"{place}: the id {ids[at]} is not a whole number. Write the file again with an integer type.")
    raise InputError(
        f"{place}: the id {ids[at]} is outside the tokenizer's vocabulary of {vocab_size:,}. Give the tokenizer that "
        f"made the file, and check that its ids are {ids.dtype.name}."
    )


def _place(array: FileArray, token: int) -> str:
    return f"{array.path}, token {token + 1:,} (byte {array.start + token * array.dtype.itemsize:,})"


def _find_separator(files: Sequence[TokenFile], vocabulary: Vocabulary) -> _Separator | None:
    """Return the tokenizer's EOS or BOS, whichever occurs early in the files. No layout records the separator."""
    # llm.c starts documents with GPT-2's EOS, but with Llama 3's BOS.
    leads = files[0].separator_leads
    candidates = [(vocabulary.bos, True), (vocabulary.eos, True)]
    if not leads:
        candidates = [(vocabulary.eos, False), (vocabulary.bos, True)]
    found, room = set[int](), _TOKENS_TO_FIND_A_SEPARATOR
    for _, ids in itertools.chain.from_iterable(file.ids.parts() for file in files):
        found.update(token for token, _ in candidates if token is not None and (ids == token).any())
        if (room := room - len(ids)) <= 0:
            break
    return next((_Separator(token, leads) for token, leads in candidates if token is not None and token in found), None)


def _ends_of_documents(parts: Iterable[np.ndarray], separator: _Separator | None) -> Iterator[np.ndarray]:
    """Yield the count of tokens up to the end of each document. What is left at either edge is a document too."""
    total = last_end = 0
    for ids in parts:
        if separator is None:
            ends = np.arange(last_end, total + len(ids), _PIECE_WITHOUT_SEPARATOR)[1:]
        else:
            ends = np.flatnonzero(ids == separator.token) + (total + (not separator.leads))
        yield ends[ends > 0]
        total, last_end = total + len(ids), int(ends.max(initial=last_end))
    if last_end < total:
        yield np.array([total])
