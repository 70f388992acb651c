"""Takes batches from loaders, and raises one process's failure on all, at a point where they can still save."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from hf_pretrain.all_processes import is_raised_everywhere, raise_everywhere
from hf_pretrain.data.rows import Batch
from hf_pretrain.distributed.engine import Engine
from hf_pretrain.distributed.signals import WorkerDeaths
from hf_pretrain.errors import InputError

_COUNTS = ("labels", "tokens", "slots", "flops", "flags", "failures")


class WorkerDied(InputError, RuntimeError):
    """A loader worker has ended unasked. torch raises a `RuntimeError` for that."""


class Fetcher:
    """Fetches batches. Every process must call each method.

    All of its collectives have one shape. So a process that has failed answers whichever the others are in, whether
    that is a stream's or the one that counts the step, and a step needs no collective of its own for failures.
    """

    def __init__(self, trainer: Any, engine: Engine) -> None:
        self._trainer, self._engine = trainer, engine
        self.worker_deaths = WorkerDeaths()
        self._in_collective = False

    def step(self, loader: Iterator[Batch], size: int, sampled: bool) -> tuple[list[Batch], dict[str, float]]:
        """Return a step's batches, and their labels, tokens, slots and flops over all replicas.

        Args:
            sampled: Whether the batches are sampled from the model, which takes collectives of other shapes.
        """
        trainer = self._trainer
        with self._failing_together(sampled), _rewinding_generators() if sampled else contextlib.nullcontext():
            batches = [next(loader) for _ in range(size)]
            counts = {
                "labels": sum(map(trainer.count_labels, batches)),
                "tokens": sum(sum(batch.lengths) for batch in batches),
                "slots": sum(batch["input_ids"].numel() for batch in batches),
                "flops": sum(map(trainer.floating_point_ops, batches)),
            }
        return batches, self._add_up(None, **counts)

    def on_any_process(self, flag: bool) -> bool:
        """Return whether the flag is set on any process. This is the collective that a stream may use."""
        with self.worker_deaths.raising(False):
            return bool(self._add_up(flags=flag)["flags"])

    def evaluation(self, loader: Any, check: Callable[[Batch], None]) -> Any:
        """Return a stand-in for an evaluation's loader. `check` raises what the evaluation of a batch would."""

        def batches() -> Iterator[Batch]:
            iterator = iter(loader)
            while True:
                with self._failing_together():
                    batch = next(iterator, None)
                    if batch is not None and self._engine.processes.size > 1:
                        check(batch)
                self._add_up()
                if batch is None:
                    return
                yield batch

        return _StandIn(loader, batches())

    @contextlib.contextmanager
    def _failing_together(self, has_other_collectives: bool = False) -> Iterator[None]:
        """Pass an error in the block on to the other processes. Without one, `_add_up` must come next."""
        self._in_collective = False
        try:
            with self.worker_deaths.raising():
                yield
        except Exception as error:
            if self._in_collective or has_other_collectives or is_raised_everywhere(error):
                raise  # The others know already, or cannot be told.
            self._add_up(_in_plain_words(error))

    def _add_up(self, error: Exception | None = None, **counts: float) -> dict[str, float]:
        """Return the sums over all replicas, unless any process has come with an error."""
        self._in_collective = True
        counts = dict.fromkeys(_COUNTS, 0.0) | counts | {"failures": error is not None}
        sums = self._engine.processes.sum_over_replicas(**counts)
        if sums["failures"]:
            raise_everywhere(error, dist.group.WORLD)
        self._in_collective = False
        return sums


class _StandIn:
    """A loader whose first pass is `batches`. Trainer hands it on to callbacks, which may read it on one process."""

    def __init__(self, loader: Any, batches: Iterator[Batch]) -> None:
        self._loader, self._first_pass = loader, [batches]

    def __iter__(self) -> Iterator[Batch]:
        return self._first_pass.pop() if self._first_pass else iter(self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)  # A copy has none while it is being made.


def _in_plain_words(error: Exception) -> Exception:
    """Reword what torch raises for a loader worker: its death, or its `InputError` inside the text of a traceback."""
    text = str(error).strip()
    if isinstance(error, InputError) and text.startswith("Caught "):
        error.args = (text.rpartition(f"{type(error).__name__}: ")[2],)
    elif isinstance(error, RuntimeError) and text.startswith("DataLoader worker"):
        return WorkerDied(f"{text.partition('. ')[0].rstrip('.')}. It may have run out of memory or of /dev/shm.")
    return error


@contextlib.contextmanager
def _rewinding_generators() -> Iterator[None]:
    """If the block fails, put the global random generators back, for a checkpoint to find them as they were."""
    states: list[Any] = [(random.setstate, random.getstate()), (np.random.set_state, np.random.get_state())]
    for module in (torch, torch.cuda) if torch.cuda.is_initialized() else (torch,):
        states.append((module.set_rng_state, module.get_rng_state()))
    try:
        yield
    except Exception:
        for restore, state in states:
            restore(state)
        raise
