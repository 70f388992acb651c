"""Reads small tables of text, and writes tables of results that are safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from hf_pretrain.errors import InputError
from hf_pretrain.files.finding import data_suffix
from hf_pretrain.files.limits import LARGEST_DICTIONARY, MOST_CONTAINERS, check_file
from hf_pretrain.files.text import find_fault, open_text
from hf_pretrain.files.writing import atomic_write

_DELIMITERS = "\t;,|"
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_FORMULA_STARTS = ("=", "+", "-", "@")


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_rows(path: Path, kind: str, delimiters: str = _DELIMITERS, otherwise: str = "\0") -> list[Row]:
    """Return a text table's rows with trimmed cells, but for those that are blank.

    Args:
        kind: What the file is taken for, such as "a list of genes".
        delimiters: The one that is in the most lines separates the cells, if it is in half of them.
        otherwise: The delimiter if none is. By default a line is then one cell.
    """
    if data_suffix(path) in _WORKBOOKS:
        raise InputError(f"{path}: a workbook. Save its sheet as CSV in UTF-8.")
    check_file(path, LARGEST_DICTIONARY, kind, most_lines=MOST_CONTAINERS)
    with open_text(path) as file:
        text = file.read()
    if fault := find_fault(text):
        line = text.count("\n", 0, fault[0]) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.")

    lines = [line for line in text.split("\n") if line.strip()]
    votes = {mark: sum(mark in line for line in lines) for mark in delimiters} | {otherwise: len(lines) / 2}
    delimiter = max(votes, key=votes.__getitem__)
    reader, rows, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True), [], 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                rows.append(Row(line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Put the cell in quotes, and double any inside it.") from None
    if not rows:
        raise InputError(f"{path}: is empty. Give {kind}.")
    return rows


def write_csv(table: pd.DataFrame | Iterable[pd.DataFrame], path: Path) -> None:
    """Write a data frame, or several with the same columns, atomically and without the index.

    Text that a spreadsheet would run as a formula gets a leading apostrophe.
    """
    with atomic_write(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        for number, part in enumerate([table] if isinstance(table, pd.DataFrame) else table):
            part = part.rename(columns=_as_text)
            for position, dtype in enumerate(part.dtypes):
                if dtype.kind == "O":
                    part.isetitem(position, part.iloc[:, position].astype(object).map(_as_text))
            # With this line ending, a cell that holds either of its characters is quoted.
            part.to_csv(file, index=False, header=number == 0, lineterminator="\r\n")


def _as_text(value: Any) -> Any:
    is_formula = isinstance(value, str) and (value.lstrip().startswith(_FORMULA_STARTS) or value[:1] in ("\t", "\r"))
    return f"'{value}" if is_formula else value
