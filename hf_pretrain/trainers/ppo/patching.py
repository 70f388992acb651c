"""Changes one module's forward pass for a while, beneath its hooks, so that sharded weights are still gathered."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_pretrain.trainers.decoder_paths.linear_layers import faster_products
from hf_pretrain.trainers.decoder_paths.probe import swapped

_NARROWEST_WORTH_IT = 256  # Beneath this width, switching the layers costs more than the products gain.


def run_inside(wrapper: nn.Module, model: nn.Module, work: Callable[[], Any]) -> Any:
    """Runs `work` as the model's forward pass. DDP and DeepSpeed attend only to what happens within one."""
    if wrapper is model:
        return work()
    own_forward = model.forward

    def forward(*_: Any) -> Any:
        with swapped(model, "forward", own_forward):
            return work()

    with swapped(model, "forward", forward):
        return wrapper(None)  # DDP needs at least one argument.


def faster_forward(model: PreTrainedModel) -> contextlib.AbstractContextManager[None]:
    """The faster CPU products. Not for checkpointed layers, whose second pass would run outside, and must match."""
    recomputes = model.is_activation_checkpointing and torch.is_grad_enabled()
    is_narrow = getattr(model.config.get_text_config(), "hidden_size", _NARROWEST_WORTH_IT) < _NARROWEST_WORTH_IT
    return contextlib.nullcontext() if recomputes or is_narrow else faster_products(model)
