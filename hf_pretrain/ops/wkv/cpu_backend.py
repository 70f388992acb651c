"""The "cpu" back end: hand tensors to the numba kernels, and share the work among threads."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hf_pretrain.ops.cpu_threads import run_in_parallel
from hf_pretrain.ops.wkv import cpu_kernels

_ELEMENTS_PER_THREAD = 32_768  # with less to do, waking a thread costs more than it saves
_LANE_GROUP = 32  # threads split a row on whole vectors, so results do not depend on how many there are


def forward(
    decay: Tensor,
    bonus: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    reset: Tensor | None,
    state: Tensor,
    output: Tensor,
    new_state: Tensor,
    checkpoints: Tensor,
) -> None:
    fp32_output = _fp32_buffer(output)
    results = fp32_output, new_state, checkpoints
    _launch(cpu_kernels.forward, decay, bonus, key, value, mask, reset, state, *results)
    output.copy_(fp32_output)


def backward(
    decay: Tensor,
    bonus: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    reset: Tensor | None,
    checkpoints: Tensor,
    grad_output: Tensor,
    grad_new_state: Tensor,
    grad_decay: Tensor,
    grad_bonus: Tensor,
    grad_key: Tensor,
    grad_value: Tensor,
    grad_state: Tensor,
) -> None:
    row_grad_decay, row_grad_bonus = decay.new_zeros(2, key.shape[0], key.shape[2])
    fp32_grad_key, fp32_grad_value = _fp32_buffer(grad_key), _fp32_buffer(grad_value)
    inputs = checkpoints, grad_output, grad_new_state
    results = row_grad_decay, row_grad_bonus, fp32_grad_key, fp32_grad_value, grad_state
    _launch(cpu_kernels.backward, decay, bonus, key, value, mask, reset, *inputs, *results)
    torch.sum(row_grad_decay, 0, out=grad_decay)
    torch.sum(row_grad_bonus, 0, out=grad_bonus)
    grad_key.copy_(fp32_grad_key)
    grad_value.copy_(fp32_grad_value)


def _fp32_buffer(result: Tensor) -> Tensor:
    """`result` itself if it is fp32, in which case copying back does nothing."""
    return result if result.dtype == torch.float32 else torch.empty_like(result, dtype=torch.float32)


def _launch(
    kernel: Callable[..., None],
    decay: Tensor,
    bonus: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    reset: Tensor | None,
    *others: Tensor,
) -> None:
    """Give each thread an equal run of (row, channel) lanes, which are independent of one another."""
    batch, time, channels = key.shape
    arrays = [tensor.detach().float().numpy() for tensor in (decay, bonus, key, value, *others)]
    real = np.ones((batch, time), bool) if mask is None else mask.numpy()
    fresh = np.zeros((batch, time), bool) if reset is None else reset.numpy()
    groups = batch * -(-channels // _LANE_GROUP)
    threads = max(1, min(torch.get_num_threads(), key.numel() // _ELEMENTS_PER_THREAD, groups))

    def first_lane(thread: int) -> int:
        row, group = divmod(groups * thread // threads, groups // batch)
        return row * channels + group * _LANE_GROUP

    run_in_parallel(lambda thread: kernel(first_lane(thread), first_lane(thread + 1), real, fresh, *arrays), threads)
