"""`linear_cross_entropy`'s loop over chunks of rows, on any device.

A chunk takes one matmul for its logits, one step that turns them into losses and their gradient, and two matmuls that
carry that gradient to the rows and the weight. The step is a Triton kernel on a GPU, and plain PyTorch elsewhere.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hf_pretrain.models.token_layout import IGNORE_INDEX
from hf_pretrain.ops.cpu_matmul import Matmul
from hf_pretrain.ops.cpu_runtime import on_huge_pages
from hf_pretrain.ops.devices import can_use_triton

_ROW_ALIGNMENT = 16
_ELEMENTS_PER_BLOCK = 2**22
_CPU_LOGITS_PER_STEP, _GPU_LOGITS_PER_STEP = 2**20, 2**25


class LossOptions(NamedTuple):
    """`linear_cross_entropy`'s options of the same names."""

    label_smoothing: float
    z_loss_weight: float
    report_z_loss: bool
    logit_scale: float
    logit_cap: float | None


def chunked_cross_entropy(
    rows: Tensor, weight: Tensor, bias: Tensor | None, added: Tensor | None, added_ids: Tensor | None, targets: Tensor,
    options: LossOptions, wanted: Sequence[bool], gain: float, chunk_size: int, matmul: Matmul,
) -> tuple[Tensor, list[Tensor | None]]:  # fmt: skip
    """Return the summed loss, and the `wanted` gradients of the first four arguments, times `gain`.

    `rows` (rows, width) and `weight` (vocabulary, width) have the matmuls' dtype, and the results at least fp32.
    `added` and `added_ids` are (rows, entries). On a CPU, no target may be -100.
    """
    narrow, wide = rows.dtype, torch.promote_types(rows.dtype, torch.float32)  # For matmuls, and for sums.
    step, logits_dtype = _blockwise_losses_and_gradient, wide
    if narrow != torch.float64 and can_use_triton(rows.device, "the fused loss"):
        from hf_pretrain.ops.cross_entropy_triton import losses_and_gradient

        step = losses_and_gradient
        logits_dtype = narrow if added is None else wide  # Many entries may add to one logit.

    def buffer(dtype: torch.dtype) -> Tensor:
        return aligned_rows(min(chunk_size, len(rows)), len(weight), dtype, rows.device)

    matmul_buffer = buffer(narrow)
    logits_buffer = matmul_buffer if logits_dtype == narrow else buffer(logits_dtype)
    losses = rows.new_empty(len(rows), dtype=wide)
    allocate = rows.new_empty if len(rows) else rows.new_zeros  # The first chunk overwrites them.
    grad_rows, grad_weight, grad_bias, grad_added = gradients = [
        on_huge_pages(allocate(tensor.shape, dtype=wide)) if want and tensor is not None else None
        for tensor, want in zip((rows, weight, bias, added), wanted, strict=True)
    ]

    for start in range(0, len(rows), chunk_size):
        span = slice(start, start + chunk_size)
        chunk = rows[span]
        logits = gradient = matmul_buffer[: len(chunk)]
        if bias is not None:
            logits.copy_(bias)
        matmul_into(logits, chunk, weight.T, matmul, accumulate=bias is not None)
        if logits_dtype != narrow:
            logits = logits_buffer[: len(chunk)].copy_(logits)
        if added is not None and added_ids is not None:
            logits.scatter_add_(1, added_ids[span], added[span].to(wide))
        step(logits, targets[span], options, gain, losses[span], gradient if any(wanted) else None)
        if grad_rows is not None:
            matmul_into(grad_rows[span], gradient, weight, matmul)
        if grad_weight is not None:
            matmul_into(grad_weight, gradient.T, chunk, matmul, accumulate=start > 0)
        if grad_bias is not None and start == 0:
            torch.sum(gradient, 0, dtype=wide, out=grad_bias)
        elif grad_bias is not None:
            grad_bias += gradient.sum(0, dtype=wide)
        if grad_added is not None and added_ids is not None:
            grad_added[span] = gradient.gather(1, added_ids[span])
    return losses.sum(), gradients


