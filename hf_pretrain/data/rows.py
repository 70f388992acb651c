"""The interface between a trainer and its data: `Rows`, addressed by epoch and position, and `RowStream`, iterated.

Both let a run resume without reading the data that it has already seen.
"""

import abc
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset, get_worker_info
from transformers import TrainingArguments

from hf_pretrain.errors import collecting_notices, counted

IGNORED_LABEL = -100
LOSS_MASKS = ("assistant_masks", "completion_mask", "loss_mask")
BOUNDARY_COLUMNS = ("position_ids", "seq_lengths")

_OMITTED = "that the chat template omits"
# The reasons for which data is dropped, and how a notice words one and several of each.
_WORDING = {
    "broken_lines": ("broken line", "broken lines"),
    "damaged_files": ("damaged file's end", "damaged files' ends"),
    "escaped_newlines": ("literal backslash-n in an instruction", "literal backslash-n pairs in instructions"),
    "empty_documents": ("empty document", "empty documents"),
    "unpaired_messages": ("dialogue message without a partner", "dialogue messages without a partner"),
    "parts_without_text": ("part of a message that is not text", "parts of messages that are not text"),
    "untemplated_messages": (f"message {_OMITTED} or rewrites", f"messages {_OMITTED} or rewrites"),
    "untemplated_tools": (f"tool definition {_OMITTED}", f"tool definitions {_OMITTED}"),
    "untemplated_tool_calls": (f"tool call {_OMITTED}", f"tool calls {_OMITTED}"),
    "untemplated_reasoning": (f"passage of reasoning {_OMITTED}", f"passages of reasoning {_OMITTED}"),
    "refused_chats": ("chat that the chat template refuses", "chats that the chat template refuses"),
    "unanswered_chats": ("chat without an assistant's turn", "chats without an assistant's turn"),
    "short_documents": ("document under min_tokens", "documents under min_tokens"),
    "short_document_tokens": ("token in short documents", "tokens in short documents"),
    "cut_tokens": ("token of a document longer than a row", "tokens of documents longer than a row"),
}
REASONS = tuple(_WORDING)

# What `fingerprint` samples.
_SAMPLES = 256
_COLUMNS = ("input_ids", "labels", "text", "prompt")


class Batch(dict[str, Any]):
    """A model's inputs, with the lengths of the real sequences in them. All other positions are padding."""

    lengths: Sequence[int] = ()
    notices: Sequence[str] = ()
    """Notices from the loader worker that made the batch, for the trainer to show."""
    document_starts: np.ndarray | None = None
    """(rows, tokens), true where a document or a row's padding starts, even if the model is not told."""
    sources: Mapping[str, bool] = MappingProxyType({})
    """If an evaluation keeps its sources apart: for each of them, whether the batch is from it."""
    example_slots: Sequence[np.ndarray] | None = None
    """If rows are not examples: for each example, the indices of its tokens in the flattened batch."""


class Rows(Dataset, abc.ABC):
    """A dataset with the same number of rows in every epoch, each a function of the seed, epoch and position alone."""

    epochs_hold_same_tokens = True

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def batch(self, epoch: int, positions: Sequence[int]) -> Batch:
        """Return the rows at these positions of an epoch. A position past the end gives a row without labels."""

    def tokens_per_row(self, epoch: int) -> np.ndarray:
        """Count the real tokens at each position of an epoch: (rows,). This reads every row, unless overridden."""
        return np.array([sum(self.batch(epoch, [position]).lengths) for position in range(len(self))])

    def token_counter(self, epoch: int) -> Callable[[int], int]:
        """Return a function that counts an epoch's real tokens before a position. Override it for very many rows."""
        return np.append(0, np.cumsum(self.tokens_per_row(epoch))).item

    def __getitems__(self, keys: Sequence[tuple[int, int]]) -> Batch:
        """Return the batch for the (epoch, position) keys of a `RowSampler`. `DataLoader` calls this."""
        with collecting_worker_notices() as notices:
            batch = self.batch(keys[0][0], [position for _, position in keys])
        if notices:
            batch.notices = notices
        return batch


