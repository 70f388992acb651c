"""An output layer and its cross-entropy in one pass, a chunk of rows at a time, so that full logits never exist.

A chunk's logits turn into their own gradient in place, which goes straight into the gradients of the inputs. That takes
the three matrix products of the plain computation, and one reused buffer.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_pretrain.models.token_layout import IGNORE_INDEX
from hf_pretrain.ops.cpu_memory import on_huge_pages
from hf_pretrain.ops.cpu_products import choose_product
from hf_pretrain.ops.precision import product_dtype
from hf_pretrain.ops.tiled_cross_entropy import TiledSweep

# Every chunk reads the weight and rewrites its gradient, so a chunk needs enough rows to pay for that.
_CPU_LOGITS_PER_CHUNK = 2**24
_GPU_LOGITS_PER_CHUNK = 2**27
_ROW_MULTIPLE = 128


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    label_smoothing: float = 0.0,
    z_loss_weight: float = 0.0,
    report_z_loss: bool = True,
    chunk_size: int | None = None,
) -> Tensor:
    """The cross-entropy of `F.linear(hidden, weight, bias)`, summed over the labelled positions, in at least fp32.

    Args:
        hidden: (..., width).
        weight: (vocabulary, width).
        targets: (...), what each position predicts. Positions with -100 cost nothing.
        z_loss_weight: Adds this times the square of the largest logit, at each labelled position.
        report_z_loss: If false, that term adds its gradient but not its value.
        chunk_size: Positions in a chunk. By default it follows from the vocabulary and the device.
    """
    if hidden.shape[:-1] != targets.shape:
        raise ValueError(f"targets must have shape {tuple(hidden.shape[:-1])}, not {tuple(targets.shape)}.")
    rows, targets = hidden.reshape(-1, hidden.shape[-1]), targets.flatten().to(hidden.device)
    options = _Options(label_smoothing, z_loss_weight, report_z_loss, chunk_size, product_dtype(weight))
    if not torch.is_grad_enabled():
        return _loss_and_gradients(rows, weight, bias, targets, options)[0]
    return _LinearCrossEntropy.apply(rows, weight, bias, targets, options)


def plain_linear_cross_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None, **options: Any
) -> Tensor:
    """The reference, with full logits."""
    return summed_cross_entropy(F.linear(hidden, weight, bias), targets, **options)


def summed_cross_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    label_smoothing: float = 0.0,
    z_loss_weight: float = 0.0,
    report_z_loss: bool = True,
) -> Tensor:
    logits = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    targets = targets.flatten().to(logits.device)
    loss = F.cross_entropy(logits, targets, ignore_index=IGNORE_INDEX, reduction="sum", label_smoothing=label_smoothing)
    if z_loss_weight:
        z_loss = z_loss_weight * logits.max(-1).values[targets != IGNORE_INDEX].square().sum()
        loss = loss + (z_loss if report_z_loss else z_loss - z_loss.detach())
    return loss


class _Options(NamedTuple):
    label_smoothing: float
    z_loss_weight: float
    report_z_loss: bool
    chunk_size: int | None
    dtype: torch.dtype  # Of the matrix products. Everything else is done in at least fp32.


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, options: _Options
    ) -> Tensor:
        ctx.options = options
        # Small probabilities underflow in fp16 without the loss scale, which only the backward pass knows.
        ctx.recompute = options.dtype == torch.float16
        if ctx.recompute:
            ctx.save_for_backward(rows, weight, bias, targets)
            return _loss_and_gradients(rows, weight, bias, targets, options)[0]
        loss, gradients = _loss_and_gradients(rows, weight, bias, targets, options, ctx.needs_input_grad[:3])
        ctx.save_for_backward(*gradients)
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.recompute:
            rows, weight, bias, targets = ctx.saved_tensors
            _, gradients = _loss_and_gradients(
                rows, weight, bias, targets, ctx.options, ctx.needs_input_grad[:3], scale
            )
        else:
            gradients = [None if gradient is None else _scaled(gradient, scale) for gradient in ctx.saved_tensors]
        return *gradients, None, None


def _scaled(gradient: Tensor, scale: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return gradient * scale
    return torch.mul(gradient, scale, out=on_huge_pages(torch.empty_like(gradient)))


def _loss_and_gradients(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    options: _Options,
    wanted: Sequence[bool] = (False, False, False),
    scale: Tensor | None = None,
) -> tuple[Tensor, list[Tensor | None]]:
    """The loss, and the `wanted` ones of its gradients for the rows, the weight and the bias, times `scale`."""
    run = _opaque_at_labels if torch.compiler.is_compiling() else _at_labels
    loss, *gradients = run(rows, weight, bias, targets, scale, list(wanted), *options)
    in_order = iter(gradients)
    return loss, [next(in_order) if want else None for want in wanted]


def _at_labels(
    rows: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, scale: Tensor | None, wanted: Sequence[bool],
    label_smoothing: float, z_loss_weight: float, report_z_loss: bool, chunk_size: int | None, dtype: torch.dtype,
) -> list[Tensor]:  # fmt: skip
    """The same, with the flat arguments and results that an operator must have."""
    options = _Options(label_smoothing, z_loss_weight, report_z_loss, chunk_size, dtype)
    labelled = (targets != IGNORE_INDEX).nonzero().squeeze(1)
    inputs, targets = (rows.index_select(0, labelled).to(dtype), weight.to(dtype), bias), targets[labelled]
    product = choose_product(len(labelled) * weight.numel()) if weight.is_cpu and dtype == torch.float32 else torch.mm
    with torch.autocast(rows.device.type, enabled=False):
        if product is torch.mm:
            loss, gradients = _sweep(*inputs, targets, options, wanted, scale)
        else:
            loss, gradients = TiledSweep(*inputs, wanted, product).run(targets, *options[:4])
    if (grad_rows := gradients[0]) is not None:
        gradients[0] = grad_rows.new_zeros(rows.shape).index_copy_(0, labelled, grad_rows)
    return [loss, *(gradient for gradient in gradients if gradient is not None)]


# The number of labels differs from batch to batch, and inside an operator the compiler does not see it.
_opaque_at_labels = torch.library.custom_op("hf_pretrain::linear_cross_entropy", _at_labels, mutates_args=())


@_opaque_at_labels.register_fake
def _empty_results(rows: Tensor, weight: Tensor, *others: Any) -> list[Tensor]:
    wanted, dtype = others[3], torch.promote_types(others[-1], torch.float32)
    shapes = itertools.compress((rows.shape, weight.shape, weight.shape[:1]), wanted)
    return [rows.new_empty(shape, dtype=dtype) for shape in [(), *shapes]]


def _sweep(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    options: _Options,
    wanted: Sequence[bool],
    scale: Tensor | None,
) -> tuple[Tensor, list[Tensor | None]]:
    chunk_size = options.chunk_size or rows_per_chunk(len(weight), weight.is_cpu)
    wide = torch.promote_types(options.dtype, torch.float32)
    shapes = rows.shape, weight.shape, weight.shape[:1]
    gradients = [
        rows.new_zeros(shape, dtype=wide) if want else None for shape, want in zip(shapes, wanted, strict=True)
    ]
    grad_rows, grad_weight, grad_bias = gradients
    losses = rows.new_empty(len(rows), dtype=wide)
    buffer = on_huge_pages(rows.new_empty(min(chunk_size, len(rows)), len(weight)))
    mixed = options.dtype != wide
    wide_buffer = torch.empty_like(buffer, dtype=wide) if mixed else buffer
    weight_buffer = torch.empty_like(weight) if mixed and grad_weight is not None else None

    for start in range(0, len(rows), chunk_size):
        span = slice(start, start + chunk_size)
        chunk = rows[span]
        narrow, logits = buffer[: len(chunk)], wide_buffer[: len(chunk)]
        if bias is None:
            torch.mm(chunk, weight.T, out=narrow)
        else:
            torch.addmm(bias.to(options.dtype), chunk, weight.T, out=narrow)
        if mixed:
            logits.copy_(narrow)
        losses[span] = _losses_leaving_gradient(logits, targets[span], options)
        if scale is not None:
            logits.mul_(scale)
        if mixed and any(wanted):
            narrow.copy_(logits)
        if grad_rows is not None:
            grad_rows[span] = narrow @ weight
        if grad_weight is not None and mixed:
            grad_weight += torch.mm(narrow.T, chunk, out=weight_buffer)
        elif grad_weight is not None:
            grad_weight.addmm_(logits.T, chunk)
        if grad_bias is not None:
            grad_bias += logits.sum(0)
    return losses.sum(), gradients


def _losses_leaving_gradient(logits: Tensor, targets: Tensor, options: _Options) -> Tensor:
    """Each row's loss. `logits` is overwritten with that loss's gradient."""
    smoothing, z_weight = options.label_smoothing, options.z_loss_weight
    row = torch.arange(len(logits), device=logits.device)
    aimed_at = logits[row, targets]
    if smoothing:
        aimed_at = aimed_at.lerp(logits.mean(1), smoothing)
    peak, peak_at = logits.max(1) if z_weight else (logits.amax(1), None)

    # One fused softmax is faster than its steps, and its largest value, which cannot underflow, gives the normaliser.
    gradient = torch.softmax(logits, 1, out=logits)
    losses = peak - aimed_at - gradient.amax(1).log()

    gradient[row, targets] -= 1 - smoothing
    if smoothing:
        gradient -= smoothing / logits.shape[1]
    if z_weight:
        gradient[row, peak_at] += 2 * z_weight * peak
        if options.report_z_loss:
            losses += z_weight * peak.square()
    return losses


def rows_per_chunk(vocab_size: int, on_cpu: bool) -> int:
    logits = _CPU_LOGITS_PER_CHUNK if on_cpu else _GPU_LOGITS_PER_CHUNK
    return max(logits // vocab_size // _ROW_MULTIPLE, 1) * _ROW_MULTIPLE
