"""Exceptions, input checks and notices: everything that reports a problem to the user."""

import contextlib
import difflib
import logging
import math
import operator
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from tqdm import tqdm

logger = logging.getLogger("hf_pretrain")

_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}


class InputError(ValueError):
    """A mistake in a user's files or options. The message names the place, the cause and the cure."""


class TrainingDiverged(InputError, FloatingPointError):
    """The loss, the gradients or the weights stopped being finite. The message names the step and what to resume from.

    The input need not be at fault. It derives from `InputError` because programs catch that around `train()`: to tell
    the two apart, catch this first.
    """


class TrainingInterrupted(SystemExit, KeyboardInterrupt):
    """A signal stopped training, after a checkpoint. If uncaught, it ends the program with status 130 or 143."""


@contextlib.contextmanager
def exit_on_input_error() -> Iterator[None]:
    """Turn an `InputError` into one line on stderr and exit status 2. Also works as a decorator."""
    try:
        yield
    except InputError as error:
        print("error:", " ".join(str(error).splitlines()), file=sys.stderr)
        raise SystemExit(2) from None


def check_range(name: str, value: Any, kind: type[int] | type[float] | None = None, **bounds: float) -> None:
    """Raise `InputError` unless `value` is a finite number within the given bounds.

    Args:
        kind: `int` or `float`, for a value whose type nothing has checked yet. The message then names the type too:
            "lam must be a number from 0 to 1, not 'high'." Without it: "max_length is 0, but must be above 0."
        bounds: Any of `at_least`, `above`, `at_most` and `below`, the lower bound first.
    """
    is_number = kind is None or (isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool))
    if is_number and abs(value) < math.inf and all(_BOUNDS[bound](value, limit) for bound, limit in bounds.items()):
        return
    wanted = " and ".join(f"{bound.replace('_', ' ')} {limit}" for bound, limit in bounds.items())
    if bounds.keys() == {"at_least", "at_most"}:
        wanted = f"from {bounds['at_least']} to {bounds['at_most']}"
    if kind is None:
        raise InputError(f"{name} is {value}, but must be {wanted if abs(value) < math.inf else 'a finite number'}.")
    noun = "a whole number" if kind is int else "a number"
    wanted = f"{noun} of {wanted}" if wanted.startswith("at ") else f"{noun} {wanted}"
    raise InputError(f"{name} must be {wanted.strip()}, not {value!r}.")


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest choice, to append to an error, or "" if none is close."""
    closest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {closest[0]}?" if closest else ""


def counted(count: float, singular: str, plural: str | None = None) -> str:
    """Return a count with the words that agree with it, such as "1 row" or "2,048 rows".

    Args:
        plural: By default `singular` with an "s". Either may go on to a verb, as in "row is" and "rows are".
    """
    return f"{count:,.15g} {singular if count == 1 else plural or singular + 's'}"


@dataclass
class NoticeLog:
    """The notices given to one trainer. Notices from before the first trainer was built belong to that trainer."""

    seen: set[str] = field(default_factory=set)
    held: list[str] = field(default_factory=list)
    """Notices that this process has not shown, because its local rank is not 0."""
    has_trainer: bool = False


_log = NoticeLog()
_collectors: list[tuple[list[str], bool]] = []  # One (notices, show) for each open `collecting_notices`.


def notify_once(message: str) -> None:
    """Report a fallback, an ignored option or a guessed setting, once for each trainer.

    Local rank 0 shows it at once. Other ranks hold it until the trainer gathers the notices of all ranks.
    """
    for collected, show in reversed(_collectors):
        if message not in collected:
            collected.append(message)
        if not show:
            return
    if message in _log.seen:
        return
    _log.seen.add(message)
    if os.environ.get("LOCAL_RANK", "0") in ("0", "-1"):
        show_notice(message)
    else:
        _log.held.append(message)


@contextlib.contextmanager
def reporting(what: str) -> Iterator[None]:
    """Turn a failure of the block into a notice. It is for a picture, a card or another report, which no run needs."""
    try:
        yield
    except Exception as error:
        reason = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        with contextlib.suppress(OSError):  # The terminal may be what has failed.
            notify_once(f"{what} failed, which does not stop the run ({' '.join(reason.split())}).")


@contextlib.contextmanager
def hiding_log(logger_name: str, phrase: str) -> Iterator[None]:
    """Drop what another library's logger says during the block, if it has `phrase` in it."""

    def is_shown(record: logging.LogRecord) -> bool:
        return phrase not in record.getMessage()

    source = logging.getLogger(logger_name)
    source.addFilter(is_shown)
    try:
        yield
    finally:
        source.removeFilter(is_shown)


def show_notice(message: str) -> None:
    """Log a notice on a line of its own, without breaking a progress bar."""
    with tqdm.external_write_mode(sys.stderr, nolock=True):
        logger.warning(message)


def new_notice_log() -> NoticeLog:
    """Start and return the log of a new trainer, so that notices given to an earlier trainer can be shown again."""
    log = NoticeLog() if _log.has_trainer else _log
    log.has_trainer = True
    use_notice_log(log)
    return log


def use_notice_log(log: NoticeLog) -> None:
    """Make `log` the one that `notify_once` writes to."""
    global _log
    _log = log


# Programs reset the notices with this, as they would for a `functools.cache`.
notify_once.cache_clear = lambda: use_notice_log(NoticeLog())  # type: ignore[attr-defined]


@contextlib.contextmanager
def collecting_notices(show: bool) -> Iterator[list[str]]:
    """Collect the notices raised in the block, to replay later: on a cache hit, or outside a data loader worker."""
    _collectors.append(([], show))
    try:
        yield _collectors[-1][0]
    finally:
        _collectors.pop()
