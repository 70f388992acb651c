"""Reads a CSV or TSV file with a header as records, in constant memory."""

import csv
from collections import deque
from collections.abc import Collection, Iterator
from pathlib import Path

from hf_pretrain.data.text.records import BrokenRecord, Record
from hf_pretrain.errors import InputError, did_you_mean
from hf_pretrain.files.finding import data_suffix
from hf_pretrain.files.text import find_fault

Line = str | BrokenRecord


def table_records(
    path: Path, lines: Iterator[Line], layouts: Collection[tuple[str, ...]], longest: int
) -> Iterator[Record | BrokenRecord | None]:
    """Yield an item for each line: the record of the row that begins there, or else None.

    Args:
        layouts: The sets of columns that can hold a document. The header must have one of them, in any case.
        longest: The most characters in a row.
    """
    for number, line in enumerate(lines, 1):
        if isinstance(line, BrokenRecord) or line.strip(",;\t \n") not in ("", "sep="):  # Excel may write `sep=;`.
            delimiter, header, names = _read_header(f"{path}, line {number}", line, data_suffix(path), layouts)
            yield None
            break
        yield None
    else:
        return
    is_spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])  # As in `id, text`.
    header = [cell.lstrip(" ") for cell in header] if is_spaced else header
    for cells in _Rows(lines, delimiter, is_spaced, longest):
        if not isinstance(cells, list):
            yield cells
        elif not any(map(str.strip, cells)) or cells == header:  # Joining files leaves their headers inside.
            yield None
        elif any(map(str.strip, cells[len(names) :])):
            fault = f"{len(cells)} cells under a header of {len(names)}"
            yield BrokenRecord(f"{fault}. Put cells that hold {delimiter!r} in quotes.")
        else:
            yield dict(zip(names, cells, strict=False))


def _read_header(
    place: str, line: Line, suffix: str, layouts: Collection[tuple[str, ...]]
) -> tuple[str, list[str], list[str]]:
    """Return the delimiter under which the line names a layout's columns, its cells, and those as `layouts` spell them.

    Spreadsheets in much of Europe separate a CSV's cells by semicolons.
    """
    if isinstance(line, BrokenRecord):
        raise InputError(f"{place}: {line}")
    if fault := find_fault(line):
        raise InputError(f"{place}: {fault[1]}")
    delimiters = "\t" if suffix == ".tsv" else ",;\t"
    try:
        headers = {delimiter: next(csv.reader([line], delimiter=delimiter)) for delimiter in delimiters}
    except csv.Error:
        headers = {delimiters[0]: [line]}
    for delimiter, header in headers.items():
        for fields in layouts:
            spellings = {field.lower(): field for field in fields if field not in header}
            names = [spellings.get(name.lower(), name) for name in (cell.strip(' \t"') for cell in header)]
            if repeated := [field for field in fields if names.count(field) > 1]:
                raise InputError(f"{place}: two columns are called {repeated[0]}. Rename one.")
            if set(fields) <= set(names):
                return delimiter, header, names
    found = [cell.strip()[:40] for cell in max(headers.values(), key=len)[:20]]
    wanted = next(iter(layouts))[0] if len(layouts) == 1 else "text"
    raise InputError(
        f"{place}: no column {wanted} among {found}.{did_you_mean(wanted, found)} Begin the file with its header, and "
        "name the column with the text in --text_field. If each line is a document, call the file .txt."
    )


class _Rows:
    """Yields an item for each line: the cells of the row that begins there, a `BrokenRecord`, or None within a row."""

    def __init__(self, lines: Iterator[Line], delimiter: str, is_spaced: bool, longest: int) -> None:
        self._lines, self._delimiter, self._is_spaced, self._longest = lines, delimiter, is_spaced, longest
        self._ahead: deque[Line] = deque()  # Lines that a quote which was never closed had taken.

    def __iter__(self) -> Iterator[list[str] | BrokenRecord | None]:
        while (line := self._next_line()) is not None:
            if isinstance(line, BrokenRecord):
                yield line
                continue
            taken: list[Line] = [line]
            try:
                cells = self._parse(line, taken) if '"' in line else self._split(line)
            except csv.Error as error:
                self._ahead.extendleft(reversed(taken[1:]))
                del taken[1:]
                if self._delimiter != "\t":
                    yield BrokenRecord(f"not CSV ({error}). Put the cell in quotes, and double each quote inside it.")
                    continue
                cells = self._split(line)  # Many programs write TSV without quoting, so a quote is just a character.
            fault = find_fault("".join(cells))
            yield BrokenRecord(fault[1]) if fault else cells
            yield from [None] * (len(taken) - 1)

    def _next_line(self) -> Line | None:
        return self._ahead.popleft() if self._ahead else next(self._lines, None)

    def _split(self, line: str) -> list[str]:
        cells = line.removeprefix("\ufeff").removesuffix("\n").split(self._delimiter)
        return [cell.lstrip(" ") for cell in cells] if self._is_spaced else cells

    def _parse(self, first: str, taken: list[Line]) -> list[str]:
        """Parse a row with quotes. Add any further lines that it takes to `taken`."""

        def feed() -> Iterator[str]:
            size = len(first)
            yield first.removeprefix("\ufeff")
            while size <= self._longest and (line := self._next_line()) is not None:
                taken.append(line)
                if isinstance(line, BrokenRecord):
                    return
                size += len(line)
                yield line

        limit = csv.field_size_limit(self._longest)  # It is the whole process's, and by default 128 Ki.
        try:
            return next(csv.reader(feed(), delimiter=self._delimiter, skipinitialspace=self._is_spaced, strict=True))
        finally:
            csv.field_size_limit(limit)
