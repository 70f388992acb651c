"""Changes one module's forward pass for a while, beneath its hooks, so that sharded weights are still gathered."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_pretrain.trainers.decoder_paths.linear_layers import faster_products

_NARROWEST_WORTH_IT = 256  # Beneath this width, switching the layers costs more than the products gain.


@contextlib.contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    earlier = vars(module).get("forward")  # accelerate keeps its own wrappers here.
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if earlier is not None:
            module.forward = earlier


def run_inside(wrapper: nn.Module, model: nn.Module, work: Callable[[], Any]) -> Any:
    """Runs `work` as the model's forward pass. DDP and DeepSpeed attend only to what happens within one."""
    if wrapper is model:
        return work()
    own_forward = model.forward

    def forward(*_: Any) -> Any:
        with forward_replaced(model, own_forward):
            return work()

    with forward_replaced(model, forward):
        return wrapper(None)  # DDP needs at least one argument.


def faster_forward(model: PreTrainedModel) -> contextlib.AbstractContextManager[None]:
    """The faster CPU products. Not for checkpointed layers, whose second pass would run outside, and must match."""
    recomputes = model.is_activation_checkpointing and torch.is_grad_enabled()
    is_narrow = getattr(model.config.get_text_config(), "hidden_size", _NARROWEST_WORTH_IT) < _NARROWEST_WORTH_IT
    return contextlib.nullcontext() if recomputes or is_narrow else faster_products(model)
