"""The kinds of `DocumentStream`: a corpus of files, and a user's own iterable dataset of `input_ids` or `text`."""

import contextlib
import dataclasses
import functools
import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info
from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.text.blocks import DocumentStream, Identity, Reader, WorkerShard
from hf_pretrain.data.text.columns import Example
from hf_pretrain.data.text.documents import read_documents
from hf_pretrain.data.text.shards import Raw, ReadingOptions, Shard, outside_vocabulary, take_batch
from hf_pretrain.data.text.stores import Document
from hf_pretrain.data.text.tokenizing import (
    DEFAULT_LABELING,
    KEEP_EVERYTHING,
    Encoder,
    Labeling,
    encode_examples,
    is_raw_text,
)
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.checksums import json_digest

_Decoder = Callable[[list[Any], Counter[str]], list[Document]]

_DOCUMENTS_AT_ONCE = 16
_CHARACTERS_AT_ONCE = 1 << 16
_SHARDS_TO_SAMPLE = 256
_EXAMPLES_TO_SAMPLE = 16
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass
class CorpusStream(IterableDataset, DocumentStream):
    """The documents of a `Corpus`, tokenized as they are read. `Corpus.stream` makes one.

    Every loader worker gets an equal share of each source, however uneven its files are.
    """

    sources: list[list[Shard]]
    weights: Sequence[float] | None
    options: ReadingOptions
    encoder: Encoder
    digest: str = dataclasses.field()  # Required, although the base class has a default.
    older_readings: Callable[[], Iterable["CorpusStream"]] | None = None
    """Yields the stream with paired dialogues and no start token."""
    mixes_rounds: bool = False
    vocab_size: int | None = None
    """If set, a record with an id of this or more is an error."""

    @property
    def start_token_id(self) -> int | None:
        """The token that is put before each text, if the first document of any source begins with it."""
        if (start := self.encoder.start_token_id) is None:
            return None
        sources = (
            (raw for shard in shards for _, raw in shard.read(self.options, Counter())) for shards in self.sources
        )
        firsts, _ = self.encoder([raw for source in sources for raw in itertools.islice(source, 1)])
        return start if any(document.input_ids[0] == start for document in firsts) else None

    def as_recorded(self, digest: Any) -> "CorpusStream":
        """Return the older reading that has the `digest` that a run recorded, or else `self`."""
        if digest != self.digest and self.older_readings is not None:
            with contextlib.suppress(InputError):  # No run can have begun with a reading that fails.
                return next((older for older in self.older_readings() if older.digest == digest), self)
        return self

    def reader(self, worker_shard: WorkerShard, seed: int | None, epoch: int, cursor: Any = None) -> Reader:
        return _Mixture(self, worker_shard, seed, epoch, cursor)

    def identity(self) -> Identity:
        """Digest the settings that choose the documents, and a sample of both ends of the files."""
        shards = list(itertools.chain(*self.sources))
        ends = [shard.ends() for shard in shards[:: len(shards) // _SHARDS_TO_SAMPLE + 1]]
        weights = self.weights and [round(weight / sum(self.weights), 12) for weight in self.weights]
        beginnings = _digest([*map(len, self.sources)], weights, self.options.text_unit, [head for head, _ in ends])
        limits = dataclasses.astuple(self.encoder.length_filter)
        return Identity(_digest(beginnings, self.digest, self.options.text_field, limits, ends), beginnings)

    def mixing_rounds(self) -> "CorpusStream":
        return dataclasses.replace(self, mixes_rounds=True)

    def with_legacy_reading(self) -> "CorpusStream":
        return dataclasses.replace(self, encoder=dataclasses.replace(self.encoder, legacy=True))

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        """Yield one epoch as examples, for use with any loader."""
        info = get_worker_info()
        worker_shard = WorkerShard() if info is None else WorkerShard(worker=info.id, workers=info.num_workers)
        return (document._asdict() for documents in self.reader(worker_shard, None, 0) for document in documents)


def as_stream(
    dataset: Any,
    tokenizer: PreTrainedTokenizerBase | None,
    split: bool = True,
    legacy: bool = False,
    labeling: Labeling = DEFAULT_LABELING,
) -> DocumentStream:
    """Return an iterable dataset as a `DocumentStream`. `split` and `legacy` are as in `Documents`."""
    import datasets

    if isinstance(dataset, DocumentStream):
        return dataset.with_legacy_reading() if legacy else dataset
    decode = functools.partial(_decode, Encoder(tokenizer, KEEP_EVERYTHING, legacy, labeling), split)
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


def _digest(*values: Any) -> str:
    return json_digest(values, sort_keys=False)


def _digest_of_examples(examples: Iterable[Any]) -> str:
    columns = ("input_ids", "text", "messages", "conversations")
    return _digest([[each.get(name) for name in columns] for each in examples if isinstance(each, Mapping)])


class _Share(NamedTuple):
    """The part of a shard that one worker reads: the entries that map into [`low`, `high`).

    Multiples of the golden ratio spread entry numbers evenly over 0 to 1, without knowing how many there are.
    """

    shard: Shard
    low: float
    high: float

    def holds(self, number: int) -> bool:
        return self.low <= number * _GOLDEN_RATIO % 1 < self.high


def _shares(shards: list[Shard], worker_shard: WorkerShard) -> Iterator[_Share]:
    """Yield a worker's shares: lay the shards end to end by size, and cut them into one equal part per worker."""
    count = worker_shard.processes * worker_shard.workers
    index = worker_shard.process * worker_shard.workers + worker_shard.worker
    sizes = [max(shard.size, 1) * count for shard in shards]
    length = sum(sizes) // count  # Exact, because each size is multiplied by `count`.
    for shard, size, end in zip(shards, sizes, itertools.accumulate(sizes), strict=True):
        low, high = ((cut * length - (end - size)) / size for cut in (index, index + 1))
        if low < 1 and high > 0:
            yield _Share(shard, low, high)


@dataclass
class _SourcePosition:
    """A worker's position in one source. A round is one pass over it. Checkpoints store these field names."""

    rounds: int = 0
    share: int = 0
    entry: int = 0
    tokens: int = 0
    tokens_before_round: int = 0
    open: bool = True


class _Mixture(Reader):
    """Interleaves sources by reading from the one that is furthest behind its weight, which by default is its size.

    A weighted source is read in full before any of it repeats. For that, each of its documents belongs to one worker,
    the reader pauses between two of its rounds, and a round goes on from one epoch into the next.
    """

    def __init__(self, stream: CorpusStream, worker: WorkerShard, seed: int | None, epoch: int, cursor: Any) -> None:
        self.stream, self.worker, self.seed, self.epoch = stream, worker, seed, epoch
        self.positions = [_SourcePosition(**position) for position in cursor or [{}] * len(stream.sources)]
        self.dropped = Counter()
        self._keeps_rounds_apart = stream.weights is not None and not stream.mixes_rounds
        self._rounds = [self._read_round(source) for source in range(len(self.positions))]

    def cursor(self) -> Any:
        return [dict(vars(position)) for position in self.positions]

    def cursor_for_next_epoch(self) -> Any:
        return self.cursor() if self._keeps_rounds_apart else None

    def __iter__(self) -> Iterator[list[Document]]:
        yield from self.until_pause()
        while self.is_paused:
            yield from self.until_pause()

    def until_pause(self) -> Iterator[list[Document]]:
        positions, stream = self.positions, self.stream
        weights = stream.weights or [1 + sum(shard.size for shard in shards) for shards in stream.sources]
        queue = sorted((at.tokens / weights[source], source) for source, at in enumerate(positions) if at.open)
        rounds_due = self.epoch + 1 if self._keeps_rounds_apart else 1
        unfinished = {source for _, source in queue if positions[source].rounds < rounds_due}
        yielded = set[int]()
        self.is_paused = False
        while unfinished and not self.is_paused:
            _, source = heapq.heappop(queue)
            if batch := take_batch(itertools.islice(self._rounds[source], _DOCUMENTS_AT_ONCE), _CHARACTERS_AT_ONCE):
                documents, dropped = stream.encoder(batch, self.epoch)
                self.dropped.update(dropped)
                positions[source].tokens += sum(len(document.input_ids) for document in documents)
                yielded.add(source)
                yield documents
            else:
                self._begin_next_round(source)
                if positions[source].rounds >= rounds_due or not positions[source].open:
                    unfinished.discard(source)
                self.is_paused = self._keeps_rounds_apart and source in yielded and bool(unfinished)
            if positions[source].open:
                heapq.heappush(queue, (positions[source].tokens / weights[source], source))

    def _begin_next_round(self, source: int) -> None:
        """Go back to a source's start. A weighted source repeats, unless it gave this worker no tokens."""
        position = self.positions[source]
        again = self.stream.weights is not None and position.tokens > position.tokens_before_round
        rounds, tokens = position.rounds + 1, position.tokens
        self.positions[source] = _SourcePosition(rounds, tokens=tokens, tokens_before_round=tokens, open=again)
        self._rounds[source] = self._read_round(source)

    def _read_round(self, source: int) -> Iterator[Raw]:
        """Yield the rest of the current pass over a source, keeping its position up to date."""
        position, shards, limit = self.positions[source], self.stream.sources[source], self.stream.vocab_size
        if self._keeps_rounds_apart:
            own = list(_shares(self._shuffled(shards, source), self.worker))
            shares = self._shuffled(own, source, position.rounds + 1)
        else:
            shares = list(_shares(self._shuffled(shards, self.epoch, source, position.rounds), self.worker))
        for share in shares[position.share :]:
            for number, raw in share.shard.read(self.stream.options, self.dropped, position.entry, share.holds):
                if limit is not None and isinstance(raw, Example) and raw.highest_id >= limit:
                    raise outside_vocabulary(raw.highest_id, share.shard.place(number, self.stream.options), limit)
                position.entry = number
                yield raw
            position.share, position.entry = position.share + 1, 0

    def _shuffled(self, items: list[Any], *entropy: int) -> list[Any]:
        if self.seed is None:
            return items
        return [items[index] for index in np.random.default_rng([self.seed, *entropy]).permutation(len(items))]


def _has_shuffle_buffer(stage: Any) -> bool:
    """Return whether any stage of a `datasets` pipeline shuffles through a buffer."""
    from datasets.iterable_dataset import BufferShuffledExamplesIterable

    earlier = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])
    return isinstance(stage, BufferShuffledExamplesIterable) or any(map(_has_shuffle_buffer, earlier))


