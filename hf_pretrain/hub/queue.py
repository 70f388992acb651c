"""Sends pushes from a background thread, one at a time and in order, and retries those that fail."""

import shutil
import threading
from concurrent.futures import Future, ThreadPoolExecutor  # noqa: F401  (See `add_model`.)
from dataclasses import dataclass
from http import HTTPStatus

from huggingface_hub import CommitInfo

from hf_pretrain.errors import logger
from hf_pretrain.hub.push import CheckpointPush, Push, push_error
from hf_pretrain.hub.repository import status_of

# Seconds before a failed push is retried. The pause doubles with each failure.
_FIRST_PAUSE, _LONGEST_PAUSE = 15.0, 600.0
# Waiting pushes are dropped if the disk has space for fewer checkpoints than this.
_ROOM_IN_CHECKPOINTS = 2


@dataclass(eq=False)
class _Job:
    """A push in the queue. Only that of a finished model has a `future`."""

    push: Push
    replaceable: bool = False
    future: Future[CommitInfo] | None = None


class PushQueue:
    """The pushes of one trainer. Its thread runs only while there is something to send."""

    def __init__(self) -> None:
        self._waiting: list[_Job] = []
        self._changed = threading.Condition()
        self.is_busy = self._finishing = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickle as an empty queue. A hyperparameter search with Ray pickles the trainer."""
        return type(self), ()

    def add_checkpoint(self, push: CheckpointPush, *, replaceable: bool) -> None:
        """Queue a checkpoint. If it is `replaceable`, the next push cancels it unless it has gone through by then."""
        with self._changed:
            self._make_room(push)
            self._add(_Job(push, replaceable))

    def add_model(self, push: Push) -> Future[CommitInfo]:
        """Queue a finished model, and return the future of its commit. The program waits for it before it exits."""
        future = Future[CommitInfo]()
        future.set_running_or_notify_cancel()
        with self._changed:
            self._add(_Job(push, future=future))
        # The client needs thread pools, which close before `atexit` runs. These hooks run earlier, in reverse order, so
        # this one must follow the pools' own, which importing `ThreadPoolExecutor` registers.
        threading._register_atexit(self.finish)  # type: ignore[attr-defined]
        return future

    def finish(self) -> None:
        """Wait for every push. Those that still fail after a few retries are given up."""
        with self._changed:
            self._finishing = True
            self._changed.notify_all()
            try:
                self._changed.wait_for(lambda: not self.is_busy)
            finally:
                self._finishing = False

    def _add(self, job: _Job) -> None:
        """Queue a job in place of any replaceable ones, and start the thread. The caller holds the lock."""
        for older in [older for older in self._waiting if older.replaceable]:
            self._drop(older)
        self._waiting.append(job)
        self._changed.notify_all()
        if not self.is_busy:
            threading.Thread(target=self._work, name="hf_pretrain push", daemon=True).start()
            self.is_busy = True

    def _make_room(self, newest: CheckpointPush) -> None:
        """Drop waiting checkpoints while the disk is nearly full, since their snapshots keep rotated files on it."""
        for job in [job for job in self._waiting if job.future is None and not job.replaceable]:
            if shutil.disk_usage(newest.files).free < _ROOM_IN_CHECKPOINTS * newest.checkpoint_bytes:
                logger.warning(f'The push "{job.push.message}" is given up, because the disk is nearly full.')
                self._drop(job)

    def _drop(self, job: _Job) -> None:
        self._waiting.remove(job)
        job.push.discard()

    def _work(self) -> None:
        """Send jobs until none is left. This is the background thread."""
        pause = _FIRST_PAUSE
        while job := self._next():
            if self._try_to_send(job):
                job.push.discard()
                pause = _FIRST_PAUSE
            else:
                self._put_back(job, max(pause, job.push.repository.seconds_to_wait))
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _next(self) -> _Job | None:
        """Take the next job from the queue, or record that the thread is ending and return None."""
        with self._changed:
            if self._waiting:
                return self._waiting.pop(0)
            self.is_busy = False
            self._changed.notify_all()
            return None

    def _try_to_send(self, job: _Job) -> bool:
        """Send a job. Return True if it is done with, sent or given up, and False if it should be retried later."""
        is_last_chance = self._finishing or job.future is not None
        try:
            commit = job.push.send_with_retries() if is_last_chance else job.push.send()
        except BaseException as error:  # Even a panic in the client's Rust: if this thread died, `finish` would hang.
            if is_last_chance or status_of(error) == HTTPStatus.FORBIDDEN:
                self._give_up(job, error)
                return True
            job.push.report(error, "Training goes on, and the push will be tried again.")
            return False
        if job.future:
            job.future.set_result(commit)
        return True

    def _give_up(self, job: _Job, cause: BaseException) -> None:
        """Report a failure as final."""
        error = push_error(job.push.origin, job.push.repository, cause)
        error.__cause__ = cause
        logger.warning(str(error))
        if job.future:
            job.future.set_exception(error)
            return
        with self._changed:  # The Hub seems to be down, so only the newest checkpoint still gets a try.
            for older in [older for older in self._waiting[:-1] if older.future is None]:
                logger.warning(f'The push "{older.push.message}" is given up too.')
                self._drop(older)

    def _put_back(self, job: _Job, pause: float) -> None:
        """Return a failed job to the front of the queue and pause, unless a newer job replaces it."""
        with self._changed:
            self._waiting.insert(0, job)
            if job.replaceable and len(self._waiting) > 1:
                self._drop(job)
            elif not self._finishing:
                self._changed.wait(pause)  # A new push, or the end of the run, cuts this short.
