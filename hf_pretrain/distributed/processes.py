"""What the processes tell each other while they sample and score."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from accelerate.utils import gather, gather_object
from torch import Tensor

from hf_pretrain.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class ProcessGroup:
    """Processes form replicas, which see different prompts. Under tensor parallelism a replica has several.

    Args:
        in_step: Whether a forward pass needs other processes, so that all must run the same number.
    """

    device: torch.device
    process: int = 0
    processes: int = 1
    replicas: int = 1
    in_step: bool = False

    @property
    def replica(self) -> int:
        return self.process // self._width

    @property
    def _width(self) -> int:
        return self.processes // self.replicas

    def anyone_needs_a_pass(self, needed: bool) -> bool:
        return bool(gather(torch.tensor([int(needed)], device=self.device)).any()) if self.in_step else needed

    def same_in_replica(self, tensor: Tensor) -> Tensor:
        return tensor if self._width == 1 else gather(tensor[None])[self.replica * self._width]

    def once_in_replica(self, compute: Callable[[], T]) -> T:
        """A reward may be random or dear, and the parts of one model must all learn from the same."""
        return self._once_in(self._width, compute)

    def once(self, compute: Callable[[], T]) -> T:
        return self._once_in(self.processes, compute)

    def _once_in(self, group_size: int, compute: Callable[[], T]) -> T:
        """The first process of each group computes. If one meets an `InputError`, all processes raise it."""
        if self.processes == 1:
            return compute()
        result, message = None, None
        try:
            result = None if self.process % group_size else compute()
        except InputError as error:
            message = str(error)
        results, messages = zip(*gather_object([(result if group_size > 1 else None, message)]), strict=True)
        if any(messages):
            raise InputError(next(filter(None, messages)))
        return cast(T, results[self.process - self.process % group_size] if group_size > 1 else result)

    def from_all_replicas(self, items: list[Any]) -> list[Any]:
        return items if self.processes == 1 else gather_object([] if self.process % self._width else items)


_LONGEST_WAIT = timedelta(days=7)


@contextlib.contextmanager
def first_process_first() -> Iterator[None]:
    """The first process does the work, such as filling a cache, and the others follow, however long that takes.

    An `InputError` in any process is raised in all. The work must need no other process.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        yield
        return
    group = dist.new_group(backend="gloo", timeout=_LONGEST_WAIT)  # The default one gives up after `ddp_timeout`.
    if dist.get_rank() > 0:
        _share_mistake(None, group)
    mistake = None
    try:
        yield
    except InputError as error:
        mistake = str(error)
    _share_mistake(mistake, group)
    if dist.get_rank() == 0:
        _share_mistake(None, group)
    dist.destroy_process_group(group)


def _share_mistake(mistake: str | None, group: Any) -> None:
    mistakes: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(mistakes, mistake, group)
    if any(mistakes):
        raise InputError(next(filter(None, mistakes)))
