"""Splits a source of documents into shards, each of which can be read alone, starting from any entry."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from hf_pretrain.data.text.chats import Chat
from hf_pretrain.data.text.columns import Example, notify_of_ignored_columns
from hf_pretrain.data.text.file_formats import (
    Entries,
    Form,
    check_size,
    document_entries,
    is_binary,
    read_entries,
    table_entries,
)
from hf_pretrain.data.text.folders import choose_files, form_of
from hf_pretrain.data.text.layouts import document_parts, known_fields
from hf_pretrain.data.text.records import BrokenRecord, DamagedFile, without_nested_nulls
from hf_pretrain.errors import InputError, collecting_notices, notify_once
from hf_pretrain.files import cache
from hf_pretrain.files.finding import PathLike, data_suffix, expand_each, find_files
from hf_pretrain.files.reading_options import ReadingOptions
from hf_pretrain.files.writing import read_json

# A document as it was stored: parts of text, a chat, or token ids.
Raw = list[str] | Chat | Example

_HUB_NAME = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(?::([\w.-]+))?")

# Under 1%, with room for documents that have more tokens per character than the rest.
HELD_OUT_SHARE = 0.009
_CHARACTERS_TO_SCAN = 1 << 25
_DOCUMENTS_TO_SCAN = 1 << 17
_SHARDS_TO_SCAN = 256
_SAMPLED_BYTES = 1024
_NOT_TEXT = (
    "binary data, not text. Give text, Parquet, or token files under their own suffixes. If it is text, name its "
    "encoding with --encoding."
)
_DEFAULT_OPTIONS = ReadingOptions()
_FILE_SUFFIXES = (".txt", ".jsonl", ".json", ".parquet", ".csv", ".tsv")


@dataclass(frozen=True)
class Shard:
    """A file, or one part of a Hub dataset. Its entries are numbered from 1, and `only` and `without` select them."""

    name: str
    size: int
    origin: Any
    only: frozenset[int] | None = None
    without: frozenset[int] = frozenset()
    span: range | None = None
    """If set, the shard holds only the entries that begin in these bytes of the file. See `is_divisible`."""
    form: Form | None = dataclasses.field(default=None, kw_only=True)
    legacy: bool = dataclasses.field(default=False, kw_only=True)
    """Take a binary file for broken lines, to resume a run that skipped them."""

    @property
    def real_name(self) -> Path | str:
        """The same for every path that leads to this file, or to this part of a Hub dataset."""
        return self.origin.resolve() if isinstance(self.origin, Path) else self.name

    def split(self, numbers: frozenset[int]) -> tuple[Self, Self]:
        """Return the shard without these entries, and the shard with only them."""
        return dataclasses.replace(self, without=numbers), dataclasses.replace(self, only=numbers)

    def is_divisible(self, options: ReadingOptions) -> bool:
        """Return whether the file's format lets a `span` of it be read alone."""
        return self._entries(options).within is not None

    def stamp(self) -> Any:
        """Return a cache key that changes with the file and the selection of entries."""
        content = cache.file_stamps([self.origin]) if isinstance(self.origin, Path) else self.name
        stamp = content, sorted(self.without), None if self.only is None else sorted(self.only)
        return stamp if self.form is None else (*stamp, self.form)

    def outline(self) -> Any:
        """Return what a stream's digest has of the shard. Unlike `stamp`, it is the same wherever the file lies."""
        outline = self.size, sorted(self.without)
        return outline if self.form is None else (*outline, self.form)

    def place(self, number: int, options: ReadingOptions) -> str:
        """Return how a message names an entry, such as "a.jsonl, line 3"."""
        return self._place(self._entries(options).unit, number)

    def _place(self, unit: str, number: int) -> str:
        return self.name if unit == "file" else f"{self.name}, {unit} {number}"

    def ends(self) -> tuple[bytes, bytes]:
        """Return a file's first and last bytes, or a Hub dataset's name. They tell it from others of the same size."""
        if not isinstance(self.origin, Path):
            return self.name.encode(), b""
        with contextlib.suppress(OSError), self.origin.open("rb") as file:  # Reading the file reports an error.
            head = file.read(_SAMPLED_BYTES)
            file.seek(max(self.size - _SAMPLED_BYTES, 0))
            return head, file.read(_SAMPLED_BYTES)
        return b"", b""

    def read(
        self,
        options: ReadingOptions,
        dropped: Counter[str],
        after: int = 0,
        wanted: Callable[[int], bool] | None = None,
    ) -> Iterator[tuple[int, Raw]]:
        """Yield (entry number, document) for the `wanted` entries after `after`. Count what is skipped in `dropped`."""
        if isinstance(self.origin, Path) and not self.legacy and is_binary(self.origin, options.encoding):
            if not options.skip_broken_lines:
                raise InputError(f"{self.name}: {_NOT_TEXT}")
            notify_once(f"{self.name}: binary data, not text, so the whole file is skipped.")
            dropped["damaged_files"] += not after
            return
        entries = self._entries(options)
        if self.span is not None and entries.within is not None:
            entries = entries._replace(items=entries.within(self.span))
        last = None if self.only is None else max(self.only, default=0)
        for number, item in enumerate(itertools.islice(entries.items, after, last), after + 1):
            if number in self.without or (self.only is not None and number not in self.only):
                continue
            if wanted is not None and not wanted(number):
                continue
            try:
                if isinstance(item, BrokenRecord):
                    raise item
                if (record := entries.decode(item)) is None:
                    continue  # A blank line is not a document.
                document = _raw_document(record, options, dropped)
            except BrokenRecord as fault:
                place = self._place(entries.unit, number)
                if not options.skip_broken_lines:
                    has_lines = entries.unit in ("line", "item") and not isinstance(fault, DamagedFile)
                    advice = " Or pass --skip_broken_lines." if has_lines and "binary data" not in str(fault) else ""
                    raise InputError(f"{place}: {fault}{advice}") from None
                if isinstance(fault, DamagedFile):
                    notify_once(f"{place}: the file is damaged, and is skipped from here on.")
                dropped["damaged_files" if isinstance(fault, DamagedFile) else "broken_lines"] += 1
                continue
            if size_of(document):
                yield number, document
            else:
                dropped["empty_documents"] += 1

    def _entries(self, options: ReadingOptions) -> Entries:
        if self.form == "document":
            return document_entries(self.origin, options.encoding)
        if self.form == "table":
            layouts = known_fields(options.mode, options.text_field, options.dialogue_format == "paired")
            return table_entries(self.origin, options.encoding, layouts)
        if isinstance(self.origin, Path):
            return read_entries(self.origin, options.encoding, whole_file=options.text_unit == "file")
        # Unlike plain iteration, `iter` does not split the rows among loader workers.
        batches = self.origin.with_format("arrow").iter(batch_size=256)
        return Entries((row for batch in batches for row in batch.to_pylist()), without_nested_nulls, "row")


