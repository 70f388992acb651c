"""headQK, a copying mechanism: each token raises the logits of the recent tokens whose keys match its query.

    logits[t, ids[s]] += query[t] . key[s] / width      for the last `span` real tokens s <= t of the same document

Queries go `span` at a time, so the cost is linear in the length, and decoding is the same code on one token.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .token_layout import TokenLayout


class CopyWindow(NamedTuple):
    """Tokens that can be copied.

    Their `times` come from a clock that ticks at each real token and jumps by a whole span at each new document.
    Padding is dated a span before the start. One test of age thus covers order, span, documents and padding.
    """

    keys: Tensor  # (batch, tokens, width)
    ids: Tensor  # (batch, tokens)
    times: Tensor  # (batch, tokens)

    def after(self, earlier: "CopyWindow | None") -> "CopyWindow":
        if earlier is None:
            return self
        return CopyWindow(*[torch.cat(pair, dim=1) for pair in zip(earlier, self, strict=True)])

    def newest(self, count: int) -> "CopyWindow":
        if self.times.shape[1] <= count:
            return self
        times, index = self.times.topk(count)
        return CopyWindow(self.keys.take_along_dim(index[..., None], dim=1), self.ids.gather(1, index), times)


def copy_logits(
    queries: Tensor,
    keys: Tensor,
    ids: Tensor,
    layout: TokenLayout,
    window: CopyWindow | None,
    *,
    span: int,
    vocab_size: int,
) -> tuple[Tensor, CopyWindow | None]:
    """The term to add to the logits, and the window to carry forward. `queries` may cover only the last tokens."""
    ticks = torch.ones_like(ids) if layout.mask is None else layout.mask.long()
    if layout.reset is not None:
        ticks = ticks + span * layout.reset
    clock = ticks.cumsum(1)
    if window is not None:
        clock = clock + window.times.amax(1, keepdim=True).clamp(min=0)
    times = clock if layout.mask is None else clock.masked_fill(~layout.mask, -span)

    if unasked := ids.shape[1] - queries.shape[1]:
        window = CopyWindow(keys[:, :unasked], ids[:, :unasked], times[:, :unasked]).after(window).newest(span)

    terms = []
    chunks = [tensor[:, unasked:].split(span, dim=1) for tensor in (clock[..., None], keys, ids, times)]
    for query, now, *tokens in zip((queries / queries.shape[-1]).split(span, dim=1), *chunks, strict=True):
        window = CopyWindow(*tokens).after(window)
        then = window.times[:, None]
        scores = (query @ window.keys.mT).masked_fill((then > now) | (then <= now - span), 0)
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))  # A common token sums many scores.
        term = scores.new_zeros(*query.shape[:2], vocab_size)
        terms.append(term.scatter_add_(2, window.ids[:, None].expand_as(scores), scores))
        window = window.newest(span)
    return torch.cat(terms, dim=1), window
