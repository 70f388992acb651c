"""Presets, the files that extend them, and how one layer of settings overrides another."""

import functools
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from hf_pretrain.errors import InputError, did_you_mean
from hf_pretrain.formats.settings import Setting, read_settings

Layer = dict[str, Any]

# Ways of saying one thing. Setting either side withdraws what earlier layers said on the other.
_RIVALS = [
    ("max_steps", "num_train_epochs"),
    ("num_rounds", "max_steps"),
    ("num_rounds", "num_train_epochs"),
    ("fp16", "bf16"),
    ("final_learning_rate", "lr_scheduler_type"),
    ("save_every_epochs", "save_steps"),
    ("save_every_epochs", "save_strategy"),
    ("reward_fn", "reward_model"),
]


class ConfigFile(NamedTuple):
    path: Path
    own: dict[str, Setting]
    on_gpu: dict[str, Setting]


def lineage(name: str, heirs: tuple[Path, ...] = ()) -> Iterator[ConfigFile]:
    """The preset or file of this name, after those that it `extends`."""
    path = _find_config(name, heirs[-1].parent if heirs else Path())
    settings = read_settings(path, sections=["on_gpu"])
    if parent := settings.pop("extends", None):
        if path.resolve() in map(Path.resolve, heirs):
            raise InputError(f"{parent.place}: the file extends itself.")
        yield from lineage(str(parent.value), (*heirs, path))
    on_gpu = {key.removeprefix("on_gpu."): settings.pop(key) for key in list(settings) if key.startswith("on_gpu.")}
    yield ConfigFile(path, settings, on_gpu)


def merge(layers: Sequence[Layer]) -> Layer:
    merged: Layer = {}
    for layer in layers:
        for first, second in _RIVALS:
            for name, rival in (first, second), (second, first):
                if layer.get(name) not in (None, False, -1):
                    merged.pop(rival, None)
        merged.update(layer)
    return {name: value for name, value in merged.items() if value is not None}


@functools.cache
def presets() -> dict[str, Path]:
    folder = Path(str(files("hf_pretrain.recipes"))) / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _find_config(name: str, folder: Path) -> Path:
    path = folder / Path(name).expanduser()
    if path.is_file():
        return path
    if name in presets():
        return presets()[name]
    hint = did_you_mean(name, presets()) or f" The presets are {', '.join(presets())}."
    raise InputError(f"{name}: neither a file nor a preset.{hint}")
