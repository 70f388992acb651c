"""Fast CPU dropout, which draws a seed for each row and each column, and hashes the two for each element.

PyTorch's CPU dropout draws every element on one thread, and stores the mask. A hash vectorizes, and can be computed
again in the backward pass. The draws come from torch's generator, so seeding, resuming and checkpointing are exact.
"""

from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_pretrain.ops.cpu_runtime import run_in_parallel

# The multipliers of MurmurHash3's finalizer. Its first and last shifts add nothing for inputs that are already random.
FIRST_FACTOR, SHIFT, SECOND_FACTOR = 0x85EBCA6B, 15, 0xC2B2AE35
_RANGE = 2**32
_ELEMENTS_PER_THREAD = 2**17


class DropoutPattern(NamedTuple):
    """The seeds that decide which elements are dropped: int32 tensors of (..., rows) and (..., columns)."""

    row_seeds: Tensor
    column_seeds: Tensor
    rate: float

    @classmethod
    def draw(cls, rows: int, columns: int, rate: float, *, matrices: tuple[int, ...] = ()) -> Self:
        """Draw seeds from torch's generator, for a tensor of (*matrices, rows, columns)."""
        row_seeds = torch.randint(-(2**31), 2**31, (*matrices, rows), dtype=torch.int32)
        column_seeds = torch.randint(-(2**31), 2**31, (*matrices, columns), dtype=torch.int32)
        return cls(row_seeds, column_seeds, rate)

    @property
    def threshold(self) -> int:
        """An element is dropped if its hash is below this."""
        return int(self.rate * _RANGE)

    def kept(self) -> Tensor:
        """Return the mask, (..., rows, columns), true where an element is kept. The kernels' reference."""
        mixed = (self.row_seeds[..., None] ^ self.column_seeds[..., None, :]).long() * FIRST_FACTOR % _RANGE
        return (mixed ^ (mixed >> SHIFT)) * SECOND_FACTOR % _RANGE >= self.threshold


def can_use_cpu_dropout(tensor: Tensor, rate: float) -> bool:
    """Whether the numba dropout kernels take this tensor and rate."""
    return tensor.is_cpu and tensor.dtype != torch.float64 and 0 < rate < 1


def dropout(values: Tensor, rate: float) -> Tensor:
    """Apply dropout like `F.dropout` in training. On a CPU it uses other random numbers, and stores no mask."""
    return _hashed_dropout(values, rate) if can_use_cpu_dropout(values, rate) else F.dropout(values, rate)


@torch.compiler.disable
def _hashed_dropout(values: Tensor, rate: float) -> Tensor:
    return _Dropout.apply(values, DropoutPattern.draw(values.shape[:-1].numel(), values.shape[-1], rate))


def plain_dropout(values: Tensor, rate: float) -> Tensor:
    """The reference for `dropout` on a CPU. It drops the same elements, given the same generator state."""
    pattern = DropoutPattern.draw(values.shape[:-1].numel(), values.shape[-1], rate)
    return values * pattern.kept().view(values.shape) / (1 - rate)


class _Dropout(torch.autograd.Function):
    """Applies a `DropoutPattern` with the numba kernel. The backward pass applies the same pattern to the gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, pattern: DropoutPattern) -> Tensor:
        from hf_pretrain.ops.dropout_kernels import drop_rows

        ctx.pattern = pattern
        output = torch.empty(values.shape, dtype=torch.float32)
        sources = values.detach().float().contiguous().view(-1, values.shape[-1]).numpy()
        targets = output.view(-1, values.shape[-1]).numpy()
        row_seeds, column_seeds = pattern.row_seeds.numpy(), pattern.column_seeds.numpy()
        threads = max(1, min(torch.get_num_threads(), values.numel() // _ELEMENTS_PER_THREAD))

        def work(thread: int) -> None:
            rows = slice(len(sources) * thread // threads, len(sources) * (thread + 1) // threads)
            factor = 1 / (1 - pattern.rate)
            drop_rows(sources[rows], targets[rows], row_seeds[rows], column_seeds, pattern.threshold, factor)

        run_in_parallel(work, threads)
        return output.to(values.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Dropout.apply(grad, ctx.pattern), None
