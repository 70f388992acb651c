"""Checksums of files, digests of values, and how the processes of a run share the reading of large files.

A `group` is one of torch.distributed's, all of whose processes must make the call. None is this process alone.
"""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
import xxhash

from hf_pretrain.errors import InputError

T = TypeVar("T")
Group = dist.ProcessGroup | None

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


def from_each_process(work: Callable[[], T], group: Group) -> list[T]:
    """Call `work` and return every process's result. If it fails on any, all raise, so that none is left waiting."""
    if group is None:
        return [work()]
    result, error, shared_error = None, None, None
    try:
        result = work()
    except Exception as caught:
        error = caught  # Not every error can be pickled.
        shared_error = error if isinstance(error, InputError) else RuntimeError(f"Process {group.rank()}: {error!r}")
    outcomes: list = [None] * group.size()
    dist.all_gather_object(outcomes, (result, shared_error), group)
    if failure := error or next((each for _, each in outcomes if each), None):
        raise failure
    return [each for each, _ in outcomes]
