"""Sharing a job that trains nothing among a launcher's processes. Each works alone, so gloo serves on any device."""

import contextlib
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from hf_pretrain.all_processes import Group, from_each_process

T = TypeVar("T")

_LONGEST_WAIT = timedelta(days=30)  # One process may finish its share long before another.


@contextlib.contextmanager
def joined_processes() -> Iterator[Group]:
    """Yield the group of the processes that `accelerate launch` or torchrun started, or None for a single process."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield None
        return
    dist.init_process_group("gloo", timeout=_LONGEST_WAIT)
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def own_device(device: torch.device) -> torch.device:
    """Return this process's accelerator if it is one of several, and otherwise `device`."""
    if device.type == "cpu" or not dist.is_initialized():
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count()
    torch.accelerator.set_device_index(index)
    return torch.device(device.type, index)


def on_first_process(work: Callable[[], T], group: Group) -> T:
    """Wait for all processes, call `work` on the first, and return its result or raise its error on all."""
    if group is None:
        return work()
    dist.barrier(group)
    results: list[Any] = from_each_process(work if group.rank() == 0 else lambda: None, group)
    return results[0]
