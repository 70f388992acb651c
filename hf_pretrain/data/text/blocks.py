"""Reads a stream of documents in blocks: a few hundred rows' worth at a time, shuffled and packed together.

Each loader worker of each process reads its own part of the stream, its worker shard.
"""

import abc
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from hf_pretrain.data.rows import collecting_worker_notices
from hf_pretrain.data.text.documents import Document
from hf_pretrain.data.text.packing import PackingCollator
from hf_pretrain.errors import InputError

# A block's last row is half empty on average, which costs 0.2% at this size.
_ROWS_IN_A_BLOCK = 256
_FEWEST_TOKENS_IN_A_BLOCK = 1 << 19

Row = list[Document]


class WorkerShard(NamedTuple):
    """Identifies the part of a stream that one loader worker of one process reads."""

    process: int = 0
    processes: int = 1
    worker: int = 0
    workers: int = 1


class Reader(abc.ABC):
    """Iterates over one worker shard's documents for one epoch, a few at a time."""

    dropped: Counter[str]

    @abc.abstractmethod
    def __iter__(self) -> Iterator[list[Document]]: ...

    @abc.abstractmethod
    def cursor(self) -> Any:
        """Return the position after the documents yielded so far, as a JSON-serializable value."""


class DocumentStream(abc.ABC):
    """A source of documents that can be split into worker shards, and read on from a saved cursor."""

    allows_workers = True

    def with_legacy_reading(self) -> "DocumentStream":
        """Return the stream as `Encoder(legacy=True)` reads it, to resume a run that began that way."""
        return self

    @abc.abstractmethod
    def reader(self, worker_shard: WorkerShard, seed: int | None, epoch: int, cursor: Any = None) -> Reader:
        """Return a reader of one worker shard. Together the shards hold the epoch. With no `seed`, keep the order."""


class WorkerPosition(NamedTuple):
    """How far a worker is into an epoch: its count of blocks, and its reader's cursor after them."""

    blocks: int = 0
    cursor: Any = None
    finished: bool = False


class Block(NamedTuple):
    """What a worker sends to its process: flattened rows, and its position, counts and notices from reading them."""

    worker: int
    rows: dict[str, np.ndarray]
    dropped: Counter[str]
    position_after: WorkerPosition
    notices: list[str]


@dataclass
class Blocks(IterableDataset):
    """The blocks of one process for one epoch, from each worker's position on. A loader takes its workers in turn."""

    stream: DocumentStream
    collator: PackingCollator
    seed: int | None
    epoch: int
    process: int
    processes: int
    positions: list[WorkerPosition]

    def __iter__(self) -> Iterator[Block | InputError | None]:
        info = get_worker_info()
        worker_shard = WorkerShard(self.process, self.processes, 0 if info is None else info.id, len(self.positions))
        position = self.positions[worker_shard.worker]
        if position.finished:
            return
        # A resumed loader starts again with worker 0, so a worker that is a block ahead skips one turn.
        if position.blocks > min(other.blocks for other in self.positions if not other.finished):
            yield None
        try:
            yield from self._read(worker_shard, position)
        except InputError as error:
            yield error  # Raised in a worker, it would reach the user inside a traceback.

    def _read(self, worker_shard: WorkerShard, position: WorkerPosition) -> Iterator[Block]:
        """Yield a worker shard's blocks, up to the end of the epoch."""
        reader = self.stream.reader(worker_shard, self.seed, self.epoch, position.cursor)
        batches = iter(reader)
        while not position.finished:
            documents: list[Document] = []
            room = max(_ROWS_IN_A_BLOCK * self.collator.max_length, _FEWEST_TOKENS_IN_A_BLOCK)
            with collecting_worker_notices() as notices:
                while room > 0 and (batch := next(batches, None)) is not None:
                    documents += batch
                    room -= sum(len(document.input_ids) for document in batch)
            entropy: list[Any] = [self.seed, self.epoch, *worker_shard, position.blocks]
            rng = None if self.seed is None else np.random.default_rng(entropy)
            finished = room > 0
            position = WorkerPosition(position.blocks + 1, None if finished else reader.cursor(), finished)
            dropped = +reader.dropped  # A copy, without the zero counts.
            reader.dropped.clear()
            yield Block(worker_shard.worker, flatten(self.collator.pack(documents, rng)), dropped, position, notices)


def flatten(rows: Collection[Row]) -> dict[str, np.ndarray]:
    """Return rows as four flat arrays, to send to another process or to save."""
    pieces = [piece for row in rows for piece in row]
    nothing = np.zeros(0, dtype=np.int32)
    return {
        "input_ids": np.concatenate([nothing, *(piece.input_ids for piece in pieces)]),
        "labels": np.concatenate([nothing, *(piece.labels for piece in pieces)]),
        "piece_ends": np.cumsum([len(piece.input_ids) for piece in pieces], dtype=np.int64),
        "row_ends": np.cumsum([len(row) for row in rows], dtype=np.int64),
    }


def unflatten(arrays: dict[str, np.ndarray]) -> list[Row]:
    """Return the rows that `flatten` was given."""
    columns = (np.split(arrays[name], arrays["piece_ends"])[:-1] for name in Document._fields)
    pieces, ends = list(map(Document, *columns)), arrays["row_ends"].tolist()
    return [pieces[start:stop] for start, stop in zip([0, *ends], ends, strict=False)]
