"""Finds each token's predecessor in a batch that has padding or packed documents."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

IGNORE_INDEX = -100


class TokenLayout(NamedTuple):
    """A batch's padding and document boundaries, computed once per forward pass. None means there are none."""

    mask: Tensor | None  # (batch, time): true at real tokens
    reset: Tensor | None  # (batch, time): true at real tokens that start a document
    last_real: Tensor | None  # (batch, time + 1): one more than the index of the last real token before t, or 0

    @classmethod
    def of(cls, inputs: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None) -> "TokenLayout":
        """Compute the layout of `inputs` (batch, time, ...) from the mask and positions that `forward` was given."""
        batch, time = inputs.shape[:2]
        mask = reset = last_real = None
        if attention_mask is not None:
            if attention_mask.ndim != 2 or attention_mask.shape[1] < time:
                raise ValueError(
                    f"attention_mask must have shape ({batch}, {time} or more), not {tuple(attention_mask.shape)}. "
                    "Mark packed documents with position_ids."
                )
            mask = attention_mask[:, -time:].bool()  # With a cache, the mask also covers earlier tokens.
            last_real = F.pad(mask * torch.arange(1, time + 1, device=mask.device), (1, 0)).cummax(1).values
        if position_ids is not None:
            reset = (position_ids == 0).expand(batch, time)
            if mask is not None:
                reset = reset & mask  # `generate` gives position 0 to padding too.
        return cls(mask, reset, last_real)

    def segment(self, start: int, length: int) -> "TokenLayout":
        """Return the layout of a slice of the time axis. Earlier tokens reach it only through the carried state."""
        stop = start + length
        return TokenLayout(
            None if self.mask is None else self.mask[:, start:stop],
            None if self.reset is None else self.reset[:, start:stop],
            None if self.last_real is None else (self.last_real[:, start : stop + 1] - start).clamp(min=0),
        )

    def shift(self, hidden: Tensor, carried: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return each token's predecessor in its document (zeros for the first), and the last real token.

        `hidden` and the predecessors are (batch, time, width). `carried`, the last token of the previous call, and the
        new last token are (batch, 1, width).
        """
        first = torch.zeros_like(hidden[:, :1]) if carried is None else carried.to(hidden.dtype)
        shifted = torch.cat([first, hidden], dim=1)
        if self.last_real is not None:
            shifted = shifted.gather(1, self.last_real.to(hidden.device)[..., None].expand_as(shifted))
        previous, last = shifted[:, :-1], shifted[:, -1:]
        if self.reset is not None:
            previous = previous.masked_fill(self.reset.to(hidden.device)[..., None], 0)
        return previous, last.clone()  # A view would keep the full sequence alive in the cache.

    def next_labels(self, labels: Tensor) -> Tensor:
        """Return each token's target, (batch, time): the label of the next real token if it is in the same document."""
        if self.reset is not None:
            labels = labels.masked_fill(self.reset, IGNORE_INDEX)
        if self.mask is None or self.last_real is None:
            return F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
        # Scatter each real token's label to its predecessor. Column 0 collects those that have none, and is dropped.
        predecessor = self.last_real[:, :-1] * self.mask
        return torch.full_like(self.last_real, IGNORE_INDEX).scatter(1, predecessor, labels)[:, 1:]
