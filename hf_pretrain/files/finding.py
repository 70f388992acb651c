"""Finds the files that a user means by a list of paths, folders and globs."""

import glob
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from hf_pretrain.errors import InputError, counted, did_you_mean, notify_once

PathLike = str | os.PathLike[str]

# What operating systems and editors leave in folders, besides hidden files.
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "icon\r"}
_TEXT_SUFFIXES = {"", ".txt", ".jsonl", ".ndjson", ".json", ".parquet", ".arrow"}
DOCUMENTATION = {"readme", "license", "licence", "notice", "copying", "md5sums", "sha256sums"}


def find_files(patterns: PathLike | Iterable[PathLike]) -> list[Path]:
    """Return the files of text data that `patterns` name, each once and in the order given.

    Folders are searched at every depth, in order of name. Files are chosen by suffix alone, as in release 0.1.0.
    """
    files = expand_each(patterns, _text_files)
    if not files:
        raise InputError("No data was given. Name at least one file or folder.")
    return files


def expand_each(patterns: PathLike | Iterable[PathLike], expand: Callable[[Path], list[Path]]) -> list[Path]:
    """Return the files that `expand` finds for each pattern. A file that is reached twice keeps its first place."""
    found: dict[Path, Path] = {}
    for pattern in as_list(patterns):
        for path in expand(Path(pattern).expanduser()):
            found.setdefault(path.resolve(), path)
    return list(found.values())


def as_list(patterns: PathLike | Iterable[PathLike]) -> list[PathLike]:
    """Return one path, or several, as a list."""
    return [patterns] if isinstance(patterns, str | os.PathLike) else list(patterns)


def matching_paths(pattern: Path, *, missing_ok: bool = False) -> list[Path]:
    """Return `pattern` itself if it exists, and otherwise the files and folders that it matches as a glob."""
    if pattern.exists():
        return [pattern]
    matches = [Path(name) for name in sorted(glob.glob(str(pattern), recursive=True))]  # noqa: PTH207
    if not matches and not missing_ok:
        siblings = map(str, pattern.parent.glob("*"))
        raise InputError(f"{pattern}: no such file or folder.{did_you_mean(str(pattern), siblings)}")
    return matches


def files_under(
    path: Path, skip: Callable[[str], bool], is_one_file: Callable[[Path], bool] | None = None
) -> list[Path]:
    """Return the files at any depth of a folder, in order of name, without the names that `skip` accepts.

    Anything but a folder gives a list of itself, and so does a folder that `is_one_file` accepts.
    """
    if not path.is_dir() or (is_one_file and is_one_file(path)):
        return [path]
    try:
        children = sorted(path.iterdir())
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Name the files one by one.") from None
    return [file for child in children if not skip(child.name) for file in files_under(child, skip, is_one_file)]


def data_suffix(path: Path) -> str:
    """Return the suffix in lower case, ignoring a compression: ".jsonl" for a.jsonl.gz."""
    if path.suffix.lower() in (".gz", ".zst", ".zstd"):
        path = path.with_suffix("")
    return path.suffix.lower()


def notify_of_overlap(training: Iterable[Path], evaluation: Iterable[Path]) -> None:
    """Give a notice if a file is in both lists."""
    trained_on = set(map(Path.resolve, training))
    if shared := [path for path in evaluation if path.resolve() in trained_on]:
        notify_once(f"{shared[0]} is evaluation data, but is trained on too, so the evaluation will flatter the model.")


def list_files(pattern: Path) -> list[Path]:
    """Return every file but the clutter that a folder or glob holds. There is at least one."""
    if pattern.exists() and not pattern.is_dir():
        raise InputError(f"{pattern}: a pipe or device cannot be read twice. Save its contents to a file.")
    matches = [path for path in matching_paths(pattern) if path == pattern or not is_clutter(path.name)]
    files = list(dict.fromkeys(file for match in matches for file in files_under(match, is_clutter)))
    if not files:
        raise InputError(f"{pattern}: holds no files. Name a file, or a folder with data in it.")
    if unreadable := [file for file in files if not file.is_file()]:
        raise InputError(f"{unreadable[0]}: a broken link, pipe or device cannot be read. Remove it from the folder.")
    return files


def notify_of_skipped(pattern: Path, skipped: list[Path]) -> None:
    if skipped:
        names = ", ".join(file.name for file in skipped[:3]) + (" and more" if len(skipped) > 3 else "")
        files = counted(len(skipped), "file that does", "files that do")
        notify_once(f"{pattern}: skipping {files} not look like data: {names}.")


def _text_files(pattern: Path) -> list[Path]:
    """Return the files of text data that one path, folder or glob names."""
    files = [pattern] if pattern.is_file() else list_files(pattern)
    # A picture or a README is skipped only beside data. If there is nothing else, the user must have meant it.
    data = [file for file in files if data_suffix(file) in _TEXT_SUFFIXES and file.stem.lower() not in DOCUMENTATION]
    if data:
        notify_of_skipped(pattern, sorted(set(files) - set(data)))
    return data or files


def is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.endswith("~") or name.lower() in _CLUTTER
