"""What the PPO recipe's command line has beyond the others': trlX's settings, and a tensor-parallel size."""

import json
import re
import sys
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar, get_args, get_type_hints

import torch
from accelerate.utils import parse_flag_from_env
from transformers import TrainingArguments

from hf_pretrain.distributed.deepspeed_config import check_tensor_parallel_layout
from hf_pretrain.distributed.deepspeed_files import tensor_parallel_size
from hf_pretrain.distributed.launching import launched_processes
from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.files.settings import Setting, read_settings
from hf_pretrain.runs.arguments import Layer, parse_arguments
from hf_pretrain.runs.legacy.trlx import SAMPLING_OPTIONS, read_trlx_keys, trlx_settings
from hf_pretrain.runs.ppo.options import PPOOptions

Options = TypeVar("Options", bound=PPOOptions)

_DEFAULT_CONFIG = "ppo-tiny"
# The default preset is tuned for random walks. Any other task starts from these, which are trlX's where it has them.
_BEYOND_RANDOM_WALKS = {
    **dict.fromkeys(["num_rounds", "num_rollouts", "chunk_size", "init_kl_coef"]),
    "max_new_tokens": 40,
    "per_device_train_batch_size": 32,
    "per_device_eval_batch_size": 32,
    "learning_rate": 3e-5,
    "lr_scheduler_type": "constant_with_warmup",
    "eval_steps": 100,
    "save_steps": 100,
}
_JSON_OBJECT = re.compile(r"\s*\{.*[:}]", re.DOTALL)
_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\\": "\\"}


def parse_ppo_arguments(
    options_class: type[Options], *, recipe: str, argv: Sequence[str] | None = None
) -> tuple[Options, TrainingArguments]:
    """`parse_arguments`, with trlX's settings between `--config` and the flags."""
    overrides, flags = _peel_overrides(sys.argv[1:] if argv is None else argv, options_class)
    keys = {} if overrides is None else read_trlx_keys(overrides)

    def translate(chosen: Layer) -> dict[str, Setting]:
        settings = _sampling(chosen)
        if chosen.get("model_name_or_path") or chosen.get("throughput") or "model.model_path" in keys:
            settings = {
                name: Setting(value, "trlX's defaults")
                for name, value in _BEYOND_RANDOM_WALKS.items()
                if name not in chosen
            } | settings
        current = {name: setting.value for name, setting in (_default_preset() | settings).items()} | chosen
        return settings | trlx_settings(keys, current) | _tensor_parallel_defaults(chosen) | _precision(chosen, flags)

    options, args = parse_arguments(
        options_class, recipe=recipe, default_config=_DEFAULT_CONFIG, argv=flags, translate=translate
    )
    options.gen_experience_kwargs = _as_mapping("gen_experience_kwargs", options.gen_experience_kwargs) or None
    options.stop_sequences = options.stop_sequences and list(map(_unescaped, options.stop_sequences))
    options.check()
    _split_layers(options, args)
    return options, args


def _peel_overrides(argv: Sequence[str], options_class: type[PPOOptions]) -> tuple[str | None, list[str]]:
    """They are the first argument, or JSON anywhere that is not the value of the flag before it."""
    hints = get_type_hints(options_class) | get_type_hints(TrainingArguments)
    switches = {name for name, hint in hints.items() if hint is bool or set(get_args(hint)) == {bool, type(None)}}

    def wants_a_value(flag: str) -> bool:
        return flag.startswith("--") and "=" not in flag and flag[2:].replace("-", "_") not in switches

    places = [
        place
        for place, argument in enumerate(argv)
        if (_JSON_OBJECT.match(argument) and not wants_a_value(argv[place - 1]) if place else argument[:1] != "-")
    ]
    if len(places) > 1:
        raise InputError(f"{argv[places[0]]} and {argv[places[1]]} both look like trlX's settings. Give one object.")
    return argv[places[0]] if places else None, [each for place, each in enumerate(argv) if place not in places]


def _default_preset() -> dict[str, Setting]:
    return read_settings(Path(str(files("hf_pretrain.recipes"))) / "configs" / f"{_DEFAULT_CONFIG}.yaml")


def _sampling(chosen: Layer) -> dict[str, Setting]:
    """`gen_kwargs` as single options, so that it adds to a preset's and does not replace them."""
    given = _as_mapping("gen_kwargs", chosen.get("gen_kwargs"))
    for name in given.keys() - SAMPLING_OPTIONS:
        hint = did_you_mean(str(name), SAMPLING_OPTIONS) or f" It takes {', '.join(SAMPLING_OPTIONS)}."
        raise InputError(f"gen_kwargs has no setting {name}.{hint}")
    return {name: Setting(value, "gen_kwargs") for name, value in given.items()}


def _as_mapping(name: str, value: Any) -> dict[str, Any]:
    try:
        mapping = json.loads(value) if isinstance(value, str) else value or {}
    except json.JSONDecodeError:
        mapping = None
    if not isinstance(mapping, dict):
        raise InputError(f"""{name} is {value!r}, but must be a JSON object, such as '{{"temperature": 0.7}}'.""")
    return mapping


def _unescaped(text: str) -> str:
    """A shell hands on a backslash and an n as they are, and as a stop sequence they would never match."""
    return re.sub(r"\\.", lambda found: _ESCAPES.get(found[0], found[0]), text)


def _precision(chosen: Layer, flags: Sequence[str]) -> dict[str, Setting]:
    """Emulated bf16 is many times slower than fp32, so only the flag itself gets it."""
    if not chosen.get("bf16") or any(flag.partition("=")[0] == "--bf16" for flag in flags):
        return {}
    if torch.accelerator.is_available() and not chosen.get("use_cpu"):
        is_native = not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
    if is_native:
        return {}
    notify_once("This device has no bf16 of its own, so this runs in fp32. --bf16 emulates it.")
    return {"bf16": Setting(False, "this device")}


def _tensor_parallel_defaults(chosen: Layer) -> dict[str, Setting]:
    """Refuses before DeepSpeed starts, and long before a model of many gigabytes is built."""
    if (size := chosen.get("tensor_parallel_size", 1)) <= 1:
        return {}
    if (processes := launched_processes()) % size:
        raise InputError(
            f"tensor_parallel_size is {size}, which does not divide the number of processes, {processes}. "
            f"Start with `accelerate launch --num_processes {size}`, or pass --tensor_parallel_size 1."
        )
    if "deepspeed" in chosen or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        return {}
    return {"deepspeed": Setting("tensor_parallel", "tensor_parallel_size")}


def _split_layers(options: PPOOptions, args: TrainingArguments) -> None:
    """Writes the size into DeepSpeed's settings, or takes it from there if only they have one."""
    if args.deepspeed_plugin is None:
        return
    config = args.deepspeed_plugin.deepspeed_config
    if "tensor_parallel_size" not in options.chosen:
        options.tensor_parallel_size = tensor_parallel_size(config)
    elif options.tensor_parallel_size == 1:
        config.pop("tensor_parallel", None)
    else:
        config.setdefault("tensor_parallel", {})["autotp_size"] = options.tensor_parallel_size
    stage = config.get("zero_optimization", {}).get("stage", 0)
    check_tensor_parallel_layout(options.tensor_parallel_size, stage, args.world_size)
