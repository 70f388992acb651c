"""Fits a preset's `on_gpu` settings to the card, to the launcher, and to a run that is already under way."""

import os
from pathlib import Path

import torch

from hf_pretrain.errors import notify_once
from hf_pretrain.trainers.presets import Layer
from hf_pretrain.trainers.run_record import RunRecord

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
