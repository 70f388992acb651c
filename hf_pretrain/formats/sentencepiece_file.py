"""Reads and edits the parts of a sentencepiece file that its Python interface does not show.

The file is a protobuf message. Only a few fields are needed, which does not justify depending on protobuf.
"""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from hf_pretrain.errors import InputError

# Field numbers of the top-level message. All numbers here are those of sentencepiece_model.proto.
PIECES, TRAINER, NORMALIZER = 1, 2, 3
ALGORITHMS = {1: "unigram", 2: "bpe", 3: "word", 4: "char"}
NORMAL, USER_DEFINED = 1, 4  # Piece types.
# The fields that record the corpus, the output prefix and the rules file that a model was trained with.
_PATH_FIELDS = {TRAINER: {1, 2}, NORMALIZER: {6}}
# Protobuf's wire types, and the sizes in bytes of the fixed-size ones.
VARINT, SIZED, FIXED_SIZES = 0, 2, {1: 8, 5: 4}


@dataclass(frozen=True)
class SentencePieceSettings:
    """The settings that decide how a sentencepiece model splits text."""

    piece_types: list[int]
    algorithm: str
    byte_fallback: bool
    character_map: bytes
    add_dummy_prefix: bool
    remove_extra_whitespaces: bool

    @classmethod
    def parse(cls, model: bytes) -> Self:
        """Read a serialized model. An absent field has its default, and the last of repeated values counts."""
        message = fields_of(model)
        trainer, normalizer = fields_of(message[TRAINER][-1]), fields_of(message[NORMALIZER][-1])
        return cls(
            piece_types=[fields_of(piece).get(3, [NORMAL])[-1] for piece in message[PIECES]],
            algorithm=ALGORITHMS[trainer.get(3, [1])[-1]],
            byte_fallback=bool(trainer.get(35, [False])[-1]),
            character_map=normalizer.get(2, [b""])[-1],
            add_dummy_prefix=bool(normalizer.get(3, [True])[-1]),
            remove_extra_whitespaces=bool(normalizer.get(4, [True])[-1]),
        )


def require_whole(path: Path) -> None:
    """Raise `InputError` unless the file is a complete sentencepiece model.

    sentencepiece itself accepts a file that was cut between two fields, and then tokenizes with default settings.
    """
    is_complete = False
    if path.stat().st_size < 2**28:  # A larger file is something else, and is not worth reading.
        with contextlib.suppress(ValueError):
            is_complete = fields_of(path.read_bytes()).keys() >= {PIECES, TRAINER, NORMALIZER}
    if not is_complete:
        raise InputError(
            f"{path}: is not a sentencepiece model, or only part of one. Give a tokenizer.model or a tokenizer.json, "
            "or download it again."
        )


def without_paths(model: bytes) -> bytes:
    """Return a serialized model without the local paths that its training recorded. All other bytes stay the same."""
    parts = []
    for number, value, encoded in _read_fields(model):
        paths = _PATH_FIELDS.get(number, set())
        if any(re.search(rb"[\\/]", text) for key in paths for text in fields_of(value).get(key, [])):
            kept = b"".join(inner for key, _, inner in _read_fields(value) if key not in paths)
            encoded = _encode_varint(number * 8 + SIZED) + _encode_varint(len(kept)) + kept
        parts.append(encoded)
    return b"".join(parts)


def fields_of(message: bytes) -> dict[int, list[Any]]:
    """Return the values of each field of a protobuf message, by field number."""
    fields: dict[int, list[Any]] = {}
    for number, value, _ in _read_fields(message):
        fields.setdefault(number, []).append(value)
    return fields


def _read_fields(message: bytes) -> Iterator[tuple[int, Any, bytes]]:
    """Yield each field's number, its value (an integer for a varint, and otherwise bytes) and its full encoding."""
    start = 0
    value: int | bytes
    while start < len(message):
        tag, end = varint_at(message, start)
        number, wire_type = divmod(tag, 8)
        if wire_type == VARINT:
            value, end = varint_at(message, end)
        else:
            size, end = varint_at(message, end) if wire_type == SIZED else (FIXED_SIZES.get(wire_type), end)
            if size is None or end + size > len(message):
                raise ValueError("not a complete protobuf message")
            value, end = message[end : end + size], end + size
        yield number, value, message[start:end]
        start = end


def _encode_varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encode_varint(number >> 7)


def varint_at(message: bytes, start: int) -> tuple[int, int]:
    """Decode the varint at `start`: seven bits a byte, lowest first. Return it and the position after it."""
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("not a complete protobuf message")
