"""The records in a folder that `hf-pretrain tokenize` writes, and the checks that training makes against them.

`plan.json` is written first and says what the folder will hold. Each finished shard gets a receipt, with its counts and
checksums. `manifest.json` is the plan with every receipt.
"""

import contextlib
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.rows import describe_dropped
from hf_pretrain.errors import InputError, counted, notify_once
from hf_pretrain.files import cache
from hf_pretrain.files.checksums import json_digest, sha256_of
from hf_pretrain.files.text import read_head
from hf_pretrain.files.writing import read_json, read_json_object

PLAN, MANIFEST, RECEIPTS, TOKENIZER = "plan.json", "manifest.json", "receipts", "tokenizer"
SUFFIXES = (".ds", ".ds.index", ".ds.loss", ".ds.metadata")

_FORMAT, _VERSION = "hf_pretrain token shards", 1
_SAMPLE = "The Quick  brown fox's 12345 ﬁsh,\tnaïve\r\n\n    中文 😀 "
_SAMPLED_TOKENS = 256


@dataclass(frozen=True)
class TokenizerRecord:
    """Identifies a tokenizer by what it does, since its files change with the library that saves them."""

    name: str
    vocab_size: int
    eos_token_id: int
    vocabulary: str
    chat_template: str
    sample: str
    sample_ids: str
    """A digest of the ids of `sample`, which differ if merges, normalization or added special tokens do."""

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, name: str) -> Self:
        vocabulary = tokenizer.get_vocab()
        ids = sorted(vocabulary.values())
        sample = _SAMPLE + tokenizer.decode(ids[:: len(ids) // _SAMPLED_TOKENS + 1], skip_special_tokens=True)
        digests = json_digest(vocabulary), json_digest(tokenizer.chat_template)
        return cls(name, ids[-1] + 1, tokenizer.eos_token_id, *digests, sample, _digest_of_ids(tokenizer, sample))

    def difference(self, tokenizer: PreTrainedTokenizerBase) -> str | None:
        """Say how a tokenizer differs from this one, if it does. Added tokens, such as for padding, may follow ours."""
        added = {index for index in tokenizer.get_added_vocab().values() if index >= self.vocab_size}
        vocabulary = {token: index for token, index in tokenizer.get_vocab().items() if index not in added}
        if json_digest(vocabulary) != self.vocabulary:
            return "has another vocabulary"
        if tokenizer.eos_token_id != self.eos_token_id:
            return f"ends documents with id {tokenizer.eos_token_id}, not {self.eos_token_id}"
        return None if _digest_of_ids(tokenizer, self.sample) == self.sample_ids else "encodes text differently"


@dataclass(frozen=True)
class Plan:
    """What a folder is to hold. Every task derives the same one.

    Attributes:
        sources: The paths as the user gave them. Like the tokenizer's name, they may differ between machines.
        data: A digest of the files' names and sizes, and of how they are divided into shards.
        settings: The options that decide how documents become tokens and labels.
    """

    format: str = field(default=_FORMAT, kw_only=True)
    version: int = field(default=_VERSION, kw_only=True)
    tokenizer: TokenizerRecord
    dtype: str
    sources: list[str]
    data: str
    settings: dict[str, Any]
    num_shards: int

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Return the plan of a folder, or None if `hf-pretrain tokenize` did not write it."""
        if (path := next(filter(_is_ours, (folder / PLAN, folder / MANIFEST)), None)) is None:
            return None
        record = read_json_object(path)
        if record.get("version") != _VERSION:
            raise InputError(f"{path}: has version {record.get('version')!r:.20} of the format. Upgrade hf_pretrain.")
        try:
            fields = {name: record[name] for name in cls.__dataclass_fields__}
            fields["tokenizer"] = TokenizerRecord(**fields["tokenizer"])
            return cls(**fields)
        except (KeyError, TypeError):
            raise InputError(f"{path}: is damaged. Copy it again, or tokenize into a new folder.") from None

    def difference(self, other: Self) -> str | None:
        """Name the first thing on which two plans disagree."""
        return next((name for name, value in self.identity.items() if other.identity.get(name) != value), None)

    @property
    def identity(self) -> dict[str, Any]:
        """What two tasks must agree on, under the words that an error uses."""
        tokenizer = self.tokenizer
        return {
            "tokenizer": [tokenizer.vocabulary, tokenizer.eos_token_id, tokenizer.sample_ids],
            "chat template": tokenizer.chat_template,
            **{f"--{name}": value for name, value in self.settings.items()},
            "set of files or --shard_size": self.data,
        }


@dataclass(frozen=True)
class Receipt:
    """A finished shard. One without documents has no files.

    Attributes:
        plan: A digest of the plan's `identity`.
        source_sha256: Of the bytes of the input that the shard was made from.
        files: The `bytes` and `sha256` of each file, by suffix.
    """

    index: int
    plan: str
    source_sha256: str
    documents: int
    tokens: int
    has_chats: bool
    start_token_id: int | None
    dropped: dict[str, int]
    files: dict[str, dict[str, Any]]

    def path(self, folder: Path, suffix: str) -> Path:
        return folder / f"{shard_name(self.index)}{suffix}"

    def fault(self, folder: Path, *, checksums: bool) -> str | None:
        """Describe the first of the shard's files that is not as it was written, by its size or also its checksum."""
        for suffix in SUFFIXES:
            path, written = self.path(folder, suffix), self.files.get(suffix)
            if written is None:
                if path.exists():
                    return f"{path}: is not in the manifest."
            elif not path.is_file():
                return f"{path}: is missing."
            elif (size := path.stat().st_size) != written["bytes"]:
                return f"{path}: has {counted(size, 'byte')}, but was written with {written['bytes']:,}."
            elif checksums and sha256_of(path) != written["sha256"]:
                return f"{path}: has changed since it was written, as its checksum shows."
        return None

    def seal(self, folder: Path) -> None:
        """Give the shard's files, and last its receipt, one time of modification. A write or a copy breaks the seal."""
        past = int(time.time()) - 2  # No later write can get this time, even from a coarse clock.
        with contextlib.suppress(OSError):  # Without a seal, training compares the checksums.
            for path in [*(self.path(folder, suffix) for suffix in self.files), folder / receipt_name(self.index)]:
                os.utime(path, (past, past))

    def is_sealed(self, folder: Path) -> bool:
        try:
            seal = (folder / receipt_name(self.index)).stat()
        except OSError:
            return False
        stats = (self.path(folder, suffix).stat() for suffix in self.files)
        return all(stat.st_mtime_ns == seal.st_mtime_ns and stat.st_ctime_ns <= seal.st_ctime_ns for stat in stats)


@dataclass(frozen=True)
class Manifest:
    """A folder's plan, and the receipts of the shards that are finished."""

    folder: Path
    plan: Plan
    shards: list[Receipt]

    @classmethod
    def gather(cls, folder: Path, plan: Plan) -> Self:
        """Read the plan's receipts from `manifest.json`, or from their own files if it lacks any."""
        found, identity = dict[int, Receipt](), json_digest(plan.identity)

        def add(record: Any) -> None:
            with contextlib.suppress(TypeError):  # A damaged receipt is a missing one.
                if (receipt := Receipt(**record)).plan == identity:
                    found[receipt.index] = receipt

        whole = read_json(folder / MANIFEST)
        for record in whole.get("shards") or () if isinstance(whole, dict) else ():
            add(record)
        if len(found) < plan.num_shards:
            for path in (folder / RECEIPTS).glob("*.json"):
                add(read_json(path))
        return cls(folder, plan, [found[index] for index in range(plan.num_shards) if index in found])

    @property
    def is_complete(self) -> bool:
        return len(self.shards) == self.plan.num_shards

    @property
    def documents(self) -> int:
        return sum(shard.documents for shard in self.shards)

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)

    @property
    def dropped(self) -> Counter[str]:
        return sum((Counter(shard.dropped) for shard in self.shards), Counter())

    @property
    def paths(self) -> list[Path]:
        """The files of tokens, in the order of their documents."""
        return [shard.path(self.folder, ".ds") for shard in self.shards if shard.files]

    @property
    def tokenizer_path(self) -> Path:
        return self.folder / TOKENIZER

    @property
    def start_token_id(self) -> int | None:
        """The token that was put before each text, beyond what the tokenizer adds."""
        return next((shard.start_token_id for shard in self.shards if shard.start_token_id is not None), None)

    @property
    def digest(self) -> str:
        """Identifies the documents and their labels, wherever the folder lies."""
        files = (file for shard in self.shards for suffix, file in shard.files.items() if suffix != ".ds.metadata")
        return json_digest([file["sha256"] for file in files])

    def as_json(self) -> dict[str, Any]:
        counts = {"documents": self.documents, "tokens": self.tokens, "dropped": dict(self.dropped)}
        return asdict(self.plan) | counts | {"shards": list(map(asdict, self.shards))}

    def check(self, tokenizer: PreTrainedTokenizerBase, assistant_only: bool = False) -> None:
        """Raise an `InputError` unless the shards suit a run with this tokenizer, and say what they left out."""
        record, cure = self.plan.tokenizer, f"Pass --tokenizer_path {self.tokenizer_path}, or tokenize the text again."
        if difference := record.difference(tokenizer):
            raise InputError(
                f"{self.folder}: was tokenized with {record.name}, and this tokenizer {difference}. {cure}"
            )
        if any(shard.has_chats for shard in self.shards):
            if json_digest(tokenizer.chat_template) != record.chat_template:
                raise InputError(f"{self.folder}: holds chats that were written by another chat template. {cure}")
            if assistant_only and not self.plan.settings["assistant_only"]:
                raise InputError(f"{self.folder}: its chats have no loss masks. Tokenize them with --assistant_only.")
        if what := describe_dropped(self.dropped):
            notify_once(f"{self.folder}: left out {what}.")


def read_manifest(folder: Path) -> Manifest | None:
    """Return the manifest of a folder that `hf-pretrain tokenize` wrote, or None for any other path.

    Raise an `InputError` if a shard is missing or has changed. Only unsealed shards are read, and only once.
    """
    if (plan := Plan.read(folder)) is None:
        return None
    manifest = Manifest.gather(folder, plan)
    if not manifest.is_complete:
        missing = sorted(set(range(plan.num_shards)) - {shard.index for shard in manifest.shards})
        raise InputError(
            f"{folder}: is incomplete: it lacks {len(missing):,} of {counted(plan.num_shards, 'shard')}, the first "
            f"being {shard_name(missing[0])}.ds. Wait for every task of hf-pretrain tokenize, or run them again."
        )
    _verify(manifest.shards, folder, checksums=False)
    if unsealed := [shard for shard in manifest.shards if not shard.is_sealed(folder)]:
        _verify_once(unsealed, folder)
    return manifest


def shard_name(index: int) -> str:
    return f"{index:05d}"


def receipt_name(index: int) -> str:
    return f"{RECEIPTS}/{shard_name(index)}.json"


def _verify_once(shards: list[Receipt], folder: Path) -> None:
    """Compare the shards' checksums, unless the cache says that these very files have passed."""

    def verify() -> cache.Summary:
        touched = counted(len(shards), "shard was", "shards were")
        notify_once(f"{folder}: {touched} copied or touched, so checksums are compared once.")
        _verify(shards, folder, checksums=True)
        return {}

    stamps = cache.file_stamps(shard.path(folder, suffix) for shard in shards for suffix in shard.files)
    cache.remembered(["verified shards", stamps, [shard.files for shard in shards]], verify)


def _verify(shards: list[Receipt], folder: Path, *, checksums: bool) -> None:
    try:
        with ThreadPoolExecutor() as pool:
            fault = next(filter(None, pool.map(lambda shard: shard.fault(folder, checksums=checksums), shards)), None)
    except OSError as error:
        raise InputError(f"{error.filename or folder}: cannot be read: {error.strerror}.") from None
    if fault:
        raise InputError(f"{fault} Copy the folder again, or repeat the hf-pretrain tokenize command that wrote it.")


def _is_ours(path: Path) -> bool:
    """Tell by the first bytes, since other tools write a `manifest.json` too, and of any size."""
    return f'"{_FORMAT}"'.encode() in read_head(path)


def _digest_of_ids(tokenizer: PreTrainedTokenizerBase, text: str) -> str:
    return json_digest(tokenizer(text, verbose=False)["input_ids"])
