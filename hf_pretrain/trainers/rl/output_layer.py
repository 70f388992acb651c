"""The output layer and the tokens' log-probabilities in one step, for a large vocabulary.

If a batch's logits are too many to hold, they exist for one chunk of tokens at a time, and the backward pass computes
them again. It cannot be done ahead, as in the fused loss, because each token's weight in the loss depends on the
log-probabilities.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_pretrain.fastpaths.fused_loss import LogitTransform
from hf_pretrain.fastpaths.patching import swapped
from hf_pretrain.ops.chunked_cross_entropy import aligned_rows, matmul_into
from hf_pretrain.ops.cpu_matmul import choose_matmul
from hf_pretrain.ops.cpu_runtime import on_huge_pages
from hf_pretrain.ops.devices import matmul_dtype
from hf_pretrain.ops.linear_cross_entropy import adjusted_logits, rows_per_chunk
from hf_pretrain.trainers.rl.distribution import Distribution

LARGE_VOCABULARY = 8192  # Below this size, a token's logits take less memory than its activations.
MOST_LOGITS = 2**26  # Up to this many are held for the backward pass, which saves one matmul in four.


@contextlib.contextmanager
def logprobs_for_logits(
    head: Any, transform: LogitTransform, distribution: Distribution, targets: Tensor, offsets: Tensor
) -> Iterator[list[Tensor]]:
    """Make the output layer append the targets' log-probabilities to the yielded list, and give the model no logits.

    They leave through the layer itself, so that hooks which gather a sharded weight run in both passes.

    Args:
        head: An output layer that `check_fused_loss` has accepted, and for which it has returned `transform`.
    """
    results: list[Tensor] = []

    def forward(hidden: Tensor) -> Tensor:
        weight = head.effective_weight() if hasattr(head, "effective_weight") else head.weight
        holds = torch.is_grad_enabled() and len(targets) * len(weight) <= MOST_LOGITS
        layer = _ChunkedLayer(transform, distribution, targets, offsets, matmul_dtype(weight), holds)
        return _ChunkedLogprobs.apply(hidden.flatten(0, -2), weight, head.bias, layer)

    def keep(head: nn.Module, inputs: tuple[Tensor, ...], logprobs: Tensor) -> Tensor:
        results.append(logprobs)
        return logprobs.new_empty(*inputs[0].shape[:-1], 0)

    with swapped(head, "forward", forward), head.register_forward_hook(keep):
        yield results


@dataclass(frozen=True)
class _ChunkedLayer:
    """The steps that the forward and the backward pass share."""

    transform: LogitTransform
    distribution: Distribution
    targets: Tensor
    offsets: Tensor
    dtype: torch.dtype  # Of the matmuls' factors.
    holds_logits: bool  # As one chunk, from the forward pass to the backward pass.

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def factors(self, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Cast for the matmuls. In 16 bits the mean row is left out, as in `CenteredLinear`: a softmax ignores it."""
        if self.dtype.itemsize < 4 and self.transform.cap is None:
            weight = weight - weight.mean(0)
        return hidden.to(self.dtype), weight.to(self.dtype)

    def chunks(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
        """Yield each chunk's rows and its logits, which the next chunk overwrites."""
        count = max(len(hidden), 1)  # Without tokens there is one empty chunk, which gives gradients of zero.
        size = count if self.holds_logits else rows_per_chunk(len(weight), weight.is_cpu, weight.shape[1])
        buffer = aligned_rows(min(size, len(hidden)), len(weight), self.wide, hidden.device)
        for start in range(0, count, size):
            span = slice(start, start + size)
            logits = buffer[: len(hidden[span])]
            self.multiply(logits, hidden[span], weight.T)
            yield span, logits if bias is None else logits.add_(bias)

    def multiply(self, out: Tensor, left: Tensor, right: Tensor, accumulate: bool = False) -> None:
        is_plain = left.is_cpu and left.dtype == torch.float32
        matmul = choose_matmul(len(left) * right.numel()) if is_plain else torch.mm
        with torch.autocast(left.device.type, enabled=False):
            matmul_into(out, left, right, matmul, accumulate)

    def logprobs(self, span: slice, logits: Tensor) -> Tensor:
        logits = adjusted_logits(logits, None, self.transform.scale, self.transform.cap)
        return self.distribution.logprobs(logits, self.targets[span], self.offsets[span])

    def graphs(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield each chunk's rows, its logits as a leaf, and log-probabilities whose graph ends at that leaf."""
        for span, logits in self.chunks(hidden, weight, bias):
            with torch.enable_grad():
                leaf = logits.detach().requires_grad_()
                logprobs = self.logprobs(span, leaf)
            yield span, leaf, logprobs


class _ChunkedLogprobs(torch.autograd.Function):
    """Maps hidden states (tokens, width) to log-probabilities (tokens,)."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, layer: _ChunkedLayer) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.layer = layer
        inputs = *layer.factors(hidden, weight), bias
        if layer.holds_logits:
            ctx.held = next(layer.graphs(*inputs))
            return ctx.held[2].detach().clone()
        return torch.cat([layer.logprobs(*chunk) for chunk in layer.chunks(*inputs)])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        layer, inputs = ctx.layer, ctx.saved_tensors
        hidden, weight = layer.factors(*inputs[:2])
        grad_hidden, grad_weight, grad_bias = gradients = [
            on_huge_pages(tensor.new_empty(tensor.shape, dtype=layer.wide)) if wanted else None
            for tensor, wanted in zip(inputs, ctx.needs_input_grad, strict=False)
        ]
        graphs = [vars(ctx).pop("held")] if layer.holds_logits else layer.graphs(hidden, weight, inputs[2])
        for span, logits, logprobs in graphs:
            (gradient,) = torch.autograd.grad(logprobs, logits, upstream[span])
            if grad_bias is not None:
                torch.add(gradient.sum(0), grad_bias if span.start else 0, out=grad_bias)
            gradient = gradient.to(weight.dtype)
            if grad_hidden is not None:
                layer.multiply(grad_hidden[span], gradient, weight)
            if grad_weight is not None:
                layer.multiply(grad_weight, gradient.T, hidden[span], accumulate=span.start > 0)
        return *gradients, None
