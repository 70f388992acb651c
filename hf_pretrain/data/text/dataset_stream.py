"""Streams a user's own iterable dataset of `input_ids` or `text`."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.text.documents import Document
from hf_pretrain.data.text.lanes import DocumentStream, Lane, Reader
from hf_pretrain.data.text.tokenizing import encode_texts, is_raw_text
from hf_pretrain.errors import notify_once

_EXAMPLES_AT_ONCE = 16


def as_stream(dataset: Any, tokenizer: PreTrainedTokenizerBase | None) -> DocumentStream:
    import datasets

    if isinstance(dataset, DocumentStream):
        return dataset
    if isinstance(dataset, datasets.IterableDataset):
        if buffered := _has_shuffle_buffer(dataset._ex_iterable):
            notify_once(
                "`datasets` cannot save a shuffle buffer, so resuming reads this stream again up to the checkpoint. "
                "The trainer shuffles each block of rows itself: leave out `shuffle` to resume at once."
            )
        return _DatasetsStream(dataset, tokenizer, saves_its_place=not buffered)
    notify_once(
        f"{type(dataset).__name__} has no shards or position, so each process reads all of it, and resuming reads it "
        "again up to the checkpoint. A datasets.IterableDataset avoids both."
    )
    return _PlainStream(dataset, tokenizer)


def _has_shuffle_buffer(stage: Any) -> bool:
    from datasets.iterable_dataset import BufferShuffledExamplesIterable

    earlier = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])
    return isinstance(stage, BufferShuffledExamplesIterable) or any(map(_has_shuffle_buffer, earlier))


@dataclass
class _DatasetsStream(DocumentStream):
    dataset: Any
    tokenizer: PreTrainedTokenizerBase | None
    saves_its_place: bool

    def reader(self, lane: Lane, seed: int | None, epoch: int, cursor: Any = None) -> Reader:
        from datasets.distributed import split_dataset_by_node

        # Even for one process: a copy would share its position, and an epoch that loader workers race to set.
        # Inside a loader worker, iteration takes that worker's shards by itself.
        dataset = split_dataset_by_node(self.dataset, lane.process, lane.processes)
        dataset.set_epoch(0 if seed is None else epoch)
        if not self.saves_its_place:
            return _counted(iter(dataset), self.tokenizer, cursor or 0)
        if cursor is not None:
            dataset.load_state_dict(cursor)
        return _Examples(iter(dataset), self.tokenizer, lambda _: dataset.state_dict())


@dataclass
class _PlainStream(DocumentStream):
    dataset: Any
    tokenizer: PreTrainedTokenizerBase | None
    allows_workers = False

    def reader(self, lane: Lane, seed: int | None, epoch: int, cursor: Any = None) -> Reader:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        return _counted(itertools.islice(self.dataset, lane.process, None, lane.processes), self.tokenizer, cursor or 0)


def _counted(examples: Iterator[Any], tokenizer: PreTrainedTokenizerBase | None, done: int) -> Reader:
    return _Examples(itertools.islice(examples, done, None), tokenizer, lambda count: done + count)


class _Examples(Reader):
    def __init__(
        self, examples: Iterator[Any], tokenizer: PreTrainedTokenizerBase | None, cursor_after: Callable[[int], Any]
    ) -> None:
        self.examples, self.tokenizer, self.cursor_after = examples, tokenizer, cursor_after
        self.count = 0
        self.dropped = Counter()

    def cursor(self) -> Any:
        return self.cursor_after(self.count)

    def __iter__(self) -> Iterator[list[Document]]:
        while batch := list(itertools.islice(self.examples, _EXAMPLES_AT_ONCE)):
            self.count += len(batch)
            if is_raw_text(batch[0], self.tokenizer):
                encoded = encode_texts([example.get("text") for example in batch], self.tokenizer)
                batch = [{"input_ids": ids} for ids in encoded]
            documents = [Document.from_example(example) for example in batch]
            self.dropped["empty_documents"] += sum(not len(document.input_ids) for document in documents)
            yield documents
