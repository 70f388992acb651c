"""Compiles a decode step block by block. All blocks share one graph, so depth adds no compile time."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, GradientCheckpointingLayer

from hf_pretrain.errors import notify_once
from hf_pretrain.fastpaths.internals import CompilerError
from hf_pretrain.fastpaths.patching import swapped
from hf_pretrain.trainers.rl.samplers.cache import SingleLayerCache


class BlockCompiler:
    """Runs a model's blocks through `torch.compile`. If that fails, it gives a notice and runs them uncompiled."""

    def __init__(self, backend: str) -> None:
        self._backend, self._is_on = backend, True

    @contextmanager
    def compiling(self, model: nn.Module, cache: Cache) -> Iterator[None]:
        """Run the model's blocks compiled for a `with` block, in which each pass uses this preallocated cache."""
        blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        with ExitStack() as stack:
            if len(blocks) == len(cache.layers):
                for block, layer in zip(blocks, cache.layers, strict=True):
                    compiled = functools.partial(self._run_block, block.forward, cache, SingleLayerCache(layer))
                    stack.enter_context(swapped(block, "forward", compiled))
            else:
                self._turn_off(f"{type(model).__name__} does not have one layer of its cache for each block")
            yield

    def _run_block(
        self, forward: Callable[..., Any], cache: Cache, own_cache: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        args = tuple(own_cache if each is cache else each for each in args)
        kwargs = {name: own_cache if each is cache else each for name, each in kwargs.items()}
        if self._is_on:
            # These sizes are sure to change, and saying so at once saves compiling for each in turn.
            (layer,) = own_cache.layers
            sizes = [(layer.keys, 2), (layer.values, 2), (layer.cursor.columns, 0)]
            if isinstance(mask := kwargs.get("attention_mask"), Tensor):
                sizes.append((mask, mask.ndim - 1))
            for tensor, dimension in sizes:
                torch._dynamo.maybe_mark_dynamic(tensor, dimension)
            try:
                return _compiled_call(self._backend)(forward, *args, **kwargs)
            except CompilerError as error:
                cause = getattr(error, "inner_exception", error)
                if isinstance(cause, torch.OutOfMemoryError):
                    raise
                first_line = str(cause).strip().partition("\n")[0]
                self._turn_off(f"the compiler fails with {type(cause).__name__}: {first_line}")
        return forward(*args, **kwargs)

    def _turn_off(self, reason: str) -> None:
        notify_once(f"Sampling runs uncompiled: {reason}.")
        self._is_on = False


@functools.cache
def _compiled_call(backend: str) -> Callable[..., Any]:
    def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return torch.compile(call, backend=backend)
