"""Raises one process's error on all of them, where the others would hang in the next collective.

A `group` is one of torch.distributed's, all of whose processes must make the call. None is this process alone, which
is also what `dist.group.WORLD` is without a launcher.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from hf_pretrain.errors import InputError

T = TypeVar("T")
Group = dist.ProcessGroup | None

_EVERYWHERE = "_is_raised_everywhere"


def from_each_process(work: Callable[[], T], group: Group) -> list[T]:
    """Call `work` and return every process's result. If it fails on any, all raise."""
    try:
        result = work()
    except Exception as error:
        return _exchange(None, error, group)
    return _exchange(result, None, group)


@contextlib.contextmanager
def raising_everywhere(group: Group) -> Iterator[None]:
    """If the block fails on any process, raise on all at its end."""
    try:
        yield
    except Exception as error:
        raise_everywhere(error, group)
    raise_everywhere(None, group)


def raise_everywhere(error: Exception | None, group: Group) -> None:
    """If any process has an error, raise it on all. On the others, all but an `InputError` is a `RuntimeError`."""
    _exchange(None, error, group)


def is_raised_everywhere(error: Exception) -> bool:
    """Whether all processes are known to have raised at the same point, so that they can still act together."""
    return _EVERYWHERE in vars(error)


def _exchange(result: Any, error: Exception | None, group: Group) -> list[Any]:
    """Gather all results and errors in one collective. Raise this process's error, or else the first of another's."""
    outcomes: list[Any] = [(result, error)]
    if group is not None and group.size() > 1:
        outcomes *= group.size()
        dist.all_gather_object(outcomes, (result, None if error is None else _for_others(error)), group)
    for raised in error, *(each for _, each in outcomes):
        if raised is not None:
            vars(raised)[_EVERYWHERE] = True
            raise raised
    return [each for each, _ in outcomes]


def _for_others(error: Exception) -> Exception:
    """Return an error that says the same, and that can be pickled, as a user's own class may not."""
    if isinstance(error, InputError):  # Callers tell this package's kinds apart, such as a failed write.
        return next(kind for kind in type(error).__mro__ if kind.__module__.startswith("hf_pretrain."))(str(error))
    return RuntimeError(f"Process {dist.get_rank()} raised {type(error).__name__}: {error}")
