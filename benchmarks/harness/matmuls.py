"""A lower bound on a step's time: its necessary matmuls alone, each run in the fastest way on this machine.

Every doubt is resolved toward a lower bound, since a high one would flatter us. So a matmul may use either library,
have its factors in either layout or already packed, give its result transposed, and run in blocks that stay in cache.
"""

import functools
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from benchmarks.harness.settings import Settings
from benchmarks.harness.turns import Clock

LIMIT = "matrix products alone"  # The name under which results are stored.
_BLOCK_ELEMENTS = 2**20, 2**22  # On a CPU, anything larger would time the system's supply of fresh memory.
_MAX_TIMED_CALLS = 4  # For each block in a lap. Further calls are assumed to take as long.

Multiply = Callable[[], object]


@dataclass(frozen=True)
class Matmul:
    """A `batch` of (rows, inner) @ (inner, columns), run `count` times."""

    rows: int
    inner: int
    columns: int
    count: float = 1
    batch: int = 1

    @property
    def operations(self) -> float:
        return 2 * self.rows * self.inner * self.columns * self.count * self.batch

    def with_gradients(self, of_weight: bool = True) -> list["Matmul"]:
        """Return this matmul, and those that give the gradients of its left and right factors."""
        of_input = replace(self, inner=self.columns, columns=self.inner)
        return [self, of_input, *([replace(self, rows=self.inner, inner=self.rows)] if of_weight else [])]


def trained(matmuls: Sequence[Matmul]) -> list[Matmul]:
    """Return the matmuls of a training step, given those of its forward pass."""
    return [each for matmul in matmuls for each in matmul.with_gradients()]


def attention(queries: int, keys: int, width: int, heads: int, layers: float, causal: bool = False) -> list[Matmul]:
    """Return the matmuls for the scores and for their weighted sum. A causal mask halves both."""
    count = layers / 2 if causal else layers
    return [Matmul(queries, width, keys, count, heads), Matmul(queries, keys, width, count, heads)]


def multiply_alone(matmuls: Sequence[Matmul], settings: Settings, clock: Clock) -> None:
    """Time all of these matmuls as one lap, again and again."""
    counts: dict[Matmul, float] = defaultdict(float)
    for matmul in matmuls:
        counts[replace(matmul, count=1)] += matmul.count
    fastest = [(*_fastest_way(matmul, settings, clock), count) for matmul, count in counts.items()]
    clock.notes["operations"] = sum(matmul.operations for matmul in matmuls)
    clock.start(warm=True)
    while True:
        clock.lap(sum(_seconds(multiply, calls * count, clock) for multiply, calls, count in fastest))


def _fastest_way(matmul: Matmul, settings: Settings, clock: Clock) -> tuple[Multiply, float]:
    """Return the fastest of `_ways`. Each is timed twice, since a first call may compile, and the best three again."""

    def trial(way: tuple[Multiply, float], tries: int) -> float:
        return min(_seconds(way[0], 1, clock) for _ in range(tries)) * way[1]

    finalists = heapq.nsmallest(3, _ways(matmul, settings), key=lambda way: trial(way, 2))
    return min(finalists, key=lambda way: trial(way, 3))


def _seconds(multiply: Multiply, calls: float, clock: Clock) -> float:
    timed, started = min(math.ceil(calls), _MAX_TIMED_CALLS), clock.now()
    for _ in range(timed):
        multiply()
    return (clock.now() - started) * calls / timed


def _ways(matmul: Matmul, settings: Settings) -> Iterator[tuple[Multiply, float]]:
    """Yield each way to run a block of the matmul, with the number of calls that make up all of it."""
    shape = matmul.rows, matmul.inner, matmul.columns
    blocks = {_block(shape, limit) for limit in _BLOCK_ELEMENTS} if settings.device == "cpu" else {shape}
    random = functools.partial(torch.rand, dtype=settings.dtype, device=settings.device)
    for rows, inner, columns in blocks | {block[::-1] for block in blocks}:
        calls = math.prod(shape) / (rows * inner * columns)
        left, right = random(matmul.batch, rows, inner), random(matmul.batch, inner, columns)
        layouts, out = (right, right.mT.contiguous().mT), left.new_empty(matmul.batch, rows, columns)
        for factor in layouts:
            yield functools.partial(torch.bmm, left, factor, out=out), calls
        if settings.device == "cpu" and _has_onednn(settings.dtype):
            weights = [factor[0].T for factor in layouts]
            for weight in *weights, torch.ops.mkldnn._reorder_linear_weight(weights[1], rows):
                arguments: tuple[object, ...] = (left[0], weight, None, "none", [], "")
                yield functools.partial(torch.ops.mkldnn._linear_pointwise, *arguments), calls * matmul.batch


def _block(shape: tuple[int, int, int], max_elements: int) -> tuple[int, int, int]:
    """Halve the longest side, to a multiple of 64, until no matrix is too large."""
    sides = list(shape)
    while max(a * b for a, b in itertools.combinations(sides, 2)) > max_elements:
        sides[sides.index(max(sides))] = max(sides) // 128 * 64
    return sides[0], sides[1], sides[2]


def _has_onednn(dtype: torch.dtype) -> bool:
    mkldnn = torch.backends.mkldnn
    if not (mkldnn.is_available() and mkldnn.enabled and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return False
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
