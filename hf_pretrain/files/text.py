"""Opens users' text files without guessing: as UTF-8, unless a byte-order mark or the caller names another encoding.

gzip and zstd files are known by their signatures, and are unpacked while reading. Every line ending becomes a newline.
"""

import codecs
import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from hf_pretrain.errors import InputError, notify_once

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
_CODE_FENCE = re.compile(r"\A(\s*)```\w* *$(.*)^```\s*\Z", re.DOTALL | re.MULTILINE)
_HEAD_BYTES = 4096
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


def read_text(path: Path) -> str:
    """A file of settings, less any code fence that was pasted with it. No option names such a file's encoding."""
    with open_text(path) as file:
        text = file.read()
    if fault := find_fault(text):
        line = text.count("\n", 0, fault[0]) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 or UTF-16 text. Save the file as UTF-8.")
    return _CODE_FENCE.sub(r"\1\2", text)


def find_fault(text: str) -> tuple[int, str] | None:
    """Return the offset of binary data or undecodable bytes in text from `open_text`, and a message; or None."""
    if (offset := text.find("\0")) >= 0:
        return offset, "a zero byte, so this is binary data. Give a text file, or name its encoding with --encoding."
    if (offset := text.find(_UNDECODABLE)) >= 0:
        return offset, "undecodable bytes. Save the file as UTF-8, or name its encoding, as in --encoding cp1252."
    return None


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a text file for reading. A byte-order mark overrides `encoding`.

    Bytes that do not decode raise nothing here, so the caller must check what it reads with `find_fault`.
    """
    try:
        encoding = _choose_encoding(path, read_head(path), encoding)
        with io.TextIOWrapper(_open_bytes(path), encoding, errors="hf_pretrain.mark") as text:
            yield text
    except OSError as error:
        if error.strerror:
            raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
        raise InputError(f"{path}: {DAMAGED_ARCHIVE}") from None


def read_head(path: Path) -> bytes:
    """Return the first few thousand bytes, unpacked, or none if they cannot be read. `open_text` reports that."""
    with contextlib.suppress(OSError), _open_bytes(path) as file:
        return file.read(_HEAD_BYTES)
    return b""


def marked_encoding(head: bytes) -> str | None:
    """Return the encoding that a byte-order mark at the start of `head` names, if there is one."""
    return next((encoding for mark, encoding in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)


def _open_bytes(path: Path) -> BinaryIO:
    """Open a file for reading bytes, unpacking it if it is compressed."""
    with path.open("rb") as file:
        magic = file.read(4)
    for prefix, compression in _COMPRESSIONS.items():
        if magic.startswith(prefix):
            import pyarrow  # Unlike zstandard's reader, Arrow's notices a truncated archive.

            return pyarrow.input_stream(str(path), compression=compression)
    return path.open("rb")


def _choose_encoding(path: Path, head: bytes, requested: str | None) -> str:
    if requested is not None:
        try:
            b"a".decode(requested, errors="ignore")
        except LookupError:
            raise InputError(f"--encoding {requested}: no such encoding. Try utf-8, cp1252 or gb18030.") from None
    if marked := marked_encoding(head):
        return marked
    if requested is not None:
        # Without a mark these two would refuse to choose a byte order.
        return {"utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(codecs.lookup(requested).name, requested)
    for encoding, high_bytes in [("utf-16-le", head[1::2]), ("utf-16-be", head[::2])]:
        if high_bytes.count(0) > 0.6 * len(high_bytes) and _is_prose(head.decode(encoding, errors="ignore")):
            notify_once(f"{path} has no byte-order mark and is read as {encoding}.")
            return encoding
    return "utf-8"


def _is_prose(text: str) -> bool:
    """Tells UTF-16 from an array of small 16-bit numbers, such as a file of token ids."""
    return all(character >= " " or character in "\t\n\r\f" for character in text)
