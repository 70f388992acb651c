"""Compile the fused loss's and RWKV's elementwise kernels for one GPU, as `wkv/compile_triton.py` does WKV's.

Run as `python -m tests.ops.compile_fused_kernels TARGET`.
"""

import json
import sys

import torch

from hf_pretrain.ops import rwkv7_heads_triton
from hf_pretrain.ops.chunked_cross_entropy import LossOptions
from hf_pretrain.ops.cross_entropy_triton import losses_and_gradient
from hf_pretrain.ops.rwkv_elementwise_triton import FusedGate, FusedMixes, FusedSquaredRelu
from hf_pretrain.ops.triton_common import write_zero
from tests.ops.wkv.compile_triton import TARGETS, compile_launches

PLAIN, EVERYTHING = LossOptions(0.0, 0.0, True, 1.0, None), LossOptions(0.1, 1e-4, True, 0.5, 30.0)


def launch_loss(vocab_size, options, dtype, gradient_dtype):
    def buffer(dtype):
        return torch.empty(3, vocab_size + -vocab_size % 16, dtype=dtype)[:, :vocab_size]

    targets = torch.zeros(3, dtype=torch.long)
    gradient = gradient_dtype and buffer(gradient_dtype)
    losses_and_gradient(buffer(dtype), targets, options, 1.0, torch.empty(3), gradient)


def launch_rwkv(dtype, count, carries, resets):
    hidden, mix = torch.zeros(2, 40, 768, requires_grad=True), torch.zeros(1, 1, 768)
    carried = torch.zeros(2, 1, 768) if carries else None
    reset = torch.zeros(2, 40, dtype=torch.bool) if resets else None
    key, gate, *_ = FusedMixes.apply(hidden, carried, reset, dtype, *[mix] * count)
    FusedGate.apply(gate, FusedSquaredRelu.apply(key)).sum().backward()


def launch_rwkv7_heads(size):
    x, weights = torch.zeros(2, 40, 6, size, dtype=torch.bfloat16), torch.zeros(3, 6, size)
    for name, arguments in {
        "split_key_forward": [x, x, weights, *[x] * 3],
        "split_key_backward": [x, x, weights, *[x] * 5, weights],
        "read_out_forward": [*[x] * 5, weights, x, 64e-5],
        "read_out_backward": [*[x] * 5, weights, *[x] * 6, weights, 64e-5],
    }.items():
        rwkv7_heads_triton.launch(getattr(rwkv7_heads_triton, name), *arguments)


if __name__ == "__main__":
    launches = compile_launches(TARGETS[sys.argv[1]])
    write_zero[(1,)](torch.empty(1))
    launch_loss(125_696, PLAIN, torch.bfloat16, torch.bfloat16)
    launch_loss(25_426, EVERYTHING, torch.float16, torch.float16)
    launch_loss(205, PLAIN._replace(z_loss_weight=5e-5), torch.float32, torch.bfloat16)
    launch_loss(50_257, PLAIN, torch.float32, None)
    launch_rwkv(torch.bfloat16, 3, carries=True, resets=True)
    launch_rwkv(torch.float16, 2, carries=False, resets=False)
    launch_rwkv7_heads(64)
    print(json.dumps(launches))
