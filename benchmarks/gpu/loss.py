"""The fused loss against full logits, forward and backward, as each runs under bf16 autocast with fp32 weights."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu.comparison import Comparison, Result, speedup, time_calls
from benchmarks.harness.settings import Settings
from benchmarks.harness.training import OURS
from benchmarks.harness.turns import Clock, Side

FULL = "full logits"
# Tokens, width and vocabulary: Llama 1.1B's step above, Llama 3.2 1B's, and a row of Baichuan2-7B.
SHAPES = [(16_384, 2048, 32_000), (8192, 2048, 128_256), (4096, 4096, 125_696)]
TINY = (8, 16, 96)

Shape = tuple[int, int, int]
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def fused(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    from hf_pretrain.ops.devices import upload
    from hf_pretrain.ops.linear_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(hidden, weight, upload(targets, "cuda"))


def full_logits(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    targets = targets.pin_memory().to("cuda", non_blocking=True)
    return F.cross_entropy(F.linear(hidden, weight).float(), targets, reduction="sum")


def loss_calls(loss: Loss, shape: Shape, settings: Settings, clock: Clock) -> None:
    tokens, width, vocabulary = shape
    hidden = torch.randn(tokens, width, device="cuda", requires_grad=True)
    weight = (torch.randn(vocabulary, width, device="cuda") / width**0.5).requires_grad_()
    targets = torch.randint(vocabulary, (tokens,))

    def forward_and_backward() -> Tensor:
        with torch.autocast("cuda", settings.dtype):
            mean = loss(hidden, weight, targets) / tokens
        torch.autograd.grad(mean, (hidden, weight))
        return mean

    clock.notes["loss"] = forward_and_backward().item()
    time_calls(forward_and_backward, settings, clock)


def figures(results: Mapping[str, Result]) -> dict[str, float | None]:
    return {"loss_speed": speedup(results, FULL)}


def comparison(shape: Shape, settings: Settings) -> Comparison:
    tokens, width, vocabulary = shape
    sides: dict[str, Side] = {
        OURS: partial(loss_calls, fused, shape, settings),
        FULL: partial(loss_calls, full_logits, shape, settings),
    }
    title = f"The loss of {tokens:,} tokens, at width {width:,} and vocabulary {vocabulary:,}"
    return Comparison(title, "Forward and backward.", sides, tokens, 6 * tokens * width * vocabulary, figures)


def comparisons(settings: Settings) -> list[Comparison]:
    return [comparison(shape, settings) for shape in ([TINY] if settings.quick else SHAPES)]
