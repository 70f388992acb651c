"""The command line of Baichuan's `train.py`, and the DeepSpeed file that holds its training settings."""

import importlib.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hf_pretrain.errors import notify_once
from hf_pretrain.formats.settings import Setting, read_settings

_RENAMED = {
    "--data_dir": "--data",
    "--checkpoint_saving_path": "--output_dir",
    "--steps_per_epoch": "--save_steps",
    "--local-rank": "--local_rank",
}
_FROM_DEEPSPEED = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "bf16.enabled": "bf16",
    "fp16.enabled": "fp16",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
}
_LOWEST_USEFUL_RATE = 1e-6


def rename_flags(argv: Sequence[str]) -> list[str]:
    """The original's flags under our names. A `--deepspeed` with no file after it is only a switch."""
    renamed = []
    for word, following in zip(argv, [*argv[1:], "--"], strict=False):
        flag, equals, value = word.partition("=")
        if word != "--deepspeed" or not following.startswith("--"):
            renamed.append(_RENAMED.get(flag, flag) + equals + value)
    flags = {word.partition("=")[0] for word in argv}
    if len(renamed) < len(argv) and "--deepspeed_config" not in flags:
        notify_once("--deepspeed is ignored, because no --deepspeed_config was given.")
    if "--data_dir" in flags and "--config" not in flags:
        notify_once("Unless sizes are given the model is a tiny one. The original's is --config baichuan-7b.")
        renamed = ["--save_total_limit=0", *renamed]  # The original keeps every checkpoint.
        if not flags & {"--max_steps", "--num_train_epochs"}:
            renamed += ["--num_train_epochs", "1"]
    return renamed


def deepspeed_settings(chosen: Mapping[str, Any]) -> dict[str, Setting]:
    """The file's values become the arguments, and "auto" takes their places, so that flags can override them."""
    if "deepspeed_config" not in chosen:
        return {}
    path = Path(chosen["deepspeed_config"])
    config = {name: setting.value for name, setting in read_settings(path).items()}
    found = {name: _take(config, key) for key, name in _FROM_DEEPSPEED.items()}
    if isinstance(betas := _take(config, "optimizer.params.betas"), list):
        found |= dict(zip(("adam_beta1", "adam_beta2"), betas, strict=False))
    if "scheduler" not in config and not {"lr_scheduler_type", "warmup_steps"} & chosen.keys():
        found |= {"lr_scheduler_type": "constant", "warmup_steps": 0}
    found = {name: value for name, value in found.items() if value not in (None, "auto")}

    if isinstance(rate := found.get("learning_rate"), float) and rate < _LOWEST_USEFUL_RATE:
        notify_once(f"{path}: a learning rate of {rate} is too low to pretrain with. --learning_rate overrides it.")
    if "LOCAL_RANK" in os.environ:
        if not importlib.util.find_spec("tensorboard") and config.pop("tensorboard", None):
            notify_once(f"{path}: its tensorboard section is ignored until you `pip install tensorboard`.")
        found["deepspeed"] = config
    else:
        notify_once(f"No distributed launcher started this process, so {path}'s settings apply without DeepSpeed.")
    return {name: Setting(value, str(path)) for name, value in found.items()}


def _take(section: Any, dotted_key: str) -> Any:
    *parents, key = dotted_key.split(".")
    for parent in parents:
        section = section.get(parent) if isinstance(section, dict) else None
    if not isinstance(section, dict) or key not in section:
        return None
    value, section[key] = section[key], "auto"
    return value
