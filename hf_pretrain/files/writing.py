"""Files are written aside and then moved into place, so that a failure leaves nothing half done."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from hf_pretrain.errors import InputError


def check_destination(path: Path, *, is_file: bool, overwrite: bool) -> None:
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
    """An empty folder on the same file system, so that moving its files is atomic."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=nearest) as scratch:
            staged = Path(scratch, "model")  # The temporary folder itself is closed to other users.
            staged.mkdir()
            yield staged
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{folder}: cannot be written ({cause}). Choose another place, or make room.") from error


def move_into_place(staged: Path, folder: Path, stale: tuple[str, ...]) -> None:
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        staged.rename(folder)
        return
    written = {file.replace(folder / file.name) for file in list(staged.iterdir())}
    for file in {file for pattern in stale for file in folder.glob(pattern)} - written:
        file.unlink()


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def write_json(path: Path, contents: Any) -> None:
    draft = path.with_name(f".{path.name}")
    draft.write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")
    flush(draft)
    draft.replace(path)


def flush(path: Path) -> None:
    """Without this, a file of the right size may hold zeros after a power cut."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
