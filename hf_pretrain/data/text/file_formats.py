"""Reads the numbered entries of one data file: lines of text or JSON, or rows of a table.

Entries are yielded undecoded, so that skipping one (to resume, or because it is another worker's) costs little.
"""

import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from hf_pretrain.data.text.columns import TOKEN_COLUMNS
from hf_pretrain.data.text.json_arrays import array_items
from hf_pretrain.data.text.records import BrokenRecord, DamagedFile, Record, without_nested_nulls
from hf_pretrain.data.text.spans import has_plain_lines, row_groups, whole_lines
from hf_pretrain.data.text.tables import table_records
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.finding import data_suffix
from hf_pretrain.files.guesswork import guess_encoding
from hf_pretrain.files.limits import DEEPEST, check_nesting, parse_json, too_deep
from hf_pretrain.files.text import DAMAGED_ARCHIVE, find_fault, open_text, open_unheld

LONGEST_DOCUMENT = 2**25
_LARGEST_ROW = 2**27
_TOO_LONG = f"a document of over {LONGEST_DOCUMENT:,} characters. Split it into several."
_ROWS_AT_ONCE = 256
_BYTES_AT_ONCE = 2**25
_SAMPLED_CHARACTERS = 1 << 13
_CONTROL_CHARACTER = re.compile("[\\x00-\\x08\\x0e-\\x1a]")

Form = Literal["document", "table"]
"""A file that is one document with all of its whitespace, or one that is CSV or TSV."""


class Entries(NamedTuple):
    """A file's undecoded entries.

    Attributes:
        items: The entries, with a `BrokenRecord` in place of any that could not be read.
        decode: Turns an item into a record or plain text, or None if it is blank.
        unit: What an error message calls an entry, such as "line".
        within: Yields the items that begin in a span of the file's bytes. None if it must be read from its start.
    """

    items: Iterator[Any]
    decode: Callable[[Any], Record | str | None]
    unit: str
    within: Callable[[range], Iterator[Any]] | None = None


def read_entries(path: Path, encoding: str | None, whole_file: bool) -> Entries:
    """Return a file's entries, in the format of its suffix. With `whole_file`, a text file is a single entry."""
    suffix = data_suffix(path)
    if suffix in (".parquet", ".arrow"):
        within = functools.partial(_table_rows, path, suffix) if suffix == ".parquet" else None
        return Entries(_table_rows(path, suffix), _decode_row, "row", within)
    encoding = guess_encoding(path, encoding)
    if suffix not in (".txt", ".jsonl", ".ndjson"):
        suffix = _guess_suffix(path, encoding, suffix)
    if suffix == ".json":
        return Entries(array_items(path, encoding, LONGEST_DOCUMENT), _decode_item, "item")
    if suffix != ".txt":
        return _line_entries(path, encoding, _decode_json)
    if whole_file:
        return Entries(_entire_file(path, encoding), _decode_file, "file")
    return _line_entries(path, encoding, lambda line: _checked(line).strip() or None)


def document_entries(path: Path, encoding: str | None) -> Entries:
    """Return a file as a single entry, which keeps all of its whitespace."""
    return Entries(_entire_file(path, guess_encoding(path, encoding)), _decode_document, "file")


def table_entries(path: Path, encoding: str | None, layouts: Collection[tuple[str, ...]]) -> Entries:
    """Return the rows of a CSV or TSV file, numbered by their first lines. Its header must fit one of `layouts`."""
    return Entries(table_records(path, _lines(path, encoding), layouts, LONGEST_DOCUMENT), lambda row: row, "line")


def is_binary(path: Path, encoding: str | None, by_one_zero: bool = False) -> bool:
    """Return whether a file's beginning is binary data, and not just text with a broken line or in another encoding.

    Args:
        by_one_zero: Take a single zero byte as evidence enough, for a file that nothing else marks as data.
    """
    if data_suffix(path) in (".parquet", ".arrow"):
        return False
    with open_text(path, guess_encoding(path, encoding)) as file:
        try:
            head = file.read(_SAMPLED_CHARACTERS)
        except OSError:  # Reading the entries reports this, with the line.
            return False
    if head.startswith("%PDF-") or (by_one_zero and "\0" in head):
        return True
    if not _CONTROL_CHARACTER.search(head):
        return False
    faulty = [bool(_CONTROL_CHARACTER.search(line) or find_fault(line)) for line in head.split("\n") if line]
    return find_fault(head) is not None and 2 * sum(faulty) > len(faulty)


def as_record(value: Any) -> Record:
    """Return a JSON value if it is an object, or else raise `BrokenRecord`."""
    if not isinstance(value, dict):
        raise BrokenRecord(f'{value!r:.40} is not an object. Write each document as {{"text": "..."}}.')
    return value


def check_size(parts: list[str]) -> None:
    """Raise `BrokenRecord` if a document's text is too long."""
    if sum(map(len, parts)) > LONGEST_DOCUMENT:
        raise BrokenRecord(_TOO_LONG)


def _guess_suffix(path: Path, encoding: str | None, suffix: str) -> str:
    """Tell text, JSON lines and a JSON array apart by the file's first characters."""
    with open_text(path, encoding) as file:
        try:
            head = file.read(256).lstrip()
        except OSError:
            head = ""
    if suffix == ".json":
        return ".json" if head.startswith("[") else ".jsonl"
    guess = ".jsonl" if head.startswith("{") and head[1:].lstrip().startswith('"') else ".txt"
    if guess == ".jsonl" or suffix in (".csv", ".tsv"):
        notify_once(f"{path} is read as {'JSON lines' if guess == '.jsonl' else 'plain text, not as a table'}.")
    return guess


