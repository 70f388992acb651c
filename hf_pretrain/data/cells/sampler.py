"""An order of rows in which each batch holds rows of nearly one length."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.utils.data import Sampler

from hf_pretrain.errors import InputError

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
