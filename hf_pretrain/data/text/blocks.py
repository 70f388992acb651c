"""Trains on a stream of documents, read in blocks: a few hundred rows' worth at a time, shuffled and packed together.

A stream is cut into one part for each process that the run begins on, and each part into one worker shard for each
loader worker. A checkpoint holds each worker's cursor, and the rows that were packed but not yet trained on. So
resuming tokenizes nothing twice, and only skips over the start of the files that were open.
"""

import abc
import copy
import itertools
import json
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from hf_pretrain.data.rows import (
    REASONS,
    Batch,
    RowStream,
    StreamSettings,
    as_it_is,
    collecting_worker_notices,
    describe_dropped,
)
from hf_pretrain.data.text.packing import PackingCollator
from hf_pretrain.data.text.stores import Document
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.checkpoints import Manifest
from hf_pretrain.files.resumable import find_changes

FORMAT_VERSION = 2
# A block's last row is half empty on average, which costs 0.2% at this size.
_ROWS_IN_A_BLOCK = 256
_FEWEST_TOKENS_IN_A_BLOCK = 1 << 19
_CURE = "or set ignore_data_skip to read the data from its start"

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
    is_paused = False
    """Whether `until_pause` stopped before the end of the epoch."""

    @abc.abstractmethod
    def __iter__(self) -> Iterator[list[Document]]: ...

    def until_pause(self) -> Iterator[list[Document]]:
        """Yield the next documents, up to any that must not be shuffled with them."""
        return iter(self)

    @abc.abstractmethod
    def cursor(self) -> Any:
        """Return the position after the documents yielded so far, as a JSON-serializable value."""

    def cursor_for_next_epoch(self) -> Any:
        """Return the cursor that the next epoch begins at, or None for the start of the data."""
        return None


class Identity(NamedTuple):
    """Digests that tell a stream from the one that a checkpoint was reading. None means not known."""

    contents: str | None = None
    """If this differs, the rows that were read ahead are of other data."""
    beginnings: str | None = None
    """If this differs too, the data is not just an edited copy, and a position in it means nothing."""


class DocumentStream(abc.ABC):
    """A source of documents that can be split into worker shards, and read on from a saved cursor."""

    allows_workers = True
    digest: str | None = None
    mixes_rounds = False
    """Whether a source's repeats are shuffled with its first use, as release 0.1.0 did."""

    def identity(self) -> Identity:
        return Identity()

    def is_repeatable(self) -> bool:
        """Return whether each reading has the same `identity`."""
        return True

    def mixing_rounds(self) -> "DocumentStream":
        """Return the stream with `mixes_rounds` set, to resume a run that began that way."""
        return self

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
    is_short: bool = False
    """The reader paused, so the block may be far too small to fill its rows."""


@dataclass
class Blocks(IterableDataset):
    """The blocks of one part for one epoch, from each worker's position on. A loader takes its workers in turn."""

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
        while not position.finished:
            batches = reader.until_pause()
            documents: list[Document] = []
            room = max(_ROWS_IN_A_BLOCK * self.collator.max_length, _FEWEST_TOKENS_IN_A_BLOCK)
            with collecting_worker_notices() as notices:
                while room > 0 and (batch := next(batches, None)) is not None:
                    documents += batch
                    room -= sum(len(document.input_ids) for document in batch)
            entropy: list[Any] = [self.seed, self.epoch, *worker_shard, position.blocks]
            rng = None if self.seed is None else np.random.default_rng(entropy)
            finished = room > 0 and not reader.is_paused
            cursor = reader.cursor_for_next_epoch() if finished else reader.cursor()
            position = WorkerPosition(position.blocks + 1, cursor, finished)
            dropped = +reader.dropped  # A copy, without the zero counts.
            reader.dropped.clear()
            rows = flatten(self.collator.pack(documents, rng))
            yield Block(worker_shard.worker, rows, dropped, position, notices, reader.is_paused)


