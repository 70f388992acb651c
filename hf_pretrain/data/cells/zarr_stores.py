"""Opens an AnnData in a Zarr store of format 2 or 3, read-only.

Its layout is that of an .h5ad, so the store is given the little of h5py's interface which that reader uses.
"""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hf_pretrain.data.cells.count_file import CountFile, reading
from hf_pretrain.data.cells.hdf5_files import count_file_in
from hf_pretrain.errors import InputError

_GROUP_FILES = (".zgroup", "zarr.json")
_PICKLE_CODEC = re.compile(r"'(id|name)': '(numcodecs\.)?pickle'")


def is_zarr_store(path: Path) -> bool:
    """Whether `path` is a folder with an AnnData, whatever its suffix."""
    return any((path / table / name).is_file() for table in ("obs", "var") for name in _GROUP_FILES)


@contextlib.contextmanager
def open_zarr(path: Path, layer: str | None, fractional_counts: bool) -> Iterator[CountFile]:
    """Open a Zarr store of counts."""
    try:
        import zarr
    except ImportError:
        raise InputError(f"{path}: reading it needs zarr. Run `pip install 'zarr>=3.1.3'`.") from None
    with reading(path):
        # The consolidated copy of the metadata goes stale when a part of the store is written again.
        root = _Group(zarr.open_group(path, mode="r", use_consolidated=False))
        if "obs" not in root or "var" not in root:
            raise ValueError("it lacks obs or var")
        file = count_file_in(root, path, layer, fractional_counts)
    yield file


class _Group(Mapping[str, Any]):
    """A Zarr group, as a mapping of groups and arrays."""

    def __init__(self, group: Any) -> None:
        self._group, self.attrs = group, group.attrs.asdict()
        self._opened: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._opened:
            node = self._group[name]
            if name in ("data", "indices") and "shape" in self.attrs:
                _require_every_chunk(node)
            self._opened[name] = _Array(node) if hasattr(node, "shape") else _Group(node)
        return self._opened[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(path.name for path in Path(self._group.store.root, self._group.path).glob("[!.]*/")))

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _Array:
    """A Zarr array, which is read by slices."""

    def __init__(self, array: Any) -> None:
        if _PICKLE_CODEC.search(str(array.metadata.to_dict() | {"attributes": None})):
            raise ValueError(f"{array.path} is stored as a pickle, and those are not loaded")
        self._array, self.attrs = array, array.attrs.asdict()
        self.shape, self.size, self.chunks = array.shape, array.size, array.chunks

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, selection: Any) -> np.ndarray:
        return np.asarray(self._array[selection])[()]


def _require_every_chunk(array: Any) -> None:
    """Refuse an array of a sparse matrix that was copied in part. Zarr reads a missing chunk as zeros."""
    # `nchunks_initialized` counts shards in some versions of zarr, and the chunks inside them in others.
    folder, count = Path(array.store.root, array.path), math.ceil(array.size / (array.shards or array.chunks)[0])
    if not all((folder / array.metadata.encode_chunk_key((number,))).is_file() for number in range(count)):
        raise ValueError(f"{array.path} lacks some of its chunks")
