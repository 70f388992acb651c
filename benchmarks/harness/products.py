"""The limit of a step: the time of its necessary matrix products alone, each by the fastest way on this machine.

Whatever is in doubt lowers the limit, since a high one would flatter us. So a product may use either library, have
its factors in either layout or already packed, give its result transposed, and run in blocks that stay in cache.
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

LIMIT = "matrix products alone"
_BLOCK_ELEMENTS = 2**20, 2**22  # On a CPU, anything larger would time the system's supply of fresh memory.
_MOST_CALLS = 4  # Of one block in a lap. The rest are taken to last as long.

Multiply = Callable[[], object]


@dataclass(frozen=True)
class Product:
    """`count` times, a `batch` of (rows, inner) @ (inner, columns)."""

    rows: int
    inner: int
    columns: int
    count: float = 1
    batch: int = 1

    @property
    def operations(self) -> float:
        return 2 * self.rows * self.inner * self.columns * self.count * self.batch

    def with_gradients(self, of_weight: bool = True) -> list["Product"]:
        """The forward product, and those that give the gradients of its left and right factors."""
        of_input = replace(self, inner=self.columns, columns=self.inner)
        return [self, of_input, *([replace(self, rows=self.inner, inner=self.rows)] if of_weight else [])]


def trained(products: Sequence[Product]) -> list[Product]:
    return [each for product in products for each in product.with_gradients()]


def attention(queries: int, keys: int, width: int, heads: int, layers: float, causal: bool = False) -> list[Product]:
    """Scores, and their weighted sum. A causal mask makes half of each unnecessary."""
    count = layers / 2 if causal else layers
    return [Product(queries, width, keys, count, heads), Product(queries, keys, width, count, heads)]


def multiply_alone(products: Sequence[Product], settings: Settings, clock: Clock) -> None:
    """A side whose lap is all of these products."""
    counts: dict[Product, float] = defaultdict(float)
    for product in products:
        counts[replace(product, count=1)] += product.count
    fastest = [(*_fastest_way(product, settings, clock), count) for product, count in counts.items()]
    clock.notes["operations"] = sum(product.operations for product in products)
    clock.start(warm=True)
    while True:
        clock.lap(sum(_seconds(multiply, calls * count, clock) for multiply, calls, count in fastest))


def _fastest_way(product: Product, settings: Settings, clock: Clock) -> tuple[Multiply, float]:
    """Every way is tried twice, since the first call may compile a kernel. The best few then meet again."""

    def trial(way: tuple[Multiply, float], tries: int) -> float:
        return min(_seconds(way[0], 1, clock) for _ in range(tries)) * way[1]

    finalists = heapq.nsmallest(3, _ways(product, settings), key=lambda way: trial(way, 2))
    return min(finalists, key=lambda way: trial(way, 3))


def _seconds(multiply: Multiply, calls: float, clock: Clock) -> float:
    timed, started = min(math.ceil(calls), _MOST_CALLS), clock.now()
    for _ in range(timed):
        multiply()
    return (clock.now() - started) * calls / timed


def _ways(product: Product, settings: Settings) -> Iterator[tuple[Multiply, float]]:
    """Each with the number of calls that make up the product."""
    shape = product.rows, product.inner, product.columns
    blocks = {_block(shape, limit) for limit in _BLOCK_ELEMENTS} if settings.device == "cpu" else {shape}
    random = functools.partial(torch.rand, dtype=settings.dtype, device=settings.device)
    for rows, inner, columns in blocks | {block[::-1] for block in blocks}:
        calls = math.prod(shape) / (rows * inner * columns)
        left, right = random(product.batch, rows, inner), random(product.batch, inner, columns)
        layouts, out = (right, right.mT.contiguous().mT), left.new_empty(product.batch, rows, columns)
        for factor in layouts:
            yield functools.partial(torch.bmm, left, factor, out=out), calls
        if settings.device == "cpu" and _has_onednn(settings.dtype):
            weights = [factor[0].T for factor in layouts]
            for weight in *weights, torch.ops.mkldnn._reorder_linear_weight(weights[1], rows):
                arguments: tuple[object, ...] = (left[0], weight, None, "none", [], "")
                yield functools.partial(torch.ops.mkldnn._linear_pointwise, *arguments), calls * product.batch


def _block(shape: tuple[int, int, int], most_elements: int) -> tuple[int, int, int]:
    """Halve the longest side, to a multiple of 64, until no matrix is too large."""
    sides = list(shape)
    while max(a * b for a, b in itertools.combinations(sides, 2)) > most_elements:
        sides[sides.index(max(sides))] = max(sides) // 128 * 64
    return sides[0], sides[1], sides[2]


def _has_onednn(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return False
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
