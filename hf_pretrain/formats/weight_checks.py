"""One wording for weights that do not fit their model, whatever file they came from."""

from collections.abc import Collection, Sequence
from pathlib import Path

from hf_pretrain.errors import InputError


def require_fit(
    source: Path | str,
    *,
    missing: Collection[str],
    unexpected: Collection[str],
    misshapen: Collection[tuple[str, Sequence[int], Sequence[int]]],
    cure: str,
) -> None:
    """`misshapen` holds each tensor's name, the shape found and the shape needed."""
    faults = []
    if missing:
        faults.append(f"lacks {name_some(missing)}")
    if unexpected:
        faults.append(f"has the unexpected {name_some(unexpected)}")
    if misshapen:
        name, found, needed = min(misshapen)
        faults.append(f"has {name} with shape {tuple(found)}, not {tuple(needed)}")
    if faults:
        raise InputError(f"{source}: {', and '.join(faults)}. {cure}")


def name_some(keys: Collection[str]) -> str:
    return f"key {min(keys)}" + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")
