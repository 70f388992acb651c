"""Check, then time, every WKV back end that this machine has: `python -m benchmarks.wkv`.

A call is forward and backward through the public `wkv`, allocation included. It is set beside the textbook recurrence
as a PyTorch loop, and beside a copy of as many bytes as any implementation must read and write.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.timing import describe_machine, markdown_table, time_interleaved
from hf_pretrain.ops import wkv
from hf_pretrain.ops.wkv import choose_backend

Implementation = Callable[..., tuple[Tensor, ...]]
Shape = tuple[int, ...]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SHAPES: dict[str, list[Shape]] = {"cpu": [(4, 1024, 512), (12, 64, 128)], "cuda": [(12, 1024, 512), (8, 4096, 2048)]}
AWKWARD_SHAPES = [(1, 1, 1), (3, 203, 77)]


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


def random_inputs(shape: Shape, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    time_decay, time_first = torch.linspace(-5, 3, shape[2], device=device), torch.randn(shape[2], device=device)
    key, value = (torch.randn(shape, dtype=dtype, device=device) for _ in range(2))
    return [time_decay, time_first, 2 * key, value]


def forward_and_backward(function: Implementation, inputs: Sequence[Tensor], grad_output: Tensor) -> tuple[Tensor, ...]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)[0]
    return output.detach(), *torch.autograd.grad(output, leaves, grad_output, materialize_grads=True)


def check(name: str, function: Implementation, exact: Implementation, inputs: Sequence[Tensor]) -> float:
    """Return the largest relative RMS error among the output and gradients. Exit if one is out of tolerance."""
    grad_output = torch.randn_like(inputs[3])
    expected = forward_and_backward(exact, [tensor.double() for tensor in inputs], grad_output.double())
    errors = []
    for actual, wanted in zip(forward_and_backward(function, inputs, grad_output), expected, strict=True):
        errors.append(float((actual - wanted).norm() / (wanted.norm() or 1)))
        if not errors[-1] < max(1e-4, torch.finfo(actual.dtype).eps):
            shape, dtype = tuple(inputs[2].shape), inputs[2].dtype
            raise SystemExit(f"{name} is wrong at {shape} in {dtype}: relative error {errors[-1]:.1e}")
    return max(errors)


def check_options(backend: str, device: torch.device) -> None:
    """Masks, resets and a state carried between two calls, in every dtype."""

    def twice(w: Tensor, u: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        return wkv(w, u, k, v, wkv(w, u, k, v, **options)[1], **options)

    for shape in AWKWARD_SHAPES:
        draw = torch.rand(shape[:2], device=device)
        flagged = functools.partial(twice, mask=draw.flip(1) < 0.8, reset=draw < 0.02)
        function, exact = (functools.partial(flagged, backend=name) for name in (backend, "reference"))
        for dtype in DTYPES.values():
            check(backend, function, exact, random_inputs(shape, dtype, device))


def compare(backends: Sequence[str], inputs: Sequence[Tensor], repeats: int) -> str:
    functions: dict[str, Implementation] = {name: functools.partial(wkv, backend=name) for name in backends}
    functions["unbind loop"] = unbind_loop
    errors = {name: f"{check(name, function, unbind_loop, inputs):.0e}" for name, function in functions.items()}

    grad_output = torch.randn_like(inputs[3])
    candidates: dict[str, Callable[[], object]] = {
        name: functools.partial(forward_and_backward, function, inputs, grad_output)
        for name, function in functions.items()
    }
    # Forward reads two tensors and writes one; backward reads three and writes two. Four copies move as much.
    source = torch.stack([grad_output] * 4)
    candidates["copy"] = functools.partial(torch.empty_like(source).copy_, source)

    timings = time_interleaved(candidates, repeats=repeats)
    loop, copy = timings["unbind loop"].median, timings["copy"].median
    rows = [
        (name, timing, f"{loop / timing.median:.1f}x", f"{timing.median / copy:.1f}x", errors.get(name, ""))
        for name, timing in timings.items()
    ]
    return markdown_table(["", "median (range)", "speed over loop", "time over copy", "error against fp64"], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--shape", type=int, nargs=3, metavar=("B", "T", "C"), help="default: two for each device")
    parser.add_argument("--dtype", choices=DTYPES, help="default: fp32, and on a GPU bf16 too")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args(argv)

    torch.manual_seed(0)
    print(describe_machine())
    for device in map(torch.device, ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]):
        backends = list(dict.fromkeys([choose_backend(device), "reference"]))
        check_options(backends[0], device)
        print(f"\n{device}: back end {backends[0]!r} matches fp64 with masks, resets and state, in {', '.join(DTYPES)}")
        dtypes = [options.dtype] if options.dtype else ["fp32", "bf16"] if device.type == "cuda" else ["fp32"]
        for shape in [options.shape] if options.shape else SHAPES[device.type]:
            for dtype in dtypes:
                print("\n{}, {}, B{} T{} C{}, forward and backward\n".format(device, dtype, *shape))
                print(compare(backends, random_inputs(shape, DTYPES[dtype], device), options.repeats), flush=True)


if __name__ == "__main__":
    main()
