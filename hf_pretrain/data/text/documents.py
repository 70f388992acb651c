"""Tokenised documents with known lengths, read from a dataset only when a row needs them."""

import copy
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from hf_pretrain.errors import InputError

_COLUMNS = ("input_ids", "labels", "attention_mask")


class Document(NamedTuple):
    input_ids: np.ndarray
    labels: np.ndarray

    @classmethod
    def from_example(cls, example: Mapping[str, Any]) -> Self:
        """Labels default to the ids. Positions that an `attention_mask` marks as padding are left out."""
        if not isinstance(example, Mapping) or example.get("input_ids") is None:
            found = f"has only {sorted(example)}" if isinstance(example, Mapping) else f"is a {type(example).__name__}"
            raise InputError(f"A document {found}. Each needs `input_ids`, or `text` and a tokenizer.")
        input_ids = np.asarray(example["input_ids"], dtype=np.int64)
        labels = input_ids if example.get("labels") is None else np.asarray(example["labels"], dtype=np.int64)
        if input_ids.ndim != 1 or labels.shape != input_ids.shape:
            raise InputError(
                f"A document has `input_ids` of shape {input_ids.shape} and `labels` of shape {labels.shape}. "
                "Both must be flat lists of one length; -100 marks a label to ignore."
            )
        if example.get("attention_mask") is None:
            return cls(input_ids, labels)
        real = np.asarray(example["attention_mask"], dtype=bool)
        if real.shape != input_ids.shape:
            raise InputError(f"A document has {len(input_ids)} ids, but an `attention_mask` of shape {real.shape}.")
        return cls(input_ids[real], labels[real])

    def piece(self, start: int, stop: int) -> Self:
        return type(self)(self.input_ids[start:stop], self.labels[start:stop])


class Documents:
    """A map-style dataset of `input_ids`. An Arrow dataset gives its lengths for free; any other is read once."""

    def __init__(self, dataset: Any, digest: str | None = None) -> None:
        self.digest = digest
        self._selection: np.ndarray | None = None
        self._is_arrow = _is_plain_arrow(dataset)
        if self._is_arrow:
            columns = [name for name in _COLUMNS if name in dataset.column_names]
            self.dataset = dataset.select_columns(columns).with_format("arrow")
            parts = [_arrow_lengths(table) for table in self.dataset.iter(batch_size=10_000)]
            self.lengths = np.concatenate([np.zeros(0, dtype=np.int64), *parts])
        else:
            self.dataset = dataset
            documents = (Document.from_example(dataset[index]) for index in range(len(dataset)))
            self.lengths = np.fromiter((len(document.input_ids) for document in documents), dtype=np.int64)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def num_tokens(self) -> int:
        return int(self.lengths.sum())

    def select(self, indices: np.ndarray) -> Self:
        """These documents, any of them more than once."""
        selected = copy.copy(self)
        selected._selection = indices if self._selection is None else self._selection[indices]
        selected.lengths = self.lengths[indices]
        return selected

    def read(self, indices: Collection[int], starts: Iterable[int], stops: Iterable[int]) -> list[Document]:
        """The given span of each document."""
        if self._selection is not None:
            indices = self._selection[list(indices)]
        spans = zip(indices, starts, stops, strict=True)
        if not self._is_arrow:
            return [Document.from_example(self.dataset[int(index)]).piece(start, stop) for index, start, stop in spans]
        table = self.dataset[[int(index) for index in indices]]
        return [_arrow_piece(table, row, start, stop) for row, (_, start, stop) in enumerate(spans)]


def _is_plain_arrow(dataset: Any) -> bool:
    from datasets import Dataset

    return isinstance(dataset, Dataset) and dataset.format["type"] != "custom" and "input_ids" in dataset.column_names


def _arrow_lengths(table: Any) -> np.ndarray:
    import pyarrow.compute as pc

    if table["input_ids"].null_count:
        raise InputError("A document has no `input_ids`. Filter such rows out of the dataset.")
    if "attention_mask" in table.column_names:
        masks = table["attention_mask"].to_numpy()
        return np.fromiter(map(np.count_nonzero, masks), dtype=np.int64)
    return pc.list_value_length(table["input_ids"]).to_numpy().astype(np.int64)


def _arrow_piece(table: Any, row: int, start: int, stop: int) -> Document:
    cells = {name: table[name][row].values for name in table.column_names}
    example = {name: cell.to_numpy(zero_copy_only=False) for name, cell in cells.items() if cell is not None}
    if len(example) == 1:
        # Cut before widening to int64: a short window should not cost a copy of a long document.
        return Document.from_example({"input_ids": example["input_ids"][start:stop]})
    return Document.from_example(example).piece(start, stop)
