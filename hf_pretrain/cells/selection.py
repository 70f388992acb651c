"""Holds the cells of any source as one dataset, and chooses among them by their attributes."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from hf_pretrain.cells.embeddings import CountsSource, DatasetSource
from hf_pretrain.data.cells.report import unknown_attribute, what_cells_have
from hf_pretrain.data.cells.tokenized import write_dataset
from hf_pretrain.errors import InputError


class NamedCells:
    """A source's token ids as `dataset`, with `names` and `attributes`. Each has a row for every cell of the input.

    Args:
        scratch: An empty folder, which holds the tokens of files of counts for as long as they are used.
    """

    def __init__(self, source: DatasetSource | CountsSource, scratch: Path) -> None:
        self.names, self.attributes = source.names_and_attributes()
        if isinstance(source, DatasetSource):
            self.dataset = source.dataset
        else:
            write_dataset(_every_row(source), scratch)
            self.dataset = Dataset.load_from_disk(str(scratch))

    def having(self, attribute: str, values: Sequence[str], flag: str) -> np.ndarray:
        """Return a boolean (cells,), true where the attribute, written as text, is one of `values`."""
        columns = {name: column for name, column in self.attributes.items() if not pa.types.is_nested(column.type)}
        columns["cell_name"] = self.names
        if attribute not in columns:
            raise unknown_attribute(attribute, columns, flag)
        column = columns[attribute].cast(pa.string())
        if pa.types.is_boolean(columns[attribute].type):
            values = [value.lower() for value in values]
        present = column.unique().drop_null().to_pylist()
        for value in values:
            if value not in present:
                choices = what_cells_have(value, sorted(present))
                raise InputError(f"{flag}: no cell has the {attribute} {value}. {choices}")
        return pc.is_in(column, pa.array(values)).to_numpy(zero_copy_only=False)

    def where(self, conditions: Sequence[str]) -> np.ndarray:
        """Return a boolean (cells,) for conditions such as "donor=1". Those on one attribute are alternatives."""
        wanted: dict[str, list[str]] = {}
        for condition in conditions:
            name, equals, value = condition.partition("=")
            if not equals:
                raise InputError(f"--where {condition}: write NAME=VALUE, in quotes if it has a space.")
            wanted.setdefault(name, []).append(value)
        chosen = np.ones(len(self.names), bool)
        for name, values in wanted.items():
            chosen &= self.having(name, values, "--where")
        if not chosen.any():
            raise InputError(f"--where: no cell has all of {', '.join(conditions)}.")
        return chosen


def _every_row(source: CountsSource) -> Iterator[pa.RecordBatch]:
    """Yield the source's token ids, with an empty list for each cell that it drops."""

    def batch(lengths: np.ndarray, tokens: np.ndarray) -> pa.RecordBatch:
        offsets = np.concatenate([[0], lengths.cumsum()], dtype=np.int32)
        return pa.record_batch({"input_ids": pa.ListArray.from_arrays(offsets, tokens.astype(np.int32))})

    start = 0
    for rows, cells in source.blocks():
        lengths = np.zeros(rows[-1] + 1 - start, int)
        lengths[rows - start] = list(map(len, cells))
        yield batch(lengths, np.concatenate(cells))
        start += len(lengths)
    yield batch(np.zeros(len(source) - start, int), np.zeros(0))
