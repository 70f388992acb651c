"""Makes padding harmless: on the right, where no causal model sees it, and with an embedding that is not zero."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_pretrain.data.rows import IGNORED_LABEL
from hf_pretrain.ops.transfers import host_copy, upload
from hf_pretrain.trainers.decoder_paths.probe import swapped
from hf_pretrain.trainers.decoder_paths.targets import (
    before_padding,
    has_only_token_columns,
    mask_only_pads,
    real_tokens,
)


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
