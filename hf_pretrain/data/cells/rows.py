"""Builds batches of cells: their order in an epoch, and the collators that pad, mask or label them.

A collator also takes a seed for each cell, so that a batch is the same after resuming and on any number of processes.
"""

import contextlib
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Sampler

from hf_pretrain.data.cells.checks import tokens_of
from hf_pretrain.data.rows import IGNORED_LABEL, Batch, Rows
from hf_pretrain.errors import InputError

_MASKED_SHARE, _REPLACED_SHARE = 0.8, 0.1
_MAX_BATCHES_IN_MEGABATCH = 50
_MIN_MEGABATCHES = 4
_ROWS_AT_ONCE = 2**16  # Keeps temporary arrays small, however many rows there are.


Seed = tuple[int, int, int]
"""The run's seed, the epoch and a position in the global order."""
Collate = Callable[[Sequence[Any], Sequence[Seed]], Mapping[str, Any]]
"""A collator that also takes a seed for each cell."""


class CellBatch(Batch):
    row_numbers: Sequence[int] = ()
    """The dataset's row, from 0, in each of the batch's first rows. Empty if a collator has joined or split cells."""


class CellRows(Rows):
    """Batches with one cell in each row, using every cell once an epoch.

    Args:
        order: Returns an epoch's row indices. With None, the dataset's own order is used.
        seed: The seed of the collator's random draws. With None they are the same in every epoch and run, as evaluation
            needs.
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
        # The model needs some input even if every position is past the end, so that gets a cell without its labels.
        taken = real or [len(self) - 1]
        indices = [self._index(epoch, position) for position in taken]
        examples = [self.dataset[index] for index in indices]
        seeds = [(0, 0, position) if self.seed is None else (self.seed, epoch, position) for position in taken]
        batch = CellBatch(self.collate(examples, seeds))
        if len(batch["input_ids"]) == len(taken):
            batch.row_numbers = indices

        mask = batch.get("attention_mask")
        if not real:
            batch["labels"] = torch.full_like(batch["labels"], IGNORED_LABEL)
        elif mask is not None and mask.ndim == 2:
            batch.lengths = mask.count_nonzero(dim=1).tolist()
        else:
            batch.lengths = [len(row) for row in batch["input_ids"]]
        if len(batch["input_ids"]) == len(taken) < len(positions):
            _add_filler_rows(batch, len(positions))
        return batch

    def _index(self, epoch: int, position: int) -> int:
        """Return the dataset's row at a position of the epoch. The order is computed once for each epoch."""
        if self.order is None:
            return position
        if self._epoch_order is None or self._epoch_order[0] != epoch:
            self._epoch_order = epoch, self.order(epoch)
        return int(self._epoch_order[1][position])


def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    """Return an epoch's random permutation of `range(count)`. torch takes about half of numpy's time for it."""
    generator = torch.Generator().manual_seed(int(np.random.SeedSequence([seed, epoch]).generate_state(1)[0]))
    dtype = torch.int32 if count < 2**31 else torch.int64
    return torch.randperm(count, generator=generator, dtype=dtype, device="cpu").numpy()


