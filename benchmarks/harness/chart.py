"""The README's chart: a panel for each trainer, with the time of a step beside the peers'."""

import math
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.comparisons import NAMES
from benchmarks.harness.report import duration

_OURS, _PEER, _INK, _FAINT = "#e8710a", "#c5ccd6", "#1f2328", "#656d76"


def draw_chart(comparisons: Mapping[str, Any], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    ordered = [comparisons[name] for name in NAMES if name in comparisons]
    rows = math.ceil(len(ordered) / 2)
    height = 1.5 * rows + 0.3
    figure = Figure(figsize=(8.6, height), facecolor="white")
    for index, comparison in enumerate(ordered):
        row, column = divmod(index, 2)
        box = 0.025 + 0.5 * column, 1 - (1.5 * row + 1.4) / height, 0.45, 0.8 / height
        _draw_panel(figure.add_axes(box), comparison)
    machines = " / ".join(dict.fromkeys(comparison["machine"].rsplit(";", 1)[0] for comparison in ordered))
    footer = f"Median times; shorter is better. {machines}."
    figure.text(0.025, 0.12 / height, footer, size=7.5, color=_FAINT)
    with matplotlib.rc_context({"svg.hashsalt": "hf_pretrain"}):  # The same figures give the same file.
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _draw_panel(axes: Any, comparison: Mapping[str, Any]) -> None:
    headline = comparison["headline"]
    times = {side: statistics.median(comparison["sides"][side]["seconds"]) for side in headline["sides"]}
    ours, *peers = times.values()
    longest = max(times.values())
    axes.set(xlim=(-0.5 * longest, 1.22 * longest), ylim=(2.5, -0.5))
    axes.set_axis_off()
    for place, (side, seconds) in enumerate(times.items()):
        style = {"va": "center", "size": 8.5, "color": _FAINT if place else _INK}
        axes.barh(place, seconds, height=0.68, color=_PEER if place else _OURS)
        axes.text(-0.5 * longest, place, side.partition(",")[0], **style)  # A full name would run into the bar.
        axes.text(seconds + 0.025 * longest, place, duration(seconds), **style)
    axes.text(0, len(times) - 0.1, headline["caveat"], va="center", size=7.5, color=_FAINT)
    above = {"transform": axes.transAxes, "va": "baseline"}
    axes.text(0, 1.36, headline["title"], size=11, weight="bold", color=_INK, **above)
    axes.text(0, 1.13, headline["detail"], size=8, color=_FAINT, **above)
    speed = f"{min(peers) / ours:.1f}\N{MULTIPLICATION SIGN} the speed"  # Against the fastest peer.
    axes.text(0.97, 1.36, speed, size=11, weight="bold", color=_OURS, ha="right", **above)
