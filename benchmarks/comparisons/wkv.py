"""Checks, then times, the WKV kernels that this machine has.

A call is forward and backward through the public `wkv`, allocation included. It is set beside the textbook recurrence
as a PyTorch loop, and beside a copy of as many bytes as any implementation must read and write.
"""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness.report import Report, mebibytes, spread
from benchmarks.harness.settings import Settings
from benchmarks.harness.turns import Clock, Measurement, take_turns
from benchmarks.timing import markdown_table

Implementation = Callable[..., tuple[Tensor, ...]]
Shape = tuple[int, ...]

SHAPES = {"cpu": (4, 1024, 512), "cuda": (12, 1024, 512)}
AWKWARD_SHAPES = [(1, 1, 1), (3, 203, 77)]
LOOP, COPY = "a PyTorch loop over `unbind`", "copying the same traffic"
SECONDS_PER_LAP = 0.1


def unbind_loop(time_decay: Tensor, time_first: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor]:
    """The leanest stable loop: no mask, reset or state, and no gradient through the maxima."""
    decay, outputs = -time_decay.exp(), []
    numerator = denominator = time_decay.new_zeros(key[:, 0].shape)
    scale = torch.full_like(numerator, -1e38)
    for k, v in zip(key.unbind(1), value.unbind(1), strict=True):
        boosted, decayed = k + time_first, scale + decay
        top = torch.maximum(scale, boosted.detach())
        past, present = (scale - top).exp(), (boosted - top).exp()
        outputs.append((past * numerator + present * v) / (past * denominator + present))
        scale = torch.maximum(decayed.detach(), k.detach())
        past, present = (decayed - scale).exp(), (k - scale).exp()
        numerator, denominator = past * numerator + present * v, past * denominator + present
    return (torch.stack(outputs, 1).to(value.dtype),)


def ours(*inputs: Tensor, backend: str) -> tuple[Tensor, ...]:
    from hf_pretrain.ops import wkv

    return wkv(*inputs, backend=backend)


def fla(time_decay: Tensor, time_first: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    """Its state is the numerator, the denominator and their shared exponent."""
    from fla.ops.rwkv4 import fused_recurrent_rwkv4

    state = key.new_zeros(len(key), 3, 1, key.shape[2])
    state[:, 2] = -1e38
    return fused_recurrent_rwkv4(time_decay, time_first, key, value, state)


def random_inputs(shape: Shape, dtype: torch.dtype, device: str) -> list[Tensor]:
    time_decay, time_first = torch.linspace(-5, 3, shape[2], device=device), torch.randn(shape[2], device=device)
    key, value = (torch.randn(shape, dtype=dtype, device=device) for _ in range(2))
    return [time_decay, time_first, 2 * key, value]


def forward_and_backward(function: Implementation, inputs: Sequence[Tensor], grad_output: Tensor) -> tuple[Tensor, ...]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)[0]
    return output.detach(), *torch.autograd.grad(output, leaves, grad_output, materialize_grads=True)


def check(name: str, function: Implementation, exact: Implementation, inputs: Sequence[Tensor]) -> float:
    """Return the largest relative RMS error among the output and gradients. Raise if one is out of tolerance."""
    grad_output = torch.randn_like(inputs[3])
    expected = forward_and_backward(exact, [tensor.double() for tensor in inputs], grad_output.double())
    errors = []
    for actual, wanted in zip(forward_and_backward(function, inputs, grad_output), expected, strict=True):
        errors.append(float((actual - wanted).norm() / (wanted.norm() or 1)))
        if not errors[-1] < max(1e-4, torch.finfo(actual.dtype).eps):
            shape, dtype = tuple(inputs[2].shape), inputs[2].dtype
            raise ArithmeticError(f"{name} is wrong at {shape} in {dtype}: relative error {errors[-1]:.1e}")
    return max(errors)


def check_options(backend: str, device: str) -> None:
    """Masks, resets and a state carried between two calls, in every dtype."""
    from hf_pretrain.ops import wkv

    def twice(w: Tensor, u: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        return wkv(w, u, k, v, wkv(w, u, k, v, **options)[1], **options)

    for shape in AWKWARD_SHAPES:
        draw = torch.rand(shape[:2], device=device)
        flagged = partial(twice, mask=draw.flip(1) < 0.8, reset=draw < 0.02)
        function, exact = (partial(flagged, backend=name) for name in (backend, "reference"))
        for dtype in torch.float32, torch.bfloat16, torch.float16:
            check(backend, function, exact, random_inputs(shape, dtype, device))


def calls(function: Implementation | None, shape: Shape, settings: Settings, clock: Clock) -> None:
    """A side whose lap is the mean of many calls. Without a function, it copies."""
    inputs = random_inputs(shape, settings.dtype, settings.device)
    grad_output = torch.randn_like(inputs[3])
    call: Callable[[], object]
    if function is None:  # Forward reads two tensors and writes one; backward reads three and writes two.
        source = torch.stack([grad_output] * 4)
        call = partial(torch.empty_like(source).copy_, source)
    else:
        call = partial(forward_and_backward, function, inputs, grad_output)
        small = random_inputs((1, 2, shape[2]), settings.dtype, settings.device)
        forward_and_backward(function, small, small[3])  # Loading a compiler is no part of the added memory.
    repeat_in_laps(call, clock)


def repeat_in_laps(call: Callable[[], object], clock: Clock) -> None:
    clock.start()
    while True:
        started, count = clock.now(), 0
        while clock.now() - started < SECONDS_PER_LAP:
            call()
            count += 1
        clock.lap((clock.now() - started) / count)


def compare_on_device(settings: Settings) -> tuple[list[str], dict[str, Measurement]]:
    from hf_pretrain.ops.wkv import choose_backend

    backend = choose_backend(torch.device(settings.device))
    shape = (2, 20, 8) if settings.quick else SHAPES[settings.device]
    kernel = partial(ours, backend=backend)
    check_options(backend, settings.device)
    error = check(backend, kernel, unbind_loop, random_inputs(shape, settings.dtype, settings.device))

    functions: dict[str, Implementation | None] = {f'`wkv`, back end "{backend}"': kernel, LOOP: unbind_loop}
    if settings.device == "cuda" and importlib.util.find_spec("fla"):
        functions["flash-linear-attention"] = fla
    sides = {name: partial(calls, function, shape, settings) for name, function in (functions | {COPY: None}).items()}
    results = take_turns(sides, settings, seconds=20)

    first, rows = next(iter(results.values())), []
    for name, side in results.items():
        verdict = "" if side is first else f"**{side.median / first.median:.1f}x** the speed"
        if name == COPY:
            verdict = f"**{first.median / side.median:.1f}** times this limit"
        rows.append([name, spread(side), mebibytes(side.peak_bytes), mebibytes(side.added_bytes), verdict])
    about = "Batch {}, length {:,} and width {}".format(*shape) + (
        f" on {settings.device} in {settings.precision}, on random inputs. "
        f"The kernel's largest relative error against fp64 is {error:.0e}."
    )
    table = markdown_table(["", "forward and backward", "peak memory", "added memory", "the kernel against it"], rows)
    return [about, table], {f"{name} on {settings.device}": side for name, side in results.items()}


def compare(settings: Settings) -> Report:
    torch.manual_seed(0)
    paragraphs, results = compare_on_device(replace(settings, device="cpu"))
    if settings.device == "cpu":
        return Report(paragraphs, results, packages=["numba"])
    more_paragraphs, more_results = compare_on_device(settings)
    return Report(paragraphs + more_paragraphs, results | more_results, packages=["numba", "triton", "fla-core"])