class LengthGroupedSampler(Sampler[int]):
    """Shuffles the rows, and sorts each run of up to 50 global batches from longest to shortest.

    The batch with the longest row comes first, so that running out of memory shows at once. Every process gets the full
    order, which accelerate splits among them. It depends only on `seed`, the epoch and `batch_size * world_size`.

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
        """Return an epoch's order: a permutation of the row indices."""
        count, batch = len(self), self.global_batch_size
        order = shuffled(count, self.seed, epoch)
        if count == 0:
            return order

        # A megabatch is a run of consecutive batches whose rows are sorted together.
        megabatch = batch * min(max(count // (_MIN_MEGABATCHES * batch), 1), _MAX_BATCHES_IN_MEGABATCH)
        num_full = count - count % megabatch
        megabatches, step = order[:num_full].reshape(-1, megabatch), max(_ROWS_AT_ONCE // megabatch, 1)
        for start in range(0, len(megabatches), step):
            self._sort(megabatches[start : start + step])
        if num_full < count:
            self._sort(order[None, num_full:])

        # Move the batch with the longest row to the front. That row is the first of some megabatch.
        start = int(self.lengths[order[::megabatch]].argmax()) * megabatch
        size = min(batch, count - start)
        order[:size], order[start : start + size] = order[start : start + size].copy(), order[:size].copy()
        return order

    def _sort(self, megabatches: np.ndarray) -> None:
        """Sort each row of `megabatches`, which is (megabatches, row indices), in place from longest to shortest."""
        lengths = self.lengths.take(megabatches)
        longest = lengths.max()
        shortfall = (longest - lengths).astype(np.min_scalar_type(int(longest)))  # Up to 16 bits get a radix sort.
        places = shortfall.argsort(kind="stable")
        places += np.arange(0, megabatches.size, megabatches.shape[1])[:, None]
        megabatches[:] = megabatches.take(places)


class Masking:
    """BERT's masking. Each gene is chosen with `probability`, and then 80% become `<mask>` and 10% a random gene.

    Special tokens are never chosen, and never used as a replacement.
    """

    def __init__(self, vocab_size: int, mask_id: int, special_ids: Collection[int], probability: float) -> None:
        if not 0 < probability <= 1:
            raise InputError(f"mlm_probability is {probability}. Give a share above 0 and up to 1, such as 0.15.")
        self.mask_id, self.special_ids, self.probability = mask_id, list(special_ids), probability
        self.gene_ids = np.setdiff1d(np.arange(vocab_size), self.special_ids)

    def __call__(self, cell: np.ndarray, seed: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return one cell's inputs and labels, both (length,). They depend only on the cell and `seed`."""
        generator = np.random.default_rng(seed)
        # A draw below 1 chooses the gene. It is then uniform in [0, 1), and also decides what happens to the gene.
        draws = generator.random(len(cell)) / self.probability
        chosen = (draws < 1) & ~np.isin(cell, self.special_ids)
        masked = chosen & (draws < _MASKED_SHARE)
        replaced = chosen & ~masked & (draws < _MASKED_SHARE + _REPLACED_SHARE)
        inputs = np.where(masked, self.mask_id, cell)
        inputs[replaced] = generator.choice(self.gene_ids, replaced.sum())
        return inputs, np.where(chosen, cell, IGNORED_LABEL)


@dataclass
class MaskingCollator:
    """Masks each cell with its own seed, and pads on the right to (batch, length).

    Called without seeds, as a plain collator, it draws them from torch's global generator.
    """

    masking: Masking
    pad_id: int

    def __call__(self, examples: Sequence[Any], seeds: Sequence[Seed] = ()) -> dict[str, torch.Tensor]:
        seeds = seeds or [(int(torch.randint(2**31, ())), 0, 0) for _ in examples]
        cells = [tokens_of(example) for example in examples]
        shape = len(cells), max(1, *map(len, cells))
        inputs, labels = np.full(shape, self.pad_id), np.full(shape, IGNORED_LABEL)
        for row, (cell, seed) in enumerate(zip(cells, seeds, strict=True)):
            # The extra 1 makes these draws independent of those that shuffle the cells.
            inputs[row, : len(cell)], labels[row, : len(cell)] = self.masking(cell, [*seed, 1])
        columns = {"input_ids": inputs, "attention_mask": inputs != self.pad_id, "labels": labels}
        return {name: torch.from_numpy(column).long() for name, column in columns.items()}


@dataclass
class ClassCollator:
    """Pads cells on the right to (batch, length), and collects their class numbers as (batch,)."""

    pad_id: int
    num_classes: int
    needs_labels: bool = True
    """If false, a cell without `labels` gets the ignored label."""

    def __call__(self, examples: Sequence[Any], seeds: Sequence[Seed] = ()) -> dict[str, torch.Tensor]:
        cells = [tokens_of(example) for example in examples]
        labels = [example.get("labels") if isinstance(example, Mapping) else None for example in examples]
        for cell, label in zip(cells, labels, strict=True):
            is_valid = not self.needs_labels if label is None else label in range(self.num_classes)
            if not (is_valid and len(cell)):
                raise InputError(
                    f"A cell has {len(cell):,} tokens, and {label!r:.40} in `labels`. Each needs a token, and a class "
                    f"number from 0 to {self.num_classes - 1}."
                )
        classes = torch.tensor([IGNORED_LABEL if label is None else label for label in labels], dtype=torch.long)
        return pad_cells(cells, self.pad_id) | {"labels": classes}


@dataclass
class GeneClassCollator:
    """Pads cells on the right to (batch, length), and labels each token with its gene's class."""

    pad_id: int
    classes: np.ndarray
    """(vocabulary size,): each gene's class number, or the ignored label."""

    def __call__(self, examples: Sequence[Any], seeds: Sequence[Seed] = ()) -> dict[str, torch.Tensor]:
        cells = [tokens_of(example) for example in examples]
        if not all(map(len, cells)):
            raise InputError("A cell has no tokens. Filter such rows out.")
        inputs = pad_cells(cells, self.pad_id)
        labels = self.classes.take(inputs["input_ids"].numpy(), mode="clip")  # The trainer refuses an id out of range.
        return inputs | {"labels": torch.from_numpy(labels).long()}


@dataclass
class SeededCollator:
    """Wraps a user's collator, and seeds the global random generators for each of its batches."""

    collator: Callable[[list[Any]], Mapping[str, Any]]

    def __call__(self, examples: Sequence[Any], seeds: Sequence[Seed]) -> Mapping[str, Any]:
        with _seeded(seeds[0]):
            batch = self.collator(list(examples))
        for name in ("input_ids", "labels"):
            if not isinstance(batch.get(name), torch.Tensor):
                raise InputError(f"The data_collator returns no tensor of `{name}`. Add it, or pass no collator.")
        return batch


def pad_cells(cells: Sequence[np.ndarray], pad_id: int) -> dict[str, torch.Tensor]:
    """Return the cells' `input_ids`, padded on the right to (batch, length), and their `attention_mask`."""
    tokens = [torch.from_numpy(cell.astype(np.int64)) for cell in cells]
    input_ids = pad_sequence(tokens, batch_first=True, padding_value=pad_id)
    return {"input_ids": input_ids, "attention_mask": (input_ids != pad_id).long()}


def _add_filler_rows(batch: Batch, size: int) -> None:
    """Extend a batch to `size` rows with rows that have no labels. Gathering predictions needs equal batches."""
    count = len(batch["input_ids"])
    rows = torch.arange(size).clamp(max=count - 1)
    for name, column in batch.items():
        if isinstance(column, torch.Tensor) and column.shape[:1] == (count,):
            batch[name] = column[rows]
    batch["labels"][count:] = IGNORED_LABEL
    mask = batch.get("attention_mask")
    if mask is not None and mask.ndim == 2:  # One token for each filler row is the least that a model can run on.
        mask[count:, 0], mask[count:, 1:] = 1, 0


@contextlib.contextmanager
def _seeded(seed: Seed) -> Iterator[None]:
    """Seed the global generators of Python, numpy and torch's CPU, and restore their states afterwards."""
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
