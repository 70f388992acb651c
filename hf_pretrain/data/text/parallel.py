"""An ordered map over processes that reads only a little ahead, unlike the standard library's."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, TypeVar

Tag = TypeVar("Tag")
Result = TypeVar("Result")

_MOST_WORKERS = 32
_TOO_FEW_TO_SHARE = 4
_function: Callable[[Any], Any]


def map_in_order(
    function: Callable[[Any], Result], tagged: Iterable[tuple[Tag, Any]], workers: int = 0
) -> Iterator[tuple[Tag, Result]]:
    """Each tag with `function` of its item. With `workers` 0, every core is used."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = workers or min(cores, _MOST_WORKERS)
    tagged = iter(tagged)
    for tag, item in itertools.islice(tagged, None if workers == 1 else _TOO_FEW_TO_SHARE):
        yield tag, function(item)

    # The pool starts its processes at the first submission, if there is one.
    with ProcessPoolExecutor(workers, initializer=_remember, initargs=(function,)) as pool:
        waiting: deque[tuple[Tag, Future[Result]]] = deque()
        for tag, item in tagged:
            waiting.append((tag, pool.submit(_call, item)))
            if len(waiting) > 2 * workers:
                tag, future = waiting.popleft()
                yield tag, future.result()
        yield from ((tag, future.result()) for tag, future in waiting)


def _remember(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _call(item: Any) -> Any:
    return _function(item)
