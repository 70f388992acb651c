"""Parses the PPO recipe's command line, which also takes trlX's settings and a tensor-parallel size."""

import re
import sys
from collections.abc import Sequence
from typing import TypeVar, get_args, get_type_hints

import torch
from transformers import TrainingArguments

from hf_pretrain.distributed.launching import tensor_parallel_layer
from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.files.settings import Setting
from hf_pretrain.runs.arguments import Layer, parse_arguments
from hf_pretrain.runs.legacy.trlx import read_trlx_keys, trlx_settings
from hf_pretrain.runs.ppo.options import PPOOptions
from hf_pretrain.runs.presets import lineage
from hf_pretrain.runs.rl.options import as_mapping
from hf_pretrain.trainers.rl.ppo.config import SAMPLING_OPTIONS

Options = TypeVar("Options", bound=PPOOptions)

_DEFAULT_CONFIG = "ppo-tiny"
_TRLX_DEFAULTS = "trlX's defaults"
# The default preset is tuned for random walks, so other tasks get these instead. They are trlX's, where it has them.
# None removes the preset's value.
_OWN_POLICY_DEFAULTS = {
    **dict.fromkeys(["num_rounds", "num_rollouts", "chunk_size", "init_kl_coef"]),
    "max_new_tokens": 40,
    **dict.fromkeys(["per_device_train_batch_size", "per_device_eval_batch_size"], 32),
    **dict.fromkeys(["eval_steps", "save_steps"], 100),
    "learning_rate": 3e-5,  # `Run` lowers it for a large policy.
    "warmup_steps": 0,
    "lr_scheduler_type": "constant_with_warmup",
}
_JSON_OBJECT = re.compile(r"\s*\{.*[:}]", re.DOTALL)


def parse_ppo_arguments(
    options_class: type[Options], *, recipe: str, argv: Sequence[str] | None = None
) -> tuple[Options, TrainingArguments]:
    """Like `parse_arguments`, but also reads trlX's settings. They override `--config`, and flags override them."""
    overrides, flags = _split_off_overrides(sys.argv[1:] if argv is None else argv, options_class)
    keys = {} if overrides is None else read_trlx_keys(overrides)
    translated: dict[str, Setting] = {}

    def translate(chosen: Layer) -> dict[str, Setting]:
        settings: dict[str, Setting] = {}
        if chosen.get("model_name_or_path") or chosen.get("throughput") or "model.model_path" in keys:
            unset = [name for name in _OWN_POLICY_DEFAULTS if name not in chosen]
            settings = {name: Setting(_OWN_POLICY_DEFAULTS[name], _TRLX_DEFAULTS) for name in unset}
        settings |= _sampling(chosen)
        *_, preset = lineage(_DEFAULT_CONFIG)
        current = {name: setting.value for name, setting in (preset.own | settings).items()} | chosen
        translated.update(settings | trlx_settings(keys, current))
        return translated | tensor_parallel_layer(chosen) | _precision(chosen, flags)

    options, args = parse_arguments(
        options_class, recipe=recipe, default_config=_DEFAULT_CONFIG, argv=flags, translate=translate
    )
    if options.model_name_or_path and (rate := translated.get("learning_rate")) and rate.place == _TRLX_DEFAULTS:
        options.inherited_rate, options.chosen = "trlX", options.chosen - {"learning_rate"}
    options.gen_experience_kwargs = as_mapping("gen_experience_kwargs", options.gen_experience_kwargs) or None
    options.finish_parsing(args)
    return options, args


def _split_off_overrides(argv: Sequence[str], options_class: type[PPOOptions]) -> tuple[str | None, list[str]]:
    """Return the argument with trlX's settings, if any, and the other arguments.

    It is the first argument if that is not a flag, or a JSON object anywhere that is not a flag's value.
    """
    hints = get_type_hints(options_class) | get_type_hints(TrainingArguments)
    switches = {name for name, hint in hints.items() if hint is bool or set(get_args(hint)) == {bool, type(None)}}

    def is_overrides(index: int) -> bool:
        if index == 0:
            return not argv[0].startswith("-")
        flag = argv[index - 1]
        is_flag_value = flag.startswith("--") and "=" not in flag and flag[2:].replace("-", "_") not in switches
        return bool(_JSON_OBJECT.match(argv[index])) and not is_flag_value

    found = [index for index in range(len(argv)) if is_overrides(index)]
    if len(found) > 1:
        raise InputError(f"{argv[found[0]]} and {argv[found[1]]} both look like trlX's settings. Give one object.")
    flags = [argument for index, argument in enumerate(argv) if index not in found]
    return (argv[found[0]] if found else None), flags


def _sampling(chosen: Layer) -> dict[str, Setting]:
    """Expand `gen_kwargs` into single options, so that it adds to a preset's sampling settings."""
    given = as_mapping("gen_kwargs", chosen.get("gen_kwargs"))
    for name in given.keys() - SAMPLING_OPTIONS:
        hint = did_you_mean(str(name), SAMPLING_OPTIONS) or f" It takes {', '.join(SAMPLING_OPTIONS)}."
        raise InputError(f"gen_kwargs has no setting {name}.{hint}")
    return {name: Setting(value, "gen_kwargs") for name, value in given.items()}


def _precision(chosen: Layer, flags: Sequence[str]) -> dict[str, Setting]:
    """Turn off a preset's bf16 on a device that would emulate it, which is far slower than fp32. `--bf16` keeps it."""
    if not chosen.get("bf16") or any(flag.partition("=")[0] == "--bf16" for flag in flags):
        return {}
    if torch.accelerator.is_available() and not chosen.get("use_cpu"):
        is_native = not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
    if is_native:
        return {}
    notify_once("This device has no native bf16, so this runs in fp32. --bf16 emulates it.")
    return {"bf16": Setting(False, "this device")}