def plain_losses_and_gradient(
    logits: Tensor, targets: Tensor, options: LossOptions, gain: float, losses: Tensor, gradient: Tensor | None
) -> None:
    """Write each row's loss to `losses`, and `gain` times its gradient to `gradient`.

    `logits` (rows, vocabulary) is not yet scaled or capped. It is overwritten, and may be `gradient` itself.
    """
    smoothing, z_weight, report_z_loss, scale, cap = options
    if cap is not None:
        squashed = torch.tanh(logits.mul_(scale / cap))
        torch.mul(squashed, cap, out=logits)
    elif scale != 1:
        logits *= scale

    row, ignored = torch.arange(len(logits), device=logits.device), targets == IGNORE_INDEX
    targets = targets.masked_fill(ignored, 0)
    target_logit = logits.gather(1, targets[:, None]).squeeze(1)
    if smoothing:
        target_logit = target_logit.lerp(logits.mean(1), smoothing)
    peak, peak_at = logits.max(1) if z_weight else (logits.amax(1), None)

    # One fused softmax is faster than its steps, and its largest value, which cannot underflow, gives the normalizer.
    grad_logits = torch.softmax(logits, 1, out=logits) if logits.is_contiguous() else logits.copy_(logits.softmax(1))
    torch.sub(peak - target_logit, grad_logits.amax(1).log(), out=losses)
    if z_weight and report_z_loss:
        losses += z_weight * peak.square()
    losses.masked_fill_(ignored, 0)
    if gradient is None:
        return

    grad_logits[row, targets] -= 1 - smoothing
    if smoothing:
        grad_logits -= smoothing / logits.shape[1]
    if z_weight:
        grad_logits[row, peak_at] += 2 * z_weight * peak
    if cap is not None:
        grad_logits.addcmul_(grad_logits, squashed.square_(), value=-1)
    if gain * scale != 1:
        grad_logits *= gain * scale
    if not logits.is_cpu:
        grad_logits.masked_fill_(ignored[:, None], 0)
    if gradient.dtype != grad_logits.dtype:
        gradient.copy_(grad_logits)


def _blockwise_losses_and_gradient(
    logits: Tensor, targets: Tensor, options: LossOptions, gain: float, losses: Tensor, gradient: Tensor | None
) -> None:
    """Run the plain step on a few rows at a time, so that its passes stay in a CPU's cache and its copies are small."""
    elements = _CPU_LOGITS_PER_STEP if logits.is_cpu else _GPU_LOGITS_PER_STEP
    size = max(elements // logits.shape[1], torch.get_num_threads())
    for start in range(0, len(logits), size):
        span = slice(start, start + size)
        block = None if gradient is None else gradient[span]
        plain_losses_and_gradient(logits[span], targets[span], options, gain, losses[span], block)


def aligned_rows(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an unwritten matrix whose rows are aligned, as the fastest matmuls need. Many vocabularies' are not."""
    padded = torch.empty(rows, columns + -columns % _ROW_ALIGNMENT, dtype=dtype, device=device)
    return on_huge_pages(padded)[:, :columns]


def matmul_into(out: Tensor, left: Tensor, right: Tensor, matmul: Matmul, accumulate: bool = False) -> None:
    """Write or add `left @ right` to `out`, which may be fp32 for 16-bit factors, with no temporary of its size."""
    widens = out.dtype != left.dtype
    if matmul is torch.mm and (not widens or _has_fp32_output(left)):
        out_dtype = (out.dtype,) if widens else ()
        if accumulate:
            torch.addmm(out, left, right, *out_dtype, out=out)
        else:
            torch.mm(left, right, *out_dtype, out=out)
        return

    # These matmuls allocate their results, so they go in blocks along the longer side.
    size = max(_ELEMENTS_PER_BLOCK // min(out.shape), 1)
    write = Tensor.add_ if accumulate else Tensor.copy_
    if len(out) >= out.shape[1]:
        for block, factor in zip(out.split(size), left.split(size), strict=True):
            write(block, matmul(factor, right))
    else:
        for block, factor in zip(out.split(size, 1), right.split(size, 1), strict=True):
            write(block, matmul(left, factor))


def _has_fp32_output(factor: Tensor) -> bool:
    """Whether a matmul of such 16-bit factors takes `out_dtype`. In bf16 that needs Ampere or later."""
    return factor.is_cuda and (factor.dtype == torch.float16 or torch.cuda.get_device_capability(factor.device)[0] >= 8)
