"""Reads the names of a classifier's classes, which Geneformer keeps in a file beside a config that says LABEL_0."""

import itertools
import numbers
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from hf_pretrain.data.cells.report import first_few
from hf_pretrain.data.cells.vocabulary import is_pickle, read_dictionary
from hf_pretrain.errors import InputError, counted, notify_once
from hf_pretrain.files.finding import PathLike, data_suffix
from hf_pretrain.files.tables import read_rows
from hf_pretrain.files.writing import read_json

_NUMBERED_LINE = re.compile(r"(\d+)[:=\s]+(.+)")


def class_names(config: PreTrainedConfig, file: PathLike | None = None) -> list[str]:
    """Return the name of each class number: from `file` if one is given, and otherwise from the config.

    The file is a pickle or JSON dictionary between numbers and names, a JSON list, a table of numbers and names, or
    one name a line.
    """
    count, place = config.num_labels, config.name_or_path or "The model"
    saved = [str((config.id2label or {})[number]) for number in range(count)]
    is_named = saved != [f"LABEL_{number}" for number in range(count)]
    if file is None:
        if not is_named:
            notify_once(f"{place} does not name its classes. Give --class_names, such as its id_class_dict.pkl.")
        return saved

    path = Path(file).expanduser()
    by_number = _read_names(path)
    if len(by_number) != count:
        named = counted(len(by_number), "class", "classes")
        raise InputError(f"{path}: names {named}, but the model has {count:,}. Give its own file.")
    if sorted(by_number) != list(range(count)):
        raise InputError(f"{path}: must number the classes from 0 to {count - 1}, as the model does.")
    names = [by_number[number] for number in range(count)]
    if len(set(names) - {""}) < count:
        raise InputError(f"{path}: has an empty or repeated name. Give each class its own.")
    if is_named and names != saved:
        notify_once(f"The names in {path} replace those that {place} was saved with: {first_few(saved, 10)}.")
    return names


def _read_names(path: Path) -> dict[int, str]:
    """Return class number -> name."""
    if not is_pickle(path) and data_suffix(path) != ".json":
        return _from_text(path)
    listed = read_json(path)
    stored: Any = dict(enumerate(listed)) if isinstance(listed, list) else read_dictionary(path, "class_names")[0]
    stored = stored["id2label"] if isinstance(stored.get("id2label"), Mapping) else stored
    if not all(isinstance(part, str | numbers.Real) for pair in stored.items() for part in pair):
        raise InputError(f"{path}: holds more than numbers and names. Give one such as id_class_dict.pkl.")
    pairs = [(str(key).strip(), str(value).strip()) for key, value in stored.items()]
    if by_number := _numbered(pairs) or _numbered([pair[::-1] for pair in pairs]):
        return by_number
    raise InputError(f"{path}: does not give each name a number of its own. Give one such as id_class_dict.pkl.")


def _from_text(path: Path) -> dict[int, str]:
    """Read a table of numbers and names under any heading, or else a name on each line, which may have commas."""
    kind = "a list of class names"
    rows = [row.cells for row in read_rows(path, kind)]
    rows = list(itertools.dropwhile(lambda cells: not cells[0] or not any(map(str.isdecimal, cells)), rows))
    columns = list(zip(*(cells for cells in rows if len(cells) > 1), strict=False))
    if len(columns) > 2 and all(map(str.isdecimal, columns[0])) and any(map(_count_from_zero, columns[1:3])):
        del columns[0]  # The row numbers of pandas or R.
    pairs = list(zip(*columns[:2], strict=True))
    if by_number := _numbered(pairs) or _numbered([pair[::-1] for pair in pairs]):
        return by_number

    lines = [row.cells[0] for row in read_rows(path, kind, delimiters="")]
    numbered = {match[1]: match[2] for match in map(_NUMBERED_LINE.fullmatch, lines) if match}
    # "0: healthy" is a number and a name, but "0 Gy" and "1 Gy" are names.
    if len(set(numbered.values())) == len(lines) and _count_from_zero(numbered):
        return {int(number): name for number, name in numbered.items()}
    return dict(enumerate(lines))


def _count_from_zero(cells: Collection[str]) -> bool:
    return set(cells) == set(map(str, range(len(cells))))


def _numbered(pairs: list[Any]) -> dict[int, str] | None:
    """Return the pairs as number -> name, or None unless each begins with a number of its own."""
    by_number = {int(number): name for number, name in pairs if number.isdecimal() and len(number) < 10}
    return by_number if len(by_number) == len(pairs) else None
