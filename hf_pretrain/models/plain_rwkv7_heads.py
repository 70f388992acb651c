"""The steps on each head before and after RWKV-7's recurrence, in plain PyTorch.

Activations are (batch, time, heads, head size), and weights (heads, head size). Both compute in fp32 or wider.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

SMALLEST_NORM = 1e-12


def plain_split_key(key: Tensor, rate: Tensor, removal_scale: Tensor, rate_share: Tensor) -> tuple[Tensor, ...]:
    """Return the recurrence's key, alpha and beta: where a token writes, and where it first erases at `rate`."""
    dtype = key.dtype
    key, rate = _widened(key, rate)
    removal = F.normalize(key * removal_scale, dim=-1, eps=SMALLEST_NORM)
    return tuple(x.to(dtype) for x in (key * (1 + (rate - 1) * rate_share), -removal, removal * rate))


def plain_read_out(
    output: Tensor, receptance: Tensor, key: Tensor, value: Tensor, gate: Tensor,
    weight: Tensor, bias: Tensor, bonus: Tensor, eps: float,
) -> Tensor:  # fmt: skip
    """Normalize the recurrence's output, add the token's own value by how well its key matches, and gate the sum."""
    output, receptance = _widened(output, receptance)
    normalized = F.layer_norm(output, output.shape[-1:], eps=eps) * weight + bias
    match = (receptance * key * bonus).sum(-1, keepdim=True)
    return (normalized + match * value).to(gate.dtype) * gate


def _widened(*tensors: Tensor) -> list[Tensor]:
    return [x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors]
