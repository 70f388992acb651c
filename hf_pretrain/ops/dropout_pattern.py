"""Dropout that draws one number for each row and each column of a matrix, and hashes the two for each element.

PyTorch's CPU dropout draws every element on one thread, and stores the mask. A hash vectorises, and can be computed
again in the backward pass. The draws come from torch's generator, so seeding, resuming and checkpointing are exact.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

# The multipliers of MurmurHash3's finaliser. Its first and last shifts add nothing for inputs that are already random.
FIRST_FACTOR, SHIFT, SECOND_FACTOR = 0x85EBCA6B, 15, 0xC2B2AE35
_RANGE = 2**32


class DropoutPattern(NamedTuple):
    row_seeds: Tensor
    column_seeds: Tensor
    rate: float

    @classmethod
    def draw(cls, rows: int, columns: int, rate: float, *, matrices: tuple[int, ...] = ()) -> Self:
        seeds = (torch.randint(-(2**31), 2**31, (*matrices, count), dtype=torch.int32) for count in (rows, columns))
        return cls(next(seeds), next(seeds), rate)

    @property
    def threshold(self) -> int:
        """An element is dropped if its hash is below this."""
        return int(self.rate * _RANGE)

    def kept(self) -> Tensor:
        """The reference: (..., rows, columns), true for the elements that stay."""
        mixed = (self.row_seeds[..., None] ^ self.column_seeds[..., None, :]).long() * FIRST_FACTOR % _RANGE
        return (mixed ^ (mixed >> SHIFT)) * SECOND_FACTOR % _RANGE >= self.threshold


def suits_kernels(tensor: Tensor, rate: float) -> bool:
    return tensor.is_cpu and tensor.dtype != torch.float64 and 0 < rate < 1
