"""How the package speaks to its user: mistakes end in one line, and notices are said once."""

import contextlib
import difflib
import functools
import logging
import os
import sys
from collections.abc import Iterable, Iterator

from tqdm import tqdm

logger = logging.getLogger("hf_pretrain")


class InputError(ValueError):
    """A mistake in a user's files or options. The message names the place, the cause and the cure."""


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


@functools.cache
def notify_once(message: str) -> None:
    """Report a fallback, an ignored option or a guessed setting, once on each machine."""
    if os.environ.get("LOCAL_RANK", "0") in ("0", "-1"):
        with tqdm.external_write_mode(sys.stderr, nolock=True):  # On its own line, and not at the end of a bar.
            logger.warning(message)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to an error about `word`, or nothing if no choice is close."""
    closest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {closest[0]}?" if closest else ""
