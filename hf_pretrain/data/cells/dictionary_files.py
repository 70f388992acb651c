"""Reads Geneformer's dictionaries from pickles or JSON, without running any code in them."""

import codecs
import json
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hf_pretrain.errors import InputError
from hf_pretrain.files.guesswork import guess_gene_file_encoding
from hf_pretrain.files.text import read_chunks

DictionarySource = Mapping[Any, Any] | str | os.PathLike[str]

_LARGEST_FILE = 1 << 28
_PICKLE_START = b"\x80"
_LFS_POINTER_START = b"version https://git-lfs"


def _numpy_scalar(dtype: np.dtype, stored: bytes) -> Any:
    """Rebuild a pickled numpy scalar as a Python number or string, and refuse any other kind."""
    if dtype.kind not in "biufU" or dtype.fields or dtype.subdtype:
        raise pickle.UnpicklingError("it holds a numpy object, and only strings and numbers are loaded")
    return np.frombuffer(stored, dtype.str)[0].item()


class DataUnpickler(pickle.Unpickler):
    """A restricted unpickler that builds only containers of strings and numbers."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "numpy", "dtype":
                return np.dtype
            case "numpy.core.multiarray" | "numpy._core.multiarray", "scalar":
                return _numpy_scalar
            case "collections", "OrderedDict":
                return dict
            case "_codecs", "encode":  # Pickle protocol 2 stores bytes as a call to this.
                return lambda text, _: codecs.encode(text, "latin-1")
        raise pickle.UnpicklingError(f"it would call {module}.{name}, and only strings and numbers are loaded")


def read_dictionary(source: DictionarySource, argument: str) -> tuple[Mapping[Any, Any], str]:
    """Return the dictionary, and its name for error messages: the file's path, or else `argument`."""
    if isinstance(source, Mapping):
        return source, argument
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"{argument}: a {type(source).__name__}. Give a dict, or the path of a pickle or JSON file.")
    path = Path(source).expanduser()
    dictionary = _read_pickle(path) if is_pickle(path) else _read_json(path)
    if not isinstance(dictionary, dict):
        raise InputError(f"{path}: holds a {type(dictionary).__name__}, but {argument} must be a dictionary.")
    return dictionary, str(path)


def is_pickle(path: Path) -> bool:
    """Whether a file is a pickle, by its first byte or its suffix. Raises if it cannot hold a dictionary at all."""
    try:
        with path.open("rb") as file:
            head = file.read(len(_LFS_POINTER_START))
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    if head == _LFS_POINTER_START:
        raise InputError(f"{path}: a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.")
    if path.stat().st_size > _LARGEST_FILE:
        raise InputError(f"{path}: over 256 MiB, so not a dictionary of genes. Check the path.")
    return head.startswith(_PICKLE_START) or path.suffix.lower() in (".pkl", ".pickle")


def _read_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            return DataUnpickler(file).load()
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise InputError(
                f"{path}: not a pickle of a plain dictionary: {error}. Copy it again, or save it as JSON."
            ) from None


def _read_json(path: Path) -> Any:
    try:
        return json.loads("".join(read_chunks(path, guess_gene_file_encoding(path))))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: neither a pickle nor valid JSON: {error.msg}.") from None
