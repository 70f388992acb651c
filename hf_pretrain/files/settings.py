"""Reads a YAML or JSON file of settings, keeping the place of each key for error messages."""

import copy
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from yaml.constructor import BaseConstructor

from hf_pretrain.errors import InputError
from hf_pretrain.files.text import read_text

_LARGEST_FILE = 1 << 20
_SURROGATE_PAIR = re.compile(r"(?<!\\)\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}", re.IGNORECASE)
_EXPONENT = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)[eE][-+]?\d+$")
_JSON_COMMENT = re.compile(r"^[ \t]*//.*", re.MULTILINE)
# What copying from a page or a chat leaves: no-break spaces up to a line's value.
_BEFORE_A_VALUE = re.compile(r"^[ \xa0]*(?:-[ \xa0]+)?(?:[\w.]+:[ \xa0]+)?", re.MULTILINE)
_CURES = {
    "character '\\t'": "Use spaces, not tabs.",
    "escape": "Put a Windows path in single quotes, or write it with /.",
    "mapping values": "Check the indentation, put a space after each key's colon, and quote a value that has a colon.",
}


class Setting(NamedTuple):
    value: Any
    place: str
    written: Any = None
    """The value with each scalar as the text in the file, if it came from one."""


class _Loader(yaml.SafeLoader):
    """The safe loader, which also takes 1e-3 for the number that JSON and every user mean by it."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, "-+.0123456789")


def read_settings(path: Path, sections: Collection[str] = ()) -> dict[str, Setting]:
    """The top-level keys. Those under one of `sections` come as `section.key`."""
    if path.is_file() and path.stat().st_size > _LARGEST_FILE:
        raise InputError(f"{path}: over 1 MiB, so not a file of settings. Was it meant for --data?")
    text = _as_yaml(read_text(path))
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path}: not a mapping of settings. Write one `name: value` on each line.")
        return _settings_under(root, "", sections, loader, path)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cure = next((f" {cure}" for sign, cure in _CURES.items() if sign in str(error.problem)), "")
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}.{cure}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not valid YAML: {error}.") from None


def _as_yaml(text: str) -> str:
    """Every line keeps its number."""
    text = _BEFORE_A_VALUE.sub(lambda start: start[0].replace("\xa0", " "), text)
    if not (uncommented := _JSON_COMMENT.sub("", text)).lstrip().startswith("{"):
        return text
    # Where JSON is not YAML: it may be indented with tabs, and it spells some characters as two escapes.
    return _SURROGATE_PAIR.sub(lambda pair: json.loads(f'"{pair[0]}"'), uncommented.replace("\t", " "))


def _settings_under(
    mapping: yaml.MappingNode, prefix: str, sections: Collection[str], loader: _Loader, path: Path
) -> dict[str, Setting]:
    settings: dict[str, Setting] = {}
    for name, (place, value) in _entries(mapping, prefix, loader, path).items():
        if name in sections and isinstance(value, yaml.MappingNode):
            settings |= _settings_under(value, f"{name}.", (), loader, path)
            continue
        node = copy.deepcopy(value)  # Constructing resolves merge keys in place, and an alias may share the node.
        try:
            settings[name] = Setting(loader.construct_document(node), place, BaseConstructor().construct_document(node))
        except ValueError as error:
            raise InputError(f"{place}: {error}. Put the value in quotes.") from None
    return settings


def _entries(mapping: yaml.MappingNode, prefix: str, loader: _Loader, path: Path) -> dict[str, tuple[str, yaml.Node]]:
    """Each key's place and value. A mapping's own keys override those that it merges in with `<<`."""

    def place(key: yaml.Node) -> str:
        return f"{path}, line {key.start_mark.line + 1}"

    seen = set()
    for key, _ in mapping.value:
        if (name := f"{prefix}{key.value}") in seen:
            raise InputError(f"{place(key)}: {name} is set twice. Keep one of them.")
        seen.add(name)
    merged = copy.deepcopy(mapping)
    loader.flatten_mapping(merged)
    return {f"{prefix}{key.value}": (place(key), value) for key, value in merged.value}
