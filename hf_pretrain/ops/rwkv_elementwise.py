"""RWKV's token mixes, gates and squared ReLU, each in one pass over memory.

On a GPU they are Triton kernels. On a CPU the mixes and the ReLU are numba kernels, for large fp32 tensors. Everything
else goes to the plain versions, which `torch.compile` fuses by itself, together with their neighbours.
"""

import importlib.util
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from hf_pretrain.models.plain_elementwise import plain_mix_tokens, plain_sigmoid_gate, plain_squared_relu
from hf_pretrain.models.token_layout import TokenLayout
from hf_pretrain.ops.cpu_runtime import run_in_parallel
from hf_pretrain.ops.devices import can_use_triton, matmul_dtype

_ELEMENTS_PER_THREAD = 2**17  # With less than one thread's worth, a kernel saves less than its call costs.
TOKENS_PER_SUM = 32  # Threads take whole runs of these, so results do not depend on how many there are.
_HAS_NUMBA = importlib.util.find_spec("numba") is not None
_TRITON_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def mix_tokens(
    hidden: Tensor, carried: Tensor | None, layout: TokenLayout, mixes: Sequence[Tensor]
) -> tuple[list[Tensor], Tensor]:
    """Return each token blended with its predecessor by each of `mixes`, and the last token, to carry forward.

    `hidden` is (batch, time, channels), `carried` (batch, 1, channels), and each mix (1, 1, channels). The GPU's kernel
    writes the blends in autocast's dtype, ready for the matmuls that follow.
    """
    floats = hidden, *mixes, *([] if carried is None else [carried])
    if layout.mask is None and suit_triton(*floats) and _fits_mix_kernel(hidden, carried, layout.reset, mixes):
        reset = None if layout.reset is None else layout.reset.to(hidden.device)
        blends = _triton().FusedMixes.apply(hidden, carried, reset, matmul_dtype(hidden), *mixes)
        return list(blends), hidden[:, -1:].clone()
    if layout.mask is not None or not can_use_numba(*floats):
        return plain_mix_tokens(hidden, carried, layout, mixes)
    if carried is None:
        carried = torch.zeros_like(hidden[:, :1])
    reset = hidden.new_zeros(hidden.shape[:2], dtype=torch.bool) if layout.reset is None else layout.reset
    # Copies, because FSDP cannot free the memory of a weight that NumPy has seen.
    return [_Mix.apply(hidden, carried, reset, mix.clone()) for mix in mixes], hidden[:, -1:].clone()


def sigmoid_gate(gate: Tensor, values: Tensor) -> Tensor:
    """Return `sigmoid(gate) * values`."""
    if suit_triton(gate, values) and gate.shape == values.shape:
        return _triton().FusedGate.apply(gate, values)
    return plain_sigmoid_gate(gate, values)


def squared_relu(values: Tensor) -> Tensor:
    """Return `relu(values) ** 2`."""
    if suit_triton(values):
        return _triton().FusedSquaredRelu.apply(values)
    return _SquaredRelu.apply(values) if can_use_numba(values) else plain_squared_relu(values)


def suit_triton(*tensors: Tensor) -> bool:
    """Whether these are plain, non-empty tensors on one GPU where Triton works, outside compiled code."""
    if torch.compiler.is_compiling() or not tensors[0].is_cuda or tensors[0].numel() == 0:
        return False
    device = tensors[0].device
    suitable = all(_is_ordinary(x) and x.device == device and x.dtype in _TRITON_DTYPES for x in tensors)
    return suitable and can_use_triton(device, "RWKV's mixes and gates")


def _fits_mix_kernel(hidden: Tensor, carried: Tensor | None, reset: Tensor | None, mixes: Sequence[Tensor]) -> bool:
    """Whether the shapes are exactly the Triton kernel's, which neither broadcasts nor checks bounds."""
    batch, time, channels = hidden.shape
    return (
        (carried is None or carried.shape == (batch, 1, channels))
        and (reset is None or reset.shape == (batch, time))
        and 0 < len(mixes) <= _triton().MAX_MIXES
        and all(mix.shape == (1, 1, channels) for mix in mixes)
    )


def can_use_numba(*tensors: Tensor) -> bool:
    """Whether these are plain, large fp32 CPU tensors, outside compiled code."""
    if torch.compiler.is_compiling() or not _HAS_NUMBA or tensors[0].numel() < _ELEMENTS_PER_THREAD:
        return False
    return all(_is_ordinary(x) and x.is_cpu and x.dtype == torch.float32 for x in tensors)


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor is no subclass, which a kernel would bypass, and has no forward-mode tangent."""
    return type(tensor) in (Tensor, nn.Parameter) and unpack_dual(tensor).tangent is None


def _triton() -> ModuleType:
    from hf_pretrain.ops import rwkv_elementwise_triton  # Triton is optional, and slow to load.

    return rwkv_elementwise_triton


class _Mix(torch.autograd.Function):
    """One token mix on a CPU, through the numba kernels."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, carried: Tensor, reset: Tensor, mix: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, carried, reset, mix)
        output = hidden.new_empty(hidden.shape)
        _launch("mix_forward", hidden, carried, reset.flatten(), mix.flatten(), output)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, carried, reset, mix = ctx.saved_tensors
        grad_hidden = hidden.new_empty(hidden.shape)
        sums = hidden.new_zeros(-(-reset.numel() // TOKENS_PER_SUM), mix.numel())
        inputs = hidden, carried, reset.flatten(), mix.flatten(), grad
        _launch("mix_backward", *inputs, grad_hidden, sums, TOKENS_PER_SUM)
        grad_carried = (grad[:, :1] * (1 - mix)).masked_fill(reset[:, :1, None], 0)
        return grad_hidden, grad_carried, None, sums.sum(0).view_as(mix)


class _SquaredRelu(torch.autograd.Function):
    """The squared ReLU on a CPU, through the numba kernels."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        output = values.new_empty(values.shape)
        _launch("squared_relu_forward", values, output)
        ctx.save_for_backward(output)  # The next layer keeps it anyway.
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        grad_values = grad.new_empty(grad.shape)
        _launch("squared_relu_backward", *ctx.saved_tensors, grad, grad_values)
        return grad_values


def _launch(name: str, *arguments: Any) -> None:
    from hf_pretrain.ops import rwkv_elementwise_kernels  # numba is slow to load.

    run_over_tokens(getattr(rwkv_elementwise_kernels, name), *arguments)


def run_over_tokens(kernel: Callable[..., None], *arguments: Any, trailing: int = 1) -> None:
    """Run a numba kernel, splitting the first argument's tokens among threads.

    Of each tensor, the dimensions before the last `trailing` are flattened into one.
    """
    arrays = [_as_array(each, trailing) if isinstance(each, Tensor) else each for each in arguments]
    tokens, threads = len(arrays[0]), min(torch.get_num_threads(), arrays[0].size // _ELEMENTS_PER_THREAD)
    share = -(-tokens // (threads * TOKENS_PER_SUM)) * TOKENS_PER_SUM
    run_in_parallel(lambda thread: kernel(thread * share, min((thread + 1) * share, tokens), *arrays), threads)


def _as_array(tensor: Tensor, trailing: int) -> Any:
    return (tensor.flatten(0, -1 - trailing) if tensor.ndim > trailing else tensor).detach().contiguous().numpy()
