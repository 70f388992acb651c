"""The `--device` flag."""

import argparse

import torch

from hf_pretrain.errors import InputError


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="device to run on, such as cpu or cuda:1 (default: any accelerator)")


def find_device(name: str | None) -> torch.device:
    """Return the named device, or else the accelerator or the CPU, after checking that it can run an operation."""
    try:
        device = torch.empty(0, device=name or torch.accelerator.current_accelerator(True) or "cpu").device
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"--device {name}: no such device here. hf-pretrain doctor lists them.") from error
    return device
