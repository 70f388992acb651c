"""Causal attention within each of several concatenated documents. It costs the sum of their squared lengths.

A GPU takes all documents in one call of the variable-length kernel. A CPU takes one SDPA call for each length.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_pretrain.errors import notify_once
from hf_pretrain.models.decoder_masks import document_offsets
from hf_pretrain.ops.devices import host_copy, matmul_dtype, upload
from hf_pretrain.ops.varlen_attention import Offsets, varlen_attention, varlen_fallback_reason, without_cudnn_attention

# A mask for a float32: the sign, the exponent and the 8 significant bits that both bf16 and fp16 hold.
_LEADING_BITS = -(1 << 16)
# torch.compile calls this while it traces, so a notice does not break the graph.
_notify_while_tracing = torch.compiler.assume_constant_result(lambda message: notify_once(message))


class DocumentLayout:
    """The lengths of concatenated documents. Make one per batch, so that all layers share its offsets and biases.

    Args:
        row_length: The tokens in each row, if the documents come from rows and none spans two.
        whole_rows: Promises that in every batch each row is one document, and that the shape stays the same. A GPU
            then uses plain causal SDPA, which may choose cuDNN, its fastest kernel on recent cards.
    """

    def __init__(
        self,
        lengths: Iterable[int],
        device: torch.device | str = "cpu",
        row_length: int | None = None,
        whole_rows: bool = False,
    ) -> None:
        self.lengths = [length for length in lengths if length]
        self.longest = max(self.lengths)
        self.device, self.row_length = device, row_length
        self.whole_rows = whole_rows and set(self.lengths) == {row_length}
        # Compiled code reads only the tensors below. Their shapes are fixed or dynamic, so no batch recompiles.
        lengths = torch.tensor(self.lengths)
        self._padded_lengths = F.pad(lengths, (0, sum(self.lengths) - len(self.lengths)))
        self.kernel_offsets = Offsets(self.lengths, device)
        starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
        self.positions = upload(torch.arange(len(starts)) - starts, device)
        self._biases: dict[Any, tuple[Tensor | None, Tensor]] = {}

    @classmethod
    def from_position_ids(cls, position_ids: Tensor) -> Self:
        """Build a layout from (rows, length) positions. A document starts at each row, and wherever they jump."""
        lengths = document_offsets(host_copy(position_ids)).diff().tolist()
        return cls(lengths, position_ids.device, position_ids.shape[1])

    @property
    def offsets(self) -> Tensor:
        """(documents + 1,) int32: where each document starts, and where the last one ends."""
        return self.kernel_offsets.bounds

    def bias(self, slopes: Tensor | None, window: int | None, length: int, like: Tensor) -> Tensor:
        """Return the (1, heads or 1, length, length) bias, as a view of one that is cached for the longest document."""
        key = id(slopes), window, like.dtype
        if key not in self._biases:
            bias = _bias_for_reversed_queries(slopes, window, -(-self.longest // 16) * 16, like)
            # A GPU copies a bias whose rows are not aligned, and would keep a copy for each layer's backward pass.
            self._biases[key] = slopes, bias.contiguous() if bias.is_cuda else bias  # Holding slopes keeps its id.
        return self._biases[key][1][..., -length:, :length]

    @cached_property
    def _batches(self) -> tuple[list[tuple[int, int]], tuple[Tensor, Tensor] | None]:
        """Group equally long documents into batches, for SDPA.

        Returns:
            Each batch's (documents, length), and the token order with its inverse, or None if no token moves.
        """
        adjacent = [(len(list(run)), length) for length, run in itertools.groupby(self.lengths)]
        by_length = [(count, length) for length, count in sorted(Counter(self.lengths).items())]
        if len(adjacent) <= 2 * len(by_length):  # Sorting would save too few calls to repay moving the tokens.
            return adjacent, None
        lengths = torch.tensor(self.lengths)
        order = upload(lengths.repeat_interleave(lengths).argsort(stable=True), self.device)
        return by_length, (order, order.argsort())


def document_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: DocumentLayout,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    alibi_slopes: Tensor | None = None,
    window: int | None = None,
) -> Tensor:
    """Attend from each token to itself and to the earlier tokens of its document.

    Args:
        query: (tokens, heads, head size).
        key, value: The same, or with fewer heads, each of which serves consecutive heads of the query.
        scale: The factor on the scores. By default one over the root of the head size.
        alibi_slopes: (heads,), constants. A score loses its head's slope times the distance between the two tokens.
        window: A token sees at most this many tokens, itself included.

    Returns:
        (tokens, heads, the value's head size).
    """
    tokens = len(layout._padded_lengths)
    if not len(query) == len(key) == len(value) == tokens:
        raise ValueError(f"The layout has {tokens} tokens, the query {len(query)} and the key {len(key)}.")
    query, key, value = (tensor.to(matmul_dtype(value)) for tensor in (query, key, value))
    if query.is_cuda:
        return _gpu_attention(query, key, value, layout, scale, dropout, alibi_slopes, window)
    if torch.compiler.is_compiling() and query.is_cpu and not dropout:
        return _opaque_attention(query, key, value, layout._padded_lengths, alibi_slopes, scale, window)
    return _attention_by_length(query, key, value, layout, scale, dropout, alibi_slopes, window)


def plain_document_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: DocumentLayout,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    alibi_slopes: Tensor | None = None,
    window: int | None = None,
) -> Tensor:
    """The reference, which scores every pair of tokens."""
    key, value = repeat_kv_heads(query, key, value)
    document = torch.repeat_interleave(layout.offsets.diff())
    position = torch.arange(len(query), device=query.device)
    distance = position[:, None] - position
    scores = torch.einsum("qhd,khd->hqk", query, key) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * distance
    hidden = (distance < 0) | (distance >= (window or len(query))) | (document[:, None] != document)
    return torch.einsum("hqk,khd->qhd", F.dropout(scores.masked_fill(hidden, -math.inf).softmax(-1), dropout), value)


def varlen_obstacle(query: Tensor, value: Tensor, dropout: float, alibi_slopes: Tensor | None) -> str | None:
    """Return why torch's public `varlen_attn` cannot take this call, or None if it can.

    Release 0.1.0's answers, for programs that import it. The package itself asks `varlen_fallback_reason`.
    """
    size = query.shape[-1]
    if query.dtype not in (torch.float16, torch.bfloat16):
        return "needs bf16 or fp16"
    if dropout:
        return "has no dropout"
    if alibi_slopes is not None:
        return "has no ALiBi"
    if size % 8 or size > 256 or size != value.shape[-1]:
        return "needs one head size, a multiple of 8 up to 256"
    return varlen_fallback_reason(query[..., :8])  # With a small head, only the device can be the reason.


def repeat_kv_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Repeat grouped key and value heads, so that there is one for each query head."""
    group = query.shape[1] // key.shape[1]
    return (key, value) if group == 1 else (key.repeat_interleave(group, 1), value.repeat_interleave(group, 1))


def _gpu_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: DocumentLayout, scale: float | None, dropout: float,
    slopes: Tensor | None, window: int | None,
) -> Tensor:  # fmt: skip
    """Attend with the variable-length kernel if it applies, or else with SDPA on rows, or else by document length."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    positions = layout.positions.to(query.device)
    if slopes is not None:
        query, key = with_alibi_columns(query, key, positions, slopes / scale)
    reason = varlen_fallback_reason(query, value, dropout)
    is_plainly_causal = layout.whole_rows and slopes is None and window is None
    if reason is None and not is_plainly_causal:
        offsets = layout.kernel_offsets
        return varlen_attention(
            query, key, value, offsets, offsets, causal=True, scale=scale, dropout=dropout, window=window
        )

    if reason is not None:  # Only FlashAttention and cuDNN take grouped heads without storing every score.
        key, value = repeat_kv_heads(query, key, value)
    if layout.row_length is None:
        _notify_while_tracing(
            f"Attention takes one call for each document length: the variable-length kernel {reason}."
        )
        return _attention_by_length(query, key, value, layout, scale, dropout, None, window)
    mask = None
    if not is_plainly_causal:
        _notify_while_tracing(f"Attention masks whole rows, which is slower: the variable-length kernel {reason}.")
        mask = _row_mask(positions.view(-1, layout.row_length), window)
    q, k, v = (tensor.unflatten(0, (-1, layout.row_length)).transpose(1, 2) for tensor in (query, key, value))
    grouped = q.shape[1] != k.shape[1]
    output = F.scaled_dot_product_attention(q, k, v, mask, dropout, mask is None, scale=scale, enable_gqa=grouped)
    return output.transpose(1, 2).flatten(0, 1)


def with_alibi_columns(query: Tensor, key: Tensor, positions: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    """Append eight columns that add slope x the key's position to each dot product, for a kernel that takes no bias.

    That differs from ALiBi's bias by a constant for each query, which the softmax ignores. (FlashAttention's own
    `alibi_slopes` would be simpler, but PyTorch's backward pass leaves them out.) Sixteen bits hold neither factor,
    so the position is split into three digits in base 256, and the slope into its leading bits and the rest. The
    kernel multiplies these exactly, and sums them in fp32.

    Args:
        query: (tokens, heads, head size).
        key: (tokens, key heads, head size).
        positions: (tokens,), each token's place in its document.
        slopes: (heads,), divided by the scale that the kernel will apply.
    """
    # A cast to bf16 and back would not do: the compiler removes such pairs.
    leading = (slopes.float().view(torch.int32) & _LEADING_BITS).view(torch.float32)
    parts = torch.stack([leading, slopes - leading], dim=1)
    # The factors share each digit's place value evenly, which keeps both within fp16's range.
    query_columns = torch.cat([parts, parts * 16, parts * 256], dim=1)
    digits = torch.stack([positions % 256, positions // 256 % 256 * 16, positions // 65536 * 256], dim=1)
    key_columns = digits.repeat_interleave(2, dim=1)[:, None]
    return _append_columns(query, query_columns), _append_columns(key, key_columns)


def _append_columns(states: Tensor, columns: Tensor) -> Tensor:
    """Broadcast six `columns` over (tokens, heads), and append them and two of zeros to each head."""
    columns = F.pad(columns.to(states.dtype), (0, 2))  # Kernels take head sizes in multiples of 8.
    return torch.cat([states, columns.expand(*states.shape[:2], -1)], dim=2)


def _bias_for_reversed_queries(slopes: Tensor | None, window: int | None, length: int, like: Tensor) -> Tensor:
    """Return the causal, window and ALiBi bias, (1, heads or 1, length, length), for queries in reverse order.

    In that order it depends only on row + column, so it is a view of one vector for each head.
    """
    distance = torch.arange(length - 1, -length, -1, device=like.device)
    line = like.new_zeros(1, len(distance)) if slopes is None else -slopes[:, None] * distance
    hidden = (distance < 0) | (distance >= (window or length))
    return line.masked_fill(hidden, -math.inf).to(like.dtype).unfold(1, length, 1)[None]


def _row_mask(positions: Tensor, window: int | None) -> Tensor:
    """Return the boolean mask (rows, 1, length, length) that limits each token to its document and its window."""
    reach = positions if window is None else positions.clamp(max=window - 1)
    column = torch.arange(positions.shape[1], device=positions.device)
    return ((column <= column[:, None]) & (column >= (column - reach)[..., None]))[:, None]


def _batched_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: DocumentLayout, scale: float | None, dropout: float,
    slopes: Tensor | None, window: int | None,
) -> Tensor:  # fmt: skip
    """Attend with one SDPA call for each batch of equally long documents."""
    shapes, orders = layout._batches
    if orders is not None:
        query, key, value = (tensor.index_select(0, orders[0]) for tensor in (query, key, value))
    # `split` has one backward step for all its pieces. Each slice would fill a whole tensor with zeros.
    pieces = (tensor.split([count * length for count, length in shapes]) for tensor in (query, key, value))
    outputs = []
    with without_cudnn_attention() if query.is_cuda else nullcontext():
        for (count, length), *batch in zip(shapes, *pieces, strict=True):
            q, k, v = (tensor.unflatten(0, (count, length)).transpose(1, 2) for tensor in batch)
            options: dict[str, Any] = {"dropout_p": dropout, "scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
            if slopes is None and length <= (window or length):
                output = F.scaled_dot_product_attention(q, k, v, is_causal=True, **options)
            else:
                bias = layout.bias(slopes, window, length, q)
                output = F.scaled_dot_product_attention(q.flip(2), k, v, bias, **options).flip(2)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
    output = torch.cat(outputs)
    return output if orders is None else output.index_select(0, orders[1])


_attention_by_length = torch.compiler.disable(_batched_attention)


@torch.library.custom_op("hf_pretrain::document_attention", mutates_args=())
def _opaque_attention(
    query: Tensor, key: Tensor, value: Tensor, lengths: Tensor, slopes: Tensor | None, scale: float | None,
    window: int | None,
) -> Tensor:  # fmt: skip
    """`_batched_attention` as a custom operator, so that one compiled graph serves any document lengths."""
    layout = DocumentLayout(lengths.tolist())
    return _batched_attention(query, key, value, layout, scale, 0.0, slopes, window).contiguous()


@torch.library.custom_op("hf_pretrain::document_attention_backward", mutates_args=())
def _opaque_gradients(
    grad: Tensor, inputs: list[Tensor], lengths: Tensor, slopes: Tensor | None, scale: float | None, window: int | None
) -> list[Tensor]:
    """Return the gradients of query, key and value. Attends again, since an operator cannot save an autograd graph."""
    layout = DocumentLayout(lengths.tolist())
    attend = partial(_batched_attention, layout=layout, scale=scale, dropout=0.0, slopes=slopes, window=window)
    backward = torch.func.vjp(attend, *inputs)[1]
    return [gradient.contiguous() for gradient in backward(grad)]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.scale, ctx.window = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, lengths, slopes = ctx.saved_tensors
    return *_opaque_gradients(grad, inputs, lengths, slopes, ctx.scale, ctx.window), None, None, None, None


_opaque_attention.register_autograd(_backward, setup_context=_save_inputs)
_opaque_attention.register_fake(lambda query, key, value, *_: query.new_empty(*query.shape[:2], value.shape[2]))
_opaque_gradients.register_fake(lambda grad, inputs, *_: [tensor.new_empty(tensor.shape) for tensor in inputs])
