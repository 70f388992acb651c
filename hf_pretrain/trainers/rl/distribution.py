"""The distribution that a model's logits stand for, the same in sampling, in the reference and in training."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Few enough to stay in a CPU's cache, and enough to keep a GPU busy.
_CPU_LOGITS_AT_ONCE = 2**19
_GPU_LOGITS_AT_ONCE = 2**26


@dataclass(frozen=True)
class Distribution:
    """`top_k` and `top_p` narrow only the draw: under new weights, the drawn token could fall outside them.

    Args:
        end_tokens: Any of these ends a response. They are impossible among its first `min_new_tokens`.
        vocab_size: The tokenizer's. A model's spare rows beyond it are impossible.
    """

    max_new_tokens: int
    min_new_tokens: int = 0
    do_sample: bool = True
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    end_tokens: tuple[int, ...] = ()
    vocab_size: int | None = None

    def scores(self, logits: Tensor, places: Tensor) -> Tensor:
        """A new tensor, in at least fp32. `places` says how many tokens of its response come before each row."""
        scores = logits.to(torch.promote_types(logits.dtype, torch.float32)) / (self.temperature or 1.0)
        if self.vocab_size is not None:
            scores[:, self.vocab_size :] = -torch.inf
        for token in self.end_tokens if self.min_new_tokens else ():
            scores[:, token].masked_fill_(places < self.min_new_tokens, -torch.inf)
        return scores

    def draw(self, logprobs: Tensor, uniforms: Tensor) -> Tensor:
        """One token for each row, by a search in the cumulative sum, which is far faster than `torch.multinomial`."""
        if not (self.do_sample and self.temperature):
            return logprobs.argmax(1)
        weights, tokens = logprobs.exp(), None
        if self.top_k or self.top_p < 1:
            weights, tokens = weights.topk(min(self.top_k or weights.shape[1], weights.shape[1]))
        if self.top_p < 1:
            outside = weights.cumsum(1) - weights > self.top_p * weights.sum(1, keepdim=True)
            weights = weights.masked_fill(outside, 0)
        sums = weights.cumsum(1, dtype=torch.float32 if weights.is_mps else torch.float64)
        chosen = torch.searchsorted(sums, uniforms[:, None] * sums[:, -1:], right=True).clamp(max=sums.shape[1] - 1)
        return (chosen if tokens is None else tokens.gather(1, chosen)).squeeze(1)

    def logprobs(self, logits: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        """Each row's log-probability of its token. The backward pass overwrites `logits` with their gradient."""
        return _Logprobs.apply(logits, tokens, places, self)

    def plain_logprobs(self, logits: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        """The reference, which holds four more tensors of the logits' size."""
        return self.scores(logits, places).log_softmax(1).gather(1, tokens[:, None]).squeeze(1)


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, places: Tensor, distribution: Distribution) -> Tensor:
        ctx.save_for_backward(logits, tokens, places)
        ctx.distribution = distribution
        return torch.cat([distribution.plain_logprobs(*part) for part in _in_parts(logits, tokens, places)])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, *rest = ctx.saved_tensors
        logits, scale = logits.detach(), upstream[:, None] / (ctx.distribution.temperature or 1.0)
        for part, tokens, places, weight in _in_parts(logits, *rest, scale):
            gradient = ctx.distribution.scores(part, places).softmax(1).mul_(-weight)
            part.copy_(gradient.scatter_add_(1, tokens[:, None], weight))
        return logits, None, None, None


def _in_parts(logits: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows = max((_CPU_LOGITS_AT_ONCE if logits.is_cpu else _GPU_LOGITS_AT_ONCE) // logits.shape[1], 1)
    return zip(*(tensor.split(rows) for tensor in (logits, *others)), strict=True)
