"""Training on one long text: tokenizing its files as a single sequence, and cutting that into windows.

Tokenizing takes constant memory, and gives the ids that a single call would. A window of n + 1 tokens gives n inputs
and n targets.
"""

import copy
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.rows import IGNORED_LABEL, Batch, Rows
from hf_pretrain.data.text.folders import find_text_files
from hf_pretrain.data.text.stores import Document, DocumentStore, Joined
from hf_pretrain.data.text.token_cache import cached_tokens, write_tokens
from hf_pretrain.data.text.token_files.source import TokenSource, find_sources, open_sources, without_repeats
from hf_pretrain.errors import InputError, counted, notify_once
from hf_pretrain.files import cache
from hf_pretrain.files.finding import PathLike, as_list, data_suffix, find_files
from hf_pretrain.files.guesswork import guess_encoding
from hf_pretrain.files.text import read_chunks

_CONTEXT = 512  # Characters on each side of a cut that may influence the tokens next to it.
_CUTS_TO_TRY = 256
_MAX_TOKENS_HELD_OUT = 1_000_000


class TokenSequence:
    """Documents read as one sequence of tokens, or a slice of that sequence."""

    def __init__(self, documents: DocumentStore, name: str = "The data") -> None:
        self.documents = documents
        self.name = name
        self.digest = documents.digest
        self._span = range(documents.num_tokens)

    def __len__(self) -> int:
        return len(self._span)

    def hold_out(self) -> tuple[Self, Self]:
        """Split off the last 1%, up to a million tokens. Return the part to train on, and that end to evaluate on."""
        size = min(len(self) // 100, _MAX_TOKENS_HELD_OUT)
        if size < 2:
            raise InputError(
                f"{self.name}: too short. 1% of its {counted(len(self), 'token')} leaves nothing to evaluate on. "
                "Add text, or pass --eval_data or --eval_strategy no."
            )
        notify_once(f"The last {size:,} of {len(self):,} tokens are held out for evaluation.")
        head, tail = copy.copy(self), copy.copy(self)
        head._span, tail._span = self._span[:-size], self._span[-size:]
        return head, tail

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the ids from `start` to `stop`, or fewer at the end of the sequence."""
        return self._read_with_labels(start, stop).input_ids

    def _read_with_labels(self, start: int, stop: int) -> Document:
        span = self._span[start:stop]
        if not span:
            return Document(*np.zeros((2, 0), dtype=np.int64))
        first, last = self.documents.document_at(span[0]), self.documents.document_at(span[-1])
        offsets = self.documents.offsets(first, last)
        pieces = self.documents.read(range(first, last + 1), np.maximum(span.start - offsets, 0), span.stop - offsets)
        return Document(*(np.concatenate(column, dtype=np.int64) for column in zip(*pieces, strict=True)))


class LongText:
    """Text files, token files, folders or globs, joined in order with nothing between them.

    Args:
        token_dtype: The type of the ids in a bare `.bin` file, such as "uint16".
        legacy_files: Choose a folder's files by suffix alone, as release 0.1.0 did, to go on with a run that it began.
    """

    def __init__(
        self,
        paths: PathLike | Iterable[PathLike],
        encoding: str | None = None,
        *,
        token_dtype: str | None = None,
        legacy_files: bool = False,
    ) -> None:
        self.encoding = encoding
        self._parts: list[_TextFiles | TokenSource] = []
        paths = as_list(paths)
        found = zip(paths, find_sources(paths, token_dtype, prefer_text=legacy_files), strict=True)
        for is_text, group in itertools.groupby(found, key=lambda pair: pair[1] is None):
            if is_text:
                patterns = [path for path, _ in group]
                files = find_files(patterns) if legacy_files else find_text_files(patterns, encoding)
                self._parts.append(_TextFiles(files, encoding))
            else:
                self._parts += without_repeats([source for _, source in group if source])
        self.files = [path for part in self._parts for path in part.paths]
        if not self.files:
            raise InputError("No data was given. Name at least one file or folder.")

    def __str__(self) -> str:
        return _describe(self.files)

    @property
    def tokenizer_path(self) -> Path | None:
        """The tokenizer that `hf-pretrain tokenize` saved with any of the files."""
        return next(filter(None, (part.tokenizer_path for part in self._parts if isinstance(part, TokenSource))), None)

    def characters(self) -> str:
        """Return the text's distinct characters, for `CharTokenizer.from_text`."""
        found = set[str]()
        for part in self._parts:
            if isinstance(part, TokenSource):
                raise part.refuse_as_text()
            found.update(part.characters())
        return "".join(sorted(found))

    def tokenize(self, tokenizer: PreTrainedTokenizerBase) -> TokenSequence:
        """Return the ids: those of text from the token cache, without special tokens, and token files as they are."""
        opened = iter(open_sources([part for part in self._parts if isinstance(part, TokenSource)], tokenizer))
        stores = [next(opened) if isinstance(part, TokenSource) else part.tokenize(tokenizer) for part in self._parts]
        return TokenSequence(stores[0] if len(stores) == 1 else Joined(stores), name=str(self))


class _TextFiles:
    """Consecutive text files, which are tokenized as one text."""

    def __init__(self, paths: list[Path], encoding: str | None) -> None:
        for path in paths:
            if data_suffix(path) in (".jsonl", ".ndjson"):
                notify_once(f"{path} is read as plain text, with its JSON syntax.")
        self.paths, self.encoding = paths, encoding
        self._key = [cache.file_stamps(paths), encoding]

    def __str__(self) -> str:
        return _describe(self.paths)

    def characters(self) -> str:
        def scan(_: Path) -> cache.Summary:
            found: set[str] = set()
            for chunk in self._chunks("Reading"):
                found.update(chunk)
            return {"characters": "".join(sorted(found))}

        return cache.cached(["characters", self._key], scan)[1]["characters"]

    def tokenize(self, tokenizer: PreTrainedTokenizerBase) -> DocumentStore:
        key = ["long text", self._key, cache.tokenizer_stamp(tokenizer)]
        documents, summary = cached_tokens(key, functools.partial(self._write, tokenizer))
        if unknown := summary["unknown"]:
            share, tokens = unknown / documents.num_tokens, counted(unknown, "token is", "tokens are")
            notify_once(f"{self}: {tokens} the tokenizer's unknown token ({share:.1%}).")
        return documents

    def _write(self, tokenizer: PreTrainedTokenizerBase, entry: Path) -> cache.Summary:
        """Tokenize the text into a cache entry, and return the entry's summary."""
        encode = functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False)
        unknown = 0

        def batches() -> Iterator[list[Document]]:
            nonlocal unknown
            for ids in encode_in_pieces(self._chunks("Tokenizing"), encode):
                piece = np.array(ids, dtype=np.int32)
                unknown += int(np.count_nonzero(piece == tokenizer.unk_token_id))
                yield [Document(piece, piece)]

        return {"digest": write_tokens(entry, batches()), "unknown": unknown}

    def _chunks(self, activity: str) -> Iterator[str]:
        """Yield the text in chunks, under a progress bar labelled `activity`."""
        empty = True
        with tqdm(desc=activity, unit=" characters", unit_scale=True, delay=2, disable=None) as progress:
            for path in self.paths:
                for chunk in read_chunks(path, guess_encoding(path, self.encoding)):
                    empty = empty and chunk.isspace()
                    progress.update(len(chunk))
                    yield chunk
        if empty:
            raise InputError(f"{self}: holds no text. Name a file with text in it.")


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
            window = self.tokens._read_with_labels(start, start + self.max_length + 1)
            if (length := len(window.input_ids) - 1) > 0:
                input_ids[row, :length], labels[row, :length] = window.input_ids[:-1], window.labels[:-1]
                targets[row, :length] = window.labels[1:]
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
                f"{tokens.name}: too short. It gives {counted(len(tokens), 'token')} to train on, and one window "
                f"takes {max_length + 1:,}. Add text, or lower --max_length."
            )
        self.tokens, self.max_length, self.rows_per_epoch, self.seed = tokens, max_length, rows_per_epoch, seed
        self.digest = tokens.digest and f"{len(tokens):,} tokens ({tokens.digest}), window seed {seed}"

    def __len__(self) -> int:
        return self.rows_per_epoch

    def tokens_per_row(self, epoch: int) -> np.ndarray:
        return np.full(len(self), self.max_length)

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


