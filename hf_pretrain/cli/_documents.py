"""The flags for reading documents, and the escaping of their text for a terminal."""

import argparse
import dataclasses
import typing
from typing import Any, Literal

from hf_pretrain.files.reading_options import ReadingOptions


def boolean(word: str) -> bool:
    """Read a flag's value in the spellings that the recipes take."""
    from transformers.hf_argparser import string_to_bool

    return string_to_bool(word)


SWITCH: dict[str, Any] = {"type": boolean, "nargs": "?", "const": True, "metavar": "BOOL"}
"""Keywords for a flag that may be bare or have a value, as in the recipes."""

LABELING = ("start_token", "assistant_only", "chat_template")
"""The recipes' flags that decide how documents become tokens and labels."""


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--data`, and a flag for each of the `ReadingOptions` and of `LABELING`."""
    group = parser.add_argument_group("data")
    group.add_argument(
        "--data", nargs="+", required=True, metavar="PATH", help="Files, folders, globs, saved datasets or Hub names."
    )
    for option in dataclasses.fields(ReadingOptions):
        keywords: dict[str, Any] = {"default": option.default, "help": option.metadata["help"]}
        if option.type is bool:
            keywords |= SWITCH
        elif typing.get_origin(option.type) is Literal:
            keywords["choices"] = typing.get_args(option.type)
        group.add_argument(f"--{option.name}", **keywords)
    group.add_argument(
        "--start_token", default=True, help="Start each text with BOS or EOS if the tokenizer adds none.", **SWITCH
    )
    group.add_argument("--assistant_only", default=False, help="In chats, count only the assistant's turns.", **SWITCH)
    group.add_argument("--chat_template", metavar="FILE", help="Jinja file to use as the chat template.")


def reading_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """Pick the `ReadingOptions` out of a command's parsed flags."""
    return {option.name: getattr(args, option.name) for option in dataclasses.fields(ReadingOptions)}


def printable(text: str) -> str:
    """Return the text with Python's escapes in place of control characters and other invisible ones."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