@dataclass
class _Part:
    """How far one part of a stream has been read. A run has one part for each process that it began on."""

    positions: list[WorkerPosition]
    rows: deque[Row] = field(default_factory=deque)
    open_row: Row = field(default_factory=list)
    """The emptiest row of a short block, which waits for the next block to fill it."""
    dropped: Counter[str] = field(default_factory=Counter)

    def copy(self) -> "_Part":
        return _Part([*self.positions], self.rows.copy(), self.open_row, self.dropped.copy())

    def read(self, blocks: Blocks, loader_options: dict[str, Any]) -> Iterator[Row]:
        """Yield the remaining rows of the epoch, keeping the position up to date."""
        while self.rows:
            yield self.rows.popleft()
        for block in DataLoader(blocks, batch_size=None, collate_fn=as_it_is, **loader_options):
            if isinstance(block, InputError):
                raise block
            if block is not None:
                for notice in block.notices:
                    notify_once(notice)
                self.positions[block.worker] = block.position_after
                self.dropped += block.dropped
                self._queue(block, blocks.collator, blocks.seed, blocks.epoch)
                while self.rows:
                    yield self.rows.popleft()

    def _queue(self, block: Block, collator: PackingCollator, seed: int | None, epoch: int) -> None:
        """Queue a block's rows. If a row is open, it is filled from them and goes first."""
        rows, position = unflatten(block.rows), block.position_after
        if self.open_row:
            entropy: list[Any] = [seed, epoch, position.blocks]
            rng = None if seed is None else np.random.default_rng(entropy)
            first, rest = _top_up(self.open_row, itertools.chain(*rows), collator.max_length)
            rows, self.open_row = collator.pack(rest, rng), []
            (self.rows if rows else rows).append(first)  # If it took the whole block, it may stay open.
        if block.is_short and rows:
            self.open_row = rows.pop(int(np.argmin(list(map(_tokens_in, rows)))))
        self.rows.extend(rows)


