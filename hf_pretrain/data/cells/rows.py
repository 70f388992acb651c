"""An epoch of cells as masked batches, one cell to a row."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hf_pretrain.data.cells.lengths import tokens_of
from hf_pretrain.data.cells.masking import Masking
from hf_pretrain.data.rows import IGNORED_LABEL, Batch, Rows
from hf_pretrain.errors import InputError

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
