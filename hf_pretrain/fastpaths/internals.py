"""The private names of transformers and torch that the fast paths rely on.

`tests/fastpaths/test_internals.py` fails when one of them changes.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from accelerate.utils import is_compiled_module
from torch import nn
from torch._dynamo.exc import TorchDynamoException
from transformers import AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.utils.output_capturing import _active_collector

from hf_pretrain.errors import notify_once
from hf_pretrain.fastpaths.patching import swapped

CompilerError = TorchDynamoException
_DYNAMO_SETTINGS = {
    "optimize_ddp": False,  # DDP already reduces between blocks, and would cut each into more graphs.
    "recompile_limit": 64,  # Each kind of block has a graph for training and one for evaluation, on shared code.
}


# transformers


def attention_name(config: PreTrainedConfig) -> str:
    """Return the name of the config's attention implementation, or "None" if no model has set one."""
    return str(config._attn_implementation)


def using_attention(config: PreTrainedConfig, name: str) -> AbstractContextManager[None]:
    """Set the attention implementation of `config`, but not of its sub-configs, for a `with` block."""
    return swapped(config, "_attn_implementation", {"": name})


@contextmanager
def registered_mask_function(name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Register the mask function of an attention implementation for a `with` block."""
    AttentionMaskInterface.register(name, function)
    try:
        yield
    finally:
        del AttentionMaskInterface._global_mapping[name]


def has_assigned_loss_function(model: PreTrainedModel) -> bool:
    """Whether the user has assigned a function to `model.loss_function`."""
    return "_loss_function" in vars(model)


def checkpoint_function(layer: Any) -> Callable[..., Any]:
    """Return `call(function, *args)`, which applies activation checkpointing if the layer would apply it now."""
    is_checkpointed = layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()
    return layer._gradient_checkpointing_func if is_checkpointed else operator.call


def with_traceable_outputs(block: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a compiled block so that the hooks which collect its inner outputs, such as router logits, can be traced.

    They find the model's collector in a context variable, which would break the graph. Each call gets an empty one in
    its place, so that all blocks, and their recomputation, look alike to the compiler.
    """
    collected = _active_collector.get() or {}
    names = [name for name, outputs in collected.items() if isinstance(outputs, list) and name != "hidden_states"]

    def call(*args: Any) -> Any:
        nonlocal collected
        from_block: dict[str, list[Any]] = {name: [] for name in names}
        with swapped(_active_collector, "compiling", True), swapped(_active_collector, "global_var", from_block):
            result = block(*args)
        for name in collected.keys() & names:
            collected[name] += from_block[name]
        collected = {}  # A recomputation adds nothing.
        return result

    return call


def stop_rescaling(model: PreTrainedModel) -> None:
    """Turn off `rescale_every` in transformers' RWKV, which in evaluation divides the weights that get saved."""
    if getattr(model.config, "rescale_every", 0) and hasattr(model.base_model, "_rescale_layers"):
        notify_once("rescale_every is set to 0, so that the weights which are saved are the true ones.")
        with swapped(model.base_model, "training", True):
            model.base_model._rescale_layers()
        model.config.rescale_every = 0


# torch


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks that run before and after the module's forward pass."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def is_compiled(module: nn.Module) -> bool:
    """Whether the module came from `torch.compile(module)` or had `module.compile()` called."""
    return is_compiled_module(module) or module._compiled_call_impl is not None


def call_compiled(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a compiled function under our compiler settings, and with the oldest graph that fits.

    A checkpoint's recomputation must save the same tensors as its forward pass. Dynamo would take the graph that it
    used last, which may be one for dynamic shapes, made since that forward pass.
    """
    set_lru_cache = torch._C._dynamo.eval_frame._set_lru_cache  # type: ignore[attr-defined]
    set_lru_cache(False)
    try:
        # The backward graph is compiled at once, while the block can still be run again uncompiled if that fails.
        with (
            torch._dynamo.config.patch(_DYNAMO_SETTINGS),
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        ):
            return compiled(*args, **kwargs)
    finally:
        set_lru_cache(True)