class PackedStream(RowStream):
    """A `RowStream` that takes blocks of packed rows from loader workers, and lays them out in batches.

    A step's global batch has equally many rows from each part, one part after another. A process reads the parts that
    its own rows come from, so the batches are the same on any number of processes.
    """

    is_elastic = True
    _has_failed = False

    def __init__(self, documents: DocumentStream, collator: PackingCollator, seed: int | None) -> None:
        self.documents, self.collator, self.seed = documents, collator, seed

    def start(self, settings: StreamSettings) -> None:
        self._settings, self._loader_options = settings, settings.loader_options
        if self._loader_options["num_workers"] and not self.documents.allows_workers:
            notify_once("dataloader_num_workers is ignored, because the dataset has no shards to split.")
            self._loader_options = {"num_workers": 0, "generator": self._loader_options["generator"]}
        self._workers = max(self._loader_options["num_workers"], 1)
        size = settings.batch_size * settings.batches_per_step
        self._global_batch_size = size * settings.processes
        self._own_rows = range(settings.process * size, (settings.process + 1) * size)  # Within a global batch.
        self._part_count = settings.processes
        self._parts = {settings.process: _Part([WorkerPosition()] * self._workers)}
        self._identity = self.documents.identity()
        self.epoch = 0

    @property
    def _rows_per_part(self) -> int:
        return self._global_batch_size // self._part_count

    @property
    def _own_parts(self) -> dict[int, _Part]:
        """The parts that this process counts and saves. Where several read one, that falls to the first of them."""
        return {index: part for index, part in self._parts.items() if index * self._rows_per_part in self._own_rows}

    def __iter__(self) -> Iterator[Batch]:
        """Yield batches forever. A part that ends an epoch early gives label-free rows until all have ended it."""
        size = self._settings.batch_size
        while True:
            readers = [self._rest_of_epoch(index, part) for index, part in self._parts.items()]
            is_empty = not any(position.blocks for part in self._parts.values() for position in part.positions)
            while self._settings.on_any_process(any(step := self._take_step(readers))):
                is_empty = False
                for start in range(0, len(step), size):
                    yield self.collator.lay_out(step[start : start + size])
            if is_empty:
                left_out = describe_dropped(sum((part.dropped for part in self._parts.values()), Counter[str]()))
                raise InputError(f"The training stream holds no tokens{left_out and ' after leaving out '}{left_out}.")
            self.epoch += 1
            for part in self._parts.values():
                part.positions = [WorkerPosition(cursor=position.cursor) for position in part.positions]

    def _rest_of_epoch(self, index: int, part: _Part) -> Iterator[Row]:
        blocks = Blocks(
            self.documents, self.collator, self.seed, self.epoch, index, self._part_count, [*part.positions]
        )
        return part.read(blocks, self._loader_options)

    def _take_step(self, readers: list[Iterator[Row]]) -> list[Row]:
        """Take a step's rows from each part that this process reads, and return those that are its own."""
        count = self._rows_per_part
        rows = [next(reader, []) for reader in readers for _ in range(count)]
        return rows[self._own_rows.start % count :][: len(self._own_rows)]

    def snapshot(self) -> "PackedStream":
        """Return a copy that can `save` the present position, however far this stream then goes."""
        frozen = copy.copy(self)
        frozen._parts = {index: part.copy() for index, part in self._parts.items()}
        frozen._has_failed = True  # A snapshot is saved only after a failure.
        return frozen

    def dropped(self) -> dict[str, float]:
        return {reason: sum(part.dropped[reason] for part in self._own_parts.values()) for reason in REASONS}

    def save(self, checkpoint: Path) -> None:
        for index, part in self._own_parts.items():
            position = {
                "format_version": FORMAT_VERSION,
                "layout": {"world_size": self._part_count, **self._layout()},
                "epoch": self.epoch,
                "lanes": part.positions,  # One for each worker shard.
                "dropped": part.dropped,
                "identity": self._identity,
                "mixes_rounds": self.documents.mixes_rounds,
                "has_failed": self._has_failed,
                "last_row_is_open": bool(part.open_row),
            }
            rows = [*part.rows, part.open_row] if part.open_row else part.rows
            save_file(flatten(rows), _file(checkpoint, index), metadata={"position": json.dumps(position)})

    def load(self, checkpoint: Path) -> None:
        position, _ = _read_part(checkpoint, 0)  # All parts agree on what is checked here.
        is_edited = self._has_other_data(checkpoint, position)
        if is_edited:
            beginnings = Identity(*position.get("identity", ())).beginnings
            is_other = beginnings is None or beginnings != self._identity.beginnings
            # Data that is cropped at random differs each time, and must not begin again at each resumption.
            if is_other and self.documents.is_repeatable():
                notify_once(f"{checkpoint} was reading other data, so this stream is read from its start.")
                return
        skips_rows = is_edited and not position.get("has_failed")  # Rows read before a mistake outlive its correction.
        if skips_rows:
            notify_once(f"The data has changed since {checkpoint}. The rows that had been read ahead are skipped.")
        if position.get("mixes_rounds", True):
            self.documents = self.documents.mixing_rounds()
        saved, now = position["layout"], self._layout()
        if changes := [f"{name} {saved[name]}, and now {now[name]}" for name in find_changes(saved, now, now)]:
            raise InputError(f"{checkpoint}: the stream had {'; '.join(changes)}. Set it back, {_CURE}.")
        if self._global_batch_size % saved["world_size"]:
            raise InputError(
                f"{checkpoint}: the stream is in {saved['world_size']} parts, which cannot give equal shares of a "
                f"global batch of {self._global_batch_size}. Use a multiple of that, {_CURE}."
            )

        self.epoch, self._part_count, self._parts = position["epoch"], saved["world_size"], {}
        for index in sorted({row // self._rows_per_part for row in self._own_rows}):
            position, rows = _read_part(checkpoint, index)
            rows = [] if skips_rows else rows
            open_row = rows.pop() if rows and position.get("last_row_is_open") else []
            positions = [WorkerPosition(*fields) for fields in position["lanes"]]
            self._parts[index] = _Part(positions, deque(rows), open_row, Counter(position["dropped"]))

    def _has_other_data(self, checkpoint: Path, position: dict[str, Any]) -> bool:
        """Return whether the checkpoint is known to have read other data. Format 1 has only its manifest to tell."""
        if "identity" in position:
            earlier, now = Identity(*position["identity"]).contents, self._identity.contents
        else:
            earlier, now = Manifest.read(checkpoint).settings.get("data"), self.documents.digest
        return earlier is not None and now is not None and earlier != now

    def _layout(self) -> dict[str, int]:
        """Return the settings that must be the same for a saved position to be valid."""
        return {"dataloader_num_workers": self._workers, "max_length": self.collator.max_length}


def _file(checkpoint: Path, part: int) -> Path:
    return checkpoint / f"stream_{part}.safetensors"


def _read_part(checkpoint: Path, part: int) -> tuple[dict[str, Any], list[Row]]:
    """Return a part's saved position, and the rows that it had read ahead."""
    path = _file(checkpoint, part)
    try:
        with safe_open(path, "numpy") as file:
            position = json.loads(file.metadata()["position"])
            if "stripped" in file.metadata():
                notify_once(f"{checkpoint} was pushed without the rows that were read ahead, so those are skipped.")
            rows = unflatten({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    except (OSError, SafetensorError):
        raise InputError(f"{path}: missing or damaged. Resume from another checkpoint, {_CURE}.") from None
    if position["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path}: was written by a newer hf_pretrain. Upgrade, {_CURE}.")
    return position, rows


def _tokens_in(row: Row) -> int:
    return sum(len(piece.input_ids) for piece in row)


def _top_up(row: Row, pieces: Iterable[Document], max_length: int) -> tuple[Row, list[Document]]:
    """Return the row with each of the pieces that it still has room for, and the other pieces."""
    row, rest, room = [*row], [], max_length - _tokens_in(row)
    for piece in pieces:
        if len(piece.input_ids) <= room:
            row.append(piece)
            room -= len(piece.input_ids)
        else:
            rest.append(piece)
    return row, rest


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
