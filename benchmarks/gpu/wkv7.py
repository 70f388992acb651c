"""RWKV-7's recurrence alone: fla-core's kernels, as `wkv7` calls them, against the chunked form."""

import importlib.util
from functools import partial

import torch

from benchmarks.comparisons import wkv7
from benchmarks.comparisons.wkv import Shape, forward_and_backward
from benchmarks.gpu.comparison import Comparison, time_calls
from benchmarks.harness.settings import Settings
from benchmarks.harness.training import OURS
from benchmarks.harness.turns import Clock, Side


def calls(backend: str, shape: Shape, settings: Settings, clock: Clock) -> None:
    inputs = wkv7.random_inputs(shape, settings.dtype, "cuda")
    function = partial(wkv7.ours, backend=backend)
    time_calls(partial(forward_and_backward, function, inputs, torch.randn_like(inputs[3])), settings, clock)


def comparisons(settings: Settings) -> list[Comparison]:
    if not importlib.util.find_spec("fla"):
        return []
    shape = (1, 4, 1, 16) if settings.quick else (8, 4096, 16, 64)
    backends = {OURS: "fla", "the chunked form": "chunked"}
    sides: dict[str, Side] = {name: partial(calls, backend, shape, settings) for name, backend in backends.items()}
    return [
        Comparison(
            title="WKV-7 alone",
            about="Forward and backward at batch {}, length {:,} and {} heads of {}.".format(*shape),
            sides=sides,
            tokens=shape[0] * shape[1],
            flops=None,
            figures=lambda results: {},
            rehearsals=sides,
        )
    ]
