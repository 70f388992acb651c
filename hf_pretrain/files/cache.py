"""The token cache: data is tokenized once, into files that later runs map into memory.

Each entry is a folder named by a hash of its key. Its summary is written last, and marks it as complete.
"""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_pretrain.errors import InputError
from hf_pretrain.files.writing import DISK_ERRORS, read_json_object, write_json

FORMAT_VERSION = 1
_SUMMARY = "summary.json"

Summary = dict[str, Any]


def cached(key: Any, build: Callable[[Path], Summary]) -> tuple[Path, Summary]:
    """Return the entry's folder and summary. For a new key, `build` fills the folder and returns the summary.

    A lock makes other processes wait for the one that builds.
    """
    from filelock import FileLock

    entry = _entry_of(key)
    if not (entry / _SUMMARY).is_file():
        building = False
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(entry.with_suffix(".lock")):
                if not (entry / _SUMMARY).is_file():
                    building = True
                    _build_entry(entry, build)
        except OSError as error:
            cause = error.strerror or str(error) or type(error).__name__
            if building and not _is_write_error(entry, error):  # Building also reads the data, perhaps over a network.
                raise InputError(f"{error.filename or 'The data'}: cannot be read: {cause}.") from error
            raise InputError(
                f"{entry.parent}: cannot write the token cache: {cause}. Set HF_PRETRAIN_CACHE to a folder with room."
            ) from None
    return entry, read_json_object(entry / _SUMMARY)


def has(key: Any) -> bool:
    """Return whether the cache holds a complete entry for `key`."""
    return (_entry_of(key) / _SUMMARY).is_file()


def is_writable() -> bool:
    return os.access(_cache_root(), os.W_OK)


def file_stamps(files: Iterable[Path]) -> list[tuple[Path, int, int, int]]:
    """Return a cache key that changes when any of the files does."""
    stats = [(path.resolve(), path.stat()) for path in files]
    return [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]


def tokenizer_stamp(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return a cache key that covers everything that the tokenizer would save."""
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        for path in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _entry_of(key: Any) -> Path:
    return _cache_root() / hashlib.sha256(json.dumps([FORMAT_VERSION, key], default=str).encode()).hexdigest()[:32]


def _is_write_error(entry: Path, error: OSError) -> bool:
    """Return whether the error came from writing the entry. A write to an open file names no file, only a code."""
    if isinstance(error.filename, str | Path):
        return Path(error.filename).is_relative_to(entry)
    return error.errno in DISK_ERRORS


def _build_entry(entry: Path, build: Callable[[Path], Summary]) -> None:
    """Build an entry from scratch, and leave nothing of it if that fails."""
    shutil.rmtree(entry, ignore_errors=True)
    entry.mkdir()
    try:
        summary = {"format_version": FORMAT_VERSION, **build(entry)}
    except BaseException:
        shutil.rmtree(entry, ignore_errors=True)
        raise
    write_json(entry / _SUMMARY, summary)


def _cache_root() -> Path:
    from huggingface_hub.constants import HF_HOME

    return Path(os.environ.get("HF_PRETRAIN_CACHE") or Path(HF_HOME) / "hf_pretrain").expanduser()
