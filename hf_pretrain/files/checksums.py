"""Checksums of files, digests of values, and how the processes of a run share the reading of large files."""

import functools
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from hf_pretrain.all_processes import Group

# A thread may wait milliseconds for the GIL after each block, so small blocks would crawl beside a training loop.
_BLOCK_BYTES = 16 << 20


def json_digest(value: Any, length: int = 16, *, sort_keys: bool = True) -> str:
    """Return the first `length` hexadecimal digits of the SHA-256 of a value as JSON, with paths and the like as text.

    Caches and checkpoints store these, so neither this function nor the arguments of a call to it may change.
    """
    return hashlib.sha256(json.dumps(value, sort_keys=sort_keys, default=str).encode()).hexdigest()[:length]


def sha256_of(path: Path) -> str:
    """Return the file's SHA-256 in hexadecimal, as the token cache and token shards record it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksum(path: Path) -> str:
    """Return the file's 64-bit XXH3 in hexadecimal, as `xxhsum -H3` prints it and checkpoints record it."""
    digest = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def remembered_checksum(path: Path) -> str:
    """Return the checksum, reading a large file only once while it is unchanged. Resuming asks several times."""
    status = path.stat()
    if status.st_size <= _BLOCK_BYTES:
        return checksum(path)
    return _checksum_of_version(path.resolve(), (status.st_ino, status.st_size, status.st_ctime_ns))


@functools.lru_cache(maxsize=4096)
def _checksum_of_version(path: Path, version: tuple[int, ...]) -> str:
    return checksum(path)


def own_share(sizes: Mapping[str, int], group: Group) -> list[str]:
    """Return this process's files, out of all that `sizes` names. They are dealt out in turn, largest first."""
    names = sorted(sizes, key=lambda name: (-sizes[name], name))
    return names if group is None else names[group.rank() :: group.size()]
