"""Finds the token files that a prefix, file, folder or glob names."""

import dataclasses
import functools
import re
from pathlib import Path

from hf_pretrain.data.text.folders import finished_files, form_of, is_job_marker
from hf_pretrain.data.text.manifest import MANIFEST, PLAN, RECEIPTS, TOKENIZER, Manifest, read_manifest
from hf_pretrain.data.text.stores import joint_digest
from hf_pretrain.data.text.token_files.layouts import (
    BARE_DTYPES,
    MEGATRON_MAGIC,
    TokenFile,
    has_llmc_header,
    head_of,
    open_token_file,
)
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.finding import PathLike, data_suffix, files_under, is_clutter, matching_paths

_TEXT_SUFFIXES = (".txt", ".jsonl", ".ndjson", ".parquet", ".arrow", ".csv", ".tsv")
_VALIDATION = re.compile(r"(.*_)?val(_\d+)?\.bin")
_ZIP_MAGIC = b"PK\3\4"  # torch saves such files, often as `.bin`.
# Text takes two to four times the bytes of its tokens. Token files far smaller than that were not made from it.
_STRAY_SHARE = 0.1
_MOST_SCRIPTS = 2  # Token files often lie beside a README and the scripts that made them.


class Finder:
    """Finds token files. It reads a folder's manifest once, however many of the folder's shards are named.

    Args:
        bare_dtype: The type of the ids in a file that does not record it.
        prefer_text: Leave a folder that also holds text to the readers of text.
    """

    def __init__(self, bare_dtype: str | None, prefer_text: bool) -> None:
        if bare_dtype not in (None, *BARE_DTYPES):
            raise InputError(f"token_dtype is {bare_dtype!r}, but must be one of {', '.join(BARE_DTYPES)}.")
        self._bare_dtype, self._prefer_text = bare_dtype, prefer_text
        self.manifest_of = functools.cache(_manifest_of)
        self._digests_in = functools.cache(lambda folder: _digests_of(self.manifest_of(folder)))

    def find(self, pattern: PathLike) -> list[TokenFile]:
        """Return the token files that `pattern` names, by name and number, or none if it names other data."""
        path = Path(pattern).expanduser()
        try:
            return [self._open(found) for found in self._paths_of_ids(path)]
        except OSError as error:
            raise InputError(f"{error.filename or path}: cannot be read: {error.strerror}.") from None

    def _open(self, path: Path) -> TokenFile:
        digest = self._digests_in(path.absolute().parent).get(path.name)
        return dataclasses.replace(open_token_file(path, self._bare_dtype), digest=digest)

    def _paths_of_ids(self, path: Path) -> list[Path]:
        """Return the `.bin` and `.ds` files that a path means."""
        if not self._prefer_text and is_job_marker(path):
            return []
        if path.name in (PLAN, MANIFEST, RECEIPTS, TOKENIZER) and self.manifest_of(path.absolute().parent):
            path = path.parent  # A shell's `*` lists these with the shards.
        prefixed = [] if path.exists() else [Path(f"{path}{suffix}") for suffix in (".bin", ".idx", ".ds")]
        if named := next(filter(Path.is_file, [path, *prefixed]), None):
            return [ids] if (ids := _ids_of(named)) else []
        matches = [each for each in matching_paths(path, missing_ok=True) if each == path or not is_clutter(each.name)]
        files = [file for match in matches for file in files_under(match, is_clutter)]
        files = self._as_manifests_list(files if self._prefer_text else finished_files(path, files))
        owners = {file: _ids_of(file) for file in files}
        found = sorted({ids for ids in owners.values() if ids}, key=lambda ids: [*map(_name_and_numbers, ids.parts)])
        if not found:
            return []
        others = [file for file, ids in owners.items() if ids is None and file.is_file()]
        texts = [file for file in others if data_suffix(file) in _TEXT_SUFFIXES]
        code = [file for file in others if form_of(file) == "document"]
        if len(code) > _MOST_SCRIPTS + len(found):
            texts += code
        if self._bare_dtype is None and not any(map(_describes_itself, found)):  # The suffixes have other uses.
            if texts or _total_size(found) <= _total_size(others):
                return []
        elif texts:
            if self._prefer_text or _total_size(found) < _STRAY_SHARE * _total_size(texts):
                return []
            more = f" and {len(texts) - 1:,} more" if len(texts) > 1 else ""
            notify_once(f"{path}: reading its token files, and not {texts[0].name}{more}. Name text to have it read.")
        training = [ids for ids in found if not _VALIDATION.fullmatch(ids.name)]
        if training and (left_out := sorted(set(found) - set(training))):
            notify_once(f"{path}: leaving out {left_out[0].name}, which is for validation. Name it to evaluate on it.")
        return training or found

    def _as_manifests_list(self, files: list[Path]) -> list[Path]:
        """Keep only the shards of any folder that `hf-pretrain tokenize` wrote. Refuse one that is unfinished."""
        folders = {file.parent for file in files if file.name in (PLAN, MANIFEST)}
        folders = {folder for folder in folders if self.manifest_of(folder.absolute())}
        for folder in folders:
            if not self._digests_in(folder.absolute()):
                raise InputError(f"{folder}: holds no documents.")
        return [
            file
            for file in files
            if not folders
            or folders.isdisjoint(file.parents)
            or (file.parent in folders and file.name in self._digests_in(file.parent.absolute()))
        ]


