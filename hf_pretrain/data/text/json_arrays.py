"""Reads the items of a file that holds one JSON array, with only one of them in memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from hf_pretrain.errors import InputError
from hf_pretrain.files.limits import check_brackets, past_pythons_limits
from hf_pretrain.files.text import find_fault, open_text

_CHARACTERS_AT_ONCE = 1 << 16
_SPACE = re.compile(r"[ \t\n\r]*")
_DECODER = json.JSONDecoder(strict=False)


def array_items(path: Path, encoding: str | None, longest: int) -> Iterator[Any]:
    """Yield the array's items, each of at most `longest` characters. A fault is an `InputError` with its line."""
    with open_text(path, encoding) as file:
        window = _Window(file, path, longest)
        window.take("[")
        if window.peek() != "]":
            yield window.value()
            while window.peek() == ",":
                window.take(",")
                yield window.value()
        window.take("]")
        if window.peek():
            raise window.fault("Extra data")


class _Window:
    """The part of a file that has been read but not yet parsed. It grows until it holds the next value."""

    def __init__(self, file: TextIO, path: Path, longest: int) -> None:
        self._file, self._path, self._longest = file, path, longest
        self._text, self._at, self._first_line = "", 0, 1

    def peek(self) -> str:
        """Skip whitespace, and return the next character, or "" at the end of the file."""
        while (end := _SPACE.match(self._text, self._at).end()) == len(self._text):  # type: ignore[union-attr]
            if not self._grow():
                return ""
        self._at = end
        return self._text[end]

    def take(self, mark: str) -> None:
        if self.peek() != mark:
            raise self.fault("Expecting ',' delimiter" if mark == "]" else f"Expecting {mark!r}")
        self._at += 1

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if not (may_be_cut and self._grow()):
                    raise self.fault(error.msg, error.pos) from None
            except (RecursionError, ValueError) as error:
                raise past_pythons_limits(error, self._place(self._at)) or error from None
            else:
                is_number = isinstance(value, int | float)  # It may go on beyond the window.
                if not (is_number and len(self._text) - end < 3 and self._grow()):
                    self._at = end
                    return value

    def fault(self, cause: str, offset: int | None = None) -> InputError:
        return InputError(f"{self._place(self._at if offset is None else offset)}: not JSON ({cause}). Fix the file.")

    def _place(self, offset: int) -> str:
        line = self._first_line + self._text.count("\n", 0, offset)
        return f"{self._path}, line {line}"

    def _grow(self) -> bool:
        """Drop what has been parsed, and read at least as much again as is left. Return False at the file's end."""
        left = len(self._text) - self._at
        if left > self._longest:
            raise InputError(f"{self._place(self._at)}: an item of over {self._longest:,} characters. Split it.")
        if not (more := self._file.read(min(max(left, _CHARACTERS_AT_ONCE), self._longest + 1 - left))):
            return False
        self._first_line += self._text.count("\n", 0, self._at)
        self._text, self._at = self._text[self._at :] + more, 0
        if fault := find_fault(more):
            raise InputError(f"{self._place(left + fault[0])}: {fault[1]}")
        check_brackets(self._text, self._place(0))
        return True
