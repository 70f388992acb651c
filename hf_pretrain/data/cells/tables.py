"""Reads the text tables that come with counts: genes, barcodes, and gene names with their ids."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.text import find_fault, open_text

_SEPARATORS = "\t;,"
_HEAD_LINES = 200
_CHUNK_CHARACTERS = 1 << 18
_ROW_NUMBER_HEADING = re.compile(r"|x|n|no\.?|nr\.?|number|idx|index|row.*|unnamed.*|\.+1", re.IGNORECASE)


def read_rows(path: Path, *, spaces_separate: bool = True, numbers_may_be_ids: bool = True) -> Iterator[list[str]]:
    """The rows that hold anything, with each field trimmed and without row numbers."""
    with open_text(path, find_encoding(path)) as file:
        lines = itertools.filterfalse(str.isspace, file)
        head = list(itertools.islice(lines, _HEAD_LINES))
        marks = [*_SEPARATORS, " " if spaces_separate else '" "']
        separator = next((mark for mark in marks if 2 * sum(mark in line for line in head) > len(head)), "\t")
        reader = csv.reader(itertools.chain(head, lines), delimiter=separator.strip('"'), skipinitialspace=True)
        trimmed = ([field.strip() for field in row] for row in reader)
        try:
            rows = (row for row in trimmed if any(row) and not row[0].startswith(("#", "sep=")))
            yield from _unnumbered(rows, numbers_may_be_ids)
        except csv.Error as error:
            raise InputError(f"{path}: not a table: {error}. Look for an unclosed quote.") from None


def find_encoding(path: Path) -> str | None:
    """For `open_text`. Gene ids are ASCII, so a description saved by Excel in a code page does them no harm."""
    encoding = None
    with open_text(path) as file:
        while chunk := file.read(_CHUNK_CHARACTERS):
            if "\0" in chunk:
                raise InputError(f"{path}: holds binary data. Save it as plain text, such as CSV.")
            if find_fault(chunk):
                notify_once(f"{path} is not UTF-8, and is read as Latin-1.")
                encoding = "latin-1"
    return encoding


def _unnumbered(rows: Iterator[list[str]], numbers_may_be_ids: bool) -> Iterator[list[str]]:
    """pandas and R number the rows unless they are told not to."""
    head = list(itertools.islice(rows, 4))
    numbered = _counts_up(head[1:])
    if numbered and numbers_may_be_ids:
        head += rows
        numbered = not _starts_with_ids(head)
    for row in itertools.chain(head, rows):
        yield row[1:] if numbered and len(row) > 1 else row


def _counts_up(rows: list[list[str]]) -> bool:
    firsts = [row[0] if len(row) > 1 else "" for row in rows]
    return len(firsts) > 1 and any(firsts == [str(start + n) for n in range(len(firsts))] for start in (0, 1, 2))


def _starts_with_ids(rows: list[list[str]]) -> bool:
    """Whether a first column that begins by counting holds gene ids. NCBI's go 1, 2, 3, 9, 10."""
    first, second = rows[:2]
    if "0" in (first[0], second[0]):
        return False
    has_gaps = not _counts_up([row for row in rows[1:] if row[0].isdecimal()])
    if not first[0].isdecimal():  # A header. Row numbers have no heading, or one of a few.
        is_named = len(first) == len(second) and not _ROW_NUMBER_HEADING.fullmatch(first[0])
        return is_named or (has_gaps and len(second) == 2)  # A filtered table's row numbers have gaps too.
    if has_gaps:
        return True
    # With no header and no gap, the numbers are ids if the rest is a name and at most a feature type, as in 10x's list.
    return not second[1].startswith("ENS") and second[2:] in ([], ["Gene Expression"])
