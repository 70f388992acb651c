"""How the package speaks to its user: mistakes end in one line, and notices are said once."""

import contextlib
import difflib
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tqdm import tqdm

logger = logging.getLogger("hf_pretrain")


class InputError(ValueError):
    """A mistake in a user's files or options. The message names the place, the cause and the cure."""


class TrainingDiverged(InputError, FloatingPointError):
    """The loss, the gradients or the weights stopped being finite. The message names the step and what to resume from.

    The input need not be at fault. It derives from `InputError` because programs catch that around `train()`: to tell
    the two apart, catch this first.
    """


class TrainingInterrupted(SystemExit, KeyboardInterrupt):
    """A signal stopped training, after a checkpoint. Left alone, it ends the program with status 130 or 143."""


@contextlib.contextmanager
def exit_on_input_error() -> Iterator[None]:
    """Turn an `InputError` into one line on stderr and exit status 2. Also works as a decorator."""
    try:
        yield
    except InputError as error:
        print("error:", " ".join(str(error).splitlines()), file=sys.stderr)
        raise SystemExit(2) from None


@dataclass
class NoticeLog:
    """The notices of one trainer. Those from before the first trainer count as its own."""

    seen: set[str] = field(default_factory=set)
    held: list[str] = field(default_factory=list)
    """What this process has not shown, because it is not the first on its machine."""
    has_trainer: bool = False


_log = NoticeLog()
_collectors: list[tuple[list[str], bool]] = []


def notify_once(message: str) -> None:
    """Report a fallback, an ignored option or a guessed setting, once for each trainer.

    The first process of each machine shows it at once. The others hold it until their trainer compares notices.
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


def show_notice(message: str) -> None:
    with tqdm.external_write_mode(sys.stderr, nolock=True):  # On its own line, and not at the end of a bar.
        logger.warning(message)


def new_notice_log() -> NoticeLog:
    """Start the log of a new trainer, which is told again what earlier trainers were told."""
    log = NoticeLog() if _log.has_trainer else _log
    log.has_trainer = True
    use_notice_log(log)
    return log


def use_notice_log(log: NoticeLog) -> None:
    global _log
    _log = log


notify_once.cache_clear = lambda: use_notice_log(NoticeLog())  # type: ignore[attr-defined]


@contextlib.contextmanager
def collecting_notices(show: bool) -> Iterator[list[str]]:
    """List the notices that arise inside, to give them again: from a cache, or outside a loader worker."""
    _collectors.append(([], show))
    try:
        yield _collectors[-1][0]
    finally:
        _collectors.pop()


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to an error about `word`, or nothing if no choice is close."""
    closest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {closest[0]}?" if closest else ""
