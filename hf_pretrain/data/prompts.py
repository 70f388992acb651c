"""Reads prompts, and the metadata that goes with each to a reward function, into memory."""

import contextlib
import csv
import functools
import io
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.text.file_formats import Entries, read_entries
from hf_pretrain.data.text.layouts import BrokenRecord
from hf_pretrain.data.text.shards import Shard, find_shards
from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.files.finding import PathLike, data_suffix
from hf_pretrain.files.text import find_fault, read_chunks

Prompt = dict[str, Any]

_USUAL_FIELDS = ("prompt", "query", "question", "instruction", "text")
_TAKEN_NAMES = ("prompt", "input_ids", "samples", "prompts", "outputs", "tokenizer")
_ROWS_ABOVE_A_HEADER = 10
_CODE_FENCE = "```"


def read_prompts(
    sources: PathLike | Iterable[PathLike],
    *,
    field: str | None = None,
    encoding: str | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> list[Prompt]:
    """Rows with a `prompt`, and every other field that any of them has: None where a row lacks it.

    Args:
        sources: Text with a prompt on each line, JSON, JSON lines, CSV, TSV, Parquet or Arrow; folders or globs of
            those; a saved `datasets` folder; or a Hub dataset as `owner/name[:configuration]`.
        field: The field with the prompt. By default `prompt`, or else another usual name.
        tokenizer: Its chat template turns a list of messages into a prompt.
    """
    prompts: list[Prompt] = []
    for source in [sources] if isinstance(sources, str | os.PathLike) else sources:
        found = [row for shard in find_shards(source) for row in _read_shard(shard, field, encoding, tokenizer)]
        if not (usable := [row for row in found if row["prompt"].strip()]):
            raise InputError(f"{source}: holds no prompts. Write one on each line.")
        if len(usable) < len(found):
            notify_once(f"{source}: {len(found) - len(usable):,} of the {len(found):,} prompts are empty, and skipped.")
        prompts += usable
    names = dict.fromkeys(name for row in prompts for name in row)
    return [names | row for row in prompts]


def _read_shard(
    shard: Shard, field: str | None, encoding: str | None, tokenizer: PreTrainedTokenizerBase | None
) -> Iterator[Prompt]:
    items, decode, unit = _entries(shard, field, encoding)
    for number, item in items:
        try:
            if isinstance(item, BrokenRecord):
                raise item
            record = decode(item)
            if isinstance(record, str):
                yield {"prompt": _prompt_of({"prompt": record}, "prompt", None)}
            elif record is not None:
                field = field or _choose_field(record, shard.name)
                yield {"prompt": _prompt_of(record, field, tokenizer), **_metadata_of(record, field, shard.name)}
        except BrokenRecord as fault:
            raise InputError(f"{shard.name}, {unit} {number}: {fault}") from None


def _entries(
    shard: Shard, field: str | None, encoding: str | None
) -> tuple[Iterable[tuple[int, Any]], Callable[[Any], Any], str]:
    if not isinstance(shard.origin, Path):
        return enumerate(shard.origin, 1), dict, "row"
    if data_suffix(shard.origin) in (".csv", ".tsv"):
        return _table_rows(shard.origin, field, encoding), dict, "line"
    entries = read_entries(shard.origin, encoding, whole_file=False)
    return enumerate(entries.items, 1), functools.partial(_decode, entries), entries.unit


def _decode(entries: Entries, item: Any) -> Any:
    """In JSON, a bare string is a prompt too."""
    try:
        return entries.decode(item)
    except BrokenRecord:
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            text = item if entries.unit == "item" else json.loads(item)
            if isinstance(text, str) and not find_fault(text):
                return text
        raise


def _choose_field(names: Iterable[str], place: str) -> str:
    if (name := _usual_field(names)) is None:
        raise BrokenRecord(f"no field `prompt` among {list(names)}. Name the one with the prompt in --prompt_field.")
    if name.lower() != "prompt":
        notify_once(f"{place}: the prompts are taken from the field `{name}`. --prompt_field chooses another.")
    return name


def _usual_field(names: Iterable[str]) -> str | None:
    spellings = {name.lower(): name for name in names}
    return next((spellings[name] for name in _USUAL_FIELDS if name in spellings), None)


def _prompt_of(record: Mapping[str, Any], field: str, tokenizer: PreTrainedTokenizerBase | None) -> str:
    if field not in record:
        hint = did_you_mean(field, record) or " Add it, or name another in --prompt_field."
        raise BrokenRecord(f"no field `{field}` among {list(record)}.{hint}")
    prompt = "" if record[field] is None else record[field]
    if isinstance(prompt, list) and prompt and all(isinstance(turn, dict) and "role" in turn for turn in prompt):
        if tokenizer is None or not tokenizer.chat_template:
            raise BrokenRecord(f"{field} is a list of messages, but the tokenizer has no chat template. Give text.")
        try:
            prompt = tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # A template may raise anything.
            raise BrokenRecord(f"the chat template refuses these messages ({error}). Mend them.") from None
    if not isinstance(prompt, str):
        raise BrokenRecord(f"{field} is {prompt!r:.40}, but must be a string or a list of messages.")
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise BrokenRecord(f"{field} has half of a surrogate pair, which is not a character.") from None
    return prompt


def _metadata_of(record: Mapping[str, Any], field: str, place: str) -> Prompt:
    for name in _TAKEN_NAMES:
        if name != field and name in record:
            notify_once(f"{place}: the field `{name}` is not passed on, since its name is taken. Rename it to use it.")
    return {name: value for name, value in record.items() if name != field and name not in _TAKEN_NAMES}


def _table_rows(path: Path, field: str | None, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """The header is the first row that names the prompts' column, and the delimiter is whichever lets it."""
    text = "".join(read_chunks(path, encoding))
    for delimiter in "\t,;|" if data_suffix(path) == ".tsv" else ",;\t|":
        rows = _numbered_rows(text, delimiter)
        for above, (line, cells) in enumerate(itertools.islice(rows, _ROWS_ABOVE_A_HEADER + 1)):
            header = [] if isinstance(cells, BrokenRecord) else [cell.strip() for cell in cells]
            if not (field in header if field else _usual_field(header)):
                continue
            if repeated := [name for name in header if name and header.count(name) > 1]:
                raise InputError(f"{path}, line {line}: two columns are called {repeated[0]}. Rename one.")
            if above:
                notify_once(
                    f"{path}: line {line} is taken for the header, and the rows above it ({above}) are skipped."
                )
            return _records_under(header, rows, delimiter, path)
    raise InputError(
        f"{path}: no header names a column `{field or 'prompt'}`. Add one, or name the column in --prompt_field. "
        "If each line is a prompt, call the file .txt."
    )


def _records_under(
    header: list[str], rows: Iterable[tuple[int, list[str] | BrokenRecord]], delimiter: str, path: Path
) -> Iterator[tuple[int, Prompt | BrokenRecord]]:
    """Joining files leaves their headers inside."""
    repeats = []
    for line, cells in rows:
        if cells == header:
            repeats.append(line)
        else:
            yield line, _as_record(header, cells, delimiter)
    if repeats:
        notify_once(f"{path}: rows that repeat the header ({len(repeats):,}) are skipped, from line {repeats[0]} on.")


def _numbered_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str] | BrokenRecord]]:
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and cells != [_CODE_FENCE]:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        yield line, BrokenRecord(f"{error}. Put the cell in quotes, and double each quote inside it.")


def _as_record(header: list[str], cells: list[str] | BrokenRecord, delimiter: str) -> Prompt | BrokenRecord:
    if isinstance(cells, BrokenRecord):
        return cells
    if any(map(str.strip, cells[len(header) :])):
        return BrokenRecord(f"{len(cells)} cells under a header of {len(header)}. Quote cells that hold {delimiter!r}.")
    padded = [*cells, *[""] * len(header)]
    return {name: cell.strip() for name, cell in zip(header, padded, strict=False) if name}
