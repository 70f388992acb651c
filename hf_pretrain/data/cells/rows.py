"""BERT's masking, for cells."""

import contextlib
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from hf_pretrain.data.cells.checks import tokens_of
from hf_pretrain.data.rows import IGNORED_LABEL, Batch, Rows
from hf_pretrain.errors import InputError

_HIDDEN_SHARE, _REPLACED_SHARE = 0.8, 0.1


class Masking:
    """Chooses each gene with `probability`. Of those, 80% become the mask token, 10% any gene, and 10% stay.

    A special token is never chosen, and never put in a gene's place.
    """

    def __init__(self, vocab_size: int, mask_id: int, special_ids: Collection[int], probability: float) -> None:
        if not 0 < probability <= 1:
            raise InputError(f"mlm_probability is {probability}. Give a share above 0 and up to 1, such as 0.15.")
        self.mask_id, self.special_ids, self.probability = mask_id, list(special_ids), probability
        self.gene_ids = np.setdiff1d(np.arange(vocab_size), self.special_ids)

    def __call__(self, cell: np.ndarray, seed: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """One cell's inputs and labels, which depend on nothing but the cell and `seed`."""
        generator = np.random.default_rng(seed)
        draws = generator.random(len(cell)) / self.probability
        chosen = (draws < 1) & ~np.isin(cell, self.special_ids)
        hidden = chosen & (draws < _HIDDEN_SHARE)
        replaced = chosen & ~hidden & (draws < _HIDDEN_SHARE + _REPLACED_SHARE)
        inputs = np.where(hidden, self.mask_id, cell)
        inputs[replaced] = generator.choice(self.gene_ids, replaced.sum())
        return inputs, np.where(chosen, cell, IGNORED_LABEL)


# An epoch of cells as masked batches, one cell to a row.


Seed = tuple[int, int, int]
"""The run's seed, the epoch and a position in the global order."""
Collate = Callable[[Sequence[Any], Sequence[Seed]], Mapping[str, Any]]


class CellRows(Rows):
    """Each cell once an epoch, in any order.

    Args:
        order: Gives an epoch's row indices. With None they are the dataset's own.
        seed: For the masks. With None they are those of evaluation, the same in every epoch and every run.
    """

    def __init__(
        self, dataset: Any, collate: Collate, order: Callable[[int], np.ndarray] | None, seed: int | None
    ) -> None:
        self.dataset, self.collate, self.order, self.seed = dataset, collate, order, seed
        self._epoch_order: tuple[int, np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, epoch: int, positions: Sequence[int]) -> Batch:
        real = [position for position in positions if position < len(self)]
        # Rows past the end borrow a cell and lose its labels, since a model needs some input.
        taken = real or [len(self) - 1]
        examples = [self.dataset[self._index(epoch, position)] for position in taken]
        seeds = [(0, 0, at) if self.seed is None else (self.seed, epoch, at) for at in taken]
        batch = Batch(self.collate(examples, seeds))

        mask = batch.get("attention_mask")
        if not real:
            batch["labels"] = torch.full_like(batch["labels"], IGNORED_LABEL)
        elif mask is not None and mask.ndim == 2:
            batch.lengths = mask.count_nonzero(dim=1).tolist()
        else:
            batch.lengths = [len(row) for row in batch["input_ids"]]
        if len(batch["input_ids"]) == len(taken) < len(positions):
            _fill(batch, len(positions))
        return batch

    def _index(self, epoch: int, position: int) -> int:
        if self.order is None:
            return position
        if self._epoch_order is None or self._epoch_order[0] != epoch:
            self._epoch_order = epoch, self.order(epoch)
        return int(self._epoch_order[1][position])


@dataclass
class MaskedBatches:
    """Masks each cell by its own seed, and pads on the right. Without seeds it is a collator that draws from torch."""

    masking: Masking
    pad_id: int

    def __call__(self, examples: Sequence[Any], seeds: Sequence[Seed] = ()) -> dict[str, torch.Tensor]:
        seeds = seeds or [(int(torch.randint(2**31, ())), 0, 0) for _ in examples]
        cells = [tokens_of(example) for example in examples]
        shape = len(cells), max(1, *map(len, cells))
        inputs, labels = np.full(shape, self.pad_id), np.full(shape, IGNORED_LABEL)
        for row, (cell, seed) in enumerate(zip(cells, seeds, strict=True)):
            # The last number keeps these draws apart from those of the order.
            inputs[row, : len(cell)], labels[row, : len(cell)] = self.masking(cell, [*seed, 1])
        columns = {"input_ids": inputs, "attention_mask": inputs != self.pad_id, "labels": labels}
        return {name: torch.from_numpy(column).long() for name, column in columns.items()}


@dataclass
class CollatedBatches:
    """A user's collator. The global generators that it may draw from are seeded for each batch, and put back."""

    collator: Callable[[list[Any]], Mapping[str, Any]]

    def __call__(self, examples: Sequence[Any], seeds: Sequence[Seed]) -> Mapping[str, Any]:
        with _seeded(seeds[0]):
            batch = self.collator(list(examples))
        for name in ("input_ids", "labels"):
            if not isinstance(batch.get(name), torch.Tensor):
                raise InputError(f"The data_collator returns no tensor of `{name}`. Add it, or pass no collator.")
        return batch


def _fill(batch: Batch, size: int) -> None:
    """Processes gather their predictions, so every batch needs the same number of rows."""
    count = len(batch["input_ids"])
    rows = torch.arange(size).clamp(max=count - 1)
    for name, column in batch.items():
        if isinstance(column, torch.Tensor) and column.shape[:1] == (count,):
            batch[name] = column[rows]
    batch["labels"][count:] = IGNORED_LABEL
    if (mask := batch.get("attention_mask")) is not None and mask.ndim == 2:
        mask[count:, 0], mask[count:, 1:] = 1, 0


@contextlib.contextmanager
def _seeded(seed: Seed) -> Iterator[None]:
    number = int(np.random.SeedSequence([*seed, 1]).generate_state(1)[0])
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(number)
            np.random.seed(number)
            torch.default_generator.manual_seed(number)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


# An order of rows in which each batch holds rows of nearly one length.


_MOST_BATCHES_IN_MEGABATCH = 50
_FEWEST_MEGABATCHES = 4
_ROWS_AT_ONCE = 2**16  # Keeps temporary arrays small, however many rows there are.


def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    """torch shuffles in little more than half of numpy's time."""
    generator = torch.Generator().manual_seed(int(np.random.SeedSequence([seed, epoch]).generate_state(1)[0]))
    dtype = torch.int32 if count < 2**31 else torch.int64
    return torch.randperm(count, generator=generator, dtype=dtype, device="cpu").numpy()


class LengthGroupedSampler(Sampler[int]):
    """Shuffles the rows, and sorts each run of up to 50 global batches by falling length.

    The batch with the longest row comes first, so that a lack of memory shows at once. Every process gets the whole
    order, for accelerate to share out. It depends only on `seed`, the epoch and `batch_size * world_size`.

    Args:
        lengths: Each row's length, in the dataset's order.
        batch_size: The rows that one process takes in an optimizer step.
    """

    def __init__(
        self, lengths: Sequence[int] | np.ndarray, batch_size: int, *, world_size: int = 1, seed: int = 0
    ) -> None:
        if batch_size < 1 or world_size < 1:
            raise InputError(f"batch_size and world_size must be at least 1, not {batch_size} and {world_size}.")
        self.lengths = (
            np.ascontiguousarray(lengths) if isinstance(lengths, np.ndarray) else np.fromiter(lengths, np.int32)
        )
        self.global_batch_size = batch_size * world_size
        self.seed, self.epoch = seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[int]:
        return iter(self.order(self.epoch).data)  # A memoryview yields Python's own integers, one at a time.

    def order(self, epoch: int) -> np.ndarray:
        """Every row's index, once."""
        count, batch = len(self), self.global_batch_size
        order = shuffled(count, self.seed, epoch)
        if count == 0:
            return order

        megabatch = batch * min(max(count // (_FEWEST_MEGABATCHES * batch), 1), _MOST_BATCHES_IN_MEGABATCH)
        whole = count - count % megabatch
        megabatches, step = order[:whole].reshape(-1, megabatch), max(_ROWS_AT_ONCE // megabatch, 1)
        for start in range(0, len(megabatches), step):
            self._sort(megabatches[start : start + step])
        if whole < count:
            self._sort(order[None, whole:])

        start = int(self.lengths[order[::megabatch]].argmax()) * megabatch
        size = min(batch, count - start)
        order[:size], order[start : start + size] = order[start : start + size].copy(), order[:size].copy()
        return order

    def _sort(self, megabatches: np.ndarray) -> None:
        lengths = self.lengths.take(megabatches)
        longest = lengths.max()
        shortfall = (longest - lengths).astype(np.min_scalar_type(int(longest)))  # Up to 16 bits get a radix sort.
        places = shortfall.argsort(kind="stable")
        places += np.arange(0, megabatches.size, megabatches.shape[1])[:, None]
        megabatches[:] = megabatches.take(places)
