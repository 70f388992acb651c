"""Presets and config files: finding them, following `extends`, merging their settings, and adapting those to the GPU.

Settings come in layers, such as a preset, a user's file and the flags. Each layer overrides the ones before it.
"""

import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.files.settings import Setting, read_settings
from hf_pretrain.runs.flags import LENGTHS
from hf_pretrain.runs.legacy import UNDECLARED_EXCLUSIVE_OPTIONS
from hf_pretrain.runs.record import RunRecord

Layer = dict[str, Any]
OptionPairs = tuple[tuple[str, str], ...]

_EXCLUSIVE_ARGUMENTS = (*itertools.combinations(LENGTHS, 2), ("fp16", "bf16"))
_DETAILS = {"lr_scheduler_type": "lr_scheduler_kwargs", "optim": "optim_args"}  # Each suits only its own choice.
_PRECISIONS = ("bf16", "fp16")


class ConfigFile(NamedTuple):
    """One preset or config file, without the files that it extends."""

    path: Path
    own: dict[str, Setting]
    on_gpu: dict[str, Setting]
    """The settings that apply only on a GPU."""
    recipe: str | None
    """The recipe that the file itself names. `recipe_of` also follows `extends`."""
    is_default: bool
    """Whether it is its recipe's default preset, which is sized for a laptop."""


@functools.cache
def presets() -> dict[str, Path]:
    """Return the path of each shipped preset, by name."""
    folder = Path(str(files("hf_pretrain.recipes"))) / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


@functools.cache
def presets_of(recipe: str) -> tuple[str, ...]:
    """Return the names of a recipe's shipped presets."""
    return tuple(name for name, path in presets().items() if recipe_of(str(path)) == recipe)


def default_preset(recipe: str) -> str | None:
    """Return the name of the shipped preset that holds a recipe's defaults, if there is one."""
    return next((name for name in presets_of(recipe) if [*lineage(str(presets()[name]))][-1].is_default), None)


def recipe_of(name: str) -> str | None:
    """Return the recipe that a preset or file names, or else inherits through `extends`."""
    recipes = [file.recipe for file in lineage(name) if file.recipe]
    return recipes[-1] if recipes else None


def check_recipe(name: str, file: ConfigFile, recipe: str) -> None:
    """Refuse another recipe's preset. A file that names another recipe only gets a notice, and may extend any."""
    if name in presets() and not Path(name).is_file() and recipe_of(name) != recipe:
        raise InputError(f"{name} is a preset of another recipe. This one's are {', '.join(presets_of(recipe))}.")
    if file.recipe not in (None, recipe):
        notify_once(f"{name} is written for the recipe {file.recipe}, and is used here with {recipe}.")


def lineage(name: str, extended_by: tuple[Path, ...] = ()) -> Iterator[ConfigFile]:
    """Yield the files that a preset or file `extends`, the most distant first, and then the file itself."""
    path = _find_config(name, extended_by[-1].parent if extended_by else Path())
    settings = read_settings(path, sections=["on_gpu"])
    parent, recipe, default = (settings.pop(key, None) for key in ("extends", "recipe", "default_preset"))
    if parent:
        if path.resolve() in map(Path.resolve, extended_by):
            raise InputError(f"{parent.place}: the file extends itself.")
        yield from lineage(str(parent.value), (*extended_by, path))
    on_gpu = {key.removeprefix("on_gpu."): settings.pop(key) for key in list(settings) if key.startswith("on_gpu.")}
    yield ConfigFile(path, settings, on_gpu, recipe and recipe.value, bool(default and default.value))


def merge(layers: Sequence[Layer], mutually_exclusive: OptionPairs = UNDECLARED_EXCLUSIVE_OPTIONS) -> Layer:
    """Merge layers of settings, later over earlier. A setting of None is dropped, which restores its default.

    Args:
        mutually_exclusive: Pairs of options, beyond those of `TrainingArguments`. A layer that turns one of a pair on
            removes the earlier layers' value of the other.
    """
    merged: Layer = {}
    for layer in layers:
        for first, second in (*_EXCLUSIVE_ARGUMENTS, *mutually_exclusive):
            for name, other in (first, second), (second, first):
                if layer.get(name) not in (None, False, -1):
                    merged.pop(other, None)
        for name, details in _DETAILS.items():
            if name in layer and name in merged and layer[name] != merged[name]:
                merged.pop(details, None)
        merged.update(layer)
    return {name: value for name, value in merged.items() if value is not None}


def fitted_to_gpu(settings: Layer, explicit: Layer) -> Layer:
    """Adapt a preset's `on_gpu` settings to the GPU, to the launcher, and to a run that has already begun.

    Args:
        explicit: The settings that came from anywhere but that section. They are never changed.
    """
    settings = dict(settings)
    if settings.get("use_liger_kernel") and "torch_compile" not in explicit:  # Two ways to fuse the same layers.
        settings.pop("torch_compile", None)
    launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if settings.get("bf16") and "bf16" not in explicit:
        if launcher not in ("no", "bf16"):
            del settings["bf16"]
        elif torch.version.cuda and torch.cuda.get_device_capability()[0] < 8:
            notify_once("This GPU has no bf16, so the run is in fp16.")
            settings |= {"bf16": False, "fp16": True}
    settings |= _precision_of_earlier_run(settings, explicit)
    if not settings.get("fp16") and launcher != "fp16":
        # Trainer's filter waits for the GPU twice in each batch. Without a loss scale, a bad loss stops the run anyway.
        settings.setdefault("logging_nan_inf_filter", False)
    return settings


def _precision_of_earlier_run(settings: Layer, explicit: Layer) -> Layer:
    """Return the settings that keep a resumed run in its first precision, if its preset's precision has changed.

    They also turn `torch_compile` off, because compiling would turn TF32 on.
    """
    if settings.get("overwrite_output_dir") or any(explicit.get(name) for name in _PRECISIONS):
        return {}
    folders = [Path(settings["output_dir"])]
    if checkpoint := settings.get("resume_from_checkpoint"):
        folders.append(Path(checkpoint).parent)
    records = [record for record in map(RunRecord.read, folders) if record]
    if not records:
        return {}
    began = {name: bool(records[0].settings.get(name)) for name in _PRECISIONS if name not in explicit}
    if all(bool(settings.get(name)) == value for name, value in began.items()):
        return {}
    precision = next((name for name, is_on in began.items() if is_on), "fp32")
    notify_once(f"The run goes on in {precision}, as it began, and not in its preset's precision.")
    return began if "torch_compile" in explicit else began | {"torch_compile": False}


def _find_config(name: str, folder: Path) -> Path:
    """Return the file of this name in `folder`, or else the preset."""
    path = folder / Path(name).expanduser()
    if path.is_file():
        return path
    if name in presets():
        return presets()[name]
    hint = did_you_mean(name, presets()) or f" The presets are {', '.join(presets())}."
    raise InputError(f"{name}: neither a file nor a preset.{hint}")
