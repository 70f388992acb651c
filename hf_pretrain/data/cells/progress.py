"""A progress bar that spares short runs and log files."""

import sys

from tqdm.auto import tqdm

QUIET_SECONDS = 2


def progress_bar(activity: str | None, total: int, unit: str, *, leave: bool = True) -> tqdm:
    """Draws nothing if `activity` is None."""
    interval = 0.1 if sys.stderr.isatty() else 30
    return tqdm(
        desc=activity,
        disable=activity is None,
        total=total,
        unit=f" {unit}",
        unit_scale=total >= 1000,
        leave=leave,
        delay=QUIET_SECONDS,
        mininterval=interval,
    )
