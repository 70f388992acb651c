"""The token cache: data is tokenized once, into files that later runs map into memory.

Each entry is a folder named by a hash of its key. Its summary is written last, and marks it as complete. The summary
holds a checksum of itself and of each file. A file's is compared again whenever its size or times have changed.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.checksums import json_digest, sha256_of
from hf_pretrain.files.writing import DISK_ERRORS, flush, nearest_existing, read_json, write_json

FORMAT_VERSION = 1
_SUMMARY = "summary.json"
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}")

Summary = dict[str, Any]


class Entry(NamedTuple):
    """What `entries` says of an entry. One that an earlier release wrote has no `kind` and no `sources`."""

    path: Path
    kind: str | None
    size: int
    last_used: float
    sources: list[Path]
    """The files that it was made from."""
    is_complete: bool


def cached(key: Any, build: Callable[[Path], Summary]) -> tuple[Path, Summary]:
    """Return the entry's folder and summary. If it is new or damaged, `build` fills the folder and returns the summary.

    A lock makes other processes wait for the one that builds.
    """
    entry = _entry_of(key)
    summary = _summary_of(entry)
    if summary is None or _touched_files(entry, summary):
        building = False
        try:
            with _lock_of(entry) if is_writable() or summary is None else contextlib.nullcontext():
                if (summary := _verified_summary(entry)) is None:
                    building = True
                    summary = _build_entry(entry, key, build)
        except OSError as error:
            cause = error.strerror or str(error) or type(error).__name__
            if building and not _is_write_error(entry, error):  # Building also reads the data, perhaps over a network.
                raise InputError(f"{error.filename or 'The data'}: cannot be read: {cause}.") from error
            raise InputError(
                f"{entry.parent}: cannot write the token cache: {cause}. Set HF_PRETRAIN_CACHE to a folder with room."
            ) from None
    _note_use(entry)
    return entry, summary


def find(key: Any) -> tuple[Path, Summary] | None:
    """Return the folder and the summary of the entry for `key`, if there is one. Its files are not checked."""
    entry = _entry_of(key)
    if (summary := _summary_of(entry)) is None:
        return None
    _note_use(entry)
    return entry, summary


def remembered(key: Any, compute: Callable[[], Summary]) -> Summary:
    """Return what `compute` does, through the cache if it can be written."""
    return cached(key, lambda _: compute())[1] if can_serve(key) else compute()


def entries() -> Iterator[Entry]:
    """Yield the cache's entries. Nothing else in its folder is one."""
    for path in sorted(root().glob("*/")):
        if not _ENTRY_NAME.fullmatch(path.name) or path.is_symlink():
            continue
        # A build that was killed has no summary, and has left its lock.
        if (summary := _summary_of(path)) or path.with_suffix(".lock").exists():
            with contextlib.suppress(FileNotFoundError):  # Another process is writing or removing it.
                about = (summary or {}).get("entry", {})
                size = sum(file.stat().st_size for file in _files_in(path))
                sources = [*map(Path, about.get("sources", ()))]
                yield Entry(path, about.get("kind"), size, path.stat().st_mtime, sources, summary is not None)


def remove(entry: Path) -> bool:
    """Delete an entry, unless a process is writing it. Return whether it was deleted."""
    from filelock import Timeout

    try:
        with _lock_of(entry).acquire(blocking=False):
            (entry / _SUMMARY).unlink(missing_ok=True)  # First, so that what a failure leaves is not taken as complete.
            if entry.exists():
                shutil.rmtree(entry)
    except Timeout:
        return False
    except OSError as error:
        raise InputError(f"{entry}: cannot be removed from the token cache: {error.strerror}.") from None
    return True


def notify_of_damage(entry: Path) -> None:
    notify_once(f"{entry}: this entry of the token cache is damaged, so it is made again.")


def has(key: Any) -> bool:
    """Return whether the cache holds a complete entry for `key`."""
    return (_entry_of(key) / _SUMMARY).is_file()


