"""Completes and checks a DeepSpeed config before an engine starts on it."""

import contextlib
import importlib.util
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from hf_pretrain.distributed.deepspeed_checkpoints import read_without_running
from hf_pretrain.distributed.deepspeed_files import (
    DeepSpeedFile,
    check_sections,
    tensor_parallel_size,
    update_old_sections,
)
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.checkpoints import Manifest

_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_PRECISIONS = ("bf16", "fp16")
# These factorize, project, precondition or normalize each matrix as a unit.
_MATRIX_OPTIMIZERS = re.compile(
    r"muon|dion|scion|shampoo|soap|kron|psgd|adafactor|came\b|galore|apollo|lomo|stable_?adamw|lamb(?!da)|lars",
    re.IGNORECASE,
)


def complete_config(file: DeepSpeedFile, settings: dict[str, Any], processes: int) -> None:
    """Make a DeepSpeed file and the keywords for `TrainingArguments` agree, by filling in both, and check the file."""
    _adopt_arguments(file, settings)
    _defer_to_arguments(file, settings)
    use_one_spelling(file.config, file.place)
    check_with_deepspeed(file.config, file.place)
    stage = file.config["zero_optimization"].get("stage", 0)
    check_tensor_parallel_layout(tensor_parallel_size(file.config), stage, processes)
    if settings["use_cpu"]:
        _fit_to_cpu(file.config, settings)


def read_as_deepspeed_does(args: TrainingArguments) -> None:
    """Have transformers read the arguments' config again, with the keys that it missed in their other spellings."""
    wrapped, place = args.deepspeed_plugin.hf_ds_config, source_of(args)
    had_old_section = "bfloat16" in wrapped.config
    update_old_sections(wrapped.config)
    check_sections(wrapped.config, place)
    use_one_spelling(wrapped.config, place)
    wrapped.set_stage_and_offload()
    if had_old_section and hasattr(wrapped, "trainer_config_process"):
        wrapped.trainer_config_process(args)
    check_with_deepspeed(wrapped.config, place)


def source_of(args: TrainingArguments) -> str:
    """What to call the arguments' DeepSpeed config in a message."""
    return args.deepspeed if isinstance(args.deepspeed, str) else "deepspeed"


def use_one_spelling(config: dict[str, Any], place: str) -> None:
    """Rename the keys of `zero_optimization` to the spelling that transformers and accelerate look for.

    DeepSpeed takes most stage 3 keys with or without `stage3_`, and some deprecated names, but fails on two at once.
    """
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    fields = DeepSpeedZeroConfig.model_fields
    renamed: dict[str, Any] = {}
    for key, value in config.get("zero_optimization", {}).items():
        name = key
        deprecation: Any = (fields[key].json_schema_extra if key in fields else None) or {}
        if deprecation.get("new_param") in fields:
            name = deprecation["new_param"]
            value = deprecation.get("new_param_fn", lambda same: same)(value)
            if hasattr(value, "model_dump"):  # Such as the offloading that `cpu_offload` stands for.
                value = value.model_dump(mode="json", exclude_unset=True)
        if name in fields:
            name = fields[name].alias or name
        if value is not None and renamed.setdefault(name, value) != value:
            raise InputError(f"{place}: zero_optimization sets {name} twice, under two names. Keep one of them.")
    config["zero_optimization"] = renamed or {"stage": 0}


def check_with_deepspeed(config: dict[str, Any], place: str) -> None:
    """Have DeepSpeed parse the config now, before a model is built."""
    from deepspeed.runtime.config import DEEPSPEED_OPTIMIZERS, DeepSpeedConfig
    from deepspeed.runtime.lr_schedules import VALID_LR_SCHEDULES

    name = str(config.get("optimizer", {"type": "adamw"}).get("type"))
    refuse_matrix_optimizer(f"The optimizer {name}", config)
    if name.lower() not in DEEPSPEED_OPTIMIZERS and not hasattr(torch.optim, name):
        raise InputError(f"{place}: optimizer.type is {name!r}, which DeepSpeed does not know. Try AdamW.")
    name = str(config.get("scheduler", {"type": "WarmupLR"}).get("type"))
    if name not in VALID_LR_SCHEDULES and not hasattr(torch.optim.lr_scheduler, name):
        raise InputError(f"{place}: scheduler.type is {name!r}, which DeepSpeed does not know. Try WarmupLR.")
    # The batch sizes and whatever is "auto" are filled in later.
    settled = {key: value for key, value in _without_auto(config).items() if key not in _BATCH_KEYS}
    with explaining_rejections(place, config, Exception):  # Nothing but the config can be at fault.
        DeepSpeedConfig(settled | {"train_micro_batch_size_per_gpu": 1})


def refuse_matrix_optimizer(name: str, config: dict[str, Any]) -> None:
    """Refuse an optimizer that needs whole matrices, since ZeRO gives it flat slices of the weights.

    That includes DeepSpeed's own Muon, whose orthogonalized update ZeRO clips as if it were the gradient.
    """
    if config.get("zero_optimization", {}).get("stage", 0) and _MATRIX_OPTIMIZERS.search(name):
        raise InputError(f"{name} needs whole matrices, which ZeRO cuts up. Use AdamW, or train without ZeRO.")


