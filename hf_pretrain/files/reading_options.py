"""The options for reading documents from files.

`hf-pretrain evaluate`, `hf-pretrain inspect` and the document recipes all build their flags from `ReadingOptions`.
This module imports only the standard library, so that a command's `--help` loads none of the readers in `data.text`.
"""

from dataclasses import dataclass, field
from typing import Any, Literal


def _flag(default: Any, text: str, kw_only: bool = False) -> Any:
    return field(default=default, kw_only=kw_only, metadata={"help": text})


@dataclass(frozen=True)
class ReadingOptions:
    """How files are read. The order of the fields is part of the token cache's key."""

    encoding: str | None = _flag(None, "Text encoding, if not UTF-8 or UTF-16, such as gb18030.")
    text_unit: Literal["line", "file"] = _flag("line", "What counts as one document in a text file.")
    text_field: str | None = _flag(None, "Record field that holds the text, if no known layout fits.")
    mode: Literal["auto", "pretrain", "instruct"] = _flag(
        "auto", "Record layouts to accept: plain documents, instructions and dialogues, or both (auto)."
    )
    skip_broken_lines: bool = _flag(False, "Skip and count unreadable lines instead of stopping.")
    dialogue_format: Literal["chat", "paired"] = _flag(
        "chat", "Write dialogues by the chat template, or as Open-Llama's pairs, which lose each literal backslash-n."
    )
    token_dtype: str | None = _flag(None, "Type of the ids in a bare .bin, such as uint16 for nanoGPT's.", kw_only=True)
