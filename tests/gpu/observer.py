"""Records what code does on a CUDA device: its kernels, the host's waits, and Dynamo's work.

One implementation serves a card and the simulated device. It wraps kernels in the dispatcher, which Dynamo does not
see and compiled graphs still go through, and it finds waits with `torch.cuda.set_sync_debug_mode`.
"""

import contextlib
import functools
import sys
import threading
import warnings
from collections import Counter
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch._dynamo import convert_frame
from torch._dynamo.utils import counters
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes
from transformers import TrainerCallback
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from tests.gpu import simulated

aten = torch.ops.aten
_SYNC_MESSAGE = "called a synchronizing CUDA operation"
_NOT_CALLERS = (*torch.__path__, *simulated.__path__, warnings.__file__, __file__)


class SdpaCall(NamedTuple):
    query: tuple[int, ...]
    key: tuple[int, ...]
    dtype: torch.dtype
    cudnn_allowed: bool  # cuDNN builds a plan for each new shape that it is given.


@dataclass
class Observation:
    """Each field is a `Counter`, so `.total()` is the number, and a failed assertion shows the details."""

    kernels: Counter = field(default_factory=Counter)  # "flash_forward", "flash_backward", "sdpa", or a Triton name
    sdpa: Counter = field(default_factory=Counter)  # by `SdpaCall`
    reads: Counter = field(default_factory=Counter)  # waits for a result, by "folder/file.py:line"
    uploads: Counter = field(default_factory=Counter)  # copies to the device that block or are not pinned, likewise
    graphs: Counter = field(default_factory=Counter)  # graphs that Dynamo compiled, under "compiled"
    graph_breaks: Counter = field(default_factory=Counter)  # by reason
    recompiles: Counter = field(default_factory=Counter)  # by the guards that failed

    @property
    def attention_calls(self):
        return self.kernels["flash_forward"] + self.kernels["sdpa"]

    @property
    def waits(self):
        return self.reads + self.uploads

    @property
    def cudnn_shapes(self):
        return {call for call in self.sdpa if call.cudnn_allowed}

    def __add__(self, other):
        return Observation(*(getattr(self, each.name) + getattr(other, each.name) for each in fields(self)))


@contextlib.contextmanager
def observe():
    """Yield the `Observation` of the block, which is complete once the block ends. Blocks cannot be nested."""
    seen = Observation()
    with _watch_attention(seen), _watch_triton(seen), _watch_waits(seen), _watch_dynamo(seen):
        yield seen


@contextlib.contextmanager
def observe_steps(trainer):
    """Yield a list that gains an `Observation` for each optimizer step of `trainer.train()`.

    A step runs from the end of the one before, so it includes fetching its batches and the earlier step's logging and
    saving. The first also includes the set-up: probes, compiling and the optimizer's state.
    """
    with contextlib.ExitStack() as current:
        callback = _StepObserver(current)
        trainer.add_callback(callback)
        try:
            yield callback.steps
        finally:
            trainer.remove_callback(callback)


class _StepObserver(TrainerCallback):
    def __init__(self, current):
        self.steps, self.current = [], current
        self.seen = current.enter_context(observe())

    def on_step_end(self, *args, **kwargs):
        self.current.close()
        self.steps.append(self.seen)
        self.seen = self.current.enter_context(observe())


