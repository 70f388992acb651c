"""Lays documents out in rows of one length, with positions and labels that keep them apart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hf_pretrain.data.rows import IGNORED_LABEL, Batch
from hf_pretrain.data.text.columns import Example, notify_of_ignored_columns
from hf_pretrain.data.text.documents import Document, documents_in
from hf_pretrain.data.text.packing import PackingPlan
from hf_pretrain.errors import InputError
from hf_pretrain.models.decoder_masks import flash_boundaries


@dataclass
class PackingCollator:
    """Packs a list of documents into as few rows of `max_length` as it can, for any Trainer.

    Each document's positions start at 0 and its first token has no label. transformers finds the boundaries from the
    positions only when there is no attention mask and no cache, so the batch has no mask and sets `use_cache=False`.
    With `isolate_documents=False` a row is one continuous text. A stock model with flash attention finds boundaries
    only in a batch of one row, unless `return_flash_attn_kwargs` is set.

    Loss masks decide the labels, and an example that came packed keeps its boundaries. The stock Trainer hides the
    masks and `seq_lengths` from its collator unless `remove_unused_columns=False`.
    """

    max_length: int
    pad_token_id: int | None = None
    isolate_documents: bool = True
    return_flash_attn_kwargs: bool = False

    def __post_init__(self) -> None:
        if self.max_length < 2:
            raise InputError(f"max_length is {self.max_length}, but a row needs two tokens to predict one.")

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> Batch:
        documents = []
        for example in examples:
            notify_of_ignored_columns(example)
            documents += documents_in(Example.read(example), split=self.isolate_documents)
        return self.lay_out(self.pack(documents) or [[]])

    def pack(self, documents: Sequence[Document], rng: np.random.Generator | None = None) -> list[list[Document]]:
        plan = PackingPlan(np.array([len(document.input_ids) for document in documents], dtype=int), self.max_length)
        if rng is not None:
            plan.arrange(rng)
        rows = (zip(*plan.row(index), strict=True) for index in range(plan.num_rows))
        return [[documents[index].piece(start, stop) for index, start, stop in row] for row in rows]

    def lay_out(self, rows: Sequence[Sequence[Document]]) -> Batch:
        input_ids = np.full((len(rows), self.max_length), self.pad_token_id or 0, dtype=np.int64)
        labels = np.full_like(input_ids, IGNORED_LABEL)
        position_ids = np.tile(np.arange(self.max_length), (len(rows), 1))
        lengths, document_starts = [], np.zeros((len(rows), self.max_length + 1), dtype=bool)
        for row, documents in enumerate(rows):
            document_starts[row, np.cumsum([0, *(len(document.input_ids) for document in documents)])] = True
            if documents and not self.isolate_documents:
                documents = [Document(*map(np.concatenate, zip(*documents, strict=True)))]
            start = 0
            for document in documents:
                stop = start + len(document.input_ids)
                input_ids[row, start:stop] = document.input_ids
                labels[row, start + 1 : stop] = document.labels[1:]
                position_ids[row, start:stop] -= start
                lengths.append(stop - start)
                start = stop
            if self.isolate_documents:
                position_ids[row, start:] -= start  # The padding is a document of its own.
        columns = {"input_ids": input_ids, "labels": labels, "position_ids": position_ids}
        batch = Batch({name: torch.from_numpy(column) for name, column in columns.items()}, use_cache=False)
        if self.return_flash_attn_kwargs:
            batch.update(flash_boundaries(batch["position_ids"]))
        batch.lengths, batch.document_starts = lengths, document_starts[:, :-1]
        return batch
