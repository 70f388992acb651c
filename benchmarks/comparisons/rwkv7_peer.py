"""RWKV-7 laid out as the original's eager layers: one PyTorch call for each step, and the original's weight names.

The original's recurrence needs CUDA, so the chunked form stands in for it. This is the only part of hf_pretrain here.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_pretrain.models.plain_wkv7 import chunked_wkv7

_recurrence = torch.compiler.disable(chunked_wkv7)  # The compiler would unroll its loop, in every layer.


def weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(shape))


def step_back(x: Tensor) -> Tensor:
    """Return the change from each token to the one before it."""
    return F.pad(x, (0, 0, 1, -1)) - x


class TimeMix(nn.Module):
    def __init__(self, width: int, size: int, ranks: list[int]) -> None:
        super().__init__()
        self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g = (weight(1, 1, width) for _ in range(6))
        self.w0, self.a0, self.v0, self.k_k, self.k_a = (weight(1, 1, width) for _ in range(5))
        self.w1, self.a1, self.v1, self.g1 = (weight(width, rank) for rank in ranks)
        self.w2, self.a2, self.v2, self.g2 = (weight(rank, width) for rank in ranks)
        self.r_k = weight(width // size, size)
        self.receptance, self.key, self.value, self.output = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.ln_x = nn.GroupNorm(width // size, width, eps=64e-5)

    def forward(self, x: Tensor, first: Tensor | None) -> tuple[Tensor, Tensor]:
        back = step_back(x)
        xr, xw, xk, xv, xa, xg = (
            x + back * mix for mix in (self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g)
        )
        r, k, v = self.receptance(xr), self.key(xk), self.value(xv)
        log_decay = -math.exp(-0.5) * (self.w0 + (xw @ self.w1).tanh() @ self.w2).sigmoid()
        a, gate = (self.a0 + xa @ self.a1 @ self.a2).sigmoid(), (xg @ self.g1).sigmoid() @ self.g2
        if first is None:
            first = v
        else:
            v = v + (first - v) * (self.v0 + xv @ self.v1 @ self.v2).sigmoid()
        vectors = r, log_decay, k * (1 + (a - 1) * self.k_a), v, a, k * self.k_k
        r, log_decay, k, v, a, removal = (each.unflatten(-1, self.r_k.shape) for each in vectors)
        removal = F.normalize(removal, dim=-1)
        y, _ = _recurrence(r, log_decay, k, v, -removal, removal * a)
        own = (r * k * self.r_k).sum(-1, keepdim=True) * v
        return self.output((self.ln_x(y.view(-1, x.shape[-1])).view_as(x) + own.view_as(x)) * gate), first


class ChannelMix(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.x_k = weight(1, 1, width)
        self.key, self.value = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.value(self.key(x + step_back(x) * self.x_k).relu() ** 2)


class Block(nn.Module):
    def __init__(self, width: int, size: int, ranks: list[int], is_first: bool) -> None:
        super().__init__()
        self.ln0 = nn.LayerNorm(width) if is_first else nn.Identity()
        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.att, self.ffn = TimeMix(width, size, ranks), ChannelMix(width)

    def forward(self, x: Tensor, first: Tensor | None) -> tuple[Tensor, Tensor]:
        x = self.ln0(x)
        update, value = self.att(self.ln1(x), first)
        x = x + update
        return x + self.ffn(self.ln2(x)), value


class PlainRwkv7(nn.Module):
    """`ranks` are those of w, a, v and g."""

    def __init__(self, vocab: int, layers: int, width: int, size: int, ranks: list[int]) -> None:
        super().__init__()
        self.emb = nn.Embedding(vocab, width)
        self.blocks = nn.ModuleList(Block(width, size, ranks, index == 0) for index in range(layers))
        self.ln_out, self.head = nn.LayerNorm(width), nn.Linear(width, vocab, bias=False)

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        x, first = self.emb(input_ids), None
        for block in self.blocks:
            x, first = block(x, first)
        logits = self.head(self.ln_out(x))
        return {"loss": F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())}
