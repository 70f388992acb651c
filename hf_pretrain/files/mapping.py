"""Maps files into memory without holding them open, so that thousands stay within the limit on open files."""

from pathlib import Path
from typing import Any


def map_file(path: Path) -> Any:
    """Return a file's bytes as a read-only buffer. Unlike Python's `mmap`, Arrow's outlives the file descriptor."""
    import pyarrow as pa

    with pa.memory_map(str(path)) as file:
        return file.read_buffer()
