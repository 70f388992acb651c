"""Reads and rearranges a decoder's batch on the host: its targets, its padding, and its packed documents.

Padding is made harmless by moving it to the right, where no causal model sees it. For a model that cannot keep packed
documents apart, rows are unpacked into buckets in which each document has its own row.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from hf_pretrain.data.rows import IGNORED_LABEL
from hf_pretrain.errors import notify_once
from hf_pretrain.fastpaths.patching import swapped
from hf_pretrain.models.token_layout import TokenLayout
from hf_pretrain.ops import DocumentLayout
from hf_pretrain.ops.devices import host_copy, true_positions, upload

# How flash attention is told of concatenated sequences: the offsets of queries and keys, then their longest lengths.
FLASH_KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
# The ways in which a collator marks packed documents.
PACKING_COLUMNS = {"position_ids", "seq_idx", *FLASH_KEYWORDS}


def targets_of(batch: Mapping[str, Any]) -> Tensor:
    """Return (rows, length) on the host: the label of the next real token in the same document, or else -100."""
    real = real_tokens(batch)
    if "shift_labels" in batch:
        targets = host_copy(batch["shift_labels"])
        return targets if real is None else targets.masked_fill(~real, IGNORED_LABEL)
    labels, positions = host_copy(batch["labels"]), batch.get("position_ids")
    if real is not None and (labels[~real] != IGNORED_LABEL).any():
        notify_once("The batch has labels on its padding, where attention_mask is 0. They are ignored.")
    positions = host_copy(positions) if positions is not None and positions.ndim == 2 else None
    return TokenLayout.of(labels, real, positions).next_labels(labels).contiguous()


def count_labels(batch: Mapping[str, Any]) -> int:
    """Return the number of positions that predict a token."""
    return int((targets_of(batch) != IGNORED_LABEL).sum())


def real_tokens(batch: Mapping[str, Any]) -> Tensor | None:
    """Return the (rows, length) mask on the host, false at padding, or None without a 2-D `attention_mask`."""
    mask = batch.get("attention_mask")
    return None if mask is None or has_pairwise_mask(batch) else host_copy(mask) != 0


def has_pairwise_mask(batch: Mapping[str, Any]) -> bool:
    """Whether the `attention_mask` has a value for every pair of tokens, instead of one for each token."""
    mask = batch.get("attention_mask")
    return mask is not None and mask.ndim != 2


def has_only_token_columns(batch: Mapping[str, Any]) -> bool:
    """Whether every tensor has one value for each token, so that the tokens can be rearranged."""
    return all(column.shape == batch["input_ids"].shape for column in batch.values() if isinstance(column, Tensor))


def mask_only_pads(batch: Mapping[str, Any]) -> bool:
    """Whether the mask hides only padding on the right, so that causal attention gives the same result without it."""
    real = real_tokens(batch)
    if real is None:
        return not has_pairwise_mask(batch)
    return not (~real[:, :-1] & real[:, 1:]).any()


def before_padding(batch: Mapping[str, Any]) -> Tensor:
    """Infer a (rows, length) mask from the labels: true up to each row's last label.

    A batch without labels gets one true token, since a mean over no tokens is NaN.
    """
    predicting = (targets_of(batch) != IGNORED_LABEL).flip(1).cummax(1).values.flip(1)
    real = predicting | F.pad(predicting[:, :-1], (1, 0))
    real[0, 0] |= ~torch.any(real)
    return real


@contextmanager
def mask_for_loss_only(model: PreTrainedModel, packed: bool) -> Iterator[None]:
    """Keep a right-padding mask from the model's layers for a `with` block. Its loss still gets it, for a router.

    Causal layers do not need the mask, and some would treat it as padding on the left. They get a mask of ones, or none
    for `packed` rows, since transformers does not look for documents when it is given any mask.
    """
    replacement = _without_mask if packed else _with_mask_of_ones
    with ExitStack() as stack:
        for child in model.children():
            if isinstance(child, PreTrainedModel):
                stack.enter_context(swapped(child, "forward", MethodType(replacement, child.forward)))
        yield


def _without_mask(forward: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("attention_mask", None)
    return forward(*args, **kwargs)


def _with_mask_of_ones(forward: Any, *args: Any, **kwargs: Any) -> Any:
    mask = kwargs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        kwargs["attention_mask"] = torch.ones_like(mask)
    return forward(*args, **kwargs)


def with_filled_padding(batch: Mapping[str, Any], padding_id: int, filler_id: int) -> Tensor:
    """Return the batch's `input_ids`, with `filler_id` in place of the padding.

    The padding token's embedding is zero. A norm's derivative is infinite there, and makes NaN of a zero gradient.
    """
    ids, real = host_copy(batch["input_ids"]), real_tokens(batch)
    is_padding = ids == padding_id
    if is_padding.any():
        is_padding &= ~(before_padding(batch) if real is None else real)
    if not is_padding.any():
        return batch["input_ids"]
    return upload(ids.masked_fill(is_padding, filler_id), batch["input_ids"].device)


@dataclass
class RightPadding:
    """A reordering of each row that moves its padding to the right. Both fields are (rows, length), on the host."""

    order: Tensor
    """Each token's column in the original batch."""
    real: Tensor
    """False at padding, in the original batch."""

    @classmethod
    def of(cls, batch: Mapping[str, Any]) -> Self | None:
        """Return the reordering for `batch`, or None if its padding is already on the right or cannot be moved."""
        real = real_tokens(batch)
        if real is None or mask_only_pads(batch) or not has_only_token_columns(batch):
            return None
        order = (~real).argsort(dim=1, stable=True)
        if "position_ids" in batch:
            positions = host_copy(batch["position_ids"]).gather(1, order)
            follows_gap = (order.diff() > 1) & real.gather(1, order)[:, 1:]
            if (follows_gap & (positions.diff() > 1)).any():  # The positions count the gap, so it has to stay.
                return None
        return cls(order, real)

    def apply(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Return a reordered copy of the batch."""
        is_padding = ~self.real.gather(1, self.order)
        moved = dict(batch)
        for name, column in batch.items():
            if not isinstance(column, Tensor):
                continue
            values = host_copy(column).gather(1, self.order)
            if name.endswith("labels"):
                values = values.masked_fill(is_padding, IGNORED_LABEL)
            elif name == "position_ids":  # The padding becomes a document of its own.
                values = torch.where(is_padding, is_padding.cumsum(1) - 1, values)
            moved[name] = upload(values, column.device)
        return moved

    def undo(self, outputs: Any) -> None:
        """Put the logits and hidden states back at their tokens' places, with zeros at the padding."""
        outputs.logits = self._restored(outputs.logits)
        if getattr(outputs, "hidden_states", None) is not None:
            outputs.hidden_states = tuple(map(self._restored, outputs.hidden_states))

    def _restored(self, values: Tensor) -> Tensor:
        places = upload(self.order.argsort(dim=1), values.device)
        return values.take_along_dim(places[..., None], dim=1) * upload(self.real, values.device)[..., None]


@dataclass
class Bucket:
    """Documents of similar length, one in each row. Both fields are (documents, longest length), on the host."""

    index: Tensor
    """Each token's index in the flattened rows."""
    real: Tensor
    """False at padding."""

    def take(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Return these documents from the packed `batch`, as a right-padded batch."""
        rows = batch["input_ids"]
        taken = {}
        for name, column in ({"attention_mask": torch.ones_like(rows, device="cpu")} | batch).items():
            if name in PACKING_COLUMNS:
                continue
            if isinstance(column, Tensor) and column.shape == rows.shape:
                padding = IGNORED_LABEL if name.endswith("labels") else 0
                column = upload(host_copy(column).flatten()[self.index].masked_fill(~self.real, padding), rows.device)
            taken[name] = column
        return taken


def buckets_of(
    layout: DocumentLayout, wanted: Tensor, max_packed_length: float, real_tokens: Tensor | None = None
) -> list[Bucket]:
    """Group documents into buckets, shortest first. Padding at most doubles a document's length.

    Args:
        wanted: (rows, length). Documents without a true token are left out.
        max_packed_length: A longer document is not padded, since that would change the model's result.
        real_tokens: (rows, length), false at the batch's own padding, which is cut off.
    """
    offsets = host_copy(layout.offsets).long()
    starts, lengths = offsets[:-1], offsets.diff()
    document_of = torch.repeat_interleave(lengths)
    if real_tokens is not None:
        wanted = wanted & real_tokens
        ends = (torch.arange(len(document_of)) - starts[document_of] + 1) * real_tokens.flatten()
        lengths = torch.ones_like(lengths).scatter_reduce(0, document_of, ends, "amax")
    owners = document_of[wanted.flatten()].unique().tolist()
    by_size = defaultdict(list)
    for document in owners or [int(lengths.argmin())]:  # Without labels, run the shortest: backward needs a graph.
        length = int(lengths[document])
        next_power_of_two = 1 << (length - 1).bit_length()
        size = length if length > max_packed_length else min(next_power_of_two, max_packed_length)
        by_size[size].append(document)

    buckets = []
    for _, documents in sorted(by_size.items()):
        steps = torch.arange(max(int(lengths[documents].max()), 2))  # A loss needs at least two tokens.
        real = steps < lengths[documents, None]
        buckets.append(Bucket(starts[documents, None] + steps * real, real))
    return buckets


def repacked(buckets: list[Bucket], logits: list[Tensor], shape: torch.Size) -> Tensor:
    """Put the buckets' logits back into packed rows, and return (*shape, vocabulary)."""
    rows = logits[0].new_zeros(shape.numel(), logits[0].shape[-1])
    for bucket, values in zip(buckets, logits, strict=True):
        places = upload(bucket.index[bucket.real], rows.device)
        rows[places] = values.flatten(0, 1)[true_positions(bucket.real, rows.device)]
    return rows.unflatten(0, shape)