def _decode(encoder: Encoder, split: bool, batch: list[Any], dropped: Counter[str]) -> list[Document]:
    """Turn a batch of examples into documents, tokenizing them if they are text or chats."""
    if is_raw_text(batch[0], encoder.tokenizer):
        batch = [document._asdict() for document in encode_examples(batch, encoder, dropped)]
    return read_documents(batch, split, encoder.legacy)


@dataclass
class _DatasetsStream(DocumentStream):
    """A `datasets.IterableDataset`, which has shards and can usually save its position."""

    dataset: Any
    decode: _Decoder
    can_save_position: bool

    def identity(self) -> Identity:
        """Digest the first examples, unless they change from one reading to the next."""
        first, again = (self._first_examples() for _ in range(2))
        return Identity(first, first) if first == again else Identity()

    def _first_examples(self) -> str:
        dataset = self.dataset.take(_EXAMPLES_TO_SAMPLE)
        dataset.set_epoch(0)
        return _digest_of_examples(dataset)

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
    _begun: Iterator[Any] | None = None
    """The first epoch, if `identity` began it. A generator could not give its first examples again."""

    def identity(self) -> Identity:
        """Digest the first examples."""
        examples = self._examples(0)
        first = list(itertools.islice(examples, _EXAMPLES_TO_SAMPLE))
        self._begun = itertools.chain(first, examples)
        return Identity(digest := _digest_of_examples(first), digest)

    def is_repeatable(self) -> bool:
        first, self._begun = self.identity(), None
        return self.identity() == first

    def reader(self, worker_shard: WorkerShard, seed: int | None, epoch: int, cursor: Any = None) -> Reader:
        own = itertools.islice(self._examples(epoch), worker_shard.process, None, worker_shard.processes)
        return _reader_that_skips(own, self.decode, cursor or 0)

    def _examples(self, epoch: int) -> Iterator[Any]:
        begun, self._begun = self._begun, None
        if begun is not None and epoch == 0:
            return begun
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        return iter(self.dataset)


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
        while batch := list(itertools.islice(self.examples, _DOCUMENTS_AT_ONCE)):
            self.count += len(batch)
            documents = self.decode(batch, self.dropped)
            self.dropped["empty_documents"] += sum(not len(document.input_ids) for document in documents)
            yield documents
