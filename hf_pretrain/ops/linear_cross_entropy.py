"""An output layer and its cross-entropy in one pass, a chunk of rows at a time, so that full logits never exist.

A chunk's logits turn into their own gradient in place, which goes straight into the gradients of the inputs. That takes
the three matmuls of the plain computation, all in the forward pass. The backward pass only scales their results.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_pretrain.models.token_layout import IGNORE_INDEX
from hf_pretrain.ops.chunked_cross_entropy import LossOptions, chunked_cross_entropy
from hf_pretrain.ops.cpu_matmul import choose_matmul
from hf_pretrain.ops.cpu_runtime import on_huge_pages
from hf_pretrain.ops.devices import host_copy, is_on_host, matmul_dtype, true_positions, upload
from hf_pretrain.ops.tiled_cross_entropy import TiledCrossEntropy

_CPU_LOGITS_PER_CHUNK = 2**25
_GPU_LOGITS_PER_CHUNK = 2**27
_ROW_MULTIPLE = 128
_MIN_IGNORED_FRACTION = 1 / 16  # With fewer ignored rows, skipping them costs a GPU more than it saves.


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
    added_logits: tuple[Tensor, Tensor] | None = None,
    logit_scale: float = 1.0,
    logit_cap: float | None = None,
) -> Tensor:
    """Return the cross-entropy of `F.linear(hidden, weight, bias)`, summed over the labels, in at least fp32.

    Args:
        hidden: (..., width).
        weight: (vocabulary, width).
        targets: (...), what each position predicts. Positions with -100 add nothing.
        z_loss_weight: Adds this times the square of the largest logit, at each labelled position.
        report_z_loss: If false, that term adds its gradient but not its value.
        chunk_size: Positions in a chunk. By default it follows from the weight's shape and the device.
        added_logits: Token ids and values, both (..., entries). Each value is added to its token's logit.
        logit_scale: Multiplies the logits, after that addition.
        logit_cap: Then replaces each logit x by `logit_cap * tanh(x / logit_cap)`.
    """
    if hidden.shape[:-1] != targets.shape:
        raise ValueError(f"targets must have shape {tuple(hidden.shape[:-1])}, not {tuple(targets.shape)}.")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have shape {tuple(weight.shape[:1])}, not {tuple(bias.shape)}.")
    if logit_cap is not None and not 0 < logit_cap < math.inf:
        raise ValueError(f"logit_cap must be positive and finite, or None for no cap, not {logit_cap}.")
    added = added_ids = None
    if added_logits is not None:
        ids, values = added_logits
        if ids.shape != values.shape or ids.shape[:-1] != targets.shape:
            raise ValueError(
                f"added_logits must be two tensors of shape {tuple(targets.shape)} + (entries,), "
                f"not {tuple(ids.shape)} and {tuple(values.shape)}."
            )
        added_ids, added = (tensor.reshape(targets.numel(), ids.shape[-1]) for tensor in added_logits)

    inputs = hidden.reshape(-1, hidden.shape[-1]), weight, bias, added, added_ids, targets
    options = LossOptions(label_smoothing, z_loss_weight, report_z_loss, logit_scale, logit_cap)
    if not torch.is_grad_enabled():
        return _loss_and_gradients(inputs, options, chunk_size, matmul_dtype(weight))[0]
    return _LinearCrossEntropy.apply(options, chunk_size, matmul_dtype(weight), *inputs)


def plain_linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    added_logits: tuple[Tensor, Tensor] | None = None,
    logit_scale: float = 1.0,
    logit_cap: float | None = None,
    **options: Any,
) -> Tensor:
    """The reference, which computes the full logits."""
    logits = adjusted_logits(F.linear(hidden, weight, bias), added_logits, logit_scale, logit_cap)
    return summed_cross_entropy(logits, targets, **options)


def adjusted_logits(logits: Tensor, added: tuple[Tensor, Tensor] | None, scale: float, cap: float | None) -> Tensor:
    """Apply `linear_cross_entropy`'s sparse addition, scale and cap to full logits, in at least fp32."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if added is not None:
        ids, values = added
        logits = logits.scatter_add(-1, ids, values.to(logits.dtype))
    if scale != 1:
        logits = logits * scale
    return logits if cap is None else cap * torch.tanh(logits / cap)


