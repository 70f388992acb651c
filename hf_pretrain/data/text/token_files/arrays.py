"""`FileArray`: an array inside a file, which is mapped into memory when it is first used."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from hf_pretrain.errors import InputError
from hf_pretrain.files.mapping import map_file

ITEMS_AT_ONCE = 1 << 18
_MOST_MAPPINGS = 1 << 15  # Half of what Linux allows a process by default.


@dataclass(frozen=True, eq=False)
class FileArray:
    """`size` numbers from byte `start` of a file. It holds no file open, and pickles as these few fields."""

    path: Path
    dtype: np.dtype
    start: int
    size: int
    version: tuple[int, int]
    """The file's size and time of modification, by which a change since it was checked is noticed."""

    @classmethod
    def of(cls, path: Path, dtype: str | np.dtype, start: int = 0, size: int | None = None) -> Self:
        """Describe an array, which by default runs to the end of the file."""
        dtype, version = np.dtype(dtype), _version_of(path)
        if size is None:
            size, rest = divmod(version[0] - start, dtype.itemsize)
            if rest:
                raise InputError(
                    f"{path}, byte {version[0] - rest:,}: the file ends inside a {dtype.name}. It is cut short, or "
                    "holds another type."
                )
        return cls(path.absolute(), dtype, start, size, version)

    @functools.lru_cache(maxsize=_MOST_MAPPINGS)  # noqa: B019  # The limit is on the whole process.
    def mapped(self) -> np.ndarray:
        """Return the array, read-only. It may be unaligned, and `take` or `searchsorted` would then copy all of it."""
        try:
            if _version_of(self.path) != self.version:
                raise InputError(f"{self.path}: has changed since it was checked. Start the command again.")
            return np.frombuffer(map_file(self.path), self.dtype, self.size, self.start)
        except OSError as error:
            raise InputError(f"{self.path}: cannot be mapped into memory: {error.strerror or error}.") from None

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return a copy of a range, without mapping the file."""
        count = max(min(stop, self.size) - start, 0)
        return np.fromfile(self.path, self.dtype, count, offset=self.start + start * self.dtype.itemsize)

    def parts(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the array a part at a time, each with the index of its first number."""
        for start in range(0, self.size, ITEMS_AT_ONCE):
            yield start, self.read(start, start + ITEMS_AT_ONCE)


def _version_of(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
