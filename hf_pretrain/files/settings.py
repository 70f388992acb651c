"""Reads a YAML or JSON file of settings, keeping the place of each key for error messages."""

import copy
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from yaml.constructor import BaseConstructor

from hf_pretrain.errors import InputError
from hf_pretrain.files.guesswork import read_settings_text, repair_yaml

_MAX_BYTES = 1 << 20
_EXPONENT = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)[eE][-+]?\d+$")
# Advice to add to an error of the YAML parser, by a phrase in it.
_ADVICE = {
    "character '\\t'": "Use spaces, not tabs.",
    "escape": "Put a Windows path in single quotes, or write it with /.",
    "mapping values": "Check the indentation, put a space after each key's colon, and quote a value that has a colon.",
}


class Setting(NamedTuple):
    """A setting's value, and where it was given, such as "run.yaml, line 3"."""

    value: Any
    place: str
    written: Any = None
    """The same value with each scalar as the string that the file has, if it came from a file."""


class _Loader(yaml.SafeLoader):
    """The safe loader, except that it reads 1e-3 as a number, as JSON and YAML 1.2 do."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, "-+.0123456789")


def read_settings(path: Path, sections: Collection[str] = ()) -> dict[str, Setting]:
    """Return the file's top-level settings by name. Those under one of `sections` are named `section.key`."""
    if path.is_file() and path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path}: over 1 MiB, so not a file of settings. Was it meant for --data?")
    text = repair_yaml(read_settings_text(path))
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path}: not a mapping of settings. Write one `name: value` on each line.")
        return _settings_under(root, "", sections, loader, path)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = next((f" {text}" for phrase, text in _ADVICE.items() if phrase in str(error.problem)), "")
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}.{advice}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not valid YAML: {error}.") from None


def _settings_under(
    mapping: yaml.MappingNode, prefix: str, sections: Collection[str], loader: _Loader, path: Path
) -> dict[str, Setting]:
    """Return the settings in one YAML mapping, with `prefix` before each name."""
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
    """Return each key's place and value. A mapping's own keys override those that it merges in with `<<`."""

    def place(key: yaml.Node) -> str:
        return f"{path}, line {key.start_mark.line + 1}"

    seen = set()
    for key, _ in mapping.value:
        name = f"{prefix}{key.value}"
        if name in seen:
            raise InputError(f"{place(key)}: {name} is set twice. Keep one of them.")
        seen.add(name)
    merged = copy.deepcopy(mapping)
    loader.flatten_mapping(merged)
    return {f"{prefix}{key.value}": (place(key), value) for key, value in merged.value}
