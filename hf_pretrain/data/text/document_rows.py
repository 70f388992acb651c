"""Turns a dataset of documents into a trainer's rows: packed, streamed, or passed to a user's own collator."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset
from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.rows import Batch, Rows, RowStream
from hf_pretrain.data.text.blocks import PackedStream
from hf_pretrain.data.text.collated import CollatedRows
from hf_pretrain.data.text.packing import PackingCollator, PackingPlan, Pieces
from hf_pretrain.data.text.stores import DocumentStore
from hf_pretrain.data.text.streams import as_stream
from hf_pretrain.data.text.tokenizing import DEFAULT_LABELING, Labeling, as_documents
from hf_pretrain.errors import InputError, notify_once


def rows_for(
    dataset: Any,
    tokenizer: PreTrainedTokenizerBase | None,
    collator: Any,
    seed: int | None,
    training: bool,
    *,
    eos_token_ids: Sequence[int] = (),
    legacy: bool = False,
    labeling: Labeling = DEFAULT_LABELING,
) -> Rows | RowStream:
    """Return the rows for training or evaluating on a dataset, by its kind and by the collator.

    Args:
        seed: None keeps the dataset's order.
        eos_token_ids: For the notice that a user's collator has removed their labels.
        legacy: Ignore loss masks and boundaries and keep a repeated BOS, to resume a run that began that way.
    """
    is_stream = isinstance(dataset, IterableDataset)
    if is_stream and training:
        if not isinstance(collator, PackingCollator):
            raise InputError("A stream is always packed, so it cannot have a data_collator. Use `map` on the dataset.")
        return PackedStream(as_stream(dataset, tokenizer, collator.isolate_documents, legacy, labeling), collator, seed)
    if is_stream:
        dataset = list(iter(dataset))  # Every evaluation reads it to its end anyway.
    if not isinstance(collator, PackingCollator):
        notify_once("A data_collator was given, so documents are not packed and batch sizes count documents.")
        return CollatedRows(dataset, collator, seed, eos_token_ids, legacy)
    documents = as_documents(dataset, tokenizer, collator.isolate_documents, legacy, labeling)
    if empty := int((documents.lengths == 0).sum()):
        notify_once(f"{empty:,} of the {len(documents):,} documents are empty.")
    return PackedRows(documents, collator, seed)


def example_rows_for(
    dataset: Any,
    tokenizer: PreTrainedTokenizerBase | None,
    collator: PackingCollator,
    labeling: Labeling = DEFAULT_LABELING,
) -> Rows:
    """Return the rows for `predict`, whose results can be traced back to the dataset's examples."""
    if isinstance(dataset, IterableDataset):
        dataset = list(iter(dataset))
    return ExampleRows(as_documents(dataset, tokenizer, collator.isolate_documents, labeling=labeling), collator)


class PackedRows(Rows):
    """Packed rows that hold every token once an epoch, in a new order each epoch unless `seed` is None."""

    def __init__(self, documents: DocumentStore, collator: PackingCollator, seed: int | None) -> None:
        self.documents, self.collator, self.seed = documents, collator, seed
        self._plan = PackingPlan(documents.lengths, collator.max_length)
        self._shuffled_epoch: int | None = None

    def __len__(self) -> int:
        return self._plan.num_rows

    def _arrange(self, epoch: int) -> None:
        if self.seed is not None and epoch != self._shuffled_epoch:
            self._plan.arrange(np.random.default_rng([self.seed, epoch]))
            self._shuffled_epoch = epoch

    def tokens_per_row(self, epoch: int) -> np.ndarray:
        self._arrange(epoch)
        return self._plan.tokens_per_row()

    def batch(self, epoch: int, positions: Sequence[int]) -> Batch:
        self._arrange(epoch)
        rows = [self.documents.read(*self._plan.row(at)) if at < len(self) else [] for at in positions]
        return self.collator.lay_out(rows)


class ExampleRows(Rows):
    """Rows for `predict`, with one position per example. A packed batch's `example_slots` locate the examples."""

    def __init__(self, documents: DocumentStore, collator: PackingCollator) -> None:
        self.documents, self.collator = documents, collator
        self._firsts = np.append(documents.first_of_each_example(), len(documents))
        if longer := int((documents.lengths > collator.max_length).sum()):
            notify_once(
                f"{longer:,} documents are longer than max_length, so predict reads each in pieces of "
                f"{collator.max_length:,} tokens that do not see each other, and joins them in its row."
            )

    def __len__(self) -> int:
        return len(self._firsts) - 1

    def batch(self, epoch: int, positions: Sequence[int]) -> Batch:
        """Pack the examples at these positions, which must be consecutive."""
        firsts = self._firsts[np.minimum([*positions, positions[-1] + 1], len(self))]
        lengths, width = self.documents.lengths[firsts[0] : firsts[-1]], self.collator.max_length
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        slots = np.empty(offsets[-1], dtype=np.int64)  # Each token's index in the flattened batch.

        plan, rows = PackingPlan(lengths, width), []
        layout = [plan.row(row) for row in range(plan.num_rows)]
        if not self.collator.isolate_documents:  # Examples that shared a row would see each other.
            layout = [Pieces(*piece) for pieces in layout for piece in np.stack(pieces, axis=1)[..., None]]
        for row, (documents, starts, stops) in enumerate(layout):
            rows.append(self.documents.read(documents + firsts[0], starts, stops))
            tokens = np.concatenate([*map(np.arange, offsets[documents] + starts, offsets[documents] + stops)])
            slots[tokens] = row * width + np.arange(len(tokens))
        batch = self.collator.lay_out(rows or [[]])
        batch.example_slots = [slots[start:stop] for start, stop in itertools.pairwise(offsets[firsts - firsts[0]])]
        return batch
