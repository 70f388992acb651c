"""Reads and writes numbers of bytes."""

import argparse
import re

_PREFIXES = "KMGT"


def size(text: str) -> int:
    """Read a flag's value such as 4096, 500MB, 1.5G or 2GiB."""
    if not (match := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", text.upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 2GiB")
    number, prefix, binary = match.groups()
    return round(float(number) * (1024 if binary else 1000) ** (_PREFIXES.index(prefix) + 1 if prefix else 0))


def describe_size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, len(_PREFIXES))
    return f"{count / 1000**power:.1f} {_PREFIXES[power - 1]}B" if power else f"{count} B"
