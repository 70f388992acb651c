"""Guesses about how a user's file was saved. FROZEN: add no guess here, and call it from no new reader.

The readers that import this module have promised to accept such files, so they keep doing so, and a test holds the
list of them. A new reader opens text with `files/text.py`, takes an option for what it cannot know, and refuses the
rest. Wherever a wrong guess could lose data, the code below gives a notice or raises an error.
"""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.finding import data_suffix
from hf_pretrain.files.text import find_fault, marked_encoding, open_text, read_chunks, read_head

_FENCED_TEXT = re.compile(r"\A(\s*)```\w* *$(.*)^```\s*\Z", re.DOTALL | re.MULTILINE)
_JSON_COMMENT = re.compile(r"^[ \t]*//.*", re.MULTILINE)
_STRING_OR_TAB = re.compile(r'("(?:\\.|[^"\\\n])*")|\t')
_SURROGATE_PAIR = re.compile(r"(?<!\\)\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}", re.IGNORECASE)
# A YAML line up to its value: the indentation, a list's dash and a key.
_BEFORE_A_VALUE = re.compile(r"^[ \xa0]*(?:-[ \xa0]+)?(?:[\w.]+:[ \xa0]+)?", re.MULTILINE)
_ROW_NUMBER_HEADING = re.compile(r"|x|n|no\.?|nr\.?|number|idx|index|row.*|unnamed.*|\.+1", re.IGNORECASE)
_MAX_ROWS_ABOVE_HEADER = 10
_LINES_THAT_VOTE = 200
_CHUNK_CHARACTERS = 1 << 18

# The line number and the cells, by column name, of each row of a table.
Records = Iterator[tuple[int, dict[str, str]]]
Rows = Iterator[list[str]]


# Encodings


def guess_encoding(path: Path, requested: str | None = None) -> str | None:
    """Return the encoding to open a file with: `requested`, or else UTF-16 if it looks so without a byte-order mark."""
    head = read_head(path)
    if requested is not None or marked_encoding(head):
        return requested
    for encoding, high_bytes in [("utf-16-le", head[1::2]), ("utf-16-be", head[::2])]:
        # An array of small 16-bit numbers, such as token ids, has the same zeros, but decodes to control characters.
        is_text = all(char >= " " or char in "\t\n\r\f" for char in head.decode(encoding, errors="ignore"))
        if high_bytes.count(0) > 0.6 * len(high_bytes) and is_text:
            notify_once(f"{path} has no byte-order mark and is read as {encoding}.")
            return encoding
    return None


def guess_gene_file_encoding(path: Path) -> str | None:
    """Like `guess_encoding`, but return Latin-1 for a file that does not decode.

    Gene ids are ASCII, so a description that Excel saved in a code page does them no harm.
    """
    encoding = guess_encoding(path)
    with open_text(path, encoding) as file:
        while chunk := file.read(_CHUNK_CHARACTERS):
            if "\0" in chunk:
                raise InputError(f"{path}: holds binary data. Save it as plain text, such as CSV.")
            if find_fault(chunk):
                notify_once(f"{path} is not UTF-8, and is read as Latin-1.")
                encoding = "latin-1"
    return encoding


# Files of settings


def read_settings_text(path: Path) -> str:
    """Return the text of a file of settings, without a code fence that was pasted around it."""
    with open_text(path, guess_encoding(path)) as file:
        text = file.read()
    if fault := find_fault(text):  # Its own advice names --encoding, which does not apply to settings.
        line = text.count("\n", 0, fault[0]) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 or UTF-16 text. Save the file as UTF-8.")
    return _FENCED_TEXT.sub(r"\1\2", text)


def repair_yaml(text: str) -> str:
    """Return YAML or JSON, as people paste it, as valid YAML. Every line keeps its number."""
    # Copying from a web page or a chat turns spaces into no-break spaces.
    text = _BEFORE_A_VALUE.sub(lambda start: start[0].replace("\xa0", " "), text)
    uncommented = _JSON_COMMENT.sub("", text)
    if not uncommented.lstrip().startswith("{"):
        return text
    # Unlike YAML, JSON may be indented with tabs, and it spells some characters as two escapes.
    without_tabs = _STRING_OR_TAB.sub(lambda match: match[1] or " ", uncommented)
    return _SURROGATE_PAIR.sub(lambda pair: json.loads(f'"{pair[0]}"'), without_tabs)


# Tables of prompts


def find_records(path: Path, encoding: str | None, is_header: Callable[[list[str]], bool]) -> Records | None:
    """Return the records under a CSV or TSV file's header, or None if it has no header.

    Each usual delimiter is tried in turn, until `is_header` accepts one of the first rows.
    """
    text = "".join(read_chunks(path, guess_encoding(path, encoding)))
    for delimiter in "\t,;|" if data_suffix(path) == ".tsv" else ",;\t|":
        rows = _numbered_rows(text, delimiter, path)
        with contextlib.suppress(InputError):  # Under the wrong delimiter, quotes may seem to be misplaced.
            for above, (line, cells) in enumerate(itertools.islice(rows, _MAX_ROWS_ABOVE_HEADER + 1)):
                header = [cell.strip() for cell in cells]
                if not is_header(header):
                    continue
                if above:
                    skipped = f"the rows above it ({above}) are skipped"
                    notify_once(f"{path}: line {line} is taken for the header, and {skipped}.")
                return _records_under(header, line, rows, delimiter, path)
    return None


