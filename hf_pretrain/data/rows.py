"""What a trainer asks of its data: the batch at any place of any epoch, without reading what comes before it."""

import abc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset, get_worker_info

from hf_pretrain.errors import collecting_notices

IGNORED_LABEL = -100


class Batch(dict[str, Any]):
    """A model's inputs, with the lengths of the real sequences in them. All other positions are padding."""

    lengths: Sequence[int] = ()
    notices: Sequence[str] = ()
    """What the loader worker that made the batch has to report."""
    document_starts: np.ndarray | None = None
    """(rows, tokens), true where a document or a row's padding starts, even if the model is not told."""
    example_slots: Sequence[np.ndarray] | None = None
    """If rows are not examples: for each example, the indices of its tokens in the flattened batch."""


def as_it_is(item: Any) -> Any:
    """The `collate_fn` for a dataset that makes its own batches."""
    return item


def notices_for_the_trainer() -> AbstractContextManager[list[str]]:
    """In a loader worker, collect notices: shown there, each would repeat for every worker and every epoch."""
    return nullcontext([]) if get_worker_info() is None else collecting_notices(show=False)


class Rows(Dataset, abc.ABC):
    """The same number of rows in every epoch, each decided by the seed, the epoch and its position alone."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def batch(self, epoch: int, positions: Sequence[int]) -> Batch:
        """The rows at these positions. A position past the end gives a row without labels."""

    def __getitems__(self, keys: Sequence[tuple[int, int]]) -> Batch:
        with notices_for_the_trainer() as notices:
            batch = self.batch(keys[0][0], [position for _, position in keys])
        if notices:
            batch.notices = notices
        return batch


@dataclass
class RowSampler:
    """Deals consecutive positions to the processes, so that a global batch is the same however it is split."""

    num_rows: int
    batch_size: int
    num_processes: int = 1
    process_index: int = 0
    drop_last: bool = False
    first_batch: int = 0
    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        whole, rest = divmod(self.num_rows, self.batch_size * self.num_processes)
        return whole + (rest > 0 and not self.drop_last) - self.first_batch

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        for batch in range(self.first_batch, self.first_batch + len(self)):
            start = (batch * self.num_processes + self.process_index) * self.batch_size
            yield [(self.epoch, position) for position in range(start, start + self.batch_size)]


@dataclass(frozen=True)
class StreamSettings:
    batch_size: int
    batches_per_step: int
    process: int
    processes: int
    on_any_process: Callable[[bool], bool]
    loader_options: dict[str, Any]


class RowStream(abc.ABC):
    """Data that cannot be addressed: it is its own endless loader, and saves its position in each checkpoint."""

    @abc.abstractmethod
    def start(self, settings: StreamSettings) -> None:
        """Go to the beginning."""

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Batch]: ...

    @abc.abstractmethod
    def dropped(self) -> dict[str, float]:
        """What has been left out so far, under the same names in every process."""

    @abc.abstractmethod
    def save(self, checkpoint: Path) -> None: ...

    @abc.abstractmethod
    def load(self, checkpoint: Path) -> None: ...
