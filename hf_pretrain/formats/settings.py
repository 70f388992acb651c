"""Reads a YAML or JSON file of settings, keeping the place of each key for error messages."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml

from hf_pretrain.errors import InputError
from hf_pretrain.textfile import read_chunks

_LARGEST_FILE = 1 << 20


class Setting(NamedTuple):
    value: Any
    place: str


def read_settings(path: Path) -> dict[str, Setting]:
    if path.is_file() and path.stat().st_size > _LARGEST_FILE:
        raise InputError(f"{path}: over 1 MiB, so not a file of settings. Was it meant for --data?")
    text = "".join(read_chunks(path))
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not.
    try:
        values = yaml.safe_load(text)
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path}: not valid YAML: {error}.") from None
    if root is None or values is None:
        raise InputError(f"{path}: holds no settings. Write one `name: value` on each line.")
    if not isinstance(values, dict):
        raise InputError(f"{path}: not a mapping of settings. Write one `name: value` on each line.")

    places: dict[str, str] = {}
    for key, _ in root.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        if key.value in places:
            raise InputError(f"{place}: {key.value} is set twice. Keep one of them.")
        places[key.value] = place
    return {str(name): Setting(value, places.get(name, str(path))) for name, value in values.items()}