def _numbered_rows(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line and the cells of each row that is not blank."""
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        advice = "Put the cell in quotes, and double each quote inside it."
        raise InputError(f"{path}, line {line}: {error}. {advice}") from None


def _records_under(header: list[str], header_line: int, rows: Iterator, delimiter: str, path: Path) -> Records:
    """Yield a record for each of the numbered `rows`. Short rows are filled with empty cells."""
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{path}, line {header_line}: two columns are called {repeated[0]}. Rename one.")
    repeats = []
    for line, cells in rows:
        if cells == header:  # Joining files leaves their headers inside.
            repeats.append(line)
            continue
        if cells == ["```"]:  # The end of a pasted table. Anywhere else it might be a prompt.
            if next(rows, None):
                raise InputError(f"{path}, line {line}: a code fence among the rows. Keep only the table in the file.")
            break
        if any(map(str.strip, cells[len(header) :])):
            fault = f"{len(cells)} cells under a header of {len(header)}"
            raise InputError(f"{path}, line {line}: {fault}. Quote cells that hold {delimiter!r}.")
        columns = list(itertools.zip_longest(header, map(str.strip, cells), fillvalue=""))
        if any(cell and not name for name, cell in columns[1:]):  # The first may hold the row numbers of pandas or R.
            notify_once(f"{path}: cells in a column with no name are left out. Give it a name in the header.")
        yield line, {name: cell for name, cell in columns if name}
    if repeats:
        notify_once(f"{path}: rows that repeat the header ({len(repeats):,}) are skipped, from line {repeats[0]} on.")


# Tables of genes and barcodes


def read_gene_table(path: Path, *, spaces_separate: bool = True, numbers_may_be_ids: bool = True) -> Rows:
    """Yield the rows of a table of genes or barcodes, with trimmed cells and without comments or row numbers.

    Args:
        spaces_separate: A bare space may be the delimiter. Otherwise it is only between quoted cells, as R writes them.
        numbers_may_be_ids: A first column that counts up may hold gene ids, and is then kept.
    """
    rows = ([cell.strip() for cell in row] for row in _split_lines(path, spaces_separate))
    rows = (row for row in rows if any(row) and not row[0].startswith(("#", "sep=")))
    head = list(itertools.islice(rows, 4))
    is_numbered = _counts_up(head[1:])  # pandas and R number the rows unless they are told not to.
    if is_numbered and numbers_may_be_ids:
        head += rows
        is_numbered = not _starts_with_ids(head)
    for row in itertools.chain(head, rows):
        yield row[1:] if is_numbered and len(row) > 1 else row


def _split_lines(path: Path, spaces_separate: bool, strict: bool = False) -> Rows:
    """Yield each row's cells. The delimiter is the first that most of the first lines contain, or else a tab."""
    with open_text(path, guess_gene_file_encoding(path)) as file:
        lines = itertools.filterfalse(str.isspace, file)
        head = list(itertools.islice(lines, _LINES_THAT_VOTE))
        marks = ["\t", ";", ",", " " if spaces_separate else '" "']
        winner = next((mark for mark in marks if 2 * sum(mark in line for line in head) > len(head)), "\t")
        delimiter, count = winner.strip('"'), 0
        reader = csv.reader(itertools.chain(head, lines), delimiter=delimiter, skipinitialspace=True, strict=strict)
        try:
            for row in reader:
                count += 1
                yield row
        except csv.Error as error:
            raise InputError(f"{path}: not a table: {error}. Look for an unclosed quote.") from None
    # A stray quote within one line is harmless. If a cell spans lines, one may have swallowed rows, so check them all.
    if reader.line_num > count and not strict:
        list(_split_lines(path, spaces_separate, strict=True))


def _counts_up(rows: list[list[str]]) -> bool:
    """Return whether the first cells are consecutive numbers from 0, 1 or 2, with other cells beside them."""
    firsts = [row[0] if len(row) > 1 else "" for row in rows]
    return len(firsts) > 1 and any(firsts == [str(start + n) for n in range(len(firsts))] for start in (0, 1, 2))


def _starts_with_ids(rows: list[list[str]]) -> bool:
    """Return whether a first column that begins by counting holds gene ids. NCBI's go 1, 2, 3, 9, 10."""
    first, second = rows[:2]
    if "0" in (first[0], second[0]):
        return False
    has_gaps = not _counts_up([row for row in rows[1:] if row[0].isdecimal()])
    if not first[0].isdecimal():  # A header. Row numbers have no heading, or one of a few.
        is_named = len(first) == len(second) and not _ROW_NUMBER_HEADING.fullmatch(first[0])
        return is_named or (has_gaps and len(second) == 2)  # A filtered table's row numbers have gaps too.
    # With no header and no gap, the numbers are ids if the rest is a name and at most a feature type, as in 10x's list.
    return has_gaps or (not second[1].startswith("ENS") and second[2:] in ([], ["Gene Expression"]))
