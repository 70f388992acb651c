"""Chooses the files of a folder or glob that are data, and those of them that are one document each.

A folder may be a corpus with a script beside it, a repository with a few data files in it, or a mix. Its files vote
by number and by size, so that no single one decides. A file of records that holds documents is never left out.
"""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from hf_pretrain.data.text.file_formats import Form, is_binary
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.finding import DOCUMENTATION, PathLike, data_suffix, expand_each, list_files, notify_of_skipped

_MARKUP = ".md .markdown .mdx .rst .adoc .org .tex .qmd .rmd .html .htm .css .scss .less"
_CODE = (
    ".py .pyi .pyx .c .h .cc .cpp .cxx .hh .hpp .cu .cuh .cs .java .kt .kts .scala .groovy .go .rs .swift .m .mm .js "
    ".mjs .cjs .jsx .ts .tsx .vue .svelte .rb .php .pl .pm .lua .r .jl .dart .zig .nim .hs .ml .mli .fs .ex .exs .erl "
    ".clj .lisp .el .scm .f .f90 .pas .vb .asm .s .v .sv .vhd .sol .lean .sql .proto .tf .sh .bash .zsh .ps1 .bat "
    ".cmake .mk .gradle"
)
_CONFIGURATION = ".yaml .yml .toml .ini .cfg .conf .properties"
_SOURCE_SUFFIXES = frozenset(f"{_MARKUP} {_CODE} {_CONFIGURATION}".split())
_TABLE_SUFFIXES = (".csv", ".tsv")
_BINARY_TABLE_SUFFIXES = (".parquet", ".arrow")
_RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", *_TABLE_SUFFIXES, *_BINARY_TABLE_SUFFIXES)
_TEXT_SUFFIXES = ("", ".txt")

# Files that describe a project or a dataset, although their suffixes are those of data.
_PROJECT_FILE = re.compile(
    r"(requirements|constraints)([-_.].*)?\.txt|cmakelists\.txt|makefile|dockerfile|gemfile|changelog"
    r"|(package(-lock)?|[jt]sconfig|composer|dataset_infos?)\.json"
)
# What Spark, Hadoop and Ray leave beside their output. Unlike them we read other names with an underscore: __init__.py.
_JOB_FILE = re.compile(
    r"_(temporary|tmp|SUCCESS|(common_|spark_)?metadata|delta_log|(started|committed)_.*)|_tmp\..*\.parquet"
    r"|.*(\.(crc|tmp|inprogress|_COPYING_)|_\$folder\$)"
)
_LARGEST_STRAY = 1 << 20

Chosen = dict[Path, Form | None]


def choose_files(pattern: Path, encoding: str | None, holds_documents: Callable[[Path], bool]) -> Chosen:
    """Return the data files that a path, folder or glob names, in order, each with the form to read it in.

    Args:
        holds_documents: Whether a file of records begins with a document. It is asked only among source code.
    """
    if is_job_marker(pattern):
        return {}
    if pattern.is_file():
        return {pattern: form_of(pattern)}
    files = finished_files(pattern, list_files(pattern))
    readable = [file for file in files if not _is_binary_stray(file, encoding)]
    voters = [file for file in readable if not _is_paperwork(file) and not _PROJECT_FILE.fullmatch(file.name.lower())]
    data = [file for file in voters if data_suffix(file) in (*_RECORD_SUFFIXES, *_TEXT_SUFFIXES)]
    code = [file for file in voters if data_suffix(file) in _SOURCE_SUFFIXES]
    unknown = {*voters} - {*data, *code}
    strays = {file for kind in (code, unknown) if _outvote(data, kind) for file in kind}

    if not voters:  # If there is nothing else, the user must have meant it.
        chosen = {file: form_of(file) for file in readable or files}
    elif code and code[0] not in strays and (2 * _size(code) >= _size(voters) or 3 * len(code) > 2 * len(voters)):
        chosen = _in_a_repository(readable, holds_documents)
    else:
        chosen = {file: form_of(file) for file in voters if file not in strays}
    notify_of_skipped(pattern, [file for file in files if file not in chosen])
    return chosen


def find_text_files(patterns: Iterable[PathLike], encoding: str | None) -> list[Path]:
    """Return the files that `choose_files` finds, each once, for a reader that takes them all as plain text."""
    return expand_each(patterns, lambda pattern: list(choose_files(pattern, encoding, lambda _: False)))


def form_of(file: Path) -> Form | None:
    """Return the form that a file's suffix calls for, if it is source code or a table."""
    suffix = data_suffix(file)
    return "document" if suffix in _SOURCE_SUFFIXES else "table" if suffix in _TABLE_SUFFIXES else None


def is_job_marker(path: Path) -> bool:
    """Return whether a path is a job's own file or folder, as a shell's `*` lists them, and if so give a notice."""
    if found := bool(_JOB_FILE.fullmatch(path.name)) and "tmp" not in path.name and path.exists():
        notify_of_skipped(path.parent, [path])
    return found


def finished_files(pattern: Path, files: list[Path]) -> list[Path]:
    """Remove the markers and the unfinished output of a Spark or Ray job, unless the pattern spells out their names."""
    named = set(pattern.parts)
    kept = [file for file in files if not any(map(_JOB_FILE.fullmatch, set(file.parts) - named))]
    if files and not kept:
        raise InputError(f"{pattern}: holds only a job's markers and temporary files. Let the job finish.")
    if any("_temporary" in set(file.parts) - named for file in files):
        notify_once(f"{pattern}: the files under _temporary are left out. Check that the job that wrote them finished.")
    return kept


def _outvote(data: Collection[Path], others: Collection[Path]) -> bool:
    """Return whether the data files are more and larger than the others, or as many and ten times as large."""
    return len(data) >= len(others) and _size(data) > _size(others) * (10 if len(data) == len(others) else 1)


def _in_a_repository(files: list[Path], holds_documents: Callable[[Path], bool]) -> Chosen:
    """Choose among the files of a folder that is mostly source code, where any small text file is a document too."""
    chosen: Chosen = {}
    for file in files:
        suffix = data_suffix(file)
        if _is_paperwork(file) and file.stem.lower() != "readme":
            continue
        if suffix in _SOURCE_SUFFIXES or (suffix in _RECORD_SUFFIXES and holds_documents(file)):
            chosen[file] = form_of(file)
        elif suffix not in _BINARY_TABLE_SUFFIXES and file.stat().st_size <= _LARGEST_STRAY:
            chosen[file] = "document"
        elif suffix in _TEXT_SUFFIXES:
            chosen[file] = None
    return chosen


def _is_binary_stray(file: Path, encoding: str | None) -> bool:
    """Return whether a file is binary, without a suffix that says it is data. Even .ts may be a video."""
    suffix = data_suffix(file)
    return suffix not in (".txt", *_RECORD_SUFFIXES) and is_binary(file, encoding, by_one_zero=bool(suffix))


def _is_paperwork(file: Path) -> bool:
    return file.stem.lower() in DOCUMENTATION and data_suffix(file) not in _CODE.split()


def _size(files: Collection[Path]) -> int:
    return sum(file.stat().st_size for file in files)
