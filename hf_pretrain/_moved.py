"""Keeps the import paths and hook names of earlier releases working. The package imports this before anything else.

The table is `moved.toml`. An old module path gives the very module that replaced it. A name that went elsewhere, or
was renamed, is looked up when it is first used.
"""

import dataclasses
import importlib
import inspect
import pkgutil
import sys
import tomllib
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

_PACKAGE = "hf_pretrain."

MOVED: dict[str, str] = tomllib.loads(Path(__file__).with_name("moved.toml").read_text(encoding="utf-8"))
_HOOKS = ("build_rows", "count_labels", "summarize_evaluation", "share_of_step", "add_to_evaluation", "on_device")


def keep_underscored_hooks(trainer: Any) -> None:
    """Let a trainer class define or call each hook with a leading underscore too, as release 0.1.0 spelt them."""
    if "_metrics_to_minimize" in vars(trainer):
        trainer.figures = dataclasses.replace(trainer.figures, minimized=tuple(trainer._metrics_to_minimize))
    for hook in _HOOKS:
        spellings = hook, f"_{hook}"
        if len({vars(trainer)[name] for name in spellings if name in vars(trainer)}) > 1:
            raise TypeError(f"{trainer.__name__} defines {hook} and _{hook}, which name one hook. Rename the first.")
        nearest = next(vars(base)[name] for base in trainer.__mro__ for name in spellings if name in vars(base))
        for name in spellings:
            if inspect.getattr_static(trainer, name, None) is not nearest:
                setattr(trainer, name, nearest)


class _Finder(MetaPathFinder):
    """Imports an old module path as an alias, and lets modules that lost names forward them."""

    def __init__(self) -> None:
        self._modules = {_PACKAGE + old: _PACKAGE + new for old, new in MOVED.items() if ":" not in new}
        self._attributes: dict[str, dict[str, str]] = {}
        for old, new in MOVED.items():
            owner, _, name = (_PACKAGE + old).rpartition(".")
            self._attributes.setdefault(self._modules.get(owner, owner), {})[name] = _PACKAGE + new

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if fullname in self._modules:
            return ModuleSpec(fullname, _AliasLoader(self._modules[fullname]))
        spec = PathFinder.find_spec(fullname, path) if fullname in self._attributes else None
        if spec is not None and spec.origin is not None:
            spec.loader = _ForwardingLoader(fullname, spec.origin, self._attributes[fullname])
        return spec


class _AliasLoader(Loader):
    def __init__(self, new_name: str) -> None:
        self._new_name = new_name

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._new_name)


class _ForwardingLoader(SourceFileLoader):
    """Loads a module as usual, then gives it a `__getattr__` for the names that it used to have."""

    def __init__(self, fullname: str, path: str, attributes: dict[str, str]) -> None:
        super().__init__(fullname, path)
        self._attributes = attributes

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = self._look_up

    def _look_up(self, name: str) -> Any:
        if name == "__all__":  # For `import *`.
            own = [key for key in vars(sys.modules[self.name]) if not key.startswith("_")]
            return own + [key for key, target in self._attributes.items() if ":" in target]
        if name not in self._attributes:
            raise AttributeError(f"module {self.name!r} has no attribute {name!r}")
        return pkgutil.resolve_name(self._attributes[name])


sys.meta_path.insert(0, _Finder())
