"""The fused loss's Triton kernel, which turns rows of logits into their losses and their gradient.

A program owns whole rows and reads them twice: for the softmax's normalizer, and then to write the gradient. No address
depends on a target, so a wrong one cannot reach other memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_pretrain.models.token_layout import IGNORE_INDEX
from hf_pretrain.ops.chunked_cross_entropy import LossOptions
from hf_pretrain.ops.triton_common import load_float, store_float

_TILE = 4096  # Logits that a program holds at once: part of one row, or several short rows.
_WARPS = 8
_IGNORED = tl.constexpr(IGNORE_INDEX)
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


def losses_and_gradient(
    logits: Tensor, targets: Tensor, options: LossOptions, gain: float, losses: Tensor, gradient: Tensor | None
) -> None:
    """Compute `plain_losses_and_gradient` in Triton.

    `logits` and `gradient` must have the same row stride. The kernel may overwrite the padding between their rows.
    """
    rows, vocab_size = logits.shape
    columns = min(triton.next_power_of_2(logits.stride(0)), _TILE)
    with torch.cuda.device_of(logits):
        cross_entropy_rows[(triton.cdiv(rows, _TILE // columns),)](
            logits, targets, losses, gradient, rows, gain,
            VOCAB=vocab_size, STRIDE=logits.stride(0), ROWS=_TILE // columns, COLUMNS=columns,
            SMOOTHING=options.label_smoothing, Z_WEIGHT=options.z_loss_weight, REPORT_Z=options.report_z_loss,
            SCALE=options.logit_scale, CAP=options.logit_cap, num_warps=_WARPS,
        )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def cross_entropy_rows(
    logits: tl.tensor, targets: tl.tensor, losses: tl.tensor, gradient: tl.tensor, rows: tl.tensor, gain: tl.tensor,
    VOCAB: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    SMOOTHING: tl.constexpr, Z_WEIGHT: tl.constexpr, REPORT_Z: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr,
) -> None:  # fmt: skip
    """Write the losses of `ROWS` rows, and their gradient unless `gradient` is None, `COLUMNS` logits at a time."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    target = tl.load(targets + row, row < rows, other=_IGNORED)
    labelled = target != _IGNORED
    in_range = (target >= 0) & (target < VOCAB)
    target = target.to(tl.int32)

    peak = tl.full((ROWS, 1), _LOWEST, tl.float32)  # Finite, since a whole tile may be -inf.
    peak_at = tl.zeros((ROWS, 1), tl.int32)
    total = tl.zeros((ROWS, 1), tl.float32)
    target_logit = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, VOCAB, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        scores = _load_scores(logits, row, column, labelled, VOCAB, STRIDE, SCALE, CAP)
        target_logit += tl.where(column == target, (1 - SMOOTHING) * scores, 0.0)
        if SMOOTHING != 0:
            target_logit += (SMOOTHING / VOCAB) * scores
        scores = tl.where(column < VOCAB, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        if Z_WEIGHT != 0:  # Of equal logits the first counts, as in `torch.max`.
            first = tl.min(tl.where(scores == new_peak, column, VOCAB), 1, keep_dims=True)
            peak_at = tl.where(new_peak > peak, first, peak_at)
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(scores - new_peak), 1, keep_dims=True)
        peak = new_peak

    total = tl.where(in_range, total, float("nan"))
    loss = peak - tl.sum(target_logit, 1, keep_dims=True) + tl.log(total)
    if Z_WEIGHT != 0 and REPORT_Z:
        loss += Z_WEIGHT * peak * peak
    tl.store(losses + row, tl.where(labelled, loss, 0.0), row < rows)

    if gradient is not None:
        tl.debug_barrier()  # The gradient may overwrite the logits, so every warp must be done with the first pass.
        inverse_total = 1 / total
        for start in range(0, VOCAB, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            scores = _load_scores(logits, row, column, labelled, VOCAB, STRIDE, SCALE, CAP)
            grad_logit = tl.exp(tl.where(column < VOCAB, scores - peak, 0.0)) * inverse_total
            grad_logit -= tl.where(column == target, 1.0 - SMOOTHING, 0.0) + SMOOTHING / VOCAB
            if Z_WEIGHT != 0:
                grad_logit += tl.where(column == peak_at, 2 * Z_WEIGHT * peak, 0.0)
            if CAP is not None:
                squashed = scores * (1 / CAP)
                grad_logit *= 1 - squashed * squashed
            grad_logit = tl.where(labelled, grad_logit * (gain * SCALE), 0.0)
            store_float(gradient + row * STRIDE + column, grad_logit, (row < rows) & (column < STRIDE))


@triton.jit
def _load_scores(
    logits: tl.tensor, row: tl.tensor, column: tl.tensor, labelled: tl.tensor,
    VOCAB: tl.constexpr, STRIDE: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load a tile of logits, scaled and capped, with zeros past the vocabulary."""
    # Reading a row's padding too keeps the mask aligned, and so the loads vectorized.
    scores = load_float(logits + row * STRIDE + column, labelled & (column < STRIDE))
    scores = tl.where(column < VOCAB, scores, 0.0)
    return scores * SCALE if CAP is None else CAP * _tanh(scores * (SCALE / CAP))


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Compute tanh, by a series near 0, where the quotient loses digits. Triton's interpreter has no tanh."""
    decayed = tl.exp(-2 * tl.abs(x))
    far = (1 - decayed) / (1 + decayed)
    square = tl.minimum(x * x, 1.0)
    near = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315))))
    return tl.where(tl.abs(x) < 0.2, near, tl.where(x < 0, -far, far))