def summed_cross_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    label_smoothing: float = 0.0,
    z_loss_weight: float = 0.0,
    report_z_loss: bool = True,
) -> Tensor:
    """Return the cross-entropy of `logits` (..., vocabulary) for `targets` (...), summed, in at least fp32."""
    logits = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    targets = targets.flatten().to(logits.device)
    loss = F.cross_entropy(logits, targets, ignore_index=IGNORE_INDEX, reduction="sum", label_smoothing=label_smoothing)
    if z_loss_weight:
        z_loss = z_loss_weight * logits.max(-1).values.masked_fill(targets == IGNORE_INDEX, 0).square().sum()
        loss = loss + (z_loss if report_z_loss else z_loss - z_loss.detach())
    return loss


def rows_per_chunk(vocab_size: int, on_cpu: bool, width: int = 0) -> int:
    """Return the default chunk size.

    Every chunk reads the weight and rewrites its gradient, so it needs enough rows to repay that. On a GPU it has at
    least `width` rows, which makes its logits as large as the weight.
    """
    rows = _CPU_LOGITS_PER_CHUNK // vocab_size if on_cpu else max(_GPU_LOGITS_PER_CHUNK // vocab_size, width)
    return max(rows // _ROW_MULTIPLE, 1) * _ROW_MULTIPLE


class _LinearCrossEntropy(torch.autograd.Function):
    """Computes the gradients in the forward pass, and scales them in the backward pass.

    In fp16, small probabilities underflow without the loss scale, which only the backward pass knows. A GPU's matmuls
    write fp32, so a fixed gain can replace that scale. Other devices compute fp16 gradients in the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, options: LossOptions, chunk_size: int | None, dtype: torch.dtype, *inputs: Any) -> Tensor:
        ctx.options, ctx.chunk_size, ctx.dtype, ctx.wanted = options, chunk_size, dtype, ctx.needs_input_grad[3:7]
        ctx.recompute = dtype == torch.float16 and not inputs[0].is_cuda
        if ctx.recompute:
            ctx.save_for_backward(*inputs)
            return _loss_and_gradients(inputs, options, chunk_size, dtype)[0]
        ctx.gain = _fp16_gain(options) if dtype == torch.float16 else 1.0
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in inputs[:4]]
        loss, gradients = _loss_and_gradients(inputs, options, chunk_size, dtype, ctx.wanted, ctx.gain)
        ctx.save_for_backward(*gradients)
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.recompute:
            _, gradients = _loss_and_gradients(
                ctx.saved_tensors, ctx.options, ctx.chunk_size, ctx.dtype, ctx.wanted, loss_scale=scale
            )
        else:
            scale = scale if ctx.gain == 1 else scale / ctx.gain
            gradients = [
                None if gradient is None else _scaled(gradient, scale, dtype)
                for gradient, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
            ]
        return None, None, None, *gradients, None, None


def _fp16_gain(options: LossOptions) -> float:
    """Return the largest power of two by which the logits' gradient can be multiplied without overflow in fp16."""
    largest, scale = torch.finfo(torch.float16).max, max(abs(options.logit_scale), 1.0)
    steepest = scale * (1 + 2 * abs(options.z_loss_weight) * scale * largest)
    return 2.0 ** math.floor(math.log2(largest / steepest))


def _scaled(gradient: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `gradient * scale`, written straight into `dtype` outside compiled code."""
    if torch.compiler.is_compiling():
        return gradient * scale
    return torch.mul(gradient, scale, out=on_huge_pages(torch.empty_like(gradient, dtype=dtype)))


def _loss_and_gradients(
    inputs: Sequence[Any], options: LossOptions, chunk_size: int | None, dtype: torch.dtype,
    wanted: Sequence[bool] = (False, False, False, False), gain: float = 1.0, loss_scale: Tensor | None = None,
) -> tuple[Tensor, list[Tensor | None]]:  # fmt: skip
    """Return the loss, and the `wanted` gradients of the first four inputs, times `gain` and `loss_scale`."""
    run: Any = _opaque_loss_and_gradients if torch.compiler.is_compiling() else _flat_loss_and_gradients
    loss, *gradients = run(*inputs, loss_scale, gain, list(wanted), chunk_size, dtype, *options)
    in_order = iter(gradients)
    return loss, [next(in_order) if want else None for want in wanted]


def _flat_loss_and_gradients(
    rows: Tensor, weight: Tensor, bias: Tensor | None, added: Tensor | None, added_ids: Tensor | None, targets: Tensor,
    loss_scale: Tensor | None, gain: float, wanted: Sequence[bool], chunk_size: int | None, dtype: torch.dtype,
    label_smoothing: float, z_loss_weight: float, report_z_loss: bool, logit_scale: float, logit_cap: float | None,
) -> list[Tensor]:  # fmt: skip
    """Compute `_loss_and_gradients` on the labelled rows, with the flat arguments and results of a custom operator."""
    options = LossOptions(label_smoothing, z_loss_weight, report_z_loss, logit_scale, logit_cap)
    if loss_scale is not None:
        gain *= loss_scale.item()
    count, kept = len(rows), _rows_to_keep(targets, rows.device)
    targets = upload(targets, rows.device).flatten().contiguous()
    if kept is not None:
        rows, targets = rows.index_select(0, kept), targets.index_select(0, kept)
        if added is not None and added_ids is not None:
            added, added_ids = added.index_select(0, kept), added_ids.index_select(0, kept)

    rows, weight = rows.to(dtype), weight.to(dtype)
    matmul = choose_matmul(len(rows) * weight.numel()) if weight.is_cpu and dtype == torch.float32 else torch.mm
    with torch.autocast(rows.device.type, enabled=False):
        if matmul is not torch.mm and added is None and logit_scale == 1 and logit_cap is None:
            tiled = TiledCrossEntropy(rows, weight, bias, wanted[:3], matmul)
            loss, gradients = tiled.run(targets, label_smoothing, z_loss_weight, report_z_loss, chunk_size)
        else:
            chunk_size = chunk_size or rows_per_chunk(len(weight), weight.is_cpu, weight.shape[1])
            inputs = rows, weight, bias, added, added_ids, targets
            loss, gradients = chunked_cross_entropy(*inputs, options, wanted, gain, chunk_size, matmul)

    results = [loss]
    for gradient, per_row in zip(gradients, (True, False, False, True), strict=False):
        if gradient is not None and per_row and kept is not None:
            results.append(gradient.new_zeros(count, gradient.shape[1]).index_copy_(0, kept, gradient))
        elif gradient is not None:
            results.append(gradient)
    return results


def _rows_to_keep(targets: Tensor, device: torch.device) -> Tensor | None:
    """Return the indices of the labelled rows, or None to run all rows. This never waits for a GPU."""
    on_cpu = device.type == "cpu"
    if not (on_cpu or is_on_host(targets)):
        return None
    labelled = host_copy(targets) != IGNORE_INDEX
    tolerated = 0 if on_cpu else _MIN_IGNORED_FRACTION * targets.numel()
    return true_positions(labelled, device) if targets.numel() - int(labelled.sum()) > tolerated else None


# A custom operator hides the number of labels, which differs from batch to batch, from the compiler.
_opaque_loss_and_gradients = torch.library.custom_op(
    "hf_pretrain::linear_cross_entropy", _flat_loss_and_gradients, mutates_args=()
)


@_opaque_loss_and_gradients.register_fake
def _empty_results(
    rows: Tensor, weight: Tensor, bias: Any, added: Any, added_ids: Any, targets: Tensor,
    loss_scale: Any, gain: float, wanted: Sequence[bool], chunk_size: int | None, dtype: torch.dtype, *options: Any,
) -> list[Tensor]:  # fmt: skip
    shapes = [tensor.shape for tensor in itertools.compress((rows, weight, bias, added), wanted)]
    return [rows.new_empty(shape, dtype=torch.promote_types(dtype, torch.float32)) for shape in [(), *shapes]]
