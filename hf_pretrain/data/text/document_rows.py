"""An epoch of documents as rows: packed, or one to a row for a user's own collator."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset
from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.rows import IGNORED_LABEL, Batch, Rows, RowStream
from hf_pretrain.data.text.collator import PackingCollator
from hf_pretrain.data.text.dataset_stream import as_stream
from hf_pretrain.data.text.documents import Documents
from hf_pretrain.data.text.packed_stream import PackedStream
from hf_pretrain.data.text.packing import PackingPlan
from hf_pretrain.data.text.tokenizing import as_documents
from hf_pretrain.errors import InputError, notify_once


def rows_for(
    dataset: Any, tokenizer: PreTrainedTokenizerBase | None, collator: Any, seed: int | None, training: bool
) -> Rows | RowStream:
    is_stream = isinstance(dataset, IterableDataset)
    if is_stream and training:
        if not isinstance(collator, PackingCollator):
            raise InputError("A stream is always packed, so it cannot have a data_collator. Use `map` on the dataset.")
        return PackedStream(as_stream(dataset, tokenizer), collator, seed)
    if is_stream:
        dataset = list(iter(dataset))  # Every evaluation reads it to its end anyway.
    if not isinstance(collator, PackingCollator):
        notify_once("A data_collator was given, so documents are not packed and batch sizes count documents.")
        return CollatedRows(dataset, collator, seed)
    documents = as_documents(dataset, tokenizer)
    if empty := int((documents.lengths == 0).sum()):
        notify_once(f"{empty:,} of the {len(documents):,} documents are empty.")
    return PackedRows(documents, collator, seed)


class PackedRows(Rows):
    """Every token once an epoch, in a new order each epoch unless `seed` is None."""

    def __init__(self, documents: Documents, collator: PackingCollator, seed: int | None) -> None:
        self.documents, self.collator, self.seed = documents, collator, seed
        self._plan = PackingPlan(documents.lengths, collator.max_length)
        self._arranged_for: int | None = None

    def __len__(self) -> int:
        return self._plan.num_rows

    def batch(self, epoch: int, positions: Sequence[int]) -> Batch:
        if self.seed is not None and epoch != self._arranged_for:
            self._plan.arrange(np.random.default_rng([self.seed, epoch]))
            self._arranged_for = epoch
        rows = [self.documents.read(*self._plan.row(at)) if at < len(self) else [] for at in positions]
        return self.collator.lay_out(rows)


class CollatedRows(Rows):
    """A dataset's examples, given as they are to a collator."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Mapping[str, Any]], seed: int | None) -> None:
        self.dataset, self.collate, self.seed = dataset, collate, seed
        self._order = np.arange(len(dataset))
        self._arranged_for: int | None = None

    def __len__(self) -> int:
        return len(self._order)

    def batch(self, epoch: int, positions: Sequence[int]) -> Batch:
        if self.seed is not None and epoch != self._arranged_for:
            self._order = np.random.default_rng([self.seed, epoch]).permutation(len(self))
            self._arranged_for = epoch
        # Only the collator knows what its rows look like, so a batch past the end is a real one, less its labels.
        indices = [int(self._order[at]) for at in positions if at < len(self)]
        batch = Batch(self.collate([self.dataset[index] for index in indices or [0]]))
        if "labels" not in batch:
            raise InputError(
                "The data_collator returns no `labels`. Add them, or pass no collator to have rows packed."
            )
        if not indices:
            batch["labels"] = batch["labels"].new_full(batch["labels"].shape, IGNORED_LABEL)
            batch.pop("shift_labels", None)
        elif "attention_mask" in batch and batch["attention_mask"].ndim == 2:
            batch.lengths = batch["attention_mask"].count_nonzero(dim=1).tolist()
        else:
            batch.lengths = [len(row) for row in batch["input_ids"]]
        return batch
