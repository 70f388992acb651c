"""The original RWKV `vocab.json`: an object from decimal ids to characters, in UTF-16, with no special tokens."""

import codecs
import json
import unicodedata
from pathlib import Path

from hf_pretrain.errors import InputError
from hf_pretrain.models.tokenization_char import CharTokenizer

VOCAB_NAME = "vocab.json"
CURE = "Use the vocab.json that the training run wrote."


def read_vocab(path: Path) -> CharTokenizer:
    try:
        # Given bytes, json tells UTF-8, UTF-16 and UTF-32 apart, with or without a BOM. Pairs keep repeated ids.
        entries = json.loads(path.read_bytes(), object_pairs_hook=tuple)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). {CURE}") from error
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path}: byte {error.start} is not valid {error.encoding}. Save the whole file as UTF-8 or UTF-16."
        ) from error
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: not JSON ({error.msg}). {CURE}"
        ) from error

    if not isinstance(entries, tuple) or not all(key.isdecimal() and isinstance(value, str) for key, value in entries):
        raise InputError(f'{path}: does not map ids to characters, as in {{"0": "a", "1": "b"}}. {CURE}')
    characters = {int(key): recompose(character) for key, character in entries}
    if gaps := [index for index in range(len(entries)) if index not in characters]:
        raise InputError(f"{path}: has {len(entries)} entries, but none with id {gaps[0]}. {CURE}")
    try:
        return CharTokenizer.from_characters([characters[index] for index in range(len(entries))])
    except ValueError as error:
        raise InputError(f"{path}: {error} {CURE}") from error


def recompose(character: str) -> str:
    """Undo an editor's splitting of an accent from its letter. NFC would also change some whole characters."""
    return unicodedata.normalize("NFC", character) if len(character) > 1 else character


def write_vocab(tokenizer: CharTokenizer, path: Path) -> None:
    text = json.dumps(dict(enumerate(tokenizer.characters)), ensure_ascii=False)
    path.write_bytes(codecs.BOM_UTF16_LE + text.encode("utf-16-le"))
