"""Turns a preset, a config file or a saved model into a job to plan."""

import argparse
import difflib
import math
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig
from transformers.training_args import OptimizerNames

from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.files.settings import Setting, read_settings
from hf_pretrain.formats.reading import explained, is_hub_name
from hf_pretrain.runs.budget import TokenCount
from hf_pretrain.runs.planning.job import ConfiguredJob, Job, Settings, job_class
from hf_pretrain.runs.presets import default_preset, lineage, merge, presets, recipe_of

_LONGEST_DEFAULT_ROW = 4096
# A setting whose name ends in one of these must be a positive integer.
_COUNTS = ("_size", "_length", "_heads", "hidden_layers", "accumulation_steps", "samples_per_epoch")


def read_job(name: str, devices: int, flags: Settings) -> Job:
    """Build the job for a preset, a config file or a saved model. `flags` override its settings."""
    recipe, settings = _recipe_and_settings(name, flags)
    if settings.get("model_name_or_path"):
        config = _saved_config(str(settings["model_name_or_path"]))
    elif not settings.keys() & {"hidden_size", "model_config"}:
        raise InputError(f"{name}: does not set a model's size. Give a saved model, or another preset.")
    else:
        with explained(f"{name}: its settings make no model"):
            config = job_class(recipe).new_config(str(recipe), settings)

    kind = job_class(recipe, config.model_type)
    with torch.device("meta"), explained(f"{name}: makes no language model"):
        model = kind.auto_class.from_config(config)
    config = config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or getattr(config, "context_length", math.inf)
    length = settings.get("max_length") or settings.get("seq_length") or min(context, _LONGEST_DEFAULT_ROW)
    half = settings.get("bf16") or settings.get("fp16") or (recipe is None and not settings.get("use_cpu"))
    job = kind(
        model=model,
        settings=settings,
        max_length=int(length),
        batch_size=settings.get("per_device_train_batch_size", 1),
        accumulation=settings.get("gradient_accumulation_steps", 1),
        half_precision=settings["precision"] != "fp32" if "precision" in settings else bool(half),
        recomputing=bool(settings.get("activation_checkpointing") or settings.get("gradient_checkpointing")),
        muon=_uses_muon(settings),
        on_cpu=bool(settings.get("use_cpu")),
        devices=devices,
        devices_per_machine=settings.get("devices_per_machine", Job.devices_per_machine),
        tensor_parallel_size=settings.get("tensor_parallel_size", 1),
    )
    if devices % job.tensor_parallel_size:
        raise InputError(f"{name} splits each layer over {job.tensor_parallel_size} devices. Give a multiple of that.")
    return job


def _recipe_and_settings(name: str, flags: Settings) -> tuple[str | None, Settings]:
    """Return the recipe and settings of a preset or config file. A saved model has no recipe, and only the flags."""
    is_settings = name in presets() or (Path(name).is_file() and not _is_model_config(Path(name)))
    recipe = _recipe_for(name) if is_settings else None
    if "model_config" in flags and job_class(recipe) is not ConfiguredJob:
        raise InputError(f"--model_config replaces the model of a preset such as lm-125m, which {name} is not.")
    return recipe, _preset_settings(name, recipe, flags) if recipe else {"model_name_or_path": name, **flags}


def _is_model_config(path: Path) -> bool:
    return path.name == "config.json" or (path.suffix == ".json" and "model_type" in read_settings(path))


def _uses_muon(settings: Settings) -> bool:
    """Return whether the optimizer is Muon. Any other is planned as AdamW."""
    optim, known = str(settings.get("optim", "adamw_torch")), ["muon", *(name.value for name in OptimizerNames)]
    if optim not in known:
        raise InputError(f"{optim} is not an optimizer.{did_you_mean(optim, known)}")
    if optim not in ("muon", "adamw_torch", "adamw_torch_fused"):
        notify_once(f"The memory of {optim} is counted as AdamW's.")
    return optim == "muon"


def _recipe_for(name: str) -> str:
    """Return the recipe that a preset or file names. For one that names none, `x-mine.yaml` goes with `x-tiny`."""
    stem = next(lineage(name)).path.stem
    namesakes = [preset for preset in presets() if stem.startswith(preset.removesuffix("-tiny"))]
    for candidate in [name, *namesakes]:
        if recipe := recipe_of(candidate):
            return recipe
    raise InputError(f"{name}: does not say which recipe it is for. Let it extend a preset.")


def _preset_settings(name: str, recipe: str, flags: Settings) -> Settings:
    """Merge the recipe's defaults, the preset and the flags, as the recipe itself would."""
    layers = []
    for file in [*lineage(default_preset(recipe) or name), *lineage(name)]:
        layers += [file.own] if flags.get("use_cpu") else [file.own, file.on_gpu]
    _refuse_misspellings(layers)
    values = [{key: _checked(key, setting) for key, setting in layer.items()} for layer in layers]
    return merge([*values, dict(flags)], ())


def _refuse_misspellings(layers: list[dict[str, Setting]]) -> None:
    """Raise for a key that is nearly the name of a size, since ignoring it would plan another model.

    Other unknown keys pass, because only the recipe knows all of its options.
    """
    known = {key for path in presets().values() for key in read_settings(path, sections=["on_gpu"])}
    sizes = {key for key in known if key.endswith(_COUNTS)}
    for layer in layers:
        for key, setting in layer.items():
            close = difflib.get_close_matches(key, sizes, n=1, cutoff=0.9)
            if close and key not in sizes:
                raise InputError(f"{setting.place}: {key} is not a setting. Did you mean {close[0]}?")


def _checked(name: str, setting: Setting) -> Any:
    """Return a setting's value. A count must be a positive integer, which may be written as in 1e3."""
    if name == "max_tokens" and setting.value is not None:
        try:
            return TokenCount(setting.written)
        except argparse.ArgumentTypeError as error:
            raise InputError(f"{setting.place}: {error}") from None
    if not name.endswith(_COUNTS) or setting.value is None:
        return setting.value
    if not (str(setting.value).removesuffix(".0").isdigit() and setting.value):
        raise InputError(f"{setting.place}: {name} is {setting.value!r}, but must be a whole number above 0.")
    return int(setting.value)


def _saved_config(name: str) -> PreTrainedConfig:
    """Read the config of a folder or Hub model. A name that is close to a preset's is taken as a typo."""
    path = Path(name).expanduser()
    hint = did_you_mean(name, presets())
    if not path.exists() and (hint or not is_hub_name(name)):
        raise InputError(f"{name}: neither a preset nor a saved model.{hint}")
    with explained(f"{name}: neither a preset nor a model whose config can be read"):
        return AutoConfig.from_pretrained(path if path.exists() else name, trust_remote_code=False)
