"""Checked access to the fields of a record, and the errors for one that cannot be read."""

from collections.abc import Mapping
from typing import Any

from hf_pretrain.data.text.columns import notify_of_ignored_columns

Record = Mapping[str, Any]


class BrokenRecord(ValueError):
    """A record that cannot be read. The message says why and what to do, and the reader adds the file and line."""


class DamagedFile(BrokenRecord):
    """A fault after which the rest of the file cannot be read."""


def text_in(record: Any, field: str) -> str:
    """Return a field that must be a valid string."""
    value = record.get(field) if isinstance(record, Mapping) else None
    if not isinstance(value, str):
        raise BrokenRecord(f"{field} is {value!r:.40}, but must be a string.")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise BrokenRecord(f"{field} has half of a surrogate pair, which is not a character.") from None
    return value


def items_in(record: Record, field: str) -> list[Any]:
    """Return a field that must be a list."""
    if not isinstance(record[field], list):
        raise BrokenRecord(f"{field} is {record[field]!r:.40}, but must be a list.")
    for item in record[field]:  # A message may have a `weight` of its own.
        notify_of_ignored_columns(item, used=("tool_calls", "function_call"))
    return record[field]


def without_nested_nulls(row: Record) -> Record:
    """Return a table's row without the nulls that Arrow puts in each nested object for the other objects' keys."""

    def strip(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strip(item) for key, item in value.items() if item is not None}
        return [*map(strip, value)] if isinstance(value, list) and value and isinstance(value[0], dict) else value

    return {name: strip(value) for name, value in row.items()}
