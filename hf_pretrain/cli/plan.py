"""Estimate a run's memory, steps and FLOPs, and find settings that fit."""

import argparse
import math
import re

_SIZES = {
    "max_length": "tokens in a row",
    "per_device_train_batch_size": "rows in one device's batch",
    "gradient_accumulation_steps": "batches in an optimizer step",
    "vocab_size": "tokens in a new model's vocabulary",
    "max_steps": "optimizer steps in the run",
}
_FACTORS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="PRESET_OR_MODEL", help="a preset, a file that extends one, or a saved model")
    parser.add_argument("--devices", type=count, default=1, help="number of devices over all machines (default: 1)")
    parser.add_argument("--devices_per_machine", type=count, help="devices that hybrid FSDP shards over (default: 8)")
    parser.add_argument("--device_memory", type=gibibytes, default=80, help="GiB of memory per device (default: 80)")
    parser.add_argument("--max_tokens", "--tokens", type=count, help="tokens to train on, such as 300e9 or 300B")
    parser.add_argument("--model_config", help="JSON file, folder or Hub name that replaces an lm preset's model")
    parser.add_argument("--optim", help="muon, or an AdamW such as adamw_torch_fused (default: the preset's)")
    parser.add_argument("--precision", choices=["bf16", "fp16", "fp32"], help="dtype (default: the preset's, or bf16)")
    parser.add_argument("--use_cpu", action="store_true", default=None, help="leave out a preset's GPU settings")
    for name, meaning in _SIZES.items():
        parser.add_argument(f"--{name}", type=count, metavar="N", help=f"{meaning} (default: the preset's or model's)")


def count(text: str) -> int:
    """Parse a positive integer that may be written as 300e9 or with a suffix, as in 300B."""
    match = re.fullmatch(r"(.+?)([kmbt]?)", text.lower())
    value = float(match[1]) * _FACTORS[match[2]] if match else 0
    if not 1 <= value < 1e18 or abs(value - round(value)) > 1e-9 * value:
        raise ValueError(text)
    return round(value)


def gibibytes(text: str) -> float:
    """Parse a positive number of GiB, with an optional G, GB or GiB after it."""
    value = float(re.sub(r"(?i)\s*g(i?b)?$", "", text))
    if not 0 < value < math.inf:
        raise ValueError(text)
    return value


def run(args: argparse.Namespace) -> None:
    from hf_pretrain.runs.planning.reading import read_job
    from hf_pretrain.runs.planning.report import GIB, describe_plan

    names = (*_SIZES, "max_tokens", "model_config", "optim", "precision", "use_cpu", "devices_per_machine")
    flags = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    print(describe_plan(read_job(args.model, args.devices, flags), args.device_memory * GIB))
