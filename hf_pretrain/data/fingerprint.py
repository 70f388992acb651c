"""Tells one training set from another at a cost that does not grow with its size."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from hf_pretrain.data.rows import Rows

_SAMPLES = 256
_COLUMNS = ("input_ids", "labels", "text", "prompt")


def fingerprint(dataset: Any) -> str | None:
    """The dataset's own `digest`, or else its size and a digest of examples spread over it. A stream has neither."""
    if isinstance(digest := getattr(dataset, "digest", None), str):
        return digest
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        return None
    size = f"{len(dataset):,} examples"
    if isinstance(dataset, Rows):
        return size
    indices = np.unique(np.linspace(0, len(dataset) - 1, _SAMPLES).astype(np.int64)).tolist()
    digest = _digest(dataset, indices)
    return f"{size} ({digest})" if digest == _digest(dataset, indices) else size  # Some crop at random.


def _digest(dataset: Any, indices: list[int]) -> str:
    digest = hashlib.sha256()
    for example in map(dataset.__getitem__, indices):
        values: list[Any] = [*map(example.get, _COLUMNS)] if isinstance(example, Mapping) else [example]
        for value in values:
            plain = value.tolist() if hasattr(value, "tolist") else value
            if isinstance(plain, str | list | int):  # Anything else might print its address.
                digest.update(repr(plain).encode())
    return digest.hexdigest()[:12]
