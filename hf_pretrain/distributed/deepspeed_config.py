"""A DeepSpeed config as the installed DeepSpeed reads it: its other names for a key, and what it rejects."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from hf_pretrain.errors import InputError, notify_once

_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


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
    if name.lower() not in DEEPSPEED_OPTIMIZERS and not hasattr(torch.optim, name):
        raise InputError(f"{place}: optimizer.type is {name!r}, which DeepSpeed does not know. Try AdamW.")
    name = str(config.get("scheduler", {"type": "WarmupLR"}).get("type"))
    if name not in VALID_LR_SCHEDULES and not hasattr(torch.optim.lr_scheduler, name):
        raise InputError(f"{place}: scheduler.type is {name!r}, which DeepSpeed does not know. Try WarmupLR.")
    settled = {key: value for key, value in _without_auto(config).items() if key not in _BATCH_KEYS}
    with explaining_rejections(place, config, Exception):  # Nothing but the config can be at fault.
        DeepSpeedConfig(settled | {"train_micro_batch_size_per_gpu": 1})


def keep_accumulation_dtype(config: dict[str, Any], checkpoint: Path) -> None:
    """Have a resumed run accumulate gradients as it did. In bf16, that decides ZeRO-1's optimizer and its files."""
    file = next(checkpoint.glob("global_step*/*model_states.pt"), None)
    if file is None or not any(config.get(name, {}).get("enabled") for name in ("bf16", "fp16")):
        return
    # DeepSpeed is about to unpickle the same file in the same way. No tensor is read here.
    saved = torch.load(file, map_location="cpu", mmap=True, weights_only=False).get("ds_config", config)
    earlier, now = (each.get("data_types", {}).get("grad_accum_dtype") for each in (saved, config))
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
    """pydantic gives a fault's place within a section, without the section's name."""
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
