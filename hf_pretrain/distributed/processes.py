"""Collectives: what the processes of a run tell each other. On a single process they cost nothing."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import gather, gather_object, recursively_apply, reduce
from torch import Tensor

from hf_pretrain.all_processes import from_each_process, raise_everywhere, raising_everywhere
from hf_pretrain.errors import notify_once
from hf_pretrain.ops.devices import upload

T = TypeVar("T")

_LONGEST_WAIT = timedelta(days=7)
_TIMED_OUT = re.compile(r"Timed out waiting \d+ms|collective operation timeout")  # As gloo and NCCL say it.


@dataclass(frozen=True)
class ProcessGroup:
    """All processes of a run. Every one of them must make the same calls, in the same order.

    A replica is one copy of the model, with its own share of the data. Under tensor parallelism it spans several
    processes of consecutive ranks, and otherwise one.

    Args:
        in_lockstep: Whether a forward pass involves other processes, so that all must run equally many.
    """

    device: torch.device
    process: int = 0
    size: int = 1
    replicas: int = 1
    in_lockstep: bool = False

    @property
    def replica(self) -> int:
        """The index of this process's replica."""
        return self.process // self.replica_size

    @property
    def replica_size(self) -> int:
        return self.size // self.replicas

    def gather(self, tensor: Tensor) -> Tensor:
        """(...) -> (processes, ...), on the device."""
        tensor = upload(tensor, self.device)[None]
        return tensor if self.size == 1 else gather(tensor)

    def largest(self, value: int) -> int:
        """The largest of the processes' values."""
        return value if self.size == 1 else max(self.gather(torch.tensor(value)).tolist())

    def sum_over_replicas(self, **values: float) -> dict[str, float]:
        """Add up each value in float64, counting each replica once."""
        if self.size == 1:
            return values
        local = upload(torch.tensor(list(values.values()), dtype=torch.float64), self.device)
        total = reduce(local, "sum") * self.replicas / self.size
        return dict(zip(values, total.tolist(), strict=True))

    def from_all_replicas(self, items: list[Any]) -> list[Any]:
        """Concatenate the replicas' lists of picklable items."""
        if self.size == 1:
            return items
        return gather_object(items if self.process % self.replica_size == 0 else [])

    def gather_for_metrics(self, accelerator: Accelerator, outputs: Any) -> Any:
        """Gather as the accelerator's method does, but take the rows that a replica's processes share only once."""
        state = accelerator.gradient_state

        def gather_rows(rows: Tensor) -> Tensor:
            rows = self.gather(rows)[:: self.replica_size].flatten(0, 1)
            return rows[: state.remainder] if state.end_of_dataloader and state.remainder > 0 else rows

        return recursively_apply(gather_rows, outputs)

    def anyone_needs_a_pass(self, needed: bool) -> bool:
        """Whether to run another forward pass: this process needs one, or one that it is in lockstep with does."""
        return bool(self.largest(int(needed))) if self.in_lockstep else needed

    def same_in_replica(self, tensor: Tensor) -> Tensor:
        """Broadcast the tensor from the first process of each replica."""
        return tensor if self.replica_size == 1 else self.gather(tensor)[self.replica * self.replica_size]

    def once_in_replica(self, compute: Callable[[], T]) -> T:
        """Call `compute` on one process of each replica and broadcast the result, which may be random or costly."""
        return self._once_among(self.replica_size, compute)

    def once(self, compute: Callable[[], T]) -> T:
        """Call `compute` on the first process, and broadcast the result."""
        return self._once_among(self.size, compute)

    def _once_among(self, count: int, compute: Callable[[], T]) -> T:
        if self.size == 1:
            return compute()
        if count == 1:  # Nothing is sent, so the result need not be picklable.
            with raising_everywhere(dist.group.WORLD):
                return compute()
        first = self.process - self.process % count
        results: list[Any] = from_each_process(compute if self.process == first else lambda: None, dist.group.WORLD)
        return results[first]


@contextlib.contextmanager
def first_process_first() -> Iterator[None]:
    """Run the block on the first process and then on the others, however long it takes, as when filling a cache.

    An error in any process is raised in all. The block must use no collective.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        yield
        return
    group = dist.new_group(backend="gloo", timeout=_LONGEST_WAIT)  # The default one gives up after `ddp_timeout`.
    if dist.get_rank() > 0:
        raise_everywhere(None, group)  # Wait for the first process.
    with raising_everywhere(group):
        yield
    if dist.get_rank() == 0:
        raise_everywhere(None, group)  # Wait for the others.
    dist.destroy_process_group(group)


def limit_waits(seconds: float) -> None:
    """Make a collective fail after `seconds`, in every process group that exists.

    Trainer passes `ddp_timeout` only to the first group, and not on a CPU. Later groups start with torch's default.
    """
    for group in dist.distributed_c10d._world.pg_map if dist.is_initialized() else ():
        try:
            group.set_timeout(timedelta(seconds=seconds))
        except RuntimeError:  # MPI has no timeouts.
            notify_once(f"{dist.get_backend(group)} cannot change a timeout, so a hang may outlast ddp_timeout.")


@contextlib.contextmanager
def explaining_a_timeout(seconds: float) -> Iterator[None]:
    """Add the likely cause and the cure to the error of a collective that has timed out."""
    try:
        yield
    except RuntimeError as error:
        if dist.is_initialized() and _TIMED_OUT.search(str(error)):
            error.add_note(
                f"Another process has not answered for {seconds:g} seconds. Resume from the last checkpoint, with a "
                "larger ddp_timeout if that process was only slow."
            )
        raise
