"""The public `wkv`."""

import torch
from torch import Tensor

from hf_pretrain.models.plain_wkv import plain_wkv


def choose_backend(device: torch.device) -> str:
    """The back end that "auto" uses on `device`."""
    return "reference"


def wkv(
    time_decay: Tensor,
    time_first: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    reset: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Return the output and the new state. See `plain_wkv`."""
    return plain_wkv(time_decay, time_first, key, value, state, mask=mask, reset=reset)
