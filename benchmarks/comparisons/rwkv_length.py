"""Whether RWKV's time and memory grow no faster than the length of its rows."""

from functools import partial

from benchmarks.comparisons.rwkv import BATCH, Sizes, build, describe
from benchmarks.harness.report import Report, growth
from benchmarks.harness.settings import Settings
from benchmarks.harness.training import Training
from benchmarks.harness.turns import take_turns


def compare(settings: Settings) -> Report:
    short = Sizes.of(settings)
    sides = {
        f"{BATCH} rows of {sizes.length:,}": Training(partial(build, True, sizes), settings)
        for sizes in (short, short._replace(length=10 * short.length))
    }
    results = take_turns(sides, settings, seconds=70)
    return Report([f"{describe(settings)}.", growth(results, "step")], results, packages=["numba"])
