"""Atomic writes of files and folders, so that a failure leaves nothing half written, and the package's JSON files."""

import contextlib
import errno
import json
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from hf_pretrain.errors import InputError
from hf_pretrain.files.limits import LARGEST_DICTIONARY, check_file, parse_json
from hf_pretrain.files.run_files import Role, stale_files

# The errors of a disk that is full, over its quota or size limit, or read-only.
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def read_json(path: Path) -> Any:
    """Return the contents of a JSON file, or None if it is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None


def read_json_object(path: Path, *, missing_ok: bool = False) -> dict[str, Any]:
    """Return the object in a JSON file such as config.json, or raise an `InputError` that names the file.

    With `missing_ok`, a file that does not exist gives an empty dict.
    """
    try:
        if missing_ok and not path.is_file():
            return {}
        check_file(path, LARGEST_DICTIONARY, "a file of settings")
        return dict(parse_json(path.read_bytes(), path))
    except InputError:
        raise
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path}: cannot be read ({error}). Check the name, or save or download it again.") from error


def write_json(path: Path, contents: Any) -> None:
    """Write a JSON file atomically."""
    with atomic_write(path) as draft:
        draft.write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write to. It replaces `path` if the block succeeds, and is deleted otherwise."""
    draft = path.with_name(f".{path.name}")
    try:
        yield draft
        flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Force a file's contents onto the disk. Otherwise a file of the right size may hold zeros after a power cut."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def check_destination(path: Path, *, is_file: bool, overwrite: bool) -> None:
    """Raise an `InputError` if a command may not write its file or folder at `path`. An empty folder is free to use."""
    try:
        path.stat()
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}). Choose another name.") from None
    if path.is_file() != is_file:
        raise InputError(f"{path}: exists and is not a {'file' if is_file else 'folder'}. Choose another name.")
    if not overwrite and (is_file or any(path.iterdir())):
        raise InputError(f"{path}: already exists. Choose another name, or pass --overwrite.")


@contextlib.contextmanager
def staging_for(folder: Path) -> Iterator[Path]:
    """Yield an empty temporary folder on the same file system as `folder`, for `move_into_place`."""
    try:
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=nearest_existing(folder)) as scratch:
            staged = Path(scratch, "model")  # The temporary folder itself is closed to other users.
            staged.mkdir()
            yield staged
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{folder}: cannot be written ({cause}). Choose another place, or make room.") from error


def move_into_place(staged: Path, folder: Path, stale: Iterable[str] = (), replaces: Collection[Role] = ()) -> None:
    """Move the contents of `staged` into `folder`, and delete the older files there that must not stay beside them.

    Args:
        stale: Globs of such files.
        replaces: The roles, in the table of a run's files, whose stale files are deleted too.
    """
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        staged.rename(folder)
        return
    older = {file for pattern in stale for file in folder.glob(pattern)}
    older.update(stale_files(folder, replaces) if replaces else ())
    written = {file.replace(folder / file.name) for file in list(staged.iterdir())}
    for file in older - written:
        file.unlink()


def nearest_existing(path: Path) -> Path:
    """Return `path` if it exists, and otherwise the closest of its parents that does."""
    return next(each for each in (path, *path.absolute().parents) if each.exists())
