"""Tokenized documents with known lengths, read from a dataset only when a row needs them."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from hf_pretrain.data.rows import BOUNDARY_COLUMNS, LOSS_MASKS
from hf_pretrain.data.text.columns import TOKEN_COLUMNS, Example, notify_of_ignored_columns
from hf_pretrain.data.text.stores import Document, DocumentStore, offsets_of
from hf_pretrain.errors import InputError

_SAMPLED_ROWS = 64


class Documents(DocumentStore):
    """The documents in a map-style dataset of `input_ids`, with their `lengths`.

    Plain Arrow columns give their lengths without being read. Any other dataset is read once to find them.

    Args:
        split: Split a packed example into the documents in it.
        legacy: See `Example.read`.
    """

    def __init__(self, dataset: Any, digest: str | None = None, *, split: bool = True, legacy: bool = False) -> None:
        self.digest = digest
        self._split, self._legacy = split, legacy
        self._is_arrow = _is_plain_arrow(dataset)
        if self._is_arrow:
            notify_of_ignored_arrow_columns(dataset, TOKEN_COLUMNS)
            columns = [name for name in TOKEN_COLUMNS if name in dataset.column_names]
            self.dataset = dataset.select_columns(columns).with_format("arrow")
            parts = [self._arrow_lengths(table) for table in self.dataset.iter(batch_size=10_000)]
        else:
            self.dataset = dataset
            parts = [self._lengths_of(dataset[index] for index in range(len(dataset)))]
        nothing = np.zeros(0, dtype=np.int64)
        self.lengths = np.concatenate([nothing, *(lengths for lengths, _ in parts)])
        self._totals = offsets_of(self.lengths)

        # Each document's example, and its offset there. None as long as document n is all of example n.
        self._examples: np.ndarray | None = None
        self._offsets: np.ndarray | None = None
        if len(self.lengths) > len(dataset):
            counts = np.concatenate([np.ones_like(lengths) if counts is None else counts for lengths, counts in parts])
            self._examples = np.repeat(np.arange(len(counts)), counts)
            starts = self._totals[:-1]
            self._offsets = starts - starts[np.cumsum(counts) - counts][self._examples]

    def __len__(self) -> int:
        return len(self.lengths)

    def offsets(self, start: int, stop: int) -> np.ndarray:
        return self._totals[start : stop + 1]

    def first_of_each_example(self) -> np.ndarray:
        return np.arange(len(self)) if self._offsets is None else np.flatnonzero(self._offsets == 0)

    def read(self, indices: Collection[int], starts: Iterable[int], stops: Iterable[int]) -> list[Document]:
        if self._offsets is not None:
            offsets, lengths = self._offsets[list(indices)], self.lengths[list(indices)]
            starts, stops = offsets + list(starts), offsets + np.minimum(list(stops), lengths)
        if self._examples is not None:
            indices = self._examples[list(indices)]
        spans = zip(indices, starts, stops, strict=True)
        if not self._is_arrow:
            return [self._piece(self.dataset[int(index)], start, stop) for index, start, stop in spans]
        table = self.dataset[[int(index) for index in indices]]
        pieces = []
        for row, (_, start, stop) in enumerate(spans):
            example = _arrow_example(table, row)
            if len(example) == 1:
                # Cut before widening to int64: a short window should not cost a copy of a long document.
                example, start, stop = {"input_ids": example["input_ids"][start:stop]}, 0, stop - start
            pieces.append(self._piece(example, start, stop))
        return pieces

    def _piece(self, example: Mapping[str, Any], start: int, stop: int) -> Document:
        return documents_in(Example.read(example, self._legacy), split=False)[0].piece(start, stop)

    def _lengths_of(self, examples: Iterable[Any]) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the length of each document, and the number of documents in each example."""
        lengths, counts = [], []
        for example in examples:
            documents = read_documents([example], self._split, self._legacy)
            lengths += [len(document.input_ids) for document in documents]
            counts.append(len(documents))
        return np.array(lengths, dtype=np.int64), np.array(counts, dtype=np.int64)

    def _arrow_lengths(self, table: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """Like `_lengths_of`, for an Arrow table. The counts are None if each example is one document."""
        import pyarrow.compute as pc

        if table["input_ids"].null_count:
            raise InputError("A document has no `input_ids`. Filter such rows out of the dataset.")
        if not self._legacy and _has_masks_or_boundaries(table):
            return self._lengths_of(_arrow_example(table, row) for row in range(len(table)))
        if "attention_mask" in table.column_names:
            masks = table["attention_mask"].to_numpy()
            return np.fromiter(map(np.count_nonzero, masks), dtype=np.int64), None
        return pc.list_value_length(table["input_ids"]).to_numpy().astype(np.int64), None


def documents_in(example: Example, split: bool = True) -> list[Document]:
    """Return an example as one document or, if it is packed and `split` is set, as each of the documents in it."""
    joined = Document(example.input_ids, example.masked_labels)
    if not (split and len(example.boundaries)):
        return [joined]
    starts = [0, *example.boundaries.tolist()]
    return list(map(joined.piece, starts, [*starts[1:], len(joined.input_ids)]))


def read_documents(examples: Iterable[Any], split: bool = True, legacy: bool = False) -> list[Document]:
    """Return the documents in tokenized examples, with a notice for any ignored column that could matter."""
    documents = []
    for example in examples:
        notify_of_ignored_columns(example)
        documents += documents_in(Example.read(example, legacy), split)
    return documents


def spread_over(size: int) -> list[int]:
    """Return a few evenly spaced indices below `size`, including the first and the last."""
    return np.linspace(0, size - 1, min(size, _SAMPLED_ROWS)).astype(np.int64).tolist()


def notify_of_ignored_arrow_columns(dataset: Any, used: Collection[str]) -> None:
    """Run `notify_of_ignored_columns` on a sample of an Arrow dataset's rows."""
    if others := [name for name in dataset.column_names if name not in used]:
        for example in dataset.select_columns(others).with_format("arrow")[spread_over(len(dataset))].to_pylist():
            notify_of_ignored_columns(example, used)


def _is_plain_arrow(dataset: Any) -> bool:
    """Return whether `input_ids` can be read straight from Arrow, with no transform of the user's in between."""
    from datasets import Dataset

    return isinstance(dataset, Dataset) and dataset.format["type"] != "custom" and "input_ids" in dataset.column_names


def _has_masks_or_boundaries(table: Any) -> bool:
    """Return whether the rows hold more than ids and padding, and so must be read one by one."""
    import pyarrow.compute as pc

    if any(name in table.column_names for name in (*LOSS_MASKS, *BOUNDARY_COLUMNS)):
        return True
    if "attention_mask" not in table.column_names:
        return False
    masks = table["attention_mask"]
    return masks.null_count > 0 or (pc.max(pc.list_flatten(masks)).as_py() or 0) > 1


def _arrow_example(table: Any, row: int) -> dict[str, Any]:
    """Return a table's row as an example, with NumPy arrays for lists and without its nulls."""
    cells = {name: table[name][row] for name in table.column_names}
    return {
        name: cell.values.to_numpy(zero_copy_only=False) if hasattr(cell, "values") else cell.as_py()
        for name, cell in cells.items()
        if cell.is_valid
    }
