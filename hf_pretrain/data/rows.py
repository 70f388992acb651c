"""What a trainer asks of its data: the batch at any place of any epoch, without reading what comes before it."""

import abc
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset, get_worker_info
from transformers import TrainingArguments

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


# Tells one training set from another at a cost that does not grow with its size.


_SAMPLES = 256
_COLUMNS = ("input_ids", "labels", "text", "prompt")


def fingerprint(dataset: Any) -> str | None:
    """The dataset's own `digest`, or else its size and a digest of examples spread over it. A stream has neither."""
    if isinstance(digest := getattr(dataset, "digest", None), str):
        return digest
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        return None
    size = f"{len(dataset):,} examples"
    if isinstance(dataset, Rows):
        return size
    indices = np.unique(np.linspace(0, len(dataset) - 1, _SAMPLES).astype(np.int64)).tolist()
    digest = _digest(dataset, indices)
    return f"{size} ({digest})" if digest == _digest(dataset, indices) else size  # Some crop at random.


def _digest(dataset: Any, indices: list[int]) -> str:
    digest = hashlib.sha256()
    for example in map(dataset.__getitem__, indices):
        values: list[Any] = [*map(example.get, _COLUMNS)] if isinstance(example, Mapping) else [example]
        for value in values:
            plain = value.tolist() if hasattr(value, "tolist") else value
            if isinstance(plain, str | list | int):  # Anything else might print its address.
                digest.update(repr(plain).encode())
    return digest.hexdigest()[:12]


_WORDING = {
    "broken_lines": "broken lines",
    "damaged_files": "damaged files' ends",
    "escaped_newlines": "literal backslash-n pairs in instructions",
    "empty_documents": "empty documents",
    "unpaired_messages": "dialogue messages without a partner",
    "short_documents": "documents under min_tokens",
    "short_document_tokens": "tokens in those short documents",
    "cut_tokens": "tokens of documents longer than a row",
}
REASONS = tuple(_WORDING)


def describe_dropped(counts: Mapping[str, float]) -> str:
    return ", ".join(f"{counts[reason]:,.0f} {words}" for reason, words in _WORDING.items() if counts.get(reason))


LOSS_MASKS = ("assistant_masks", "completion_mask", "loss_mask")
BOUNDARY_COLUMNS = ("position_ids", "seq_lengths")


def data_seed(args: TrainingArguments) -> int:
    """The seed of the data's order, windows and masks."""
    return args.seed if args.data_seed is None else args.data_seed
