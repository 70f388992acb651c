"""Changes one module's forward pass for a while, beneath its hooks, so that sharded weights are still gathered."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_pretrain.ops.cpu_products import faster_linear_layers
from hf_pretrain.ops.precision import product_dtype

_NARROWEST_WORTH_IT = 256  # Beneath this width, looking at every operation costs more than the products gain.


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


@contextlib.contextmanager
def faster_products(model: PreTrainedModel) -> Iterator[None]:
    """In fp32 on a CPU. Not for checkpointed layers, whose second pass would run outside, and must match."""
    embeddings = model.get_input_embeddings().weight
    recomputes = model.is_activation_checkpointing and torch.is_grad_enabled()
    with contextlib.ExitStack() as stack:
        is_cpu_fp32 = embeddings.is_cpu and product_dtype(embeddings) == torch.float32
        if is_cpu_fp32 and not recomputes and embeddings.shape[-1] >= _NARROWEST_WORTH_IT:
            stack.enter_context(faster_linear_layers(embeddings))
            for layer in model.modules():
                if type(layer) is Conv1D and not hasattr(layer.weight, "ds_id"):
                    stack.enter_context(forward_replaced(layer, functools.partial(_as_linear, layer)))
        yield


def _as_linear(layer: Conv1D, values: Tensor) -> Tensor:
    return F.linear(values, layer.weight.T, layer.bias)
