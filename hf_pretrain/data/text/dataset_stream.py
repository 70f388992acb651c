"""Streams a user's own iterable dataset of `input_ids` or `text`."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.text.columns import Example, notify_of_ignored_columns
from hf_pretrain.data.text.documents import Document, documents_in
from hf_pretrain.data.text.lanes import DocumentStream, Lane, Reader
from hf_pretrain.data.text.tokenizing import encode_texts, is_raw_text, texts_of
from hf_pretrain.errors import notify_once

_EXAMPLES_AT_ONCE = 16


def as_stream(
    dataset: Any, tokenizer: PreTrainedTokenizerBase | None, split: bool = True, legacy: bool = False
) -> DocumentStream:
    """The options are those of `Documents`."""
    import datasets

    if isinstance(dataset, DocumentStream):
        return dataset.with_legacy_reading() if legacy else dataset
    decode = _Decode(tokenizer, split, legacy)
    if isinstance(dataset, datasets.IterableDataset):
        if buffered := _has_shuffle_buffer(dataset._ex_iterable):
            notify_once(
                "`datasets` cannot save a shuffle buffer, so resuming reads this stream again up to the checkpoint. "
                "The trainer shuffles each block of rows itself: leave out `shuffle` to resume at once."
            )
        return _DatasetsStream(dataset, decode, saves_its_place=not buffered)
    notify_once(
        f"{type(dataset).__name__} has no shards or position, so each process reads all of it, and resuming reads it "
        "again up to the checkpoint. A datasets.IterableDataset avoids both."
    )
    return _PlainStream(dataset, decode)


def _has_shuffle_buffer(stage: Any) -> bool:
    from datasets.iterable_dataset import BufferShuffledExamplesIterable

    earlier = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])
    return isinstance(stage, BufferShuffledExamplesIterable) or any(map(_has_shuffle_buffer, earlier))


@dataclass
class _Decode:
    """Turns a few examples into documents."""

    tokenizer: PreTrainedTokenizerBase | None
    split: bool
    legacy: bool

    def __call__(self, examples: list[Any]) -> list[Document]:
        if is_raw_text(examples[0], self.tokenizer):
            examples = [{"input_ids": ids} for ids in encode_texts(texts_of(examples), self.tokenizer, self.legacy)]
        documents = []
        for example in examples:
            notify_of_ignored_columns(example)
            documents += documents_in(Example.read(example, self.legacy), self.split)
        return documents


@dataclass
class _DatasetsStream(DocumentStream):
    dataset: Any
    decode: _Decode
    saves_its_place: bool

    def reader(self, lane: Lane, seed: int | None, epoch: int, cursor: Any = None) -> Reader:
        from datasets.distributed import split_dataset_by_node

        # Even for one process: a copy would share its position, and an epoch that loader workers race to set.
        # Inside a loader worker, iteration takes that worker's shards by itself.
        dataset = split_dataset_by_node(self.dataset, lane.process, lane.processes)
        dataset.set_epoch(0 if seed is None else epoch)
        if not self.saves_its_place:
            return _counted(iter(dataset), self.decode, cursor or 0)
        if cursor is not None:
            dataset.load_state_dict(cursor)
        return _Examples(iter(dataset), self.decode, lambda _: dataset.state_dict())


@dataclass
class _PlainStream(DocumentStream):
    dataset: Any
    decode: _Decode
    allows_workers = False

    def reader(self, lane: Lane, seed: int | None, epoch: int, cursor: Any = None) -> Reader:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        return _counted(itertools.islice(self.dataset, lane.process, None, lane.processes), self.decode, cursor or 0)


def _counted(examples: Iterator[Any], decode: _Decode, done: int) -> Reader:
    return _Examples(itertools.islice(examples, done, None), decode, lambda count: done + count)


class _Examples(Reader):
    def __init__(self, examples: Iterator[Any], decode: _Decode, cursor_after: Callable[[int], Any]) -> None:
        self.examples, self.decode, self.cursor_after = examples, decode, cursor_after
        self.count = 0
        self.dropped = Counter()

    def cursor(self) -> Any:
        return self.cursor_after(self.count)

    def __iter__(self) -> Iterator[list[Document]]:
        while batch := list(itertools.islice(self.examples, _EXAMPLES_AT_ONCE)):
            self.count += len(batch)
            documents = self.decode(batch)
            self.dropped["empty_documents"] += sum(not len(document.input_ids) for document in documents)
            yield documents
