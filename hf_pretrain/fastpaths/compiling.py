"""`torch_compile`, block by block: all layers share one graph, so a deep model starts as soon as a shallow one."""

import functools
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend, TorchDynamoPlugin, is_compiled_module
from torch import nn
from torch._dynamo.exc import TorchDynamoException
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils.output_capturing import _active_collector

from hf_pretrain.errors import notify_once
from hf_pretrain.fastpaths.patching import swapped

_DYNAMO_SETTINGS = {
    "optimize_ddp": False,  # DDP already reduces between blocks, and would cut each into more graphs.
    "recompile_limit": 64,  # Each kind of block has a graph for training and one for evaluation, on shared code.
}
_WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


class Compiler:
    """Compiles with the settings that Trainer gave accelerate. If that fails, it says so and runs uncompiled.

    Args:
        wanted: Whether the trainer uses this. If not, accelerate compiles the whole model as usual.
        gathers_weights: Whether hooks gather each layer's weights as it is called, as under ZeRO-3. They would break a
            block into dozens of graphs, which would keep the gathered weights for the backward pass.
    """

    def __init__(self, accelerator: Accelerator, model: nn.Module, wanted: bool, gathers_weights: bool) -> None:
        self._gathers_weights = gathers_weights
        self._state = accelerator.state
        plugin = self._state.dynamo_plugin
        self._is_in_charge = wanted and plugin.backend != DynamoBackend.NO and not is_compiled_module(model)
        self.enabled = self._is_in_charge
        self._options = plugin.to_kwargs()
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        if self.enabled and accelerator.device.type == "cuda":
            self._fit_to_cuda()

    def _fit_to_cuda(self) -> None:
        """CUDA graphs take each compiled call for a new step, and reuse the memory of the last one's results.

        Here those are the next block's input, or gradients that are still being accumulated.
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
        """Inside, accelerate does not compile the whole model as it prepares it."""
        if not self._is_in_charge:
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
        """Inside, each of the model's repeated blocks runs compiled. A CPU gets one graph for the whole model."""
        with ExitStack() as stack:
            for region in self._regions(model) if self.enabled else ():
                stack.enter_context(swapped(region, "forward", self._compiled_forward(region)))
            yield

    def _regions(self, model: Any) -> list[nn.Module]:
        if self._gathers_weights:
            notify_once(
                "Under ZeRO-3 torch_compile fuses only the norms. For most decoders, use_liger_kernel does more."
            )
            return [module for module in model.modules() if type(module).__name__.endswith("Norm")]
        if next(model.parameters()).is_cpu and not model.is_activation_checkpointing:
            return [model]
        return _blocks_of(model) or [model]

    def _compiled_forward(self, block: nn.Module) -> Callable[..., Any]:
        """Checkpointing stays outside the graph, where any side effect in the block would break it."""
        forward: Any = block.forward
        if not isinstance(block, GradientCheckpointingLayer) or "forward" in vars(block):
            return lambda *args, **kwargs: self._run(_call, lambda run: run(forward, *args, **kwargs))

        def compiled_forward(*args: Any, **kwargs: Any) -> Any:
            def call(run: Callable[..., Any]) -> Any:
                bound = _collecting(functools.partial(run, forward.__wrapped__, block, **kwargs))
                if block.gradient_checkpointing and block.training and torch.is_grad_enabled():
                    return block._gradient_checkpointing_func(bound, *args)
                return bound(*args)

            return self._run(_call, call)

        return compiled_forward

    def _run(self, function: Callable[..., Any], call: Callable[[Callable[..., Any]], Any]) -> Any:
        """`call` is given the function to use. It is called anew after a failure, which discards its checkpoint."""
        if self.enabled:
            try:
                if function not in self._compiled:
                    self._compiled[function] = torch.compile(function, **self._options)
                return call(functools.partial(_with_compiler_settings, self._compiled[function]))
            except TorchDynamoException as error:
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
    return function(*args, **kwargs)


def _collecting(block: Callable[..., Any]) -> Callable[..., Any]:
    """Let the hooks that collect a block's inner outputs, such as router logits, be traced.

    They find the model's collector in a context variable, which would break the graph. Each call gets an empty one in
    its place, so that all blocks, and their recomputation, look alike to the compiler.
    """
    of_model = _active_collector.get() or {}
    names = [name for name, outputs in of_model.items() if isinstance(outputs, list) and name != "hidden_states"]

    def call(*args: Any) -> Any:
        nonlocal of_model
        of_block: dict[str, list[Any]] = {name: [] for name in names}
        with swapped(_active_collector, "compiling", True), swapped(_active_collector, "global_var", of_block):
            result = block(*args)
        for name in of_model.keys() & names:
            of_model[name] += of_block[name]
        of_model = {}  # A recomputation adds nothing.
        return result

    return call


def _with_compiler_settings(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `compiled`, in a forward pass or in its recomputation, which must save the same tensors.

    So the oldest graph that fits has to run. Dynamo would take the one that it used last, and that may be a graph for
    any shape, made since the forward pass.
    """
    set_lru_cache = torch._C._dynamo.eval_frame._set_lru_cache  # type: ignore[attr-defined]
    set_lru_cache(False)
    try:
        # The backward graph is compiled at once, while a failure can still be answered by running the block again.
        with (
            torch._dynamo.config.patch(_DYNAMO_SETTINGS),
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        ):
            return compiled(*args, **kwargs)
    finally:
        set_lru_cache(True)


def _blocks_of(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of layers."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in _blocks_of(child)]
