"""The elementwise steps between RWKV-4's matmuls, in plain PyTorch."""

from collections.abc import Sequence

from torch import Tensor

from .token_layout import TokenLayout


def plain_mix_tokens(
    hidden: Tensor, carried: Tensor | None, layout: TokenLayout, mixes: Sequence[Tensor]
) -> tuple[list[Tensor], Tensor]:
    """Blend each token of `hidden` (batch, time, width) with its predecessor, once for each (1, 1, width) mix.

    Also returns the last token, (batch, 1, width), which the next call takes as `carried`.
    """
    previous, last = layout.shift(hidden, carried)
    return [previous.lerp(hidden, mix) for mix in mixes], last


def plain_sigmoid_gate(gate: Tensor, values: Tensor) -> Tensor:
    return gate.sigmoid() * values


def plain_squared_relu(values: Tensor) -> Tensor:
    positive = values.relu()
    return positive * positive  # CUDA autocast would run `square` in fp32.