def follows(earlier: TokenFile, later: TokenFile) -> bool:
    """Return whether two files are consecutive shards of one series, so that a document may straddle them."""
    kinds = [(file.path.parent, file.ids.dtype, file.separator_leads, file.may_straddle) for file in (earlier, later)]
    if not earlier.may_straddle or kinds[0] != kinds[1]:
        return False
    *start, ending = _name_and_numbers(earlier.path.name)
    return bool(start) and _name_and_numbers(later.path.name) == [*start[:-1], start[-1] + 1, ending]


def are_siblings(one: TokenFile, other: TokenFile) -> bool:
    """Return whether two files are shards of one set: they share a folder, and their names differ only in numbers."""
    kinds = [(file.path.parent, _name_and_numbers(file.path.name)[::2]) for file in (one, other)]
    return kinds[0] == kinds[1]


def _manifest_of(folder: Path) -> Manifest | None:
    return read_manifest(folder) if (folder / PLAN).is_file() or (folder / MANIFEST).is_file() else None


def _digests_of(manifest: Manifest | None) -> dict[str, str | None]:
    """Return a digest for each of a manifest's shards, by the name of its file."""
    if manifest is None:
        return {}
    digest = manifest.digest
    return {path.name: joint_digest([digest, path.name]) for path in manifest.paths}


def _ids_of(path: Path) -> Path | None:
    """Return the file of ids that this file is or belongs to, or None if it is no part of a token file."""
    if path.suffix == ".ds":
        return path
    if path.suffix == ".bin":
        return path if path.with_suffix(".idx").exists() or head_of(path, 4) != _ZIP_MAGIC else None
    if path.suffix == ".idx":
        ids, is_needed = path.with_suffix(".bin"), head_of(path, len(MEGATRON_MAGIC)) == MEGATRON_MAGIC
    elif path.name.endswith((".ds.index", ".ds.loss", ".ds.metadata")):
        # datatrove's merger writes the totals of all its files as the metadata of a file that does not exist.
        ids, is_needed = path.with_suffix(""), path.suffix != ".metadata"
    else:
        return None
    if is_needed and not ids.exists():
        raise InputError(f"{path}: belongs to {ids.name}, which is missing. Copy that beside it.")
    return ids if ids.exists() else None


def _describes_itself(ids: Path) -> bool:
    if ids.suffix == ".ds":
        return any(Path(f"{ids}.{suffix}").exists() for suffix in ("index", "metadata"))
    return ids.with_suffix(".idx").exists() or has_llmc_header(ids)


def _total_size(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _name_and_numbers(name: str) -> list:
    """Split a name into text and numbers by turns, so that shard 10 sorts after shard 9."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", name))]
