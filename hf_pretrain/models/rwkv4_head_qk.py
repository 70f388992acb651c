"""headQK, a copying mechanism: each token raises the logits of the recent tokens whose keys match its query.

    logits[t, ids[s]] += query[t] . key[s] / width      for the last `span` real tokens s <= t of the same document

Queries are processed `span` at a time, so the cost is linear in the length, and decoding is the same code on one token.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .token_layout import TokenLayout


class CopyWindow(NamedTuple):
    """Tokens that can be copied.

    Their `times` come from a clock that ticks at each real token and jumps by a whole span at each new document.
    Padding gets the time `-span`. One comparison of times thus covers order, span, documents and padding.
    """

    keys: Tensor  # (batch, tokens, width)
    ids: Tensor  # (batch, tokens)
    times: Tensor  # (batch, tokens)

    def after(self, earlier: "CopyWindow | None") -> "CopyWindow":
        """Return `earlier` followed by these tokens."""
        if earlier is None:
            return self
        return CopyWindow(*[torch.cat(pair, dim=1) for pair in zip(earlier, self, strict=True)])

    def newest(self, count: int) -> "CopyWindow":
        """Keep the `count` most recent tokens."""
        if self.times.shape[1] <= count:
            return self
        times, index = self.times.topk(count)
        return CopyWindow(self.keys.take_along_dim(index[..., None], dim=1), self.ids.gather(1, index), times)


class SparseLogits(NamedTuple):
    """A term of the logits: each value belongs to the token with its id, and those of one token add up."""

    ids: Tensor  # (batch, tokens, entries)
    values: Tensor  # (batch, tokens, entries)

    def dense(self, vocab_size: int) -> Tensor:
        """Return the term as a (batch, tokens, vocab) tensor."""
        values = self.values.to(torch.promote_types(self.values.dtype, torch.float32))  # A common token sums many.
        return values.new_zeros(*values.shape[:-1], vocab_size).scatter_add_(-1, self.ids, values)


def sparse_copy_logits(
    queries: Tensor,
    keys: Tensor,
    ids: Tensor,
    layout: TokenLayout,
    window: CopyWindow | None,
    *,
    span: int,
    vocab_size: int,
) -> tuple[SparseLogits, CopyWindow | None]:
    """Return the term to add to the logits, and the window to carry into the next call.

    `keys` are (batch, time, width) and `ids` (batch, time). `queries` are like `keys`, or cover only the last tokens.
    """
    ticks = torch.ones_like(ids) if layout.mask is None else layout.mask.long()
    if layout.reset is not None:
        ticks = ticks + span * layout.reset
    clock = ticks.cumsum(1)
    if window is not None:
        clock = clock + window.times.amax(1, keepdim=True).clamp(min=0)
    times = clock if layout.mask is None else clock.masked_fill(~layout.mask, -span)

    skipped = ids.shape[1] - queries.shape[1]  # The leading tokens, which have no query.
    if skipped:
        window = CopyWindow(keys[:, :skipped], ids[:, :skipped], times[:, :skipped]).after(window).newest(span)

    terms = []
    chunks = [tensor[:, skipped:].split(span, dim=1) for tensor in (clock[..., None], keys, ids, times)]
    for query, now, *tokens in zip((queries / queries.shape[-1]).split(span, dim=1), *chunks, strict=True):
        window = CopyWindow(*tokens).after(window)
        then = window.times[:, None]
        scores = (query @ window.keys.mT).masked_fill((then > now) | (then <= now - span), 0)
        term = SparseLogits(window.ids[:, None].expand_as(scores), scores)
        if vocab_size <= min(span, ids.shape[1]):  # A small vocabulary has fewer entries than the window.
            totals = term.dense(vocab_size)
            term = SparseLogits(torch.arange(vocab_size, device=ids.device).expand_as(totals), totals)
        terms.append(term)
        window = window.newest(span)
    return SparseLogits(*map(_join_in_time, zip(*terms, strict=True))), window


def copy_logits(*inputs: Any, vocab_size: int, **options: Any) -> tuple[Tensor, CopyWindow | None]:
    """Call `sparse_copy_logits`, and return its term as a (batch, tokens, vocab) tensor, as release 0.1.0 did."""
    term, window = sparse_copy_logits(*inputs, vocab_size=vocab_size, **options)
    return term.dense(vocab_size), window


def _join_in_time(parts: tuple[Tensor, ...]) -> Tensor:
    """Concatenate chunks along time. Those with fewer entries are padded with entries that add 0 to token 0."""
    if len(parts) == 1:
        return parts[0]
    entries = max(part.shape[2] for part in parts)
    return torch.cat([F.pad(part, (0, entries - part.shape[2])) for part in parts], dim=1)
