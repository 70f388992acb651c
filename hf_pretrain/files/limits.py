"""The limits on the size and nesting of settings, dictionaries and records.

A few kilobytes can unpack, or expand through aliases, into more than any machine holds. These checks refuse such a
file before its parser runs away. Each raises an `InputError` that begins with the `place` that it was given.
"""

import contextlib
import json
import re
import sys
from pathlib import Path
from typing import Any

from hf_pretrain.errors import InputError
from hf_pretrain.files.text import open_unpacked

MIB = 1 << 20
LARGEST_SETTINGS = MIB
LARGEST_DICTIONARY = 64 * MIB
DEEPEST = 64
MOST_CONTAINERS = 1 << 20
MOST_GENES = 1 << 22

_MOST_VALUES = 1 << 25
_CONTAINERS = (dict, list, tuple, set, frozenset)
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def check_file(path: Path, largest: int, kind: str, *, most_lines: int | None = None, advice: str = "") -> None:
    """Refuse a file that unpacks to over `largest` bytes, in constant memory. Leave other faults to its reader.

    Args:
        kind: What the file was taken for, such as "a file of settings".
        most_lines: For a table, whose lines must then also be short.
    """
    size = lines = 0
    with contextlib.suppress(OSError), open_unpacked(path) as file:
        while chunk := file.read(MIB):
            size, fault = size + len(chunk), None
            if most_lines is not None:
                lines += (ends := chunk.count(b"\n") or chunk.count(b"\r"))
                if lines > most_lines:
                    fault = f"over {most_lines:,} lines"
                elif len(chunk) == MIB and not ends:
                    fault = "a line of over 1 MiB"
            if size > largest:
                fault = f"over {largest // MIB:,} MiB{' unpacked' if path.stat().st_size <= largest else ''}"
            if fault:
                raise InputError(f"{path}: {fault}, so not {kind}. {advice or 'Check the path.'}")


def parse_json(text: str | bytes, place: object, **options: Any) -> Any:
    """Return `json.loads(text, **options)` if it is within the limits. Invalid JSON raises what it always does."""
    if isinstance(text, bytes):
        text = text.decode(json.detect_encoding(text), "surrogatepass")
    brackets = check_brackets(text, place)
    try:
        value = json.loads(text, **options)
    except (RecursionError, ValueError) as error:
        raise past_pythons_limits(error, place) or error from None
    if brackets > DEEPEST:
        check_nesting(value, place)
    return value


def check_brackets(text: str, place: object) -> int:
    """Refuse JSON with too many lists and objects, which take far more memory than text. Return a bound on them."""
    count = text.count("[") + text.count("{")
    if count > MOST_CONTAINERS:
        text = _JSON_STRING.sub("", text)
        if text.count("[") + text.count("{") > MOST_CONTAINERS:
            raise _too_many(place)
    return count


def past_pythons_limits(error: Exception, place: object) -> InputError | None:
    """Return the error to raise for a parser's, if that came from Python's limit on recursion or on digits."""
    if isinstance(error, RecursionError):
        return too_deep(place)
    if "integer string conversion" in str(error):
        return InputError(f"{place}: has a number of over {sys.get_int_max_str_digits():,} digits. Put it in quotes.")
    return None


def check_nesting(value: Any, place: object) -> None:
    """Refuse containers that are nested too deeply or are too many. One that is shared counts each time."""
    level, containers, values = [value] if isinstance(value, _CONTAINERS) else [], 0, 0
    for _ in range(DEEPEST):
        containers, values = containers + len(level), values + sum(map(len, level))
        if containers > MOST_CONTAINERS or values > _MOST_VALUES:
            raise _too_many(place)
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [item for items in inside for item in items if isinstance(item, _CONTAINERS)]):
            return
    raise too_deep(place)


def too_deep(place: object) -> InputError:
    return InputError(f"{place}: nested too deeply, over {DEEPEST} levels. Flatten it.")


def _too_many(place: object) -> InputError:
    return InputError(f"{place}: has over {MOST_CONTAINERS:,} lists and objects, or {_MOST_VALUES:,} values. Split it.")