def outside_vocabulary(token_id: int, place: str, vocab_size: int) -> InputError:
    return InputError(
        f"{place}: the id {token_id} is outside the vocabulary, since the model has {vocab_size:,} embeddings. Use "
        "the model that the data was tokenized for, or call resize_token_embeddings."
    )


def size_of(document: Raw) -> int:
    """Return a document's size in characters, or in tokens if it is already tokenized."""
    return len(document.input_ids) if isinstance(document, Example) else sum(map(len, texts_in(document)))


def texts_in(document: list[str] | Chat) -> list[str]:
    return document.texts() if isinstance(document, Chat) else document


def find_shards(source: PathLike, options: ReadingOptions = _DEFAULT_OPTIONS, *, legacy: bool = False) -> list[Shard]:
    """Return the shards of a file, folder, glob, saved dataset, or Hub dataset named `owner/name[:configuration]`.

    Args:
        legacy: Choose files by suffix alone, and read source code and CSV as plain text, as release 0.1.0 did.
    """
    path = Path(source).expanduser()
    hub = _HUB_NAME.fullmatch(os.fspath(source))
    if hub and not Path(hub[1]).exists() and data_suffix(path) not in _FILE_SUFFIXES:
        return _hub_shards(f"{hub[1]}/{hub[2]}", hub[3])
    if (path / "dataset_dict.json").is_file():
        if not (path / "train").is_dir():
            raise InputError(f"{path}: has no train split. Name the folder of one of its splits.")
        notify_once(f"{path}: reading its train split.")
        path /= "train"
    is_saved_dataset = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    if is_saved_dataset or legacy:
        files = _saved_dataset_files(path) if is_saved_dataset else find_files(path)
        return [Shard(str(file), file.stat().st_size, file, legacy=legacy) for file in files]
    forms = choose_files(path, options.encoding, functools.partial(_holds_documents, options=options))
    files = expand_each(path, lambda _: list(forms))
    if "document" in forms.values() and options.text_unit == "line":
        notify_once("Source code and Markdown are one document a file, with their whitespace.")
    return [Shard(str(file), file.stat().st_size, file, form=forms[file]) for file in files]


