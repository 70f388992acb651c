"""Reads the small text tables that come with counts: genes, barcodes, and gene names with their ids."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from hf_pretrain.errors import InputError
from hf_pretrain.textfile import read_chunks

_SEPARATORS = "\t;,"
_HEAD_CHARACTERS = 1 << 14


def read_rows(path: Path) -> Iterator[list[str]]:
    """The rows that hold anything, with each field trimmed. Tabs, semicolons, commas or spaces separate the fields."""
    text = "".join(read_chunks(path))
    head = [line for line in text[:_HEAD_CHARACTERS].split("\n") if line.strip()]
    separator = next((mark for mark in _SEPARATORS if 2 * sum(mark in line for line in head) > len(head)), " ")
    rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for row in rows:
            if any(fields := [field.strip() for field in row]) and not fields[0].startswith(("#", "sep=")):
                yield fields
    except csv.Error as error:
        raise InputError(f"{path}, line {rows.line_num}: not a table: {error}. Look for an unclosed quote.") from None
