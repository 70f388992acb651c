"""What each position of a batch predicts, and where its padding is. All of it is worked out on the host."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_pretrain.data.rows import IGNORED_LABEL
from hf_pretrain.errors import notify_once
from hf_pretrain.models.token_layout import TokenLayout
from hf_pretrain.ops.transfers import host_copy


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
