"""What a comparison hands back, and the wording of its figures."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field

from benchmarks.harness.matmuls import LIMIT
from benchmarks.harness.turns import Measurement
from benchmarks.timing import markdown_table


@dataclass(frozen=True)
class Headline:
    """The chart's group of bars: our side, and the peers."""

    title: str
    detail: str
    sides: list[str]
    caveat: str = ""


@dataclass(frozen=True)
class Report:
    paragraphs: list[str]
    """Markdown: what was run on which data, and the tables."""
    measurements: Mapping[str, Measurement]
    headline: Headline | None = None
    packages: list[str] = field(default_factory=list)
    """Whose versions matter, besides torch's and transformers'."""


def duration(*seconds: float) -> str:
    """The median, and the range if there are several."""
    median = statistics.median(seconds)
    scale, unit = (1, "s") if median >= 1 else (1e3, "ms")
    decimals = max(2 - math.floor(math.log10(median * scale)), 0)
    middle, least, most = (f"{value * scale:,.{decimals}f}" for value in (median, min(seconds), max(seconds)))
    return f"{middle} {unit}" + (f" ({least} to {most})" if len(seconds) > 1 else "")


def spread(measurement: Measurement) -> str:
    return duration(*measurement.seconds)


def mebibytes(count: int) -> str:
    return f"{count / 2**20:,.0f} MiB"


def advantage(ours: Measurement, peer: Measurement) -> str:
    memory = ours.added_bytes / max(peer.added_bytes, 1)
    return f"**{peer.median / ours.median:.1f}x** the speed, {memory:.0%} of the added memory"


def against_peers(measurements: Mapping[str, Measurement], lap: str = "step") -> str:
    """A table that sets the first side against each of the others."""
    ours = next(iter(measurements.values()))
    rows = []
    for name, side in measurements.items():
        if name == LIMIT:
            rate = side.notes["operations"] / side.median / 1e9
            verdict = f"**{ours.median / side.median:.2f}** times this limit, which runs at {rate:,.0f} GFLOP/s"
            rows.append([name, spread(side), "", "", verdict])
        else:
            memory = mebibytes(side.peak_bytes), mebibytes(side.added_bytes)
            rows.append([name, spread(side), *memory, "" if side is ours else advantage(ours, side)])
    return markdown_table(["", lap, "peak memory", "added memory", "hf_pretrain against it"], rows)


def growth(measurements: Mapping[str, Measurement], lap: str) -> str:
    """A table of pairs of sides, each a small case and then a large one, with the ratios between them."""
    rows, sides = [], list(measurements.items())
    for pair in zip(sides[::2], sides[1::2], strict=True):
        rows += [[name, spread(side), mebibytes(side.peak_bytes), mebibytes(side.added_bytes)] for name, side in pair]
        small, large = ((side.median, side.peak_bytes, max(side.added_bytes, 2**20)) for _, side in pair)
        rows.append(["ratio", *(f"**{more / less:.2f}**" for less, more in zip(small, large, strict=True))])
    return markdown_table(["", lap, "peak memory", "added memory"], rows)
