"""The "triton" back end: allocate scratch space and launch the kernels."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from hf_pretrain.ops.wkv import triton_backward, triton_forward
from hf_pretrain.ops.wkv.custom_op import Inputs
from hf_pretrain.ops.wkv.triton_forward import LANES


def forward(inputs: Inputs, state: Tensor, output: Tensor, new_state: Tensor, checkpoints: Tensor) -> None:
    """Fill in `output`, `new_state` and `checkpoints`."""
    decay, bonus, key, value, mask, reset = inputs
    batch, time, channels = key.shape
    chunks = checkpoints.shape[1] - 1
    sizes, lanes = (batch, time, chunks, channels), batch * channels
    tokens = key, value, _as_bytes(mask), _as_bytes(reset)
    summaries = decay.new_empty(batch, chunks, triton_forward.SUMMARY_FIELDS.value, channels)

    with torch.cuda.device_of(key):  # Triton launches on the current device, wherever the tensors are
        _launch(triton_forward.summarize, lanes * chunks, decay, *tokens, summaries, *sizes)
        _launch(triton_forward.chain, lanes, decay, state, summaries, checkpoints, new_state, batch, chunks, channels)
        _launch(triton_forward.replay, lanes * chunks, decay, bonus, *tokens, checkpoints, output, *sizes)


def backward(
    inputs: Inputs, checkpoints: Tensor, grad_output: Tensor, grad_new_state: Tensor, gradients: Sequence[Tensor]
) -> None:
    """Fill in `gradients`: those of the decay, bonus, key, value and state."""
    grad_decay, grad_bonus, grad_key, grad_value, grad_state = gradients
    decay, bonus, key, value, mask, reset = inputs
    batch, time, channels = key.shape
    chunks = checkpoints.shape[1] - 1
    sizes, lanes = (batch, time, chunks, channels), batch * channels
    reads = decay, bonus, key, value, _as_bytes(mask), _as_bytes(reset), checkpoints, grad_output
    summaries = decay.new_empty(batch, chunks, triton_backward.SUMMARY_FIELDS.value, channels)
    adjoints = decay.new_empty(batch, chunks, 3, channels)
    grad_parameters = decay.new_empty(batch * chunks, 2, channels)  # summed afterwards: atomics are not deterministic

    with torch.cuda.device_of(key):
        _launch(triton_backward.summarize, lanes * chunks, *reads, summaries, *sizes)
        links = decay, checkpoints, grad_new_state, summaries, adjoints, grad_state
        _launch(triton_backward.chain, lanes, *links, batch, chunks, channels)
        _launch(triton_backward.replay, lanes * chunks, *reads, adjoints, grad_parameters, grad_key, grad_value, *sizes)
    torch.sum(grad_parameters[:, 0], 0, out=grad_decay)
    torch.sum(grad_parameters[:, 1], 0, out=grad_bonus)


def _as_bytes(flags: Tensor | None) -> Tensor | None:
    return None if flags is None else flags.view(torch.uint8)


def _launch(kernel: triton.JITFunction, lanes: int, *arguments: Tensor | int | None) -> None:
    """Launch `kernel` with one GPU thread for each lane."""
    warp_size = 64 if torch.version.hip else 32
    grid = (triton.cdiv(lanes, LANES.value),)
    kernel[grid](*arguments, num_warps=LANES.value // warp_size, enable_fp_fusion=True)
