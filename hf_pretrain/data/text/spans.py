"""Finds the lines, or Parquet's row groups, that begin within a span of a file's bytes.

Spans that tile a file give each line or row group once, so that tasks share the file without reading all of it.
"""

import itertools
from pathlib import Path
from typing import Any, BinaryIO

from hf_pretrain.files.text import marked_encoding, read_head

_BYTES_AT_ONCE = 1 << 20


def has_plain_lines(path: Path, encoding: str | None) -> bool:
    """Return whether a line can be found from any byte: the file is not compressed, and a newline is the byte 10."""
    head = read_head(path)
    try:
        with path.open("rb") as file:
            is_compressed = not head or file.read(len(head)) != head
        return not is_compressed and b"\n".decode(marked_encoding(head) or encoding or "utf-8", "ignore") == "\n"
    except (OSError, LookupError):  # Reading the file reports these.
        return False


def whole_lines(path: Path, span: range) -> range:
    """Return the bytes of the lines that begin in `span`."""
    with path.open("rb") as file:
        start = _next_line(file, span.start, span.stop)
        return range(start, _next_line(file, span.stop, path.stat().st_size) if start < span.stop else start)


def row_groups(metadata: Any, file_size: int, span: range) -> list[int]:
    """Return the row groups of a Parquet file that begin in `span`, as estimated from their unpacked sizes."""
    sizes = [metadata.row_group(index).total_byte_size + 1 for index in range(metadata.num_row_groups)]
    *starts, total = itertools.accumulate(sizes, initial=0)
    return [index for index, start in enumerate(starts) if start * file_size // total in span]


def _next_line(file: BinaryIO, position: int, limit: int) -> int:
    """Return where the first line at or after `position` begins, or `limit` if that comes first."""
    if position == 0:
        return 0
    file.seek(position - 1)
    while file.tell() < limit and (part := file.readline(_BYTES_AT_ONCE)) and not part.endswith(b"\n"):
        pass
    return min(file.tell(), limit)
