"""Ctrl-C and SIGTERM as a request to stop, which the program honours when it is ready."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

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
