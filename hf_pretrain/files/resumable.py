"""Which settings may change when a run resumes."""

from collections.abc import Iterable, Mapping
from typing import Any


def describe_changes(earlier: Mapping[str, Any], now: Mapping[str, Any], names: Iterable[str]) -> str:
    """A setting that either side lacks counts as unchanged."""
    changed = [name for name in dict.fromkeys(names) if name in earlier and name in now and earlier[name] != now[name]]
    return "; ".join(f"{name} was {earlier[name]}, now {now[name]}" for name in changed)
