"""The "cpu" back end: hand tensors to the numba kernels, and share the heads among threads."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from hf_pretrain.ops.cpu_runtime import run_in_parallel
from hf_pretrain.ops.wkv7 import cpu_kernels

_UPDATES_PER_THREAD = 2**18  # of an element of a state; with less to do, waking a thread costs more than it saves


def forward(inputs: Sequence[Tensor], reset: Tensor | None) -> list[Tensor]:
    """Return the output, the new state, and each token's u for the backward pass."""
    *_, value, _, _, state, _ = inputs
    results = [torch.empty_like(x) for x in (value, state, value)]
    _launch(cpu_kernels.forward, inputs, reset, *results)
    return results


def backward(
    inputs: Sequence[Tensor], reset: Tensor | None, u: Tensor, grad_output: Tensor, grad_new_state: Tensor
) -> list[Tensor]:
    """Return the gradients of `inputs`."""
    *tokens, state, _ = inputs
    gradients = [*map(torch.empty_like, tokens), torch.zeros_like(state)]
    row_grad_start_state = torch.zeros_like(state)
    _launch(cpu_kernels.backward, inputs, reset, u, grad_output, grad_new_state, *gradients, row_grad_start_state)
    return [*gradients, row_grad_start_state.sum(0)]


def _launch(kernel: Callable[..., None], inputs: Sequence[Tensor], reset: Tensor | None, *others: Tensor) -> None:
    """Run `kernel`, giving each thread an equal share of the batch's heads, which are independent."""
    receptance, log_decay, *vectors, state, start_state = inputs
    batch, time, heads, size = receptance.shape
    # The states may be weights, and FSDP cannot free the memory of a weight that NumPy has seen.
    tensors = receptance, log_decay.exp(), *vectors, state.clone(), start_state.clone(), *others
    arrays = [tensor.detach().numpy() for tensor in tensors]
    fresh = np.zeros((batch, time), bool) if reset is None else reset.contiguous().numpy()
    count = batch * heads
    threads = max(1, min(torch.get_num_threads(), receptance.numel() * size // _UPDATES_PER_THREAD, count))
    run_in_parallel(lambda n: kernel(count * n // threads, count * (n + 1) // threads, fresh, *arrays), threads)
