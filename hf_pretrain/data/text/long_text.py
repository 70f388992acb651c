"""Reads files as one long text, and tokenizes it in constant memory to the ids that a single call would give.

`demo_text` is such a text, for recipes that are given no data.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.text.documents import Document, open_tokens, write_tokens
from hf_pretrain.data.text.windows import TokenSequence
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files import cache
from hf_pretrain.files.finding import PathLike, data_suffix, find_files
from hf_pretrain.files.guesswork import guess_encoding
from hf_pretrain.files.text import read_chunks

_CONTEXT = 512  # Characters on each side of a cut that may influence the tokens next to it.
_CUTS_TO_TRY = 256


class LongText:
    """Text files, folders or globs, joined in order with nothing between them."""

    def __init__(self, paths: PathLike | Iterable[PathLike], encoding: str | None = None) -> None:
        self.files = find_files(paths)
        for path in self.files:
            if data_suffix(path) in (".jsonl", ".ndjson"):
                notify_once(f"{path} is read as plain text, with its JSON syntax.")
        self.encoding = encoding
        self._key = [cache.file_stamps(self.files), encoding]

    def __str__(self) -> str:
        others = len(self.files) - 1
        return f"{self.files[0]} and {others} more" if others else str(self.files[0])

    def characters(self) -> str:
        """Return the text's distinct characters, for `CharTokenizer.from_text`."""

        def scan(_: Path) -> cache.Summary:
            found: set[str] = set()
            for chunk in self._chunks("Reading"):
                found.update(chunk)
            return {"characters": "".join(sorted(found))}

        return cache.cached(["characters", self._key], scan)[1]["characters"]

    def tokenize(self, tokenizer: PreTrainedTokenizerBase) -> TokenSequence:
        """Return the text's ids, without special tokens, from the token cache."""
        key = ["long text", self._key, cache.tokenizer_stamp(tokenizer)]
        entry, summary = cache.cached(key, functools.partial(self._write, tokenizer))
        tokens = TokenSequence(open_tokens(entry, summary["digest"]), name=str(self))
        if unknown := summary["unknown"]:
            notify_once(f"{self}: {unknown:,} tokens are the tokenizer's unknown token ({unknown / len(tokens):.1%}).")
        return tokens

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
        with tqdm(desc=activity, unit=" characters", unit_scale=True, delay=2) as progress:
            for path in self.files:
                for chunk in read_chunks(path, guess_encoding(path, self.encoding)):
                    empty = empty and chunk.isspace()
                    progress.update(len(chunk))
                    yield chunk
        if empty:
            raise InputError(f"{self}: holds no text. Name a file with text in it.")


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
