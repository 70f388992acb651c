"""Translates the command line of Baichuan's `train.py`, and the DeepSpeed file that holds its training settings."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from hf_pretrain.distributed.deepspeed_files import read_deepspeed
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.settings import Setting

_RENAMED = {
    "--data_dir": "--data",
    "--checkpoint_saving_path": "--output_dir",
    "--steps_per_epoch": "--save_steps",
    "--local-rank": "--local_rank",
}


def rename_flags(argv: Sequence[str]) -> list[str]:
    """Return `argv` with the original's flags renamed to ours. A `--deepspeed` with no file after it is dropped."""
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
    """Return the settings that `--deepspeed_config` stands for.

    The file's values become training arguments and are replaced in it by "auto", so that flags can override them.
    """
    if "deepspeed_config" not in chosen:
        return {}
    if "deepspeed" in chosen:
        raise InputError("--deepspeed and --deepspeed_config both name a DeepSpeed file. Give one of them.")
    place, config, found = read_deepspeed(chosen["deepspeed_config"])
    if "scheduler" not in config and not {"lr_scheduler_type", "warmup_steps"} & chosen.keys():
        found |= {"lr_scheduler_type": "constant", "warmup_steps": 0}
    if "LOCAL_RANK" in os.environ:
        found["deepspeed"] = config
    else:
        notify_once(f"No distributed launcher started this process, so {place}'s settings apply without DeepSpeed.")
    return {name: Setting(value, place) for name, value in found.items()}