def encode_in_pieces(chunks: Iterable[str], encode: Callable[[str], list[int]]) -> Iterator[list[int]]:
    """Tokenize a text piece by piece, and yield ids that join up to those of a single call.

    Cuts fall only between tokens. Each piece is encoded after some of the text before it, whose tokens are then
    removed. Without that context, a tokenizer would add its prefix space to every piece.
    """
    context = pending = ""
    for chunk in chunks:
        pending += chunk
        if len(pending) > 4 * _CONTEXT:
            cut = _find_cut(pending, encode)
            yield encode(context + pending[:cut])[len(encode(context)) :]
            context, pending = pending[cut - _CONTEXT : cut], pending[cut:]
    yield encode(context + pending)[len(encode(context)) :]


def demo_text() -> Path:
    """Return a file of English text that needs no download: Python's language reference, one paragraph per line."""
    notify_once("No --data was given, so this run trains on Python's language reference.")

    def write(entry: Path) -> cache.Summary:
        from pydoc_data.topics import topics

        paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
        # Topics overlap, and a repeated paragraph would leak into the held-out part.
        prose = dict.fromkeys(text for text in paragraphs if text[:1].isupper() and text.endswith((".", ":")))
        (entry / "python-reference.txt").write_text("\n".join(prose) + "\n", encoding="utf-8")
        return {}

    return cache.cached(["demo text", sys.version], write)[0] / "python-reference.txt"


def _describe(files: Sequence[Path]) -> str:
    return f"{files[0]} and {len(files) - 1} more" if len(files) > 1 else str(files[0])


def _find_cut(text: str, encode: Callable[[str], list[int]]) -> int:
    """Return an index near the end of `text` where what follows does not change the tokens before it."""
    last = len(text) - _CONTEXT
    places = range(last, last - 2 * _CONTEXT, -1)
    # A word's end is the likeliest boundary, and the one that depends least on distant text.
    ranked = sorted(places, key=lambda cut: not (text[cut].isspace() and not text[cut - 1].isspace()))
    for cut in ranked[:_CUTS_TO_TRY]:
        before = encode(text[cut - _CONTEXT : cut])
        if encode(text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before:
            return cut
    raise InputError(f"The tokenizer finds no token boundary in {text[last - 40 : last]!r}. Break up that text.")