def can_serve(key: Any) -> bool:
    """Return whether the cache has an entry for `key`, or could be given one."""
    return has(key) or is_writable()


def is_writable() -> bool:
    return os.access(nearest_existing(root()), os.W_OK)


def root() -> Path:
    from huggingface_hub.constants import HF_HOME

    return Path(os.environ.get("HF_PRETRAIN_CACHE") or Path(HF_HOME) / "hf_pretrain").expanduser()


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
    return root() / json_digest([FORMAT_VERSION, key], 32, sort_keys=False)


def _is_write_error(entry: Path, error: OSError) -> bool:
    """Return whether the error came from writing the entry. A write to an open file names no file, only a code."""
    if isinstance(error.filename, str | Path):
        return Path(error.filename).is_relative_to(entry)
    return error.errno in DISK_ERRORS


def _note_use(entry: Path) -> None:
    with contextlib.suppress(OSError):  # The cache may be read-only.
        os.utime(entry)


def _lock_of(entry: Path) -> Any:
    from filelock import FileLock

    entry.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(entry.with_suffix(".lock"))


def _build_entry(entry: Path, key: Any, build: Callable[[Path], Summary]) -> Summary:
    """Build an entry from scratch, and leave nothing of it if that fails."""
    if entry.exists():
        shutil.rmtree(entry)
    entry.mkdir()
    try:
        summary = json.loads(json.dumps({"format_version": FORMAT_VERSION, **build(entry)}))  # As it will be read.
        files = {}
        for file in _files_in(entry):
            flush(file)
            files[file.relative_to(entry).as_posix()] = {"sha256": sha256_of(file), "stamp": _stamp(file)}
        sources = sorted(set(_paths_in(key)))
        summary["entry"] = {"kind": key[0], "sources": sources, "files": files, "sha256": _own_checksum(summary)}
        write_json(entry / _SUMMARY, summary)
    except BaseException:
        shutil.rmtree(entry, ignore_errors=True)
        raise
    return summary


def _summary_of(entry: Path) -> Summary | None:
    """Return an entry's summary, or None if it is missing or damaged. One of an earlier release has no checksum."""
    summary = read_json(entry / _SUMMARY)
    if not isinstance(summary, dict) or "format_version" not in summary:
        return None
    checksum = summary.get("entry", {}).get("sha256")
    return summary if checksum is None or checksum == _own_checksum(summary) else None


def _own_checksum(summary: Summary) -> str:
    """Return the checksum of what an entry's builder put in its summary."""
    return json_digest(summary | {"entry": None}, 64)


def _touched_files(entry: Path, summary: Summary) -> dict[Path, dict[str, Any]]:
    """Return the records of the files that were written, copied or removed since their checksums were compared."""
    records = summary.get("entry", {}).get("files", {})
    return {entry / name: record for name, record in records.items() if _stamp(entry / name) != record["stamp"]}


def _verified_summary(entry: Path) -> Summary | None:
    """Return the summary of an entry whose files are as they were written, and otherwise None."""
    if not (entry / _SUMMARY).exists():
        return None
    summary = _summary_of(entry)
    touched = _touched_files(entry, summary or {})
    if summary is None or any(not f.is_file() or sha256_of(f) != record["sha256"] for f, record in touched.items()):
        notify_of_damage(entry)
        return None
    if touched:
        for file, record in touched.items():
            record["stamp"] = _stamp(file)
        with contextlib.suppress(OSError):  # A read-only cache is compared at each start.
            write_json(entry / _SUMMARY, summary)
    return summary


def _stamp(file: Path) -> list[int] | None:
    return list(file_stamps([file])[0][1:]) if file.is_file() else None


def _files_in(entry: Path) -> list[Path]:
    return sorted(filter(Path.is_file, entry.rglob("*")))


def _paths_in(key: Any) -> Iterator[str]:
    if isinstance(key, Path):
        yield str(key)
    elif isinstance(key, list | tuple):
        for part in key:
            yield from _paths_in(part)
