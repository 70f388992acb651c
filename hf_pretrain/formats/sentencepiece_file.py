"""The parts of a sentencepiece file that its Python interface does not show.

The file is a protobuf message. Only a few fields are needed, which does not justify depending on protobuf.
"""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from hf_pretrain.errors import InputError

# Field numbers of the whole file, and wire types with the sizes of the fixed ones.
PIECES, TRAINER, NORMALIZER = 1, 2, 3
VARINT, SIZED, FIXED_SIZES = 0, 2, {1: 8, 5: 4}
ALGORITHMS = {1: "unigram", 2: "bpe", 3: "word", 4: "char"}
NORMAL, USER_DEFINED = 1, 4


@dataclass(frozen=True)
class SentencePieceSettings:
    piece_types: list[int]
    algorithm: str
    byte_fallback: bool
    character_map: bytes
    add_dummy_prefix: bool
    remove_extra_whitespaces: bool

    @classmethod
    def parse(cls, model: bytes) -> Self:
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
    """sentencepiece accepts a file that was cut between two fields, and then tokenises by its default settings."""
    try:
        is_whole = path.stat().st_size < 2**28 and fields_of(path.read_bytes()).keys() >= {PIECES, TRAINER, NORMALIZER}
    except ValueError:
        is_whole = False
    if not is_whole:
        raise InputError(
            f"{path}: is not a sentencepiece model, or only part of one. Give a tokenizer.model or a tokenizer.json, "
            "or download it again."
        )


def fields_of(message: bytes) -> dict[int, list[Any]]:
    """Each field's values by its number: integers for varints, and bytes for the rest."""
    fields: dict[int, list[Any]] = defaultdict(list)
    position = 0
    while position < len(message):
        tag, position = varint_at(message, position)
        number, wire_type = divmod(tag, 8)
        if wire_type == VARINT:
            value, position = varint_at(message, position)
            fields[number].append(value)
            continue
        size, position = varint_at(message, position) if wire_type == SIZED else (FIXED_SIZES.get(wire_type), position)
        if size is None or position + size > len(message):
            raise ValueError("not a whole protobuf message")
        fields[number].append(message[position : position + size])
        position += size
    return dict(fields)


def varint_at(message: bytes, start: int) -> tuple[int, int]:
    """The number, and where the next thing starts."""
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("not a whole protobuf message")
