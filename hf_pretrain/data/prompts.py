"""Reads prompts, and the metadata that goes with each to a reward function, into memory."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.chat_prompts import Messages, is_messages, render_chat
from hf_pretrain.data.text.file_formats import Entries, read_entries
from hf_pretrain.data.text.folders import finished_files, is_job_marker
from hf_pretrain.data.text.records import BrokenRecord
from hf_pretrain.data.text.shards import Shard, find_shards
from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.files.finding import PathLike, as_list, data_suffix
from hf_pretrain.files.guesswork import find_records
from hf_pretrain.files.limits import MIB, check_file
from hf_pretrain.files.text import find_fault

Prompt = dict[str, Any]
# Numbered items, a function that decodes one, and what an error calls an item, such as "line".
_Items = tuple[Iterable[tuple[int, Any]], Callable[[Any], Any], str]

# The fields that may hold the prompt, in order of preference.
_USUAL_FIELDS = ("prompt", "query", "question", "instruction", "text", "problem")
# The trainer uses these names itself: in rows, and as arguments of a reward function.
_ROW_NAMES, _KEYWORDS = ("prompt", "input_ids"), ("samples", "prompts", "outputs", "tokenizer")


def read_prompts(
    sources: PathLike | Iterable[PathLike],
    *,
    field: str | None = None,
    encoding: str | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    keep_messages: bool = False,
    keep_keywords: bool = False,
) -> list[Prompt]:
    """Return a dict for each prompt, with its `prompt` and every other field. A field that a row lacks is None.

    Args:
        sources: Text with a prompt on each line, JSON, JSON lines, CSV, TSV, Parquet or Arrow; folders or globs of
            those; a saved `datasets` folder; or a Hub dataset as `owner/name[:configuration]`.
        field: The field with the prompt. By default `prompt`, or else another usual name.
        tokenizer: Its chat template turns a list of messages into a prompt.
        keep_messages: Only check such a list with the template, and return it as it is.
        keep_keywords: Return fields that are named like a reward function's keywords too, and do not leave them out.
    """
    reserved = _ROW_NAMES if keep_keywords else (*_ROW_NAMES, *_KEYWORDS)
    read_prompt = functools.partial(_prompt_of, tokenizer=tokenizer, keep_messages=keep_messages)
    prompts: list[Prompt] = []
    sources = as_list(sources)
    for source in sources:
        if len(sources) > 1 and is_job_marker(Path(source)):
            continue
        shards = _find_shards(source)
        found = [row for shard in shards for row in _read_shard(shard, field, encoding, read_prompt, reserved)]
        usable = [row for row in found if not isinstance(row["prompt"], str) or row["prompt"].strip()]
        if not usable:
            raise InputError(f"{source}: holds no prompts. Write one on each line.")
        if len(usable) < len(found):
            notify_once(f"{source}: {len(found) - len(usable):,} of the {len(found):,} prompts are empty, and skipped.")
        prompts += usable
    names = dict.fromkeys(name for row in prompts for name in row)
    return [names | row for row in prompts]


def _find_shards(source: PathLike) -> list[Shard]:
    """Choose a source's files by suffix, since source code holds no prompts, and leave out a job's own."""
    shards = find_shards(source, legacy=True)
    files = {shard.origin: shard for shard in shards if isinstance(shard.origin, Path)}
    return [files[file] for file in finished_files(Path(source).expanduser(), [*files])] or shards


def _read_shard(
    shard: Shard, field: str | None, encoding: str | None, read_prompt: Callable[..., Any], reserved: Iterable[str]
) -> Iterator[Prompt]:
    """Yield the prompts of one file or dataset. Without `field`, the first record decides which field holds them."""
    items, decode, unit = _entries(shard, field, encoding)
    for number, item in items:
        try:
            if isinstance(item, BrokenRecord):
                raise item
            record = decode(item)
            if isinstance(record, str):
                yield {"prompt": read_prompt({"prompt": record}, "prompt")}
            elif record is not None:
                field = field or _choose_field(record, shard.name)
                yield {"prompt": read_prompt(record, field), **_metadata_of(record, field, shard.name, reserved)}
        except BrokenRecord as fault:
            raise InputError(f"{shard.name}, {unit} {number}: {fault}") from None


def _entries(shard: Shard, field: str | None, encoding: str | None) -> _Items:
    """Open a file or dataset with the reader for its format."""
    if not isinstance(shard.origin, Path):
        return enumerate(shard.origin, 1), dict, "row"
    if data_suffix(shard.origin) in (".csv", ".tsv"):
        check_file(shard.origin, 256 * MIB, "a table of prompts", advice="Save them as JSON lines.")
        records = find_records(shard.origin, encoding, functools.partial(_is_header, field=field))
        if records is None:
            raise InputError(
                f"{shard.origin}: no header names a column `{field or 'prompt'}`. Add one, or name the column in "
                "--prompt_field. If each line is a prompt, call the file .txt."
            )
        return records, dict, "line"
    entries = read_entries(shard.origin, encoding, whole_file=False)
    return enumerate(entries.items, 1), functools.partial(_decode, entries), entries.unit


def _is_header(cells: list[str], field: str | None) -> bool:
    return field in cells if field else _usual_field(cells) is not None


def _decode(entries: Entries, item: Any) -> Any:
    """Decode an item as for a corpus, except that a bare JSON string is accepted as a prompt."""
    try:
        return entries.decode(item)
    except BrokenRecord:
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            text = item if entries.unit == "item" else json.loads(item)
            if isinstance(text, str) and not find_fault(text):
                return text
        raise


def _choose_field(names: Iterable[str], place: str) -> str:
    """Return the field that holds the prompts, with a notice unless it is `prompt`."""
    name = _usual_field(names)
    if name is None:
        raise BrokenRecord(f"no field `prompt` among {list(names)}. Name the one with the prompt in --prompt_field.")
    if name.lower() != "prompt":
        notify_once(f"{place}: the prompts are taken from the field `{name}`. --prompt_field chooses another.")
    return name


def _usual_field(names: Iterable[str]) -> str | None:
    """Return the most preferred of the usual fields among `names`, in whatever case it is written."""
    spellings = {name.lower(): name for name in names}
    return next((spellings[name] for name in _USUAL_FIELDS if name in spellings), None)


def _prompt_of(
    record: Mapping[str, Any], field: str, tokenizer: PreTrainedTokenizerBase | None, keep_messages: bool
) -> str | Messages:
    """Return the record's prompt. A list of messages goes through the tokenizer's chat template."""
    if field not in record:
        hint = did_you_mean(field, record) or " Add it, or name another in --prompt_field."
        raise BrokenRecord(f"no field `{field}` among {list(record)}.{hint}")
    prompt: Any = "" if record[field] is None else record[field]
    if is_messages(prompt):
        try:
            prompt = render_chat(prompt, tokenizer)
        except InputError as fault:
            raise BrokenRecord(str(fault)) from None
    if not isinstance(prompt, str):
        raise BrokenRecord(f"{field} is {prompt!r:.40}, but must be a string or a list of messages.")
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise BrokenRecord(f"{field} has half of a surrogate pair, which is not a character.") from None
    return record[field] if keep_messages and is_messages(record[field]) and prompt.strip() else prompt


def _metadata_of(record: Mapping[str, Any], field: str, place: str, reserved: Iterable[str]) -> Prompt:
    """Return the record's other fields, which are passed to the reward function."""
    for name in reserved:
        if name != field and name in record:
            notify_once(f"{place}: the field `{name}` is not passed on, since its name is taken. Rename it to use it.")
    return {name: value for name, value in record.items() if name != field and name not in reserved}
