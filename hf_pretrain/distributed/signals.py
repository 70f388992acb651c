"""Ctrl-C and SIGTERM as a request to stop, which the program honours when it is ready, and loader workers' signals."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from torch.utils.data._utils.signal_handling import _set_SIGCHLD_handler

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SECONDS_OF_ECHO = 1  # A launcher passes on the Ctrl-C that the terminal has just sent to both.


class StopRequest:
    """Holds the number of the first signal that arrives while it listens, or 0."""

    def __init__(self) -> None:
        self.signal = 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Catch Ctrl-C and SIGTERM inside the block, if this is the main thread. A second Ctrl-C stops at once."""
        self.signal = 0
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        earlier = {number: signal.signal(number, self._receive) for number in _SIGNALS}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, frame: Any) -> None:
        if not self.signal:
            self.signal, self._received_at = number, time.monotonic()
            with contextlib.suppress(OSError):  # `print` is not safe in a handler.
                os.write(2, b"\nSaving at the end of this step. Ctrl-C again stops without saving.\n")
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _SECONDS_OF_ECHO:
            raise KeyboardInterrupt


class WorkerDeaths:
    """Holds back the error for a dead loader worker until the program asks for data.

    torch raises it from a signal handler, wherever the program is: half way through an update or a checkpoint, say.
    """

    def __init__(self) -> None:
        self._death: RuntimeError | None = None
        self._is_raising = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Catch that error inside the block, if this is the main thread."""
        self._death = None
        if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "SIGCHLD"):
            yield
            return
        _set_SIGCHLD_handler()  # torch does this once, and would otherwise replace ours at the first worker.
        self._check_workers: Any = signal.signal(signal.SIGCHLD, self._receive)
        try:
            yield
        finally:
            signal.signal(signal.SIGCHLD, self._check_workers or signal.SIG_DFL)
            self._death = None

    @contextlib.contextmanager
    def raising(self, at_once: bool = True) -> Iterator[None]:
        """Raise it before or during the block, which might wait forever for a half-sent batch. False defers it."""
        earlier = self._is_raising
        try:
            self._switch(at_once)
            yield
        finally:
            self._is_raising = earlier
        self._switch(earlier)

    def _switch(self, is_raising: bool) -> None:
        self._is_raising = is_raising
        if is_raising and (death := self._death):
            self._death = None
            raise death

    def _receive(self, number: int, frame: Any) -> None:
        try:
            if callable(self._check_workers):
                self._check_workers(number, frame)
        except RuntimeError as death:
            self._death = death
            self._switch(self._is_raising)


def worker_context(start_method: str | None) -> Any:
    """Return the `multiprocessing_context` for loader workers that use `obey_only_the_parent`."""
    if (start_method or multiprocessing.get_start_method()) != "fork":
        return start_method
    return _WorkerContext()


if hasattr(multiprocessing.context, "ForkContext"):

    class _Worker(multiprocessing.context.ForkProcess):
        def run(self) -> None:
            # torch may start a thread before it calls `worker_init_fn`, and SIGTERM goes to any that does not block it.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] if hasattr(signal, "sigwaitinfo") else [])
            super().run()

    class _WorkerContext(multiprocessing.context.ForkContext):
        Process = _Worker


def obey_only_the_parent(worker_id: int) -> None:
    """Make a loader worker ignore all signals but its parent's SIGTERM. Use it as a `worker_init_fn`.

    A worker that died of a signal to the entire job would end the run before it saves.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_when_the_parent_asks, args=[os.getppid()], daemon=True).start()


def _exit_when_the_parent_asks(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)
