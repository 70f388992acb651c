"""Finds the files of counts that a user means by paths, folders and globs, and opens each in its format."""

import re
from collections.abc import Container, Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from hf_pretrain.data.cells.count_file import CountFile
from hf_pretrain.data.cells.hdf5_files import open_hdf5
from hf_pretrain.data.cells.matrix_market import COMPANION, open_matrix_market
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.finding import PathLike, expand_each, files_under, matching_paths

_HDF5_SUFFIXES = (".h5ad", ".loom", ".h5", ".hdf5")
_MATRIX_SUFFIXES = (".mtx", ".mtx.gz")
_FORMATS = "Give .h5ad, .loom, or 10x .h5 or .mtx files."


def open_counts(path: Path, layer: str | None, fractional_counts: bool) -> AbstractContextManager[CountFile]:
    """Open a file of counts with the reader for its suffix."""
    reader = open_matrix_market if path.name.lower().endswith(_MATRIX_SUFFIXES) else open_hdf5
    return reader(path, layer, fractional_counts)


def find_count_files(patterns: PathLike | Iterable[PathLike]) -> list[Path]:
    """Return the files of counts that `patterns` name, in the order given, with one copy of each sample.

    Folders are searched at every depth, in order of name.
    """
    found = expand_each(patterns, _count_files)
    if not found:
        raise InputError(f"No file of counts was given. {_FORMATS}")
    real_paths = {path.resolve() for path in found}
    paths = [path for path in found if not _has_better_copy(path, real_paths)]
    if copies := sorted(set(found) - set(paths)):
        notify_once(f"Skipping other copies of the same cells ({len(copies):,}), such as {copies[0]}.")
    if raw := [path for path in paths if _filtered_copy(path) != path]:
        notify_once(
            f"{raw[0]} is Cell Ranger's raw matrix, so empty droplets will pass for cells. Prefer the filtered one."
        )
    return paths


def _count_files(pattern: Path) -> list[Path]:
    """Return the files of counts that one path, folder or glob names."""
    if pattern.is_file():
        if COMPANION.fullmatch(pattern.name) and any(pattern.parent.glob("*.mtx*")):
            return []  # A shell expands `GSM123_*` to the matrix's lists of genes and barcodes too.
        if _is_gzipped_hdf5(pattern):
            raise InputError(f"{pattern}: must be unpacked first, with gunzip.")
        if not _is_counts(pattern):
            raise InputError(f"{pattern}: not a known format of counts. {_FORMATS}")
        return [pattern]
    files = [file for match in sorted(matching_paths(pattern)) for file in files_under(match, _is_hidden)]
    if gzipped := [file for file in files if _is_gzipped_hdf5(file) and not file.with_suffix("").exists()]:
        raise InputError(f"{gzipped[0]}: must be unpacked first, with gunzip.")
    counts = [file for file in files if _is_counts(file)]
    if not counts:
        raise InputError(f"{pattern}: holds no counts. {_FORMATS}")
    return counts


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def _is_counts(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith(_HDF5_SUFFIXES + _MATRIX_SUFFIXES) and not name.endswith("molecule_info.h5")


def _is_gzipped_hdf5(path: Path) -> bool:
    return path.suffix.lower() == ".gz" and path.stem.lower().endswith(_HDF5_SUFFIXES)


def _filtered_copy(path: Path) -> Path:
    """Return where Cell Ranger puts the filtered version of a raw matrix. Any other path is returned as it is."""
    return Path(re.sub("raw_(?=feature_bc|gene_bc)", "filtered_", str(path)))


def _has_better_copy(path: Path, real_paths: Container[Path]) -> bool:
    """Return whether the same sample is among `real_paths` filtered, unpacked or as HDF5.

    Cell Ranger writes each sample four times: raw and filtered, as .h5 and as .mtx.
    """
    copies = {_filtered_copy(path), path.with_name(path.name.removesuffix(".gz"))}
    if path.name.lower().endswith(_MATRIX_SUFFIXES):
        copies |= {Path(f"{path.parent}.h5"), Path(f"{path.parent.parent}_h5.h5")}
    return any(copy in real_paths for copy in {copy.resolve() for copy in copies} - {path.resolve()})
