"""Turns a model's logits into token probabilities, in the same way for sampling, the reference and training."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_pretrain.trainers.rl.drawing import draw_from_all, draw_from_nucleus, draw_from_top_k

# Logits per chunk: few enough to stay in a CPU's cache, and enough to keep a GPU busy.
_CPU_LOGITS_AT_ONCE = 2**19
_GPU_LOGITS_AT_ONCE = 2**26


@dataclass(frozen=True)
class Distribution:
    """The distribution over next tokens that the sampling settings define.

    `top_k` and `top_p` apply only to `draw`, not to log-probabilities: after an update, a sampled token could fall
    outside them and have probability 0.

    Args:
        end_tokens: Any of these ends a response. They have probability 0 among its first `min_new_tokens`.
        vocab_size: The tokenizer's size. Any further rows of the model's output layer have probability 0.
    """

    max_new_tokens: int
    min_new_tokens: int = 0
    do_sample: bool = True
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    end_tokens: tuple[int, ...] = ()
    vocab_size: int | None = None

    def scores(self, logits: Tensor, offsets: Tensor) -> Tensor:
        """Apply the temperature and mask the impossible tokens. Returns a new tensor, in at least fp32.

        Args:
            logits: (rows, vocab).
            offsets: (rows,), how many response tokens come before each row's token.
        """
        scores = logits.to(torch.promote_types(logits.dtype, torch.float32)) / (self.temperature or 1.0)
        if self.vocab_size is not None:
            scores[:, self.vocab_size :] = -torch.inf
        if self.min_new_tokens:
            for token in self.end_tokens:
                scores[:, token].masked_fill_(offsets < self.min_new_tokens, -torch.inf)
        return scores

    @property
    def is_greedy(self) -> bool:
        return not (self.do_sample and self.temperature)

    @property
    def draws_wait(self) -> bool:
        """Whether each `draw` on a GPU waits for it, once. Otherwise none does."""
        return not self.is_greedy and not self.top_k and self.top_p < 1

    def draw(self, logprobs: Tensor, uniforms: Tensor) -> Tensor:
        """Sample a token for each row of `logprobs` (rows, vocab), given `uniforms` (rows,) from [0, 1)."""
        if self.is_greedy:
            return logprobs.argmax(1)
        if self.top_k:
            return draw_from_top_k(logprobs.exp(), uniforms, self.top_k, self.top_p)
        if self.top_p < 1:
            return draw_from_nucleus(logprobs.exp(), uniforms, self.top_p)
        return draw_from_all(logprobs.exp(), uniforms)

    def logprobs(self, logits: Tensor, tokens: Tensor, offsets: Tensor) -> Tensor:
        """Return the log-probabilities (rows,) of `tokens` (rows,) under `logits` (rows, vocab).

        To save memory, the backward pass overwrites `logits` with their gradient.
        """
        return _Logprobs.apply(logits, tokens, offsets, self)

    def plain_logprobs(self, logits: Tensor, tokens: Tensor, offsets: Tensor) -> Tensor:
        """The plain version of `logprobs`. It holds four more tensors of the logits' size."""
        return self.scores(logits, offsets).log_softmax(1).gather(1, tokens[:, None]).squeeze(1)


class _Logprobs(torch.autograd.Function):
    """Computes `plain_logprobs` and its gradient a chunk of rows at a time."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, offsets: Tensor, distribution: Distribution) -> Tensor:
        ctx.save_for_backward(logits, tokens, offsets)
        ctx.distribution = distribution
        return torch.cat([distribution.plain_logprobs(*chunk) for chunk in _chunks(logits, tokens, offsets)])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, *rest = ctx.saved_tensors
        logits, scale = logits.detach(), upstream[:, None] / (ctx.distribution.temperature or 1.0)
        for chunk, tokens, offsets, weight in _chunks(logits, *rest, scale):
            # The gradient of a log-softmax is the one-hot token minus the softmax.
            gradient = ctx.distribution.scores(chunk, offsets).softmax(1).mul_(-weight)
            chunk.copy_(gradient.scatter_add_(1, tokens[:, None], weight))
        return logits, None, None, None


def _chunks(logits: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split the logits and the other tensors into matching chunks of rows."""
    rows = max((_CPU_LOGITS_AT_ONCE if logits.is_cpu else _GPU_LOGITS_AT_ONCE) // logits.shape[1], 1)
    return zip(*(tensor.split(rows) for tensor in (logits, *others)), strict=True)
