"""Checks, then times, RWKV-7's CPU kernel against the chunked form and a loop over tokens.

A call is forward and backward through the public `wkv7`, allocation included.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.comparisons.wkv import Implementation, Shape, check, forward_and_backward, repeat_in_laps
from benchmarks.harness.report import Report, mebibytes, spread
from benchmarks.harness.settings import Settings
from benchmarks.harness.turns import Clock, take_turns
from benchmarks.timing import markdown_table

SHAPE = (2, 1024, 8, 64)
KERNEL, CHUNKED, LOOP = "the CPU kernel", "the chunked form", "the reference's loop over tokens"
BACKENDS = {KERNEL: "cpu", CHUNKED: "chunked", LOOP: "reference"}


def ours(*inputs: Tensor, backend: str) -> tuple[Tensor, ...]:
    from hf_pretrain.ops import wkv7

    return wkv7(*inputs, backend=backend)


def random_inputs(shape: Shape, dtype: torch.dtype, device: str) -> list[Tensor]:
    """Return the six vectors as the model makes them. The log decay is always fp32."""
    receptance, key, value, removed, rate, decay = torch.randn(6, *shape, device=device)
    removed = F.normalize(removed, dim=-1)
    others = (x.to(dtype) for x in (key, value, -removed, removed * rate.sigmoid()))
    return [receptance.to(dtype), -math.exp(-0.5) * (2 * decay - 2).sigmoid(), *others]


def calls(function: Implementation, shape: Shape, clock: Clock) -> None:
    small, inputs = (random_inputs(each, torch.float32, "cpu") for each in ((1, 2, *shape[2:]), shape))
    forward_and_backward(function, small, small[3])  # Loading a compiler is no part of the added memory.
    repeat_in_laps(partial(forward_and_backward, function, inputs, torch.randn_like(inputs[3])), clock)


def compare(settings: Settings) -> Report:
    torch.manual_seed(0)
    shape = (2, 70, 2, 16) if settings.quick else SHAPE
    functions = {name: partial(ours, backend=backend) for name, backend in BACKENDS.items()}
    inputs = random_inputs(shape, torch.float32, "cpu")
    errors = [check(name, functions[name], functions[LOOP], inputs) for name in (KERNEL, CHUNKED)]
    results = take_turns({name: partial(calls, each, shape) for name, each in functions.items()}, settings, seconds=20)

    rows = []
    for name, side in results.items():
        verdict = "" if name == KERNEL else f"**{side.median / results[KERNEL].median:.1f}x** the speed"
        rows.append([name, spread(side), mebibytes(side.added_bytes), verdict])
    about = (
        "Batch {}, length {:,} and {} heads of {}, in fp32 on random inputs. The largest relative error against fp64 "
        "is {:.0e} for the kernel and {:.0e} for the chunked form."
    ).format(*shape, *errors)
    table = markdown_table(["", "forward and backward", "added memory", "the kernel against it"], rows)
    return Report([about, table], results, packages=["numba"])
