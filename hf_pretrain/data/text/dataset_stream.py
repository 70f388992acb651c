"""Streams a user's own iterable dataset of `input_ids` or `text`."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.text.blocks import DocumentStream, Reader, WorkerShard
from hf_pretrain.data.text.documents import Document, read_documents
from hf_pretrain.data.text.tokenizing import encode_texts, is_raw_text, texts_of
from hf_pretrain.errors import notify_once

_EXAMPLES_AT_ONCE = 16


def as_stream(
    dataset: Any, tokenizer: PreTrainedTokenizerBase | None, split: bool = True, legacy: bool = False
) -> DocumentStream:
    """Return an iterable dataset as a `DocumentStream`. `split` and `legacy` are as in `Documents`."""
    import datasets

    if isinstance(dataset, DocumentStream):
        return dataset.with_legacy_reading() if legacy else dataset
    decode = _Decoder(tokenizer, split, legacy)
    if isinstance(dataset, datasets.IterableDataset):
        if buffered := _has_shuffle_buffer(dataset._ex_iterable):
            notify_once(
                "`datasets` cannot save a shuffle buffer, so resuming reads this stream again up to the checkpoint. "
                "The trainer shuffles each block of rows itself: leave out `shuffle` to resume at once."
            )
        return _DatasetsStream(dataset, decode, can_save_position=not buffered)
    notify_once(
        f"{type(dataset).__name__} has no shards or position, so each process reads all of it, and resuming reads it "
        "again up to the checkpoint. A datasets.IterableDataset avoids both."
    )
    return _PlainStream(dataset, decode)


def _has_shuffle_buffer(stage: Any) -> bool:
    """Return whether any stage of a `datasets` pipeline shuffles through a buffer."""
    from datasets.iterable_dataset import BufferShuffledExamplesIterable

    earlier = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])
    return isinstance(stage, BufferShuffledExamplesIterable) or any(map(_has_shuffle_buffer, earlier))


@dataclass
class _Decoder:
    """Turns a few examples into documents."""

    tokenizer: PreTrainedTokenizerBase | None
    split: bool
    legacy: bool

    def __call__(self, examples: list[Any]) -> list[Document]:
        if is_raw_text(examples[0], self.tokenizer):
            examples = [{"input_ids": ids} for ids in encode_texts(texts_of(examples), self.tokenizer, self.legacy)]
        return read_documents(examples, self.split, self.legacy)


@dataclass
class _DatasetsStream(DocumentStream):
    """A `datasets.IterableDataset`, which has shards and can usually save its position."""

    dataset: Any
    decode: _Decoder
    can_save_position: bool

    def reader(self, worker_shard: WorkerShard, seed: int | None, epoch: int, cursor: Any = None) -> Reader:
        from datasets.distributed import split_dataset_by_node

        # Split even for one process, to get an independent dataset: a plain copy would share its position and epoch.
        # Inside a loader worker, `datasets` itself picks that worker's shards.
        dataset = split_dataset_by_node(self.dataset, worker_shard.process, worker_shard.processes)
        dataset.set_epoch(0 if seed is None else epoch)
        if not self.can_save_position:
            return _reader_that_skips(iter(dataset), self.decode, cursor or 0)
        if cursor is not None:
            dataset.load_state_dict(cursor)
        return _ExampleReader(iter(dataset), self.decode, lambda _: dataset.state_dict())


@dataclass
class _PlainStream(DocumentStream):
    """Any other iterable dataset. Each process reads all of it, and keeps every n-th example."""

    dataset: Any
    decode: _Decoder
    allows_workers = False

    def reader(self, worker_shard: WorkerShard, seed: int | None, epoch: int, cursor: Any = None) -> Reader:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        return _reader_that_skips(
            itertools.islice(self.dataset, worker_shard.process, None, worker_shard.processes), self.decode, cursor or 0
        )


def _reader_that_skips(examples: Iterator[Any], decode: _Decoder, done: int) -> Reader:
    """Return a reader whose cursor is a count of examples, and which resumes by skipping `done` of them."""
    return _ExampleReader(itertools.islice(examples, done, None), decode, lambda count: done + count)


class _ExampleReader(Reader):
    """Reads documents from examples. `cursor_after` turns the count of examples read into a cursor."""

    def __init__(self, examples: Iterator[Any], decode: _Decoder, cursor_after: Callable[[int], Any]) -> None:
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
