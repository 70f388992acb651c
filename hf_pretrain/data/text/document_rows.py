"""Turns a dataset of documents into a trainer's rows: packed, streamed, or passed to a user's own collator."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset
from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.rows import Batch, Rows, RowStream
from hf_pretrain.data.text.block_packing import PIECES_IN_A_BLOCK, BlockPlan, Seed
from hf_pretrain.data.text.blocks import PackedStream
from hf_pretrain.data.text.collated import CollatedRows
from hf_pretrain.data.text.mixture import Interleaving, Mixture
from hf_pretrain.data.text.packing import PackingCollator, PackingPlan, Pieces
from hf_pretrain.data.text.stores import Document, DocumentStore
from hf_pretrain.data.text.streams import as_stream
from hf_pretrain.data.text.tokenizing import DEFAULT_LABELING, Labeling, as_documents
from hf_pretrain.errors import InputError, counted, notify_once

# These decide the order of weighted data, so a run could not resume if they changed.
_PIECES_IN_OPEN_BLOCKS = 1 << 19
_SMALLEST_BLOCK = 1 << 12
_ROWS_IN_A_LAP = 256
_MOST_PASSES_IN_A_LAP = 2048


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
    in_blocks: bool = True,
) -> Rows | RowStream:
    """Return the rows for training or evaluating on a dataset, by its kind and by the collator.

    Args:
        seed: None keeps the dataset's order.
        eos_token_ids: For the notice that a user's collator has removed their labels.
        legacy: Ignore loss masks and boundaries and keep a repeated BOS, to resume a run that began that way.
        in_blocks: False packs all documents together, also to resume a run that began that way.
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
    if isinstance(documents, Mixture) and seed is not None:
        return MixedRows(documents, collator, seed)
    return PackedRows(documents, collator, seed, in_blocks=in_blocks)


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

    def __init__(
        self, documents: DocumentStore, collator: PackingCollator, seed: int | None, *, in_blocks: bool = True
    ) -> None:
        self.documents, self.collator, self.seed = documents, collator, seed
        self._plan = BlockPlan(documents, collator.max_length, PIECES_IN_A_BLOCK if in_blocks else None)
        _notify_of_empty_documents([documents], [self._plan])

    def __len__(self) -> int:
        return self._plan.num_rows

    def batch(self, epoch: int, positions: Sequence[int]) -> Batch:
        seed = self._seed_of(epoch)
        return self.collator.lay_out([self._plan.read(seed, at) if at < len(self) else [] for at in positions])

    def token_counter(self, epoch: int) -> Callable[[int], int]:
        return functools.partial(self._plan.tokens_before, self._seed_of(epoch))

    def _seed_of(self, epoch: int) -> Seed:
        return None if self.seed is None else (self.seed, epoch)


class MixedRows(Rows):
    """Packed rows of weighted sources. Each source is used in full before any of it repeats, also across epochs.

    A source has an endless sequence of rows of its own, in laps that are each shuffled anew. An epoch takes the next
    stretch of each sequence, and interleaves them.
    """

    epochs_hold_same_tokens = False

    def __init__(self, documents: Mixture, collator: PackingCollator, seed: int) -> None:
        self.documents, self.collator, self.seed = documents, collator, seed
        block_size = min(PIECES_IN_A_BLOCK, max(_SMALLEST_BLOCK, _PIECES_IN_OPEN_BLOCKS // len(documents.sources)))
        self._plans, self._sizes = [], []
        for source, times in zip(documents.sources, documents.repeats, strict=True):
            # A lap's last row is part empty, so a small source is gone through several times in a lap.
            wanted = -(-_ROWS_IN_A_LAP * collator.max_length // source.num_tokens)
            passes = min(wanted, int(times), _MOST_PASSES_IN_A_LAP)
            self._plans.append(BlockPlan(source, collator.max_length, block_size, passes))
            self._sizes.append(round(self._plans[-1].num_rows * times / passes))
        self._num_rows = sum(self._sizes)
        self._interleaved: tuple[int, Interleaving] | None = None
        _notify_of_empty_documents(documents.sources, self._plans)

    def __len__(self) -> int:
        return self._num_rows

    def batch(self, epoch: int, positions: Sequence[int]) -> Batch:
        return self.collator.lay_out([self._read(epoch, at) if at < len(self) else [] for at in positions])

    def token_counter(self, epoch: int) -> Callable[[int], int]:
        def total(rows: Sequence[int]) -> int:
            places = [self._place(source, epoch, number) for source, number in enumerate(rows)]
            return sum(lap * plan.num_tokens + plan.tokens_before(seed, row) for plan, lap, seed, row in places)

        before_epoch = total([0] * len(self._plans))
        return lambda position: total(self._interleaving(epoch).rows_before(position)) - before_epoch

    def _read(self, epoch: int, position: int) -> list[Document]:
        source, number = self._interleaving(epoch).row_at(position)
        plan, _, seed, row = self._place(source, epoch, number)
        return plan.read(seed, row)

    def _place(self, source: int, epoch: int, number: int) -> tuple[BlockPlan, int, Seed, int]:
        """Return a source's plan and, for its row of this number in the epoch, the lap, its seed and the row in it."""
        plan = self._plans[source]
        lap, row = divmod(epoch * self._sizes[source] + number, plan.num_rows)
        return plan, lap, (self.seed, lap, source + 1), row

    def _interleaving(self, epoch: int) -> Interleaving:
        if self._interleaved is None or self._interleaved[0] != epoch:
            self._interleaved = epoch, Interleaving(self._sizes, [self.seed, epoch, 0])
        return self._interleaved[1]


class ExampleRows(Rows):
    """Rows for `predict`, with one position per example. A packed batch's `example_slots` locate the examples."""

    def __init__(self, documents: DocumentStore, collator: PackingCollator) -> None:
        self.documents, self.collator = documents, collator
        self._firsts = np.append(documents.first_of_each_example(), len(documents))
        if longer := int((documents.lengths > collator.max_length).sum()):
            notify_once(
                f"{counted(longer, 'document is', 'documents are')} longer than max_length, so predict reads each in "
                f"pieces of {collator.max_length:,} tokens that do not see each other, and joins them in its row."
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


def _notify_of_empty_documents(stores: Sequence[DocumentStore], plans: Sequence[BlockPlan]) -> None:
    if empty := sum(plan.num_empty_documents for plan in plans):
        notify_once(f"{counted(empty, 'document is', 'documents are')} empty, out of {sum(map(len, stores)):,}.")
