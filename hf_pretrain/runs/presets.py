"""Presets, the files that extend them, and how one layer of settings overrides another."""

import functools
import os
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.files.settings import Setting, read_settings
from hf_pretrain.runs.record import RunRecord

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


# Fits a preset's `on_gpu` settings to the card, to the launcher, and to a run that is already under way.


_PRECISIONS = ("bf16", "fp16")


def fitted_to_gpu(settings: Layer, explicit: Layer) -> Layer:
    """Return the settings, with those that only a preset's `on_gpu` section gave changed where they do not suit.

    Args:
        explicit: The settings that came from anywhere else.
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
    settings |= _as_the_run_began(settings, explicit)
    if not settings.get("fp16") and launcher != "fp16":
        # Trainer's filter waits for the GPU twice in each batch. Without a loss scale, a bad loss stops the run anyway.
        settings.setdefault("logging_nan_inf_filter", False)
    return settings


def _as_the_run_began(settings: Layer, explicit: Layer) -> Layer:
    """A run keeps its precision when its preset's has changed, and then stays uncompiled, which would turn TF32 on."""
    if settings.get("overwrite_output_dir") or any(explicit.get(name) for name in _PRECISIONS):
        return {}
    folders = [Path(settings["output_dir"])]
    if checkpoint := settings.get("resume_from_checkpoint"):
        folders.append(Path(checkpoint).parent)
    record = next(filter(None, map(RunRecord.read, folders)), None)
    if record is None:
        return {}
    began = {name: bool(record.settings.get(name)) for name in _PRECISIONS if name not in explicit}
    if all(bool(settings.get(name)) == value for name, value in began.items()):
        return {}
    precision = next(filter(began.get, began), "fp32")
    notify_once(f"The run goes on in {precision}, as it began, and not in its preset's precision.")
    return began if "torch_compile" in explicit else began | {"torch_compile": False}