def _line_entries(path: Path, encoding: str | None, decode: Callable[[str], Record | str | None]) -> Entries:
    within = functools.partial(_lines, path, encoding) if has_plain_lines(path, encoding) else None
    return Entries(_lines(path, encoding), decode, "line", within)


def _lines(path: Path, encoding: str | None, span: range | None = None) -> Iterator[str | BrokenRecord]:
    """Yield a file's lines, without ever holding more than `LONGEST_DOCUMENT` characters of one."""
    with open_text(path, encoding, span=None if span is None else whole_lines(path, span)) as file:
        try:
            while line := file.readline(LONGEST_DOCUMENT + 1):
                is_cut = len(line) > LONGEST_DOCUMENT and not line.endswith("\n")
                yield BrokenRecord(_TOO_LONG) if is_cut else line
                while is_cut and line and not line.endswith("\n"):  # Skip the rest of the line.
                    line = file.readline(1 << 20)
        except OSError as error:
            if error.strerror:  # From the operating system, and not from the decompressor.
                raise
            yield DamagedFile(DAMAGED_ARCHIVE)


def _entire_file(path: Path, encoding: str | None) -> Iterator[str | BrokenRecord]:
    """Yield a file's text as a single entry."""
    with open_text(path, encoding) as file:
        text = file.read(LONGEST_DOCUMENT + 1)
    yield text if len(text) <= LONGEST_DOCUMENT else BrokenRecord(_TOO_LONG)


def _decode_document(text: str) -> str | None:
    """Return a file's text, or None if it is blank. Raise `BrokenRecord` if it is not valid text."""
    if fault := find_fault(text):
        line = text.count("\n", 0, fault[0]) + 1
        raise BrokenRecord(f"line {line}: {fault[1]}")
    return text if text.strip() else None


def _decode_file(text: str) -> str | None:
    return text.strip("\n") if _decode_document(text) else None


def _decode_item(value: Any) -> Record:
    try:
        check_nesting(value, "the record")
    except InputError as error:
        raise BrokenRecord(str(error)) from None
    return as_record(value)


def _checked(line: str) -> str:
    """Return a line without a byte-order mark. Raise `BrokenRecord` if it is not valid text."""
    if fault := find_fault(line):
        raise BrokenRecord(fault[1])
    return line.removeprefix("\ufeff")  # Joining files leaves their byte-order marks inside.


def _decode_json(line: str) -> Record | None:
    """Parse a line of JSON into a record, or return None if it is blank."""
    if not (line := _checked(line).strip()):
        return None
    if line == "[":
        raise BrokenRecord("the start of a JSON array. Call the file .json, or put one complete object on each line.")
    try:
        return as_record(parse_json(line, "the record", strict=False))
    except json.JSONDecodeError as error:
        fault = f"not JSON ({error.msg}, column {error.colno})"
        raise BrokenRecord(f"{fault}. Put one complete object on each line.") from None
    except InputError as error:
        raise BrokenRecord(str(error)) from None


def _table_rows(path: Path, suffix: str, span: range | None = None) -> Iterator[Any]:
    """Yield (record batch, row index) for each row of a Parquet or Arrow file."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pa.PythonFile(open_unheld(path), "r") as file:
            if suffix == ".parquet":
                table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                groups = None if span is None else row_groups(table.metadata, file.size(), span)
                _check_depth(table.schema_arrow, path)
                rows = _rows_at_once(table.metadata, path)
                batches = table.iter_batches(rows, groups, use_threads=False) if groups != [] else []
            else:
                batches = pa.ipc.open_stream(file)
                _check_depth(batches.schema, path)
            for batch in batches:
                yield from zip(itertools.repeat(batch), range(len(batch)))
    except (OSError, pa.ArrowException) as error:
        yield DamagedFile(f"the file is cut short, or is not {suffix[1:].title()} ({error}). Copy it again.")


def _rows_at_once(metadata: Any, path: Path) -> int:
    """Return how many of a Parquet file's rows to unpack together. Refuse a row group of rows that are too large."""
    largest = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        columns = map(group.column, range(group.num_columns))
        # Encoding can store a run of values in a few bytes, so they are counted too.
        size = sum(max(column.total_uncompressed_size, 4 * column.num_values) for column in columns)
        largest = max(largest, size // max(group.num_rows, 1))
    if largest > _LARGEST_ROW:
        raise InputError(f"{path}: has rows of over {_LARGEST_ROW >> 20} MiB unpacked. Split its documents.")
    return min(max(_BYTES_AT_ONCE // largest, 1), _ROWS_AT_ONCE)


def _check_depth(schema: Any, path: Path) -> None:
    level = schema.types
    for _ in range(DEEPEST):
        if not (level := [kind.field(index).type for kind in level for index in range(kind.num_fields)]):
            return
    raise too_deep(path)


def _decode_row(item: tuple[Any, int]) -> Record:
    batch, row = item
    try:
        record = without_nested_nulls(batch.slice(row, 1).to_pylist()[0])
    except UnicodeDecodeError:
        raise BrokenRecord("a string is not valid UTF-8.") from None
    return {name: _without_shape(name, value) for name, value in record.items()}


def _without_shape(name: str, value: Any) -> Any:
    """Return the list in one of Ray's ragged tensors, which are structs of `data` and `shape`, or any other value."""
    if not (name in TOKEN_COLUMNS and isinstance(value, dict) and value.keys() == {"data", "shape"}):
        return value
    data, shape = value["data"], value["shape"]
    is_list = isinstance(data, list) and isinstance(shape, list) and all(isinstance(size, int) for size in shape)
    if not is_list or math.prod(shape) != len(data) or sum(size > 1 for size in shape) > 1:
        raise BrokenRecord(
            f"{name} is a tensor of shape {shape!r:.40}, but must be one flat list of that many numbers."
        )
    return data
