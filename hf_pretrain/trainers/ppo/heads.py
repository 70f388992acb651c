"""The value head, and an output layer that stays accurate in low precision."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_pretrain.ops.precision import product_dtype


class ValueHead(nn.Module):
    """trlX's two layers. It starts at zero, so that the first advantages are the rewards and not noise."""

    def __init__(self, width: int, seed: int) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.hidden, self.output = nn.Linear(width, 2 * width), nn.Linear(2 * width, 1)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            hidden = hidden.to(next(self.parameters()).dtype)
            return self.output(self.hidden(hidden).relu()).squeeze(-1).float()


class CentredProduct:
    """Stands in for the forward pass of a linear output layer, for as long as its weights stay the same.

    A model's logits may share a large offset (near -100 in GPT-2), at which bf16 has steps of 0.5. So the mean row is
    taken out of the low-precision product, and its part is added back in fp32.
    """

    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer
        self._parts: tuple[Tensor, Tensor] | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        weight, bias = self._layer.weight, self._layer.bias
        if self._parts is None:
            mean = weight.detach().mean(0)
            self._parts = (weight - mean).to(product_dtype(weight)), mean.float()
        centred, mean = self._parts
        offset = (hidden.float() * mean).sum(-1, keepdim=True)
        return F.linear(hidden.to(centred.dtype), centred, bias) + offset
