"""Opens users' text files without guessing: as UTF-8, unless a byte-order mark or the caller names another encoding.

gzip and zstd files are known by their signatures, and are unpacked while reading. Every line ending becomes a newline.
"""

import codecs
import contextlib
import errno
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from hf_pretrain.errors import InputError

DAMAGED_ARCHIVE = "the archive is cut short or damaged. Copy it again."

# Undecodable bytes are read as a lone surrogate, which no decoder produces, so that an error can name their line.
_UNDECODABLE = "\udcff"
codecs.register_error("hf_pretrain.mark", lambda error: (_UNDECODABLE, error.end))

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_HEAD_BYTES = 4096
_BUFFER_BYTES = 1 << 16
_CHUNK_CHARACTERS = 1 << 18


def read_chunks(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield the file's text in pieces of bounded size. Raise an `InputError`, with the line, if it is not text."""
    line = 1
    with open_text(path, encoding) as file:
        while chunk := file.read(_CHUNK_CHARACTERS):
            if fault := find_fault(chunk):
                offset, cause = fault
                line += chunk.count("\n", 0, offset)
                raise InputError(f"{path}, line {line}: {cause}")
            line += chunk.count("\n")
            yield chunk


def find_fault(text: str) -> tuple[int, str] | None:
    """Return the offset of binary data or undecodable bytes in text from `open_text`, and a message; or None."""
    if (offset := text.find("\0")) >= 0:
        return offset, "a zero byte, so this is binary data. Give a text file, or name its encoding with --encoding."
    if (offset := text.find(_UNDECODABLE)) >= 0:
        return offset, "undecodable bytes. Save the file as UTF-8, or name its encoding, as in --encoding cp1252."
    return None


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None = None, *, span: range | None = None) -> Iterator[TextIO]:
    """Open a text file, or a `span` of an uncompressed one's bytes. A byte-order mark overrides `encoding`.

    Bytes that do not decode raise nothing here, so the caller must check what it reads with `find_fault`.
    """
    try:
        encoding = _choose_encoding(read_head(path), "utf-8" if encoding is None else encoding)
        stream = open_unpacked(path) if span is None else _open_span(path, span)
        with io.TextIOWrapper(stream, encoding, errors="hf_pretrain.mark") as text:
            yield text
    except OSError as error:
        if error.strerror:
            raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
        raise InputError(f"{path}: {DAMAGED_ARCHIVE}") from None


def read_head(path: Path) -> bytes:
    """Return the first few thousand bytes, unpacked, or none if they cannot be read. `open_text` reports that."""
    with contextlib.suppress(OSError), open_unpacked(path) as file:
        return file.read(_HEAD_BYTES)
    return b""


def marked_encoding(head: bytes) -> str | None:
    """Return the encoding that a byte-order mark at the start of `head` names, if there is one."""
    return next((encoding for mark, encoding in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)


def open_unheld(path: Path) -> BinaryIO:
    """Open a file for reading bytes, holding no descriptor between reads. A stream reads thousands side by side."""
    return io.BufferedReader(_UnheldFile(path), _BUFFER_BYTES)


class _UnheldFile(io.RawIOBase):
    """A file that is opened again for each read."""

    def __init__(self, path: Path) -> None:
        self._path, self._opened, self._position = path.absolute(), path.stat(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._opened.st_size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        with self._path.open("rb", buffering=0) as file:
            now, opened = os.fstat(file.fileno()), self._opened
            if now.st_size < opened.st_size or (now.st_size > opened.st_size and now.st_ino != opened.st_ino):
                raise OSError(errno.ESTALE, "it changed while it was being read")
            file.seek(self._position)
            count = file.readinto(buffer) or 0
        self._position += count
        return count


def open_unpacked(path: Path) -> BinaryIO:
    """Open a file for reading bytes, unpacking it if it is compressed."""
    with path.open("rb") as file:
        magic = file.read(4)
    for prefix, compression in _COMPRESSIONS.items():
        if magic.startswith(prefix):
            import pyarrow  # Unlike zstandard's reader, Arrow's notices a truncated archive.

            return pyarrow.input_stream(open_unheld(path), compression=compression)
    return open_unheld(path)


def _open_span(path: Path, span: range) -> BinaryIO:
    import pyarrow

    return pyarrow.OSFile(str(path)).get_stream(span.start, len(span))


def _choose_encoding(head: bytes, requested: str) -> str:
    """Return the encoding that a byte-order mark names, or else `requested`, which must be a text encoding."""
    try:
        b"a".decode(requested, errors="ignore")
    except LookupError:
        raise InputError(f"--encoding {requested}: no such encoding. Try utf-8, cp1252 or gb18030.") from None
    # Without a mark, these two would refuse to choose a byte order.
    unmarked = {"utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(codecs.lookup(requested).name, requested)
    return marked_encoding(head) or unmarked