def _holds_documents(file: Path, options: ReadingOptions) -> bool:
    """Return whether a file's first record is a document."""
    options = dataclasses.replace(options, skip_broken_lines=False)
    with contextlib.suppress(InputError), collecting_notices(show=False):
        return any(Shard(str(file), 0, file, form=form_of(file)).read(options, Counter()))
    return False


def choose_held_out(shards: list[Shard], options: ReadingOptions, at_least_one: bool = False) -> dict[str, list[int]]:
    """Choose documents to evaluate on, and return their entry numbers by shard index.

    They are sampled from the beginnings of shards spread over the source, so that a stream need not be read in full.
    With `at_least_one`, a source with no document under 1% gives its shortest, if that is at most a tenth of it.
    """
    scanned = range(0, len(shards), len(shards) // _SHARDS_TO_SCAN + 1)
    candidates = []
    for index in scanned:
        room = _CHARACTERS_TO_SCAN // len(scanned)
        for number, raw in itertools.islice(shards[index].read(options, Counter()), _DOCUMENTS_TO_SCAN // len(scanned)):
            candidates.append((index, number, size_of(raw)))
            room -= size_of(raw)
            if room <= 0:
                break

    total = sum(size for _, _, size in candidates)
    budget = HELD_OUT_SHARE * total
    if at_least_one and candidates and (shortest := min(size for _, _, size in candidates)) <= total / 10:
        budget = max(budget, shortest)
    chosen: dict[str, list[int]] = {}
    for at in np.random.default_rng(0).permutation(len(candidates)):
        index, number, size = candidates[at]
        if size <= budget:
            budget -= size
            chosen.setdefault(str(index), []).append(number)
    return chosen


def take_batch(documents: Iterator[Raw], max_size: int) -> list[Raw]:
    """Take documents from an iterator until their total `size_of` reaches `max_size`."""
    batch, size = [], 0
    for raw in documents:
        batch.append(raw)
        size += size_of(raw)
        if size >= max_size:
            break
    return batch


def _raw_document(record: Any, options: ReadingOptions, dropped: Counter[str]) -> Raw:
    """Return the text parts or the token ids of a decoded entry, or raise `BrokenRecord`."""
    if isinstance(record, str):
        return [record]
    if options.text_field is None and record.get("input_ids") is not None:
        notify_of_ignored_columns(record)
        try:
            example = Example.read(record)
            example.check_range()
            return example
        except InputError as error:
            raise BrokenRecord(str(error)) from None
        except (ValueError, TypeError, OverflowError):
            raise BrokenRecord(
                "input_ids, labels and attention_mask must be lists of whole numbers, of one length."
            ) from None
    parts = document_parts(record, options.mode, options.text_field, dropped, options.dialogue_format == "paired")
    check_size(texts_in(parts))
    notify_of_ignored_columns(record, used=())
    return parts


def _saved_dataset_files(folder: Path) -> list[Path]:
    """Return the Arrow files of a folder that `save_to_disk` wrote, in order."""
    try:
        names = [entry["filename"] for entry in read_json(folder / "state.json")["_data_files"]]
    except (KeyError, TypeError):
        raise InputError(f"{folder}: its state.json is damaged. Save the dataset again.") from None
    return find_files(folder / name for name in names)


def _hub_shards(name: str, configuration: str | None) -> list[Shard]:
    """Return the shards of a Hub dataset's train split, which is streamed."""
    import datasets

    try:
        dataset = datasets.load_dataset(name, configuration, split="train", streaming=True)
    except Exception as error:  # The Hub client and `datasets` share no narrower base class.
        cause = str(error).partition("\n")[0]
        raise InputError(f"{name}: no such file or folder, and the Hub gave no dataset ({cause}).") from None
    count, label = dataset.num_shards, name if configuration is None else f"{name}:{configuration}"
    return [Shard(f"{label}, part {index + 1} of {count}", 1, dataset.shard(count, index)) for index in range(count)]
