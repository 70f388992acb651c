"""The "cpu" back end: hand tensors to the numba kernels, and share the work among threads."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from hf_pretrain.ops.cpu_runtime import run_in_parallel
from hf_pretrain.ops.wkv import cpu_kernels
from hf_pretrain.ops.wkv.custom_op import Inputs

_ELEMENTS_PER_THREAD = 32_768  # with less to do, waking a thread costs more than it saves
_LANE_GROUP = 32  # threads split a row on whole vectors, so results do not depend on how many there are


def forward(inputs: Inputs, state: Tensor, output: Tensor, new_state: Tensor, checkpoints: Tensor) -> None:
    """Fill in `output`, `new_state` and `checkpoints`."""
    fp32_output = _fp32_buffer(output)
    _launch(cpu_kernels.forward, inputs, state, fp32_output, new_state, checkpoints)
    output.copy_(fp32_output)


def backward(
    inputs: Inputs, checkpoints: Tensor, grad_output: Tensor, grad_new_state: Tensor, gradients: Sequence[Tensor]
) -> None:
    """Fill in `gradients`: those of the decay, bonus, key, value and state."""
    grad_decay, grad_bonus, grad_key, grad_value, grad_state = gradients
    row_grad_decay, row_grad_bonus = grad_decay.new_zeros(2, grad_key.shape[0], grad_key.shape[2])
    fp32_grad_key, fp32_grad_value = _fp32_buffer(grad_key), _fp32_buffer(grad_value)
    results = row_grad_decay, row_grad_bonus, fp32_grad_key, fp32_grad_value, grad_state
    _launch(cpu_kernels.backward, inputs, checkpoints, grad_output, grad_new_state, *results)
    torch.sum(row_grad_decay, 0, out=grad_decay)
    torch.sum(row_grad_bonus, 0, out=grad_bonus)
    grad_key.copy_(fp32_grad_key)
    grad_value.copy_(fp32_grad_value)


def _fp32_buffer(result: Tensor) -> Tensor:
    """Return an fp32 tensor to compute `result` in: `result` itself if it is fp32, so that copying back is free."""
    return result if result.dtype == torch.float32 else torch.empty_like(result, dtype=torch.float32)


def _launch(kernel: Callable[..., None], inputs: Inputs, *others: Tensor) -> None:
    """Run `kernel`, giving each thread an equal range of lanes. A lane is one channel of one row, and independent."""
    decay, bonus, key, value, mask, reset = inputs
    batch, time, channels = key.shape
    decay, bonus = decay.clone(), bonus.clone()  # FSDP cannot free the memory of a weight that NumPy has seen.
    arrays = [tensor.detach().float().numpy() for tensor in (decay, bonus, key, value, *others)]
    real = np.ones((batch, time), bool) if mask is None else mask.numpy()
    fresh = np.zeros((batch, time), bool) if reset is None else reset.numpy()
    groups = batch * -(-channels // _LANE_GROUP)
    threads = max(1, min(torch.get_num_threads(), key.numel() // _ELEMENTS_PER_THREAD, groups))

    def first_lane(thread: int) -> int:
        row, group = divmod(groups * thread // threads, groups // batch)
        return row * channels + group * _LANE_GROUP

    run_in_parallel(lambda thread: kernel(first_lane(thread), first_lane(thread + 1), real, fresh, *arrays), threads)
