"""Causal attention inside each of the documents that lie end to end, at a cost of the sum of their squared lengths."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_pretrain.errors import notify_once
from hf_pretrain.models.decoder_masks import document_offsets
from hf_pretrain.ops.precision import product_dtype


class DocumentLayout:
    """The lengths of consecutive documents. Make one for a batch, so that all layers share what follows from it."""

    def __init__(self, lengths: Iterable[int], device: torch.device | str = "cpu") -> None:
        self.lengths = [length for length in lengths if length]
        self.longest = max(self.lengths)
        self.device = device
        # One shape for all batches of a size, so that a compiled model needs no new graph for other documents.
        self._padded_lengths = F.pad(torch.tensor(self.lengths), (0, sum(self.lengths) - len(self.lengths)))
        self._alibi: tuple[Tensor, Tensor] | None = None

    @classmethod
    def from_position_ids(cls, position_ids: Tensor) -> Self:
        """A document starts with each row, and wherever a position is not one more than the last."""
        return cls(document_offsets(position_ids).diff().tolist(), position_ids.device)

    @cached_property
    def offsets(self) -> Tensor:
        """Where each document starts, and where the last one ends."""
        return torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32, device=self.device)

    def _alibi_bias(self, slopes: Tensor, length: int, dtype: torch.dtype) -> Tensor:
        """A view of one bias for the longest document, which every layer with these slopes shares."""
        if self._alibi is None or self._alibi[0] is not slopes or self._alibi[1].dtype != dtype:
            bias = _alibi_for_reversed_queries(slopes, -(-self.longest // 16) * 16, dtype)
            # A GPU copies a bias whose rows are not aligned, and would keep a copy for each layer's backward pass.
            self._alibi = slopes, bias.contiguous() if bias.is_cuda else bias
        return self._alibi[1][..., -length:, :length]

    @cached_property
    def _batches(self) -> tuple[list[tuple[int, int]], tuple[Tensor, Tensor] | None]:
        """The (count, length) of each batch of equally long documents, and the token order to them and back."""
        neighbours = [(len(list(run)), length) for length, run in itertools.groupby(self.lengths)]
        by_length = [(count, length) for length, count in sorted(Counter(self.lengths).items())]
        if len(neighbours) <= 2 * len(by_length):  # Too few calls saved to pay for moving the tokens.
            return neighbours, None
        lengths = torch.tensor(self.lengths)
        order = lengths.repeat_interleave(lengths).argsort(stable=True).to(self.device)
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
) -> Tensor:
    """Each token attends to itself and to the earlier tokens of its document.

    Args:
        query: (tokens, heads, head size).
        key, value: The same, or with fewer heads, each of which serves consecutive heads of the query.
        scale: The factor on the scores. By default one over the root of the head size.
        alibi_slopes: (heads,), constants. A score loses its head's slope times the distance between the two tokens.

    Returns:
        (tokens, heads, the value's head size).
    """
    if not len(query) == len(key) == len(value) == (tokens := len(layout._padded_lengths)):
        raise ValueError(f"The layout has {tokens} tokens, the query {len(query)} and the key {len(key)}.")
    query, key, value = (tensor.to(product_dtype(value)) for tensor in (query, key, value))
    if torch.compiler.is_compiling() and query.is_cpu and not dropout:
        return _opaque_attention(query, key, value, layout._padded_lengths, alibi_slopes, scale)
    return _attention(query, key, value, layout, scale, dropout, alibi_slopes)


@torch.compiler.disable
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: DocumentLayout,
    scale: float | None,
    dropout: float,
    alibi_slopes: Tensor | None,
) -> Tensor:
    if query.is_cuda:
        if (obstacle := varlen_obstacle(query, value, dropout, alibi_slopes)) is None:
            return _varlen_attention(query, key, value, layout, scale)
        notify_once(f"Attention takes one call for each document length: the variable-length kernel {obstacle}.")
        # Given grouped heads, a GPU would fall back to the kernel that stores every score.
        key, value = _one_for_each_head(query, key, value)
    return _batched_attention(query, key, value, layout, scale, dropout, alibi_slopes)


def plain_document_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: DocumentLayout,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    alibi_slopes: Tensor | None = None,
) -> Tensor:
    """The reference, with a score for every pair of tokens."""
    key, value = _one_for_each_head(query, key, value)
    document = torch.repeat_interleave(layout.offsets.diff())
    position = torch.arange(len(query), device=query.device)
    distance = position[:, None] - position
    scores = torch.einsum("qhd,khd->hqk", query, key) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * distance
    scores = scores.masked_fill((distance < 0) | (document[:, None] != document), -math.inf)
    return torch.einsum("hqk,khd->qhd", F.dropout(scores.softmax(-1), dropout), value)


def _one_for_each_head(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    group = query.shape[1] // key.shape[1]
    return (key, value) if group == 1 else (key.repeat_interleave(group, 1), value.repeat_interleave(group, 1))


def _batched_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: DocumentLayout,
    scale: float | None,
    dropout: float,
    alibi_slopes: Tensor | None,
) -> Tensor:
    shapes, orders = layout._batches
    if orders is not None:
        query, key, value = (tensor.index_select(0, orders[0]) for tensor in (query, key, value))
    # `split` has one backward step for all its pieces. Each slice would fill a whole tensor with zeros.
    pieces = (tensor.split([count * length for count, length in shapes]) for tensor in (query, key, value))
    outputs = []
    for shape, *batch in zip(shapes, *pieces, strict=True):
        q, k, v = (tensor.unflatten(0, shape).transpose(1, 2) for tensor in batch)
        grouped = q.shape[1] != k.shape[1]
        if alibi_slopes is None:
            output = F.scaled_dot_product_attention(q, k, v, None, dropout, True, scale=scale, enable_gqa=grouped)
        else:
            bias = layout._alibi_bias(alibi_slopes, shape[1], q.dtype)
            output = F.scaled_dot_product_attention(q.flip(2), k, v, bias, dropout, scale=scale, enable_gqa=grouped)
            output = output.flip(2)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    output = torch.cat(outputs)
    return output if orders is None else output.index_select(0, orders[1])


@torch.library.custom_op("hf_pretrain::document_attention", mutates_args=())
def _opaque_attention(
    query: Tensor, key: Tensor, value: Tensor, lengths: Tensor, slopes: Tensor | None, scale: float | None
) -> Tensor:
    """One node of a compiled graph, whatever the documents are."""
    return _batched_attention(query, key, value, DocumentLayout(lengths.tolist()), scale, 0.0, slopes).contiguous()


@torch.library.custom_op("hf_pretrain::document_attention_backward", mutates_args=())
def _opaque_gradients(
    grad: Tensor, inputs: list[Tensor], lengths: Tensor, slopes: Tensor | None, scale: float | None
) -> list[Tensor]:
    """Attends again, since an operator can hand on only tensors, and no autograd graph."""
    layout = DocumentLayout(lengths.tolist())
    backward = torch.func.vjp(lambda q, k, v: _batched_attention(q, k, v, layout, scale, 0.0, slopes), *inputs)[1]
    return [gradient.contiguous() for gradient in backward(grad)]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, lengths, slopes = ctx.saved_tensors
    return *_opaque_gradients(grad, inputs, lengths, slopes, ctx.scale), None, None, None


_opaque_attention.register_autograd(_backward, setup_context=_save_inputs)
_opaque_attention.register_fake(lambda query, key, value, *_: query.new_empty(*query.shape[:2], value.shape[2]))
_opaque_gradients.register_fake(lambda grad, inputs, *_: [tensor.new_empty(tensor.shape) for tensor in inputs])


def _alibi_for_reversed_queries(slopes: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    """With the queries reversed, the causal bias depends on row + column alone, and is a view of one line a head."""
    distance = torch.arange(length - 1, -length, -1, device=slopes.device)
    line = (-slopes[:, None] * distance).masked_fill(distance < 0, -math.inf).to(dtype)
    return line.unfold(1, length, 1)[None]


def varlen_obstacle(query: Tensor, value: Tensor, dropout: float, alibi_slopes: Tensor | None) -> str | None:
    size = query.shape[-1]
    if query.dtype not in (torch.float16, torch.bfloat16):
        return "needs bf16 or fp16"
    if dropout:
        return "has no dropout"
    if alibi_slopes is not None:
        return "has no ALiBi"
    if size % 8 or size > 256 or size != value.shape[-1]:
        return "needs one head size, a multiple of 8 up to 256"
    if not torch.backends.cuda.is_flash_attention_available() or torch.cuda.get_device_capability(query.device)[0] < 8:
        return "needs FlashAttention, and an Ampere GPU or later"
    return None


def _varlen_attention(query: Tensor, key: Tensor, value: Tensor, layout: DocumentLayout, scale: float | None) -> Tensor:
    from torch.nn.attention import varlen

    offsets, longest = layout.offsets.to(query.device), layout.longest
    options: dict[str, Any] = {"scale": scale, "window_size": (-1, 0)}
    if torch.__version__ >= "2.13":
        options["enable_gqa"] = query.shape[1] != key.shape[1]
    else:
        key, value = _one_for_each_head(query, key, value)
    output = varlen.varlen_attn(query, key, value, offsets, offsets, longest, longest, **options)
    assert isinstance(output, Tensor)
    return output
