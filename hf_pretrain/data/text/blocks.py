"""A lane's stream in blocks: some hundred rows' worth of documents, shuffled and packed together."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from hf_pretrain.data.rows import notices_for_the_trainer
from hf_pretrain.data.text.documents import Document
from hf_pretrain.data.text.lanes import DocumentStream, Lane
from hf_pretrain.data.text.packing import PackingCollator
from hf_pretrain.errors import InputError

# A block's last row is half empty on average, which costs 0.2% at this size.
_ROWS_IN_A_BLOCK = 256
_FEWEST_TOKENS_IN_A_BLOCK = 1 << 19

Row = list[Document]


def flatten(rows: Collection[Row]) -> dict[str, np.ndarray]:
    """Rows as four arrays, to send to another process or to save."""
    pieces = [piece for row in rows for piece in row]
    nothing = np.zeros(0, dtype=np.int32)
    return {
        "input_ids": np.concatenate([nothing, *(piece.input_ids for piece in pieces)]),
        "labels": np.concatenate([nothing, *(piece.labels for piece in pieces)]),
        "piece_ends": np.cumsum([len(piece.input_ids) for piece in pieces], dtype=np.int64),
        "row_ends": np.cumsum([len(row) for row in rows], dtype=np.int64),
    }


def unflatten(arrays: dict[str, np.ndarray]) -> list[Row]:
    columns = (np.split(arrays[name], arrays["piece_ends"])[:-1] for name in Document._fields)
    pieces, ends = list(map(Document, *columns)), arrays["row_ends"].tolist()
    return [pieces[start:stop] for start, stop in zip([0, *ends], ends, strict=False)]


class LanePosition(NamedTuple):
    blocks: int = 0
    cursor: Any = None
    finished: bool = False


class Block(NamedTuple):
    worker: int
    rows: dict[str, np.ndarray]
    dropped: Counter[str]
    position_after: LanePosition
    notices: list[str]


@dataclass
class Blocks(IterableDataset):
    """One epoch of one process, from `positions` on. A loader takes its workers' blocks in turn."""

    stream: DocumentStream
    collator: PackingCollator
    seed: int | None
    epoch: int
    process: int
    processes: int
    positions: list[LanePosition]

    def __iter__(self) -> Iterator[Block | InputError | None]:
        info = get_worker_info()
        lane = Lane(self.process, self.processes, 0 if info is None else info.id, len(self.positions))
        position = self.positions[lane.worker]
        if position.finished:
            return
        # A resumed loader starts with its first worker again. One that has had its turn in this round passes.
        if position.blocks > min(other.blocks for other in self.positions if not other.finished):
            yield None
        try:
            yield from self._read(lane, position)
        except InputError as error:
            yield error  # Raised in a worker, it would reach the user inside a traceback.

    def _read(self, lane: Lane, position: LanePosition) -> Iterator[Block]:
        reader = self.stream.reader(lane, self.seed, self.epoch, position.cursor)
        batches = iter(reader)
        while not position.finished:
            documents: list[Document] = []
            room = max(_ROWS_IN_A_BLOCK * self.collator.max_length, _FEWEST_TOKENS_IN_A_BLOCK)
            with notices_for_the_trainer() as notices:
                while room > 0 and (batch := next(batches, None)) is not None:
                    documents += batch
                    room -= sum(len(document.input_ids) for document in batch)
            rng = None if self.seed is None else np.random.default_rng([self.seed, self.epoch, *lane, position.blocks])
            finished = room > 0
            position = LanePosition(position.blocks + 1, None if finished else reader.cursor(), finished)
            dropped = +reader.dropped
            reader.dropped.clear()
            yield Block(lane.worker, flatten(self.collator.pack(documents, rng)), dropped, position, notices)
