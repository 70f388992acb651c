"""Finds the files that a user means by a list of paths, folders and globs."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from hf_pretrain.errors import InputError, did_you_mean, notify_once

PathLike = str | os.PathLike[str]

# What operating systems and editors leave in folders, besides hidden files.
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "icon\r"}
_DATA_SUFFIXES = {"", ".txt", ".jsonl", ".ndjson", ".json", ".parquet", ".arrow"}
_PAPERWORK = {"readme", "license", "licence", "notice", "copying", "md5sums", "sha256sums"}


def data_suffix(path: Path) -> str:
    """The suffix under any that names a compression."""
    return (path.with_suffix("") if path.suffix.lower() in (".gz", ".zst", ".zstd") else path).suffix.lower()


def find_files(patterns: PathLike | Iterable[PathLike]) -> list[Path]:
    """Each file once, in the order given. Folders are searched at every depth, in order of name."""
    if isinstance(patterns, str | os.PathLike):
        patterns = [patterns]
    found: dict[Path, Path] = {}
    for pattern in patterns:
        for path in _expand(Path(pattern).expanduser()):
            found.setdefault(path.resolve(), path)
    if not found:
        raise InputError("No data was given. Name at least one file or folder.")
    return list(found.values())


def notify_of_overlap(training: Iterable[Path], evaluation: Iterable[Path]) -> None:
    trained_on = set(map(Path.resolve, training))
    if shared := [path for path in evaluation if path.resolve() in trained_on]:
        notify_once(f"{shared[0]} is evaluation data, but is trained on too, so the evaluation will flatter the model.")


def _expand(pattern: Path) -> list[Path]:
    if pattern.is_file():
        return [pattern]
    if pattern.is_dir():
        files = _files_below(pattern)
    elif pattern.exists():
        raise InputError(f"{pattern}: a pipe or device cannot be read twice. Save its contents to a file.")
    else:
        matches = [Path(name) for name in sorted(glob.glob(str(pattern), recursive=True))]  # noqa: PTH207
        if not matches:
            siblings = map(str, pattern.parent.glob("*"))
            raise InputError(f"{pattern}: no such file or folder.{did_you_mean(str(pattern), siblings)}")
        files = [file for match in matches for file in _files_in(match)]
    if not files:
        raise InputError(f"{pattern}: holds no files. Name a file, or a folder with data in it.")
    # Beside data, a picture or a README is a stray. With no such company, the user must have meant it.
    data = [file for file in files if data_suffix(file) in _DATA_SUFFIXES and file.stem.lower() not in _PAPERWORK]
    if data and (strays := sorted(set(files) - set(data))):
        names = ", ".join(file.name for file in strays[:3]) + (" and more" if len(strays) > 3 else "")
        notify_once(f"{pattern}: skipping {len(strays):,} files that do not look like data: {names}.")
    return data or files


def _files_below(folder: Path) -> list[Path]:
    return [file for entry in sorted(folder.iterdir()) for file in _files_in(entry)]


def _files_in(entry: Path) -> list[Path]:
    if entry.name.startswith((".", "~$")) or entry.name.endswith("~") or entry.name.lower() in _CLUTTER:
        return []
    if entry.is_dir():
        return _files_below(entry)
    if not entry.is_file():
        raise InputError(f"{entry}: a broken link, pipe or device cannot be read. Remove it from the folder.")
    return [entry]