@dataclass
class RowSampler:
    """A batch sampler that gives each process consecutive positions.

    A global batch therefore holds the same rows however many processes share it.
    """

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
        full_batches, rest = divmod(self.num_rows, self.batch_size * self.num_processes)
        return full_batches + (rest > 0 and not self.drop_last) - self.first_batch

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        for batch in range(self.first_batch, self.first_batch + len(self)):
            start = (batch * self.num_processes + self.process_index) * self.batch_size
            yield [(self.epoch, position) for position in range(start, start + self.batch_size)]


@dataclass(frozen=True)
class StreamSettings:
    """What a `RowStream` needs to know about the run. `batch_size` is per process."""

    batch_size: int
    batches_per_step: int
    process: int
    processes: int
    on_any_process: Callable[[bool], bool]
    """A collective that returns whether its argument is true on any process."""
    loader_options: dict[str, Any]
    """Keywords for a `DataLoader`."""


class RowStream(abc.ABC):
    """An endless loader for data without random access. It saves its own position in each checkpoint."""

    is_elastic = False
    """Whether `load` takes a position that another number of processes saved."""

    def snapshot(self) -> "RowStream | None":
        """Return a cheap copy whose `save` writes the present position, however far this stream goes on.

        One is taken before each step, to be saved if the step's data fails. With None, such a run ends unsaved.
        """
        return None

    @abc.abstractmethod
    def start(self, settings: StreamSettings) -> None:
        """Go to the beginning of the data."""

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Batch]: ...

    @abc.abstractmethod
    def dropped(self) -> dict[str, float]:
        """Return the counts of dropped data so far, by reason. Every process must return the same keys."""

    @abc.abstractmethod
    def save(self, checkpoint: Path) -> None:
        """Write this process's position into a checkpoint folder."""

    @abc.abstractmethod
    def load(self, checkpoint: Path) -> None:
        """Go to the position that `save` wrote."""


def fingerprint(dataset: Any) -> str | None:
    """Return a short text that identifies a dataset, at a cost that does not grow with its size.

    It is the dataset's own `digest`, or else its size and a digest of examples spread over it. A stream gives None.
    """
    if isinstance(digest := getattr(dataset, "digest", None), str):
        return digest
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        return None
    size = f"{len(dataset):,} examples"
    if isinstance(dataset, Rows):
        return size
    indices = np.unique(np.linspace(0, len(dataset) - 1, _SAMPLES).astype(np.int64)).tolist()
    digest = _digest(dataset, indices)
    # A dataset that crops or augments at random gives another digest each time, so only its size can be compared.
    return f"{size} ({digest})" if digest == _digest(dataset, indices) else size


def describe_dropped(counts: Mapping[str, float]) -> str:
    """Return the counts of dropped data as a phrase, such as "3 broken lines, 1 empty document"."""
    return ", ".join(counted(counts[reason], *words) for reason, words in _WORDING.items() if counts.get(reason))


def data_seed(args: TrainingArguments) -> int:
    """Return the seed of the data's order, windows and masks."""
    return args.seed if args.data_seed is None else args.data_seed


def as_it_is(item: Any) -> Any:
    """Return the item unchanged. This is the `collate_fn` for a dataset that makes its own batches."""
    return item


def collecting_worker_notices() -> AbstractContextManager[list[str]]:
    """Collect notices inside a loader worker, where showing them would repeat each for every worker and epoch."""
    return nullcontext([]) if get_worker_info() is None else collecting_notices(show=False)


def _digest(dataset: Any, indices: list[int]) -> str:
    """Hash the tokens or the text of the examples at these indices."""
    digest = hashlib.sha256()
    for example in map(dataset.__getitem__, indices):
        values: list[Any] = [*map(example.get, _COLUMNS)] if isinstance(example, Mapping) else [example]
        for value in values:
            plain = value.tolist() if hasattr(value, "tolist") else value
            if isinstance(plain, str | list | int):  # Anything else might print its address.
                digest.update(repr(plain).encode())
    return digest.hexdigest()[:12]