@contextlib.contextmanager
def _wrapped_kernels(wrappers):
    """Put each wrapper around the kernel of its (operator, dispatch key). It takes that kernel, then the arguments."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            originals = {(op, key): torch.library.get_kernel(op, key) for op, key in wrappers}
            for (op, key), wrapper in wrappers.items():
                kernel = functools.partial(_call_wrapper, wrapper, originals[op, key], key)
                library.impl(op, kernel, key, with_keyset=True, allow_override=True)
        yield


@torch._disable_dynamo
def _call_wrapper(wrapper, original, key, keys, /, *args, **kwargs):
    # A mode that is still active this far down has been bypassed, and would lead from `original` back to the wrapper.
    with _disable_current_modes() if key == "CUDA" else contextlib.nullcontext():
        return wrapper(functools.partial(original.call_boxed, keys), *args, **kwargs)


def _watch_attention(seen):
    thread = threading.local()

    def record(name, cudnn_enabled, kernel, /, *args, **kwargs):
        # SDPA calls one of its kernels, which may call flash attention. Only the outermost call counts.
        if getattr(thread, "in_attention", False) or is_fake(args[0]):
            return kernel(*args, **kwargs)
        seen.kernels[name] += 1
        if name == "sdpa":
            query, key = args[:2]
            allowed = cudnn_enabled() and query.element_size() == 2
            seen.sdpa[SdpaCall(tuple(query.shape), tuple(key.shape), query.dtype, allowed)] += 1
        thread.in_attention = True
        try:
            return kernel(*args, **kwargs)
        finally:
            thread.in_attention = False

    def recording(name, cudnn_enabled=lambda: False):
        return functools.partial(record, name, cudnn_enabled)

    sdpa = recording("sdpa", torch.backends.cuda.cudnn_sdp_enabled)
    return _wrapped_kernels(
        {
            (aten._flash_attention_forward.default, "CUDA"): recording("flash_forward"),
            (aten._flash_attention_backward.default, "CUDA"): recording("flash_backward"),
            (aten.scaled_dot_product_attention.default, "AutogradCUDA"): sdpa,
            # A compiled graph holds the kernel that SDPA chose while it was traced.
            (aten._scaled_dot_product_cudnn_attention.default, "CUDA"): recording("sdpa", lambda: True),
            (aten._scaled_dot_product_flash_attention.default, "CUDA"): recording("sdpa"),
            (aten._scaled_dot_product_efficient_attention.default, "CUDA"): recording("sdpa"),
            **{
                (getattr(aten, f"_scaled_dot_product_{kernel}_attention_backward").default, "CUDA"): recording(
                    "sdpa_backward"
                )
                for kernel in ("cudnn", "flash", "efficient")
            },
        }
    )


@contextlib.contextmanager
def _watch_triton(seen):
    def counting(run):
        @torch._disable_dynamo
        def launch(kernel, *args, **kwargs):
            if not kernel.fn.__module__.startswith("torch._inductor"):  # On a card, those have another launcher.
                seen.kernels[kernel.fn.__name__] += 1
            return run(kernel, *args, **kwargs)

        return launch

    with (
        mock.patch.object(JITFunction, "run", counting(JITFunction.run)),
        mock.patch.object(InterpretedFunction, "run", counting(InterpretedFunction.run)),
    ):
        yield


def _caller():
    """The innermost source line outside torch, or "backward" on the autograd engine's own thread."""
    frame = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
    if frame is None:
        return "backward"
    path = Path(frame.f_code.co_filename)
    return f"{path.parent.name}/{path.name}:{frame.f_lineno}"


@contextlib.contextmanager
def _sync_debug_mode(mode):
    previous = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)


@contextlib.contextmanager
def _watch_waits(seen):
    show_warning = warnings.showwarning

    def on_warning(message, *args, **kwargs):
        if _SYNC_MESSAGE in str(message):
            seen.reads[_caller()] += 1
        else:
            show_warning(message, *args, **kwargs)

    # The debug mode does not tell an upload from a read, and misses one that waits because its source is not pinned.
    def copy(kernel, destination, source, non_blocking=False):
        if not isinstance(source, torch.Tensor):
            return destination.fill_(source)
        if source.is_cuda or not source.numel() or (non_blocking and source.is_pinned()):
            return kernel(destination, source, non_blocking)
        seen.uploads[_caller()] += 1
        with _sync_debug_mode("default"):
            return kernel(destination, source, non_blocking)

    # It also misses explicit waits.
    def counting(synchronize):
        @functools.wraps(synchronize)
        def wait(*args, **kwargs):
            seen.reads[_caller()] += 1
            with _sync_debug_mode("default"):
                return synchronize(*args, **kwargs)

        return wait

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("always", _SYNC_MESSAGE)
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.showwarning = on_warning
        stack.enter_context(_wrapped_kernels({(aten.copy_.default, "CUDA"): copy}))
        for owner in (torch.cuda, torch.accelerator, torch.cuda.Event):
            stack.enter_context(mock.patch.object(owner, "synchronize", counting(owner.synchronize)))
        stack.enter_context(_sync_debug_mode("warn"))
        yield


@contextlib.contextmanager
def _watch_dynamo(seen):
    explain = convert_frame.get_and_maybe_log_recompilation_reasons

    def on_recompile(*args, **kwargs):
        reasons = explain(*args, **kwargs)
        seen.recompiles["; ".join(reasons)] += 1
        return reasons

    graphs, breaks = counters["stats"]["unique_graphs"], counters["graph_break"].copy()
    with mock.patch.object(convert_frame, "get_and_maybe_log_recompilation_reasons", on_recompile):
        yield
    seen.graphs += Counter(compiled=counters["stats"]["unique_graphs"] - graphs)
    seen.graph_breaks += counters["graph_break"] - breaks
