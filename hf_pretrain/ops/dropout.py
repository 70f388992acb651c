"""Dropout that is cheap on a CPU, and stores no mask."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_pretrain.ops.cpu_threads import run_in_parallel
from hf_pretrain.ops.dropout_pattern import DropoutPattern, suits_kernels

_ELEMENTS_PER_THREAD = 2**17


def dropout(values: Tensor, rate: float) -> Tensor:
    """`F.dropout` in training, with other random numbers on a CPU."""
    return _hashed_dropout(values, rate) if suits_kernels(values, rate) else F.dropout(values, rate)


@torch.compiler.disable
def _hashed_dropout(values: Tensor, rate: float) -> Tensor:
    return _Dropout.apply(values, DropoutPattern.draw(values.shape[:-1].numel(), values.shape[-1], rate))


def plain_dropout(values: Tensor, rate: float) -> Tensor:
    """The reference, which drops the same elements from the same state of the generator."""
    pattern = DropoutPattern.draw(values.shape[:-1].numel(), values.shape[-1], rate)
    return values * pattern.kept().view(values.shape) / (1 - rate)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, pattern: DropoutPattern) -> Tensor:
        from hf_pretrain.ops.dropout_kernels import drop_rows

        ctx.pattern = pattern
        output = torch.empty(values.shape, dtype=torch.float32)
        sources, targets = (
            tensor.view(-1, values.shape[-1]).numpy() for tensor in (values.detach().float().contiguous(), output)
        )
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
