"""Streams a corpus's shards, giving every lane an equal share of each source however uneven the shards are."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from hf_pretrain.data.text.documents import Document
from hf_pretrain.data.text.encoder import Encoder
from hf_pretrain.data.text.lanes import DocumentStream, Lane, Reader
from hf_pretrain.data.text.shards import Raw, ReadingOptions, Shard, size_of

_DOCUMENTS_AT_ONCE = 16
_CHARACTERS_AT_ONCE = 1 << 16
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass
class CorpusStream(IterableDataset, DocumentStream):
    sources: list[list[Shard]]
    weights: Sequence[float] | None
    options: ReadingOptions
    encoder: Encoder
    digest: str

    def reader(self, lane: Lane, seed: int | None, epoch: int, cursor: Any = None) -> Reader:
        return _Mixture(self, lane, seed, epoch, cursor)

    def with_legacy_reading(self) -> "CorpusStream":
        return dataclasses.replace(self, encoder=dataclasses.replace(self.encoder, legacy=True))

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        """One epoch as examples, for any loader."""
        info = get_worker_info()
        lane = Lane() if info is None else Lane(worker=info.id, workers=info.num_workers)
        return (document._asdict() for documents in self.reader(lane, None, 0) for document in documents)


class _Share(NamedTuple):
    """The entries of a shard that fall from `low` up to `high`, when spread evenly over 0 to 1."""

    shard: Shard
    low: float
    high: float

    def holds(self, number: int) -> bool:
        return self.low <= number * _GOLDEN_RATIO % 1 < self.high


def _shares(shards: list[Shard], lane: Lane) -> Iterator[_Share]:
    """Lay the shards end to end by size, and cut that line into equal lanes. A shard on a cut is shared."""
    lanes, index = lane.processes * lane.workers, lane.process * lane.workers + lane.worker
    sizes = [max(shard.size, 1) * lanes for shard in shards]
    length = sum(sizes) // lanes
    for shard, size, end in zip(shards, sizes, itertools.accumulate(sizes), strict=True):
        low, high = ((cut * length - (end - size)) / size for cut in (index, index + 1))
        if low < 1 and high > 0:
            yield _Share(shard, low, high)


@dataclass
class _Place:
    """Where a lane is in one source."""

    rounds: int = 0
    share: int = 0
    entry: int = 0
    tokens: int = 0
    tokens_before_round: int = 0
    open: bool = True


class _Mixture(Reader):
    """Always reads from the source that is furthest behind its weight. With no weights, sizes stand in for them."""

    def __init__(self, stream: CorpusStream, lane: Lane, seed: int | None, epoch: int, cursor: Any) -> None:
        self.stream, self.lane, self.seed, self.epoch = stream, lane, seed, epoch
        self.places = [_Place(**place) for place in cursor or [{}] * len(stream.sources)]
        self.dropped = Counter()

    def cursor(self) -> Any:
        return [dataclasses.asdict(place) for place in self.places]

    def __iter__(self) -> Iterator[list[Document]]:
        places, stream = self.places, self.stream
        weights = stream.weights or [1 + sum(shard.size for shard in shards) for shards in stream.sources]
        rounds = [self._read_round(source) for source in range(len(places))]
        while not all(place.rounds for place in places):
            source = min((at for at, p in enumerate(places) if p.open), key=lambda at: places[at].tokens / weights[at])
            place = places[source]
            if batch := _take(rounds[source]):
                documents, dropped = stream.encoder(batch, self.epoch)
                self.dropped.update(dropped)
                place.tokens += sum(len(document.input_ids) for document in documents)
                yield documents
            else:
                again = stream.weights is not None and place.tokens > place.tokens_before_round
                places[source] = _Place(place.rounds + 1, 0, 0, place.tokens, place.tokens, open=again)
                rounds[source] = self._read_round(source)

    def _read_round(self, source: int) -> Iterator[Raw]:
        place, shards = self.places[source], self.stream.sources[source]
        if self.seed is not None:
            order = np.random.default_rng([self.seed, self.epoch, source, place.rounds]).permutation(len(shards))
            shards = [shards[index] for index in order]
        for share in itertools.islice(_shares(shards, self.lane), place.share, None):
            for number, raw in share.shard.read(self.stream.options, self.dropped, place.entry, share.holds):
                place.entry = number
                yield raw
            place.share, place.entry = place.share + 1, 0


def _take(documents: Iterator[Raw]) -> list[Raw]:
    batch, size = [], 0
    for raw in documents:
        batch.append(raw)
        size += size_of(raw)
        if len(batch) == _DOCUMENTS_AT_ONCE or size >= _CHARACTERS_AT_ONCE:
            break
    return batch
