"""Print versions, devices and the WKV back end that each device will use."""

import argparse
import platform
from importlib import metadata

import torch

from hf_pretrain import __version__

LIBRARIES = (
    "torch", "transformers", "accelerate", "datasets", "peft", "tokenizers", "sentencepiece", "numba", "triton",
    "fla-core", "deepspeed",
)  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no flags."""


def run(args: argparse.Namespace) -> None:
    from hf_pretrain.ops.wkv import choose_backend

    rows = {"hf_pretrain": __version__, "python": f"{platform.python_version()} on {platform.platform()}"}
    rows |= {name: installed_version(name) for name in LIBRARIES}
    for device, description in describe_devices().items():
        rows[device] = f"{description}; WKV back end: {choose_backend(torch.device(device))}"
    for name, value in rows.items():
        print(f"{name:<14}{value}")


def installed_version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"


def describe_devices() -> dict[str, str]:
    """Return a one-line description of the CPU and of each accelerator, by device name."""
    devices = {"cpu": f"{torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"}
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        for index in range(torch.accelerator.device_count()):
            description = accelerator.type
            if accelerator.type == "cuda":
                gpu = torch.cuda.get_device_properties(index)
                description = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB"
            devices[f"{accelerator.type}:{index}"] = description
    return devices
