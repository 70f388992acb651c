"""Finds the files of counts that a user means by paths, folders and globs, and opens each in its format."""

import glob
import os
import re
from collections.abc import Container, Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from hf_pretrain.data.cells.count_file import CountFile
from hf_pretrain.data.cells.hdf5_files import open_hdf5
from hf_pretrain.data.cells.matrix_market import COMPANION, open_matrix_market
from hf_pretrain.errors import InputError, did_you_mean, notify_once

PathLike = str | os.PathLike[str]

_HDF5_SUFFIXES = (".h5ad", ".loom", ".h5", ".hdf5")
_MATRIX_SUFFIXES = (".mtx", ".mtx.gz")
_FORMATS = "Give .h5ad, .loom, or 10x .h5 or .mtx files."


def open_counts(path: Path, layer: str | None, fractional_counts: bool) -> AbstractContextManager[CountFile]:
    reader = open_matrix_market if path.name.lower().endswith(_MATRIX_SUFFIXES) else open_hdf5
    return reader(path, layer, fractional_counts)


def find_count_files(patterns: PathLike | Iterable[PathLike]) -> list[Path]:
    """Each file once, in the order given. Folders are searched at every depth, in order of name."""
    found: dict[Path, Path] = {}
    for pattern in [patterns] if isinstance(patterns, str | os.PathLike) else patterns:
        for path in _expand(Path(pattern).expanduser()):
            found.setdefault(path.resolve(), path)
    if not found:
        raise InputError(f"No file of counts was given. {_FORMATS}")
    paths = [path for path in found.values() if not _has_better_copy(path, found)]
    if copies := sorted(set(found.values()) - set(paths)):
        notify_once(f"Skipping other copies of the same cells ({len(copies):,}), such as {copies[0]}.")
    if raw := [path for path in paths if _filtered(path) != path]:
        notify_once(
            f"{raw[0]} is Cell Ranger's raw matrix, so empty droplets will pass for cells. Prefer the filtered one."
        )
    return paths


def _expand(pattern: Path) -> list[Path]:
    if pattern.is_file():
        if COMPANION.fullmatch(pattern.name) and any(pattern.parent.glob("*.mtx*")):
            return []  # A shell's `GSM123_*` names the matrix's lists too.
        if _is_packed_counts(pattern):
            raise InputError(f"{pattern}: must be unpacked first, with gunzip.")
        if not _is_counts(pattern):
            raise InputError(f"{pattern}: not a known format of counts. {_FORMATS}")
        return [pattern]
    matches = [pattern] if pattern.exists() else sorted(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
    if not matches:
        raise InputError(
            f"{pattern}: no such file or folder.{did_you_mean(str(pattern), map(str, pattern.parent.glob('*')))}"
        )
    files = [file for match in matches for file in _files_in(match)]
    if packed := [file for file in files if _is_packed_counts(file) and not file.with_suffix("").exists()]:
        raise InputError(f"{packed[0]}: must be unpacked first, with gunzip.")
    if not (counts := list(filter(_is_counts, files))):
        raise InputError(f"{pattern}: holds no counts. {_FORMATS}")
    return counts


def _files_in(entry: Path) -> list[Path]:
    if not entry.is_dir():
        return [entry]
    try:
        children = [child for child in sorted(entry.iterdir()) if not child.name.startswith((".", "__MACOSX"))]
    except OSError as error:
        raise InputError(f"{entry}: cannot be read: {error.strerror}. Name the files one by one.") from None
    return [file for child in children for file in _files_in(child)]


def _is_counts(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith(_HDF5_SUFFIXES + _MATRIX_SUFFIXES) and not name.endswith("molecule_info.h5")


def _is_packed_counts(path: Path) -> bool:
    return path.suffix.lower() == ".gz" and path.stem.lower().endswith(_HDF5_SUFFIXES)


def _filtered(path: Path) -> Path:
    return Path(re.sub("raw_(?=feature_bc|gene_bc)", "filtered_", str(path)))


def _has_better_copy(path: Path, real_paths: Container[Path]) -> bool:
    """Cell Ranger writes each sample four times: raw and filtered, as .h5 and as .mtx."""
    copies = {_filtered(path), path.with_name(path.name.removesuffix(".gz"))}
    if path.name.lower().endswith(_MATRIX_SUFFIXES):
        copies |= {Path(f"{path.parent}.h5"), Path(f"{path.parent.parent}_h5.h5")}
    return any(copy in real_paths for copy in {copy.resolve() for copy in copies} - {path.resolve()})
