"""Finds the files of counts that a user means by paths, folders and globs, and opens each in its format."""

import re
from collections.abc import Container, Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from hf_pretrain.data.cells.count_file import CountFile
from hf_pretrain.data.cells.hdf5_files import open_hdf5
from hf_pretrain.data.cells.matrix_market import COMPANION, open_matrix_market
from hf_pretrain.data.cells.zarr_stores import is_zarr_store, open_zarr
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.finding import PathLike, expand_each, files_under, matching_paths

_HDF5_SUFFIXES = (".h5ad", ".loom", ".h5", ".hdf5")
_MATRIX_SUFFIXES = (".mtx", ".mtx.gz")
_FORMATS = "Give .h5ad, .zarr, .loom, or 10x .h5 or .mtx files."


def open_counts(path: Path, layer: str | None, fractional_counts: bool) -> AbstractContextManager[CountFile]:
    """Open a file of counts with the reader for its suffix, or a Zarr store."""
    if path.is_dir():
        return open_zarr(path, layer, fractional_counts)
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


def stored_files(paths: Iterable[Path]) -> list[Path]:
    """Return the files of counts, with the files inside each Zarr store in place of its folder."""
    return [file for path in paths for file in files_under(path, lambda name: name == ".DS_Store")]


def _count_files(pattern: Path) -> list[Path]:
    """Return the files of counts that one path, folder or glob names."""
    if pattern.is_file():
        if COMPANION.fullmatch(pattern.name) and any(pattern.parent.glob("*.mtx*")):
            return []  # A shell expands `GSM123_*` to the matrix's lists of genes and barcodes too.
        if _is_gzipped_hdf5(pattern):
            raise InputError(f"{pattern}: must be unpacked first, with gunzip.")
        if pattern.name.lower().endswith(".zarr.zip"):
            raise InputError(f"{pattern}: must be unpacked first, with unzip.")
        if not _is_counts(pattern):
            raise InputError(f"{pattern}: not a known format of counts. {_FORMATS}")
        return [pattern]
    matches = sorted(matching_paths(pattern))
    files = [file for match in matches for file in files_under(match, _is_hidden, is_one_file=is_zarr_store)]
    if gzipped := [file for file in files if _is_gzipped_hdf5(file) and not file.with_suffix("").exists()]:
        raise InputError(f"{gzipped[0]}: must be unpacked first, with gunzip.")
    counts = [file for file in files if _is_counts(file) or file.is_dir()]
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
    return Path(re.sub("raw_(?=feature_bc|gene_bc)", "filtered_", str(_gene_copy(path))))


def _gene_copy(path: Path) -> Path:
    """Return where Cell Ranger puts a probe matrix's sums by gene. Any other path is returned as it is."""
    return path.parent / path.name.replace("raw_probe_bc", "raw_feature_bc")


def _has_better_copy(path: Path, real_paths: Container[Path]) -> bool:
    """Return whether the same sample is among `real_paths` filtered, by gene, unpacked or as HDF5.

    Cell Ranger writes each sample four times: raw and filtered, as .h5 and as .mtx.
    """
    if path.is_dir():
        return path.resolve().with_suffix(".h5ad") in real_paths
    copies = {_filtered_copy(path), _gene_copy(path), path.with_name(path.name.removesuffix(".gz"))}
    if path.name.lower().endswith(_MATRIX_SUFFIXES):
        copies |= {Path(f"{path.parent}.h5"), Path(f"{path.parent.parent}_h5.h5")}
    return any(copy in real_paths for copy in {copy.resolve() for copy in copies} - {path.resolve()})
