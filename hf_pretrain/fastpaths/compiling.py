"""`torch_compile`, block by block: all layers share one graph, so a deep model compiles as fast as a shallow one."""

import functools
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend, TorchDynamoPlugin, is_compiled_module
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_pretrain.distributed.shards import has_sharded_layers
from hf_pretrain.errors import notify_once
from hf_pretrain.fastpaths.internals import CompilerError, call_compiled, checkpoint_function, with_traceable_outputs
from hf_pretrain.fastpaths.patching import swapped

_WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


class Compiler:
    """Compiles with the settings that Trainer gave accelerate. If that fails, it gives a notice and runs uncompiled.

    Args:
        wanted: Whether the trainer compiles through this class. If not, accelerate compiles the entire model.
        gathers_weights: Whether hooks inside each layer gather its weights, as under ZeRO-3. They would break a
            block into dozens of graphs, which would keep the gathered weights for the backward pass.
    """

    def __init__(self, accelerator: Accelerator, model: nn.Module, wanted: bool, gathers_weights: bool) -> None:
        self._gathers_weights = gathers_weights
        self._state = accelerator.state
        plugin = self._state.dynamo_plugin
        self._replaces_accelerate = wanted and plugin.backend != DynamoBackend.NO and not is_compiled_module(model)
        self.enabled = self._replaces_accelerate
        self._options = plugin.to_kwargs()
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        if self.enabled and accelerator.device.type == "cuda":
            self._fit_to_cuda()

    def _fit_to_cuda(self) -> None:
        """Turn CUDA graphs off, and make torch's two TF32 switches agree.

        CUDA graphs treat each compiled call as a new step, and reuse the memory of the last call's results. Here those
        are the next block's input, or gradients that are still being accumulated.
        """
        mode = self._options.get("mode", "default")
        if self._options["backend"] == "cudagraphs":
            notify_once("torch_compile is ignored: blocks are compiled one by one, which rules out CUDA graphs.")
            self.enabled = False
        elif mode in _WITHOUT_CUDA_GRAPHS:
            self._options["mode"] = _WITHOUT_CUDA_GRAPHS[mode]
            notify_once(
                f"torch_compile_mode is {self._options['mode']}, not {mode}: blocks are compiled one by one, which "
                "rules out CUDA graphs."
            )
        # Trainer turns TF32 on by torch's new switch. The autotuner reads the old one, and raises if they differ.
        if mode.startswith("max-autotune") and torch.backends.cuda.matmul.fp32_precision == "tf32":
            torch.backends.cuda.matmul.allow_tf32 = True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": {}}  # A hyperparameter search pickles the trainer.

    def in_charge(self) -> AbstractContextManager[None]:
        """Keep accelerate from compiling the entire model when it prepares it, for a `with` block."""
        if not self._replaces_accelerate:
            return nullcontext()
        return swapped(self._state, "dynamo_plugin", TorchDynamoPlugin(backend="no"))

    def run(self, function: Callable[..., Any], *args: Any, checkpoint: Callable[..., Any] | None = None) -> Any:
        """Call `function(*args)`, compiled if the compiler is on. Pass the same function object every time.

        Args:
            checkpoint: A layer's activation checkpointing function, to call it through.
        """
        if self.enabled and self._gathers_weights:
            notify_once("torch_compile is ignored: ZeRO-3 gathers weights inside each layer. Use a lower stage.")
            self.enabled = False
        return self._run(function, lambda run: run(*args) if checkpoint is None else checkpoint(run, *args))

    @contextmanager
    def compiling_blocks(self, model: nn.Module) -> Iterator[None]:
        """Run the model's repeated blocks compiled, for a `with` block. A CPU gets one graph for the entire model."""
        with ExitStack() as stack:
            if self.enabled:
                for region in self._regions(model):
                    stack.enter_context(swapped(region, "forward", self._compiled_forward(region)))
            yield

    def _regions(self, model: Any) -> list[nn.Module]:
        """Return the modules to compile, each as a unit."""
        if self._gathers_weights:
            notify_once(
                "Under ZeRO-3 torch_compile fuses only the norms. For most decoders, use_liger_kernel does more."
            )
            return [module for module in model.modules() if type(module).__name__.endswith("Norm")]
        if next(model.parameters()).is_cpu and not (model.is_activation_checkpointing or has_sharded_layers(model)):
            return [model]
        return _blocks_of(model) or [model]

    def _compiled_forward(self, block: nn.Module) -> Callable[..., Any]:
        """Return a compiled `forward` for `block`. Checkpointing stays outside, where side effects cannot break it."""
        forward: Any = block.forward
        if not isinstance(block, GradientCheckpointingLayer) or "forward" in vars(block):
            return lambda *args, **kwargs: self._run(_call, lambda run: run(forward, *args, **kwargs))

        def compiled_forward(*args: Any, **kwargs: Any) -> Any:
            def call(run: Callable[..., Any]) -> Any:
                # `__wrapped__` is the layer's own forward pass, without transformers' checkpointing around it.
                bound = with_traceable_outputs(functools.partial(run, forward.__wrapped__, block, **kwargs))
                return checkpoint_function(block)(bound, *args)

            return self._run(_call, call)

        return compiled_forward

    def _run(self, function: Callable[..., Any], call: Callable[[Callable[..., Any]], Any]) -> Any:
        """Return `call(compiled function)`, or `call(function)` if the compiler is off or fails.

        After a failure, `call` runs again from its start, which discards any checkpoint that it had begun.
        """
        if self.enabled:
            try:
                if function not in self._compiled:
                    self._compiled[function] = torch.compile(function, **self._options)
                return call(functools.partial(call_compiled, self._compiled[function]))
            except CompilerError as error:
                cause = getattr(error, "inner_exception", error)
                if isinstance(cause, torch.OutOfMemoryError):
                    raise
                first_line = str(cause).strip().partition("\n")[0]
                notify_once(
                    f"torch_compile failed, so the run goes on uncompiled: {type(cause).__name__}: {first_line}"
                )
                self.enabled = False
                # torch 2.11's `checkpoint` keeps its saved-tensor hooks in force for as long as its frame lives.
                traceback.clear_frames(error.__traceback__)
        return call(function)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`. Compiling this once gives all blocks one cache of graphs."""
    return function(*args, **kwargs)


def _blocks_of(module: nn.Module) -> list[nn.Module]:
    """Return the members of the outermost `ModuleList`s, which are the model's layers."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in _blocks_of(child)]
