"""Reads DeepSpeed files. Their batch size, precision and Adam settings move into TrainingArguments, which decide."""

import copy
import difflib
import importlib.util
import json
import os
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.files.guesswork import read_settings_text
from hf_pretrain.files.limits import LARGEST_SETTINGS, check_file, check_nesting, past_pythons_limits
from hf_pretrain.files.settings import Setting

_ARGUMENTS = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "bf16.enabled": "bf16",
    "fp16.enabled": "fp16",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",  # Under a scheduler, the optimizer's own rate is never used.
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "scheduler.params.total_num_steps": "max_steps",
}
_SECTIONS = ("zero_optimization", "tensor_parallel", "optimizer", "scheduler", "bf16", "fp16")
_SPELT_RIGHT = {*_SECTIONS, *(key for key in _ARGUMENTS if "." not in key), "train_batch_size"}
_LOWEST_USEFUL_RATE = 1e-6


class DeepSpeedFile(NamedTuple):
    """A DeepSpeed config, with its name for messages and the `TrainingArguments` values that were taken out of it."""

    place: str
    config: dict[str, Any]
    """With "auto" wherever `arguments` has taken a value."""
    arguments: dict[str, Any]

    def as_settings(self) -> dict[str, Setting]:
        return {name: Setting(value, self.place) for name, value in self.arguments.items()}


def read_deepspeed(source: str | os.PathLike[str] | Mapping[str, Any]) -> DeepSpeedFile:
    """Read a config from a file, the name of a shipped one, JSON text or a mapping."""
    if isinstance(source, Mapping):
        place, config = "deepspeed", copy.deepcopy(dict(source))
    elif str(source).lstrip().startswith("{"):
        place, config = "deepspeed", _parse(str(source), "deepspeed")
    else:
        path = _find(str(source))
        place, config = str(path), _parse(read_settings_text(path), str(path))
    update_old_sections(config)
    _check_keys(config, place)

    found = {name: value for key, name in _ARGUMENTS.items() if (value := _take(config, key)) not in (None, "auto")}
    if isinstance(betas := _take(config, "optimizer.params.betas"), list):
        found |= {f"adam_beta{number}": beta for number, beta in enumerate(betas[:2], 1) if beta != "auto"}
    if (total := config.pop("train_batch_size", "auto")) != "auto":
        found |= _split_batch(total, found, config, place)
    if isinstance(rate := found.get("learning_rate"), float) and rate < _LOWEST_USEFUL_RATE:
        notify_once(f"{place}: a learning rate of {rate} is too low to pretrain with. --learning_rate overrides it.")
    return DeepSpeedFile(place, config, found)


def update_old_sections(config: dict[str, Any]) -> None:
    """Rewrite the two old forms of a section that DeepSpeed still reads and transformers does not."""
    if "bfloat16" in config:
        config.setdefault("bf16", config.pop("bfloat16"))
    if isinstance(config.get("zero_optimization"), bool):
        config["zero_optimization"] = {"stage": int(config["zero_optimization"])}
        if "allgather_size" in config:
            config["zero_optimization"]["allgather_bucket_size"] = config.pop("allgather_size")


def check_sections(config: Mapping[str, Any], place: str) -> None:
    for key in _SECTIONS:
        if not isinstance(config.get(key, {}), dict):
            raise InputError(f"{place}: {key} is {config[key]!r}, but must be a section in braces.")


def tensor_parallel_size(config: Mapping[str, Any]) -> int:
    return config.get("tensor_parallel", {}).get("autotp_size") or 1


def _find(name: str) -> Path:
    """Return the file with this path, or else the shipped one with this name."""
    shipped = {path.stem: path for path in sorted(Path(str(files("hf_pretrain.ds_configs"))).glob("*.json"))}
    if (path := Path(name).expanduser()).is_file():
        check_file(path, LARGEST_SETTINGS, "a DeepSpeed file", advice=f"Give one, or {', '.join(shipped)}.")
        return path
    if (stem := name.removeprefix("ds_configs/").removesuffix(".json")) in shipped:
        return shipped[stem]
    hint = did_you_mean(stem, shipped) or f" The shipped ones are {', '.join(shipped)}."
    raise InputError(f"{name}: no such DeepSpeed file.{hint}")


def _parse(text: str, place: str) -> dict[str, Any]:
    # DeepSpeed brings hjson and reads its files with it, so they may have comments and trailing commas.
    parser = importlib.import_module("hjson") if importlib.util.find_spec("hjson") else json
    try:
        config = parser.loads(text, object_pairs_hook=lambda pairs: _without_repeats(pairs, place))
    except InputError:
        raise
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        if past_limit := past_pythons_limits(error, place):
            raise past_limit from None
        line = f", line {error.lineno}" if hasattr(error, "lineno") else ""
        raise InputError(f"{place}{line}: not valid JSON: {getattr(error, 'msg', error)}.") from None
    check_nesting(config, place)
    if not isinstance(config, dict) or not config:
        raise InputError(f'{place}: holds no settings. The least is {{"zero_optimization": {{"stage": 2}}}}.')
    return config


def _without_repeats(pairs: list[tuple[str, Any]], place: str) -> dict[str, Any]:
    section: dict[str, Any] = {}
    for key, value in pairs:
        if key in section:
            raise InputError(f"{place}: {key} is set twice. Keep one of them.")
        section[key] = value
    return section


def _check_keys(config: dict[str, Any], place: str) -> None:
    """Refuse a misspelt top-level key, which DeepSpeed would ignore."""
    for key in sorted(config.keys() - _SPELT_RIGHT):
        if difflib.get_close_matches(key, _SPELT_RIGHT, cutoff=0.9):
            raise InputError(f"{place}: {key} is not a key of DeepSpeed's.{did_you_mean(key, _SPELT_RIGHT)}")
    check_sections(config, place)
    if not isinstance(size := tensor_parallel_size(config), int) or size < 1:
        raise InputError(f"{place}: tensor_parallel.autotp_size is {size!r}, but must be a number of processes.")


def _take(section: Any, dotted_key: str) -> Any:
    """Return the value under a dotted key, or None, and put "auto" in its place."""
    *parents, key = dotted_key.split(".")
    for parent in parents:
        section = section.get(parent) if isinstance(section, dict) else None
    if not isinstance(section, dict) or key not in section:
        return None
    value, section[key] = section[key], "auto"
    return value


def _split_batch(total: Any, found: dict[str, Any], config: dict[str, Any], place: str) -> dict[str, int]:
    """As DeepSpeed does, work out whichever factor of `train_batch_size` the file leaves open."""
    replicas = max(int(os.environ.get("WORLD_SIZE", 1)) // tensor_parallel_size(config), 1)
    size, steps = found.get("per_device_train_batch_size"), found.get("gradient_accumulation_steps")
    if all(isinstance(number, int) and number > 0 for number in (total, size or 1, steps or 1)):
        size = size or total // (replicas * (steps or 1)) or 1
        steps = steps or total // (replicas * size)
        if size * steps * replicas == total:
            return {"per_device_train_batch_size": size, "gradient_accumulation_steps": steps}
    raise InputError(
        f"{place}: train_batch_size is {total!r}, which is not the batch of one process times the accumulation steps "
        f"times {replicas}. Remove it, and it follows from those."
    )
