"""What is known of each cell besides its counts: the columns to keep, and whether it passed quality control."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from hf_pretrain.data.cells.count_file import Column, CountFile, reading
from hf_pretrain.errors import InputError, did_you_mean

FILTER_PASS = "filter_pass"
_SOURCE_FILE = "source_file"
_RESERVED = ("input_ids", "length", "cell_name")
_VERDICTS = {
    **dict.fromkeys(["1", "1.0", "true", "t", "yes", "pass"], True),
    **dict.fromkeys(["0", "0.0", "false", "f", "no", "fail", "", "nan", "none"], False),
}


class CellAttributes:
    """Columns of the output, with one type each across all files. `check` sees every file before `read` sees any."""

    def __init__(self, wanted: Iterable[str] | Mapping[str, str], paths: Sequence[Path]) -> None:
        if not isinstance(wanted, Mapping):
            wanted = {name: name for name in ([wanted] if isinstance(wanted, str) else wanted)}
        for name, column in wanted.items():
            if not column or [*_RESERVED, *wanted.values()].count(column) > 1:
                raise InputError(
                    f"attribute {name}: the name {column!r} is not free. Rename it, as in {name}=my_{name}."
                )
        self._sources = {column: name for name, column in wanted.items()}
        self._folder = os.path.commonpath([path.absolute().parent for path in paths])
        self.types: dict[str, pa.DataType] = {"cell_name": pa.string()}

    def check(self, file: CountFile) -> None:
        for column, name in self._sources.items():
            with reading(file.path):
                found = self._find(file, name)(slice(0, 1)).type
            self.types[column] = common_type({found, self.types.get(column, found)})

    def read(self, file: CountFile, cells: np.ndarray) -> dict[str, pa.Array]:
        """`cells` are in rising order, and near each other."""
        rows = slice(int(cells[0]), int(cells[-1]) + 1)
        columns = {"cell_name": file.cell_names} | {key: self._find(file, name) for key, name in self._sources.items()}
        with reading(file.path):
            return {key: read(rows).take(cells - cells[0]).cast(self.types[key]) for key, read in columns.items()}

    def _find(self, file: CountFile, name: str) -> Column:
        if name == _SOURCE_FILE and name not in file.attributes:
            source = file.path.absolute().relative_to(self._folder).as_posix()
            return lambda rows: pa.repeat(source, rows.stop - rows.start)
        return _attribute(file, name, _SOURCE_FILE)


def common_type(types: set[pa.DataType]) -> pa.DataType:
    """For an attribute that files store in different ways."""
    if len(types) == 1:
        return next(iter(types))
    return pa.float64() if types == {pa.int64(), pa.float64()} else pa.string()


def passed_filter(file: CountFile, column: str | None, rows: slice) -> np.ndarray:
    """Which cells to keep. A file may lack `filter_pass`, but not a column that the user named."""
    if column is None or (column == FILTER_PASS and column not in file.attributes):
        return np.ones(rows.stop - rows.start, bool)
    with reading(file.path):
        values = _attribute(file, column)(rows).dictionary_encode(null_encoding="encode")
    verdicts = []
    for value in values.dictionary.to_pylist():
        if (verdict := _VERDICTS.get(str(value).strip().lower())) is None:
            raise InputError(
                f"{file.path}: {column} holds {value!r:.40}. Use 1 to keep a cell and 0 to drop, or pass --no_filter."
            )
        verdicts.append(verdict)
    return np.array(verdicts, bool)[values.indices.to_numpy()]


def _attribute(file: CountFile, name: str, *others: str) -> Column:
    if name not in file.attributes:
        names = [*(key for key in file.attributes if key != "_index"), *others]
        raise InputError(
            f"{file.path}: its cells have no attribute {name}. They have: {', '.join(names[:30]) or 'none'}."
            + did_you_mean(name, names)
        )
    return file.attributes[name]