def accumulation_dtype(config: dict[str, Any]) -> str | None:
    return config.get("data_types", {}).get("grad_accum_dtype")


def keep_accumulation_dtype(config: dict[str, Any], checkpoint: Path) -> None:
    """Have a resumed run accumulate gradients as it did. In bf16, that decides ZeRO-1's optimizer and its files."""
    file = next(checkpoint.glob("global_step*/*model_states.pt"), None)
    if file is None or not any(config.get(name, {}).get("enabled") for name in _PRECISIONS):
        return
    recorded, now = Manifest.read(checkpoint).settings, accumulation_dtype(config)
    if "grad_accum_dtype" in recorded:
        earlier = recorded["grad_accum_dtype"]
    else:  # An older checkpoint, or the stock Trainer's.
        earlier = accumulation_dtype(read_without_running(file).get("ds_config", config))
    if earlier != now:
        notify_once(f"Gradients go on accumulating in {earlier or 'half precision'}, as they did up to {checkpoint}.")
        config["data_types"] = config.get("data_types", {}) | {"grad_accum_dtype": earlier}


@contextlib.contextmanager
def explaining_rejections(place: str, config: dict[str, Any], *kinds: type[Exception]) -> Iterator[None]:
    """Turn errors of the given kinds into an `InputError` of one line."""
    from pydantic import ValidationError

    try:
        yield
    except InputError:
        raise
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, (*_section_with(config, fault), *fault["loc"])))
        raise InputError(f"{place}: {key or error.title}: {fault['msg'].rstrip('.')}.") from error
    except kinds as error:
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise InputError(f"{place}: DeepSpeed rejects this: {cause}.") from error


def _section_with(config: dict[str, Any], fault: Any) -> list[str]:
    """Find the section that holds an invalid value. pydantic gives only the value's place within it."""
    for name, value in config.items():
        for key in fault["loc"]:
            value = value.get(key, ...) if isinstance(value, dict) else ...
        if value == fault["input"]:
            return [name]
    return []


def _without_auto(section: Any) -> Any:
    if not isinstance(section, dict):
        return section
    return {key: _without_auto(value) for key, value in section.items() if value != "auto"}


def silence_deprecations() -> None:
    """Hide a warning from torch, which ZeRO-3 causes for every layer of every step."""
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)


def _adopt_arguments(file: DeepSpeedFile, settings: dict[str, Any]) -> None:
    """Copy the file's values, and the launcher's precision, into the settings that have none of their own."""
    if any(map(settings.get, _PRECISIONS)):
        for name in _PRECISIONS:
            settings.setdefault(name, False)
    for name, value in file.arguments.items():
        if settings.setdefault(name, value) != value:
            notify_once(f"{file.place}: its {name} of {value} gives way to {settings[name]}.")
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision in _PRECISIONS and not any(map(settings.get, _PRECISIONS)):
        settings[precision] = True


def _defer_to_arguments(file: DeepSpeedFile, settings: Mapping[str, Any]) -> None:
    """Write "auto" wherever the file is silent, since DeepSpeed would take its own default and ignore the arguments."""
    config = file.config
    config |= dict.fromkeys(
        ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
    )
    for name in _PRECISIONS:
        config.setdefault(name, {})["enabled"] = "auto"
    config["fp16"].pop("fp16", None)  # RWKV's own file has this stray key, which DeepSpeed has come to refuse.
    if "adam" in str(config.get("optimizer", {}).get("type")).lower():
        config["optimizer"].setdefault("params", {}).update(
            dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
        )
    if "optimizer" in config and "optim" in settings:
        notify_once(f"optim is ignored, because {file.place} has an optimizer of its own.")
    if "scheduler" in config:
        notify_once(f"The learning rate follows the scheduler in {file.place}, not the arguments' schedule.")
    if not importlib.util.find_spec("tensorboard") and config.pop("tensorboard", None):
        notify_once(f"{file.place}: its tensorboard section is ignored until you `pip install tensorboard`.")


def check_tensor_parallel_layout(size: int, stage: int, processes: int) -> None:
    if processes % size:
        raise InputError(f"Tensor parallelism over {size} processes needs a multiple of that many, not {processes}.")
    if size > 1 and stage == 3:
        raise InputError("Tensor parallelism does not go with ZeRO stage 3 here. Use one of them, or stage 1 or 2.")


def _fit_to_cpu(config: dict[str, Any], settings: dict[str, Any]) -> None:
    """Turn off what this CPU lacks, or what would need a compiler."""
    from deepspeed.accelerator import get_accelerator

    if settings.get("fp16") and not get_accelerator().is_fp16_supported():
        notify_once("This CPU has no fp16, so the run is in fp32.")
        settings["fp16"] = False
    offloaded = config["zero_optimization"].get("offload_optimizer", {}).get("device", "none") != "none"
    if str(config.get("optimizer", {}).get("type")).lower() == "adamw" and not offloaded:
        config["optimizer"]["params"].setdefault("torch_adam", True)  # The same steps, with nothing to compile.
