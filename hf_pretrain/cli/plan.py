"""Estimate a run's memory, steps and FLOPs, and find settings that fit."""

import argparse
import math
import re

_SIZES = ("max_length", "per_device_train_batch_size", "gradient_accumulation_steps", "vocab_size", "max_steps")
_FACTORS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="PRESET_OR_MODEL", help="a preset, a file that extends one, or a saved model")
    parser.add_argument("--devices", type=count, default=1, help="over all machines (default: %(default)s)")
    parser.add_argument("--device_memory", type=gibibytes, default=80, help="GiB on each (default: %(default)s)")
    parser.add_argument("--tokens", type=count, help="to train on, such as 300e9 or 300B")
    parser.add_argument("--precision", choices=["bf16", "fp16", "fp32"], help="default: the preset's, or else bf16")
    parser.add_argument("--use_cpu", action="store_true", default=None, help="leave out a preset's GPU settings")
    for name in _SIZES:
        parser.add_argument(f"--{name}", type=count, metavar="N", help="default: the preset's or the model's")


def count(text: str) -> int:
    match = re.fullmatch(r"(.+?)([kmbt]?)", text.lower())
    value = float(match[1]) * _FACTORS[match[2]] if match else 0
    if not 1 <= value < 1e18 or abs(value - round(value)) > 1e-9 * value:
        raise ValueError(text)
    return round(value)


def gibibytes(text: str) -> float:
    if not 0 < (value := float(re.sub(r"(?i)\s*g(i?b)?$", "", text))) < math.inf:
        raise ValueError(text)
    return value


def run(args: argparse.Namespace) -> None:
    from hf_pretrain.runs.planning.job import read_job
    from hf_pretrain.runs.planning.report import GIB, describe_plan

    names = (*_SIZES, "tokens", "precision", "use_cpu")
    flags = {name: value for name in names if (value := getattr(args, name)) is not None}
    job, settings = read_job(args.model, args.devices, flags)
    print(describe_plan(job, settings, args.device_memory * GIB))
