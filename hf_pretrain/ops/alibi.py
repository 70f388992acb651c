"""ALiBi's bias, minus the head's slope times the distance, without a tensor of heads x queries x keys."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# As a float32 bit pattern: the sign, the exponent and the 8 significant bits that both bf16 and fp16 hold.
_LEADING_BITS = -(1 << 16)


def with_alibi_columns(query: Tensor, key: Tensor, positions: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    """Append eight columns that add slope x the key's position to each dot product, for a kernel that takes no bias.

    That differs from ALiBi's bias by a constant for each query, which the softmax ignores. (FlashAttention's own
    `alibi_slopes` would be simpler, but PyTorch's backward pass leaves them out.) Sixteen bits hold neither factor,
    so the position is split into three digits in base 256, and the slope into its leading bits and the rest. The
    kernel multiplies these exactly, and sums them in fp32.

    Args:
        query: (tokens, heads, head size).
        key: (tokens, key heads, head size).
        positions: (tokens,), each token's place in its document.
        slopes: (heads,), divided by the scale that the kernel will apply.
    """
    # A cast to bf16 and back would not do: the compiler removes such pairs.
    leading = (slopes.float().view(torch.int32) & _LEADING_BITS).view(torch.float32)
    parts = torch.stack([leading, slopes - leading], dim=1)
    # The factors share each digit's place value evenly, which keeps both within fp16's range.
    of_heads = torch.cat([parts, parts * 16, parts * 256], dim=1)
    digits = torch.stack([positions % 256, positions // 256 % 256 * 16, positions // 65536 * 256], dim=1)
    of_tokens = digits.repeat_interleave(2, dim=1)[:, None]
    return _appended(query, of_heads), _appended(key, of_tokens)


def _appended(states: Tensor, columns: Tensor) -> Tensor:
    columns = F.pad(columns.to(states.dtype), (0, 2))  # Kernels take head sizes in multiples of 8.
    return torch.cat([states, columns.expand(*states.shape[:2], -1)], dim=2)


def bias_for_reversed_queries(slopes: Tensor | None, window: int | None, length: int, like: Tensor) -> Tensor:
    """The causal bias, (1, heads or 1, length, length), for queries in reverse order.

    It then depends on row + column alone, so it is a view of one line for each head.
    """
    distance = torch.arange(length - 1, -length, -1, device=like.device)
    line = like.new_zeros(1, len(distance)) if slopes is None else -slopes[:, None] * distance
    hidden = (distance < 0) | (distance >= (window or length))
    return line.masked_fill(hidden, -math.inf).to(like.dtype).unfold(1, length, 1)[None]
