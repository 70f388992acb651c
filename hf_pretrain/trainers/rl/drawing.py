"""Draws a token for each row of `weights` (rows, vocab), from that row's number in `uniforms` (rows,).

The token is the one at which the cumulative weight passes that share of the total, which is far faster than
`torch.multinomial`. Under `top_k` or `top_p` the weights are added up from the largest down.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

_BLOCK = 256  # Tokens whose weights are added up together, in a vocabulary of over 16 such blocks.
_HEAD_SHARE = 64  # The nucleus is first sought among the likeliest tokens, one in this many of the vocabulary.
_WIDE_WEIGHTS_AT_ONCE = 2**24  # The search beyond those takes 32 bytes for each weight.
_DIGIT_BITS, _DIGITS = 10, 3  # An fp32 number from 0 to 1 has 30 bits, which are ordered as the numbers are.


def draw_from_all(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Draw from the whole vocabulary: first a block of it, then a token. That needs no long cumulative sum."""
    if weights.shape[1] <= 16 * _BLOCK:
        return _search(weights, uniforms[:, None]).squeeze(1)
    vocab = weights.shape[1]
    blocks = (F.pad(weights, (0, -vocab % _BLOCK)) if vocab % _BLOCK else weights).unflatten(1, (-1, _BLOCK))
    totals = blocks.sum(2)
    sums = totals.cumsum(1, dtype=_widest(weights))
    target = uniforms[:, None] * sums[:, -1:]
    block = _first_above(sums, target)
    share = 1 - (sums.gather(1, block) - target) / totals.gather(1, block)
    chosen = blocks.take_along_dim(block[:, :, None], 1).squeeze(1)
    within = _search(chosen, share.clamp(0, 1 - torch.finfo(share.dtype).eps))
    return (block * _BLOCK + within).clamp(max=vocab - 1).squeeze(1)


def draw_from_top_k(weights: Tensor, uniforms: Tensor, top_k: int, top_p: float) -> Tensor:
    """Draw from the `top_k` likeliest tokens, or from the nucleus that holds `top_p` of their weight."""
    head, tokens = weights.topk(min(top_k, weights.shape[1]))
    if top_p < 1:
        head = _cut(head, top_p * head.sum(1, keepdim=True))
    return tokens.gather(1, _search(head, uniforms[:, None])).squeeze(1)


def draw_from_nucleus(weights: Tensor, uniforms: Tensor, top_p: float) -> Tensor:
    """Draw from the fewest likeliest tokens that hold more than `top_p` of the weight. This waits once for a GPU."""
    limit = top_p * weights.sum(1, keepdim=True)
    head, tokens = weights.topk(max(weights.shape[1] // _HEAD_SHARE, 1))
    drawn = tokens.gather(1, _search(_cut(head, limit), uniforms[:, None])).squeeze(1)
    wide = (head.sum(1, keepdim=True) <= limit).nonzero()[:, 0]
    for rows in wide.split(max(_WIDE_WEIGHTS_AT_ONCE // weights.shape[1], 1)) if len(wide) else ():
        drawn[rows] = _draw_from_wide_nucleus(weights[rows].float(), uniforms[rows], limit[rows])
    return drawn


def _draw_from_wide_nucleus(weights: Tensor, uniforms: Tensor, limit: Tensor) -> Tensor:
    """Draw the token that sorting the weights would give, in time linear in their number."""
    bits = weights.view(torch.int32)
    *_, mass = _descend(weights, bits, limit)
    weight, rank, _ = _descend(weights, bits, uniforms[:, None] * mass)
    return _first_above((bits == weight).cumsum(1), rank).squeeze(1)


def _descend(weights: Tensor, bits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Find the token at which the sum of the weights, largest first, passes `target` (rows, 1).

    This is a radix selection: a histogram of the candidates' weight by one digit of their `bits` settles that digit.

    Returns:
        The token's weight as bits, its rank among the tokens of that weight, and the sum that includes it.
    """
    largest = (1 << _DIGIT_BITS) - 1
    candidates = weights.to(_widest(weights))
    found, above = torch.zeros_like(bits[:, :1]), torch.zeros_like(candidates[:, :1])
    for shift in reversed(range(0, _DIGITS * _DIGIT_BITS, _DIGIT_BITS)):
        places = (~bits >> shift).bitwise_and_(largest).long()  # The largest digit comes first.
        masses = candidates.new_zeros(len(bits), largest + 1).scatter_add_(1, places, candidates)
        sums = masses.cumsum(1)
        # Rounding must not carry the target past the last candidate.
        place = _first_above(sums, (target - above).clamp(min=0).minimum(sums[:, -1:].nextafter(above.new_zeros(()))))
        mass = masses.gather(1, place)
        above = above + sums.gather(1, place) - mass
        found |= (largest - place).int() << shift
        if shift:
            candidates = candidates.where(places == place, 0)
    weight = found.view(torch.float32)
    rank = ((target - above) / weight).floor().minimum((mass / weight).round() - 1).clamp(min=0)
    return found, rank.long(), above + (rank + 1) * weight


def _cut(descending: Tensor, limit: Tensor) -> Tensor:
    """Zero the weights that come after the sum has passed `limit` (rows, 1)."""
    return descending.masked_fill(descending.cumsum(1) - descending > limit, 0)


def _search(weights: Tensor, shares: Tensor) -> Tensor:
    """Return the index (rows, 1) at which the cumulative weight passes `shares` (rows, 1) of the total."""
    sums = weights.cumsum(1, dtype=_widest(weights))
    return _first_above(sums, shares * sums[:, -1:])


def _first_above(sums: Tensor, targets: Tensor) -> Tensor:
    """Return the index (rows, 1) of the first sum above the target. It is in range even if the sums are NaN."""
    return torch.searchsorted(sums, targets, right=True).clamp(max=sums.shape[1] - 1)


def _widest(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_mps else torch.float64
