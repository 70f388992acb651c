"""Cases that repeat what others show. `make test-sweeps` runs them, by setting ALL_CASES=1 in the environment."""

import itertools
import os

ALL_CASES = bool(os.environ.get("ALL_CASES"))


def further(*cases):
    """These cases in a sweep, and otherwise none."""
    return list(cases) if ALL_CASES else []


def covering(*axes, sweep=ALL_CASES):
    """The fewest combinations in which every value of every axis occurs, or in a sweep all combinations."""
    if sweep:
        return list(itertools.product(*axes))
    return list(itertools.islice(zip(*map(itertools.cycle, axes), strict=False), max(map(len, axes))))
