"""Reads a YAML or JSON file of settings, keeping the place of each key for error messages."""

import copy
import itertools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from yaml.constructor import BaseConstructor

from hf_pretrain.errors import InputError
from hf_pretrain.files.guesswork import read_settings_text, repair_yaml
from hf_pretrain.files.limits import DEEPEST, LARGEST_SETTINGS, check_file, too_deep

_MOST_VALUES = 20_000
_LONGEST_NUMBER = 4300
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


class _Extent(NamedTuple):
    """The size of YAML once its aliases are written out."""

    values: int = 0
    characters: int = 0
    depth: int = 0


class _Loader(yaml.SafeLoader):
    """The safe loader, except that it has limits, and reads 1e-3 as a number, as JSON and YAML 1.2 do."""

    def __init__(self, text: str, path: Path) -> None:
        super().__init__(text)
        self._path, self._level, self._values, self._characters = path, 0, 0, 0
        self._extents: dict[yaml.Node, _Extent] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Compose a node, counting an alias as all that it stands for."""
        place = f"{self._path}, line {self.peek_event().start_mark.line + 1}"
        is_alias, values, characters = self.check_event(yaml.AliasEvent), self._values, self._characters
        if self._level > DEEPEST:
            raise too_deep(place)
        self._level += 1
        node: Any = super().compose_node(parent, index)
        self._level -= 1
        if is_alias and node not in self._extents:
            raise InputError(f"{place}: an alias stands for a value that holds it. Write the value out.")
        if not is_alias:
            text = node.value if isinstance(node, yaml.ScalarNode) else ""
            if len(text) > _LONGEST_NUMBER and node.tag.endswith((":int", ":float")):
                raise InputError(f"{place}: has a number of over {_LONGEST_NUMBER:,} digits. Put it in quotes.")
            inner = self._values - values, self._characters - characters
            self._extents[node] = _Extent(inner[0] + 1, inner[1] + len(text), self._depth_of(node))
        extent = self._extents[node]
        self._values, self._characters = values + extent.values, characters + extent.characters
        if self._level + extent.depth > DEEPEST:
            raise too_deep(place)
        if self._values > _MOST_VALUES or self._characters > LARGEST_SETTINGS:
            raise InputError(f"{place}: over {_MOST_VALUES:,} values or 1 MiB, aliases included. Shorten the file.")
        return node

    def _depth_of(self, node: yaml.Node) -> int:
        if isinstance(node, yaml.ScalarNode):
            return 0
        children = itertools.chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        return 1 + max((self._extents[child].depth for child in children), default=0)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, "-+.0123456789")


def read_settings(path: Path, sections: Collection[str] = ()) -> dict[str, Setting]:
    """Return the file's top-level settings by name. Those under one of `sections` are named `section.key`."""
    check_file(path, LARGEST_SETTINGS, "a file of settings", advice="Was it meant for --data?")
    text = repair_yaml(read_settings_text(path))
    try:
        loader = _Loader(text, path)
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


def check_yaml(text: str, path: Path) -> None:
    """Raise an `InputError` if YAML that another library is about to load is past the limits on settings."""
    _Loader(text, path).get_single_node()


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
