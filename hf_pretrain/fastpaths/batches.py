"""What each position of a batch predicts, and where its padding is. All of it is worked out on the host."""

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
from hf_pretrain.ops.transfers import host_copy, upload


def targets_of(batch: Mapping[str, Any]) -> Tensor:
    """(rows, length): the label of the next real token in the same document. Padding predicts nothing."""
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
    return int((targets_of(batch) != IGNORED_LABEL).sum())


def real_tokens(batch: Mapping[str, Any]) -> Tensor | None:
    """(rows, length): false at padding. None if the batch has no mask with one value for each token."""
    mask = batch.get("attention_mask")
    return None if mask is None or has_own_pattern(batch) else host_copy(mask) != 0


def has_own_pattern(batch: Mapping[str, Any]) -> bool:
    """Whether the collator has said for every pair of tokens which sees which."""
    return (mask := batch.get("attention_mask")) is not None and mask.ndim != 2


def has_only_token_columns(batch: Mapping[str, Any]) -> bool:
    """Whether every tensor has one value for each token, so that the tokens can be rearranged."""
    return all(column.shape == batch["input_ids"].shape for column in batch.values() if isinstance(column, Tensor))


def mask_only_pads(batch: Mapping[str, Any]) -> bool:
    """Whether causal attention alone gives every real token what it would have with the mask."""
    if (real := real_tokens(batch)) is None:
        return not has_own_pattern(batch)
    return not (~real[:, :-1] & real[:, 1:]).any()


def before_padding(batch: Mapping[str, Any]) -> Tensor:
    """True up to each row's last label, and at the first token, so that no mean is over nothing."""
    predicting = (targets_of(batch) != IGNORED_LABEL).flip(1).cummax(1).values.flip(1)
    real = predicting | F.pad(predicting[:, :-1], (1, 0))
    real[0, 0] |= ~torch.any(real)
    return real


# Makes padding harmless: on the right, where no causal model sees it, and with an embedding that is not zero.


@contextmanager
def mask_for_the_loss_alone(model: PreTrainedModel, packed: bool) -> Iterator[None]:
    """Inside, a mask of padding on the right reaches the model's loss, where a router needs it, but not its layers.

    Causal layers have no use for it, and some would take it for padding on the left. They get a mask of ones, or for
    `packed` rows none, since given any mask transformers does not look for documents.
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
    """The batch's `input_ids`, with an ordinary token in place of the padding.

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
    """A new order for the tokens of each row. Both fields are (rows, length), on the host."""

    order: Tensor
    """Where each token comes from."""
    real: Tensor
    """False at padding, in the batch as it came."""

    @classmethod
    def of(cls, batch: Mapping[str, Any]) -> Self | None:
        """None if the padding is on the right already, or cannot be moved."""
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


# Unpacks rows, for a model that cannot keep packed documents apart: each document gets a right-padded row.


# The ways in which a collator marks packed documents.
PACKING_COLUMNS = {"position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}


@dataclass
class Bucket:
    """Documents of similar length. Both fields are (documents, the longest one's length), on the host."""

    index: Tensor
    """Each token's place in the flattened rows."""
    real: Tensor

    def take(self, batch: dict[str, Any]) -> dict[str, Any]:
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
    layout: DocumentLayout, wanted: Tensor, steady_length: float, real_tokens: Tensor | None = None
) -> list[Bucket]:
    """The documents that have a `wanted` token, shortest first. Padding at most doubles a document.

    A document over `steady_length` is not padded, since the model would notice. Padding that it came with, which
    `real_tokens` tells, is cut off.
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
    for document in owners or [int(lengths.argmin())]:  # A backward pass needs something to go through.
        length = int(lengths[document])
        by_size[length if length > steady_length else min(1 << (length - 1).bit_length(), steady_length)].append(
            document
        )

    buckets = []
    for _, documents in sorted(by_size.items()):
        steps = torch.arange(max(int(lengths[documents].max()), 2))  # A loss takes two tokens.
        real = steps < lengths[documents, None]
        buckets.append(Bucket(starts[documents, None] + steps * real, real))
    return buckets


def repacked(buckets: list[Bucket], logits: list[Tensor], shape: torch.Size) -> Tensor:
    """The buckets' logits, at the places of their tokens in rows of `shape`."""
    rows = logits[0].new_zeros(shape.numel(), logits[0].shape[-1])
    for bucket, values in zip(buckets, logits, strict=True):
        sources, places = bucket.real.flatten().nonzero().squeeze(1), bucket.index[bucket.real]
        rows[upload(places, rows.device)] = values.flatten(0, 1)[upload(sources, rows.device)]
    return rows.unflatten(0, shape)
