"""Imports the function that a user names as `module:function` or `file.py:function`."""

import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from hf_pretrain.distributed.shards import unsharded
from hf_pretrain.errors import InputError, did_you_mean


def load_function(name: str, option: str) -> Callable[..., Any]:
    """Import and return the function that `name` refers to. Any model that its module loads stays unsharded.

    Args:
        option: The flag that gave `name`. It is also the function's name if `name` has no `:function`.
    """
    source, function = split_name(name, option)
    try:
        with unsharded():
            found: Any = _import_file(Path(source).expanduser()) if source.endswith(".py") else _import_module(source)
    except Exception as error:  # The user's module may raise anything.
        raise InputError(f"--{option} {name}: {_describe_failure(error, source)}") from error
    for part in function.split("."):
        if not hasattr(found, part):
            hint = did_you_mean(part, dir(found)) or f" Name the function, as in {source}:my_function."
            raise InputError(f"--{option} {name}: {source} has no {function}.{hint}")
        found = getattr(found, part)
    if not callable(found) or isinstance(found, type):
        raise InputError(f"--{option} {name}: {function} is {found!r:.40}. Name a function.")
    return found


def split_name(name: str, option: str) -> tuple[str, str]:
    """Split `name` into its module or file and its function, which defaults to `option`."""
    source, colon, function = name.rpartition(":")
    return (source, function) if colon and not name.endswith(".py") else (name, option)


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError("not a module's name or a .py file. Write module:function or file.py:function.")
    _add_to_path(Path.cwd())  # `python -m` looks there, and `python script.py` does not.
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    """Import a Python file, or return its module if it is imported already. It may import its neighbours."""
    if not path.is_file():
        raise InputError(f"no such file.{did_you_mean(str(path), map(str, path.parent.glob('*.py')))}")
    path = path.resolve()
    # One file may hold both functions, and should load its models only once.
    for name in (path.stem, f"user_{path.stem}"):
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
    _add_to_path(path.parent)
    # The prefix keeps a file such as json.py from replacing the library of that name.
    spec = importlib.util.spec_from_file_location(f"user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise
    return module


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _describe_failure(error: Exception, source: str) -> str:
    """Explain in one line why importing `source` raised `error`."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
        return f"no module {error.name}, installed or in this folder. Write module:function or file.py:function."
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}: {error.msg}. Fix the file."
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in frames if frame.name == "<module>"), frames[-1])
    return f"{frame.filename}, line {frame.lineno}: importing it raised {type(error).__name__}: {error}"
