"""Pushes in the background, one at a time and in order. A failure is reported, and retried unless it was forbidden."""

import shutil
import threading
from concurrent.futures import Future, ThreadPoolExecutor  # noqa: F401  (See `_finish_at_exit`.)
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import CommitInfo

from hf_pretrain.errors import logger
from hf_pretrain.files.checkpoints import Manifest
from hf_pretrain.files.run_files import CARD_NAME
from hf_pretrain.hub.push import Push, failure
from hf_pretrain.hub.repository import status_of
from hf_pretrain.hub.snapshot import checkpoint_files, model_files, notify_of_other_files, report_files, snapshot

_FIRST_PAUSE, _LONGEST_PAUSE = 15.0, 600.0
_ROOM_IN_CHECKPOINTS = 2


class CheckpointPush(Push):
    """A checkpoint's model at the top of the repository and, if it has a `place` there, the checkpoint itself."""

    prefix = ".pushing-checkpoint-"
    _place: str | None = None

    def add_checkpoint(self, checkpoint: Path, place: str | None) -> None:
        snapshot(checkpoint, [*model_files(checkpoint), *report_files(checkpoint)], self.files, link=True)
        (self.files / CARD_NAME).unlink(missing_ok=True)  # peft's blank form.
        reports = [name for name in report_files(self.source) if name != "trainer_state.json"]
        snapshot(self.source, reports, self.files, link=False)
        if place:
            notify_of_other_files(checkpoint)
            snapshot(checkpoint, checkpoint_files(checkpoint), self.files / place, link=True)
        self.origin, self._place = checkpoint, place
        self.checkpoint_bytes = sum(path.stat().st_size for path in checkpoint.rglob("*"))

    def _clean(self) -> None:
        super()._clean()
        if self._place:  # Some files were left out or have changed their size.
            Manifest.read(self.files / self._place).seal(self.files / self._place)


@dataclass(eq=False)
class _Job:
    push: Push
    replaceable: bool = False
    future: Future[CommitInfo] | None = None


class PushQueue:
    def __init__(self) -> None:
        self._waiting: list[_Job] = []
        self._changed = threading.Condition()
        self._working = self._finishing = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A search with Ray pickles the trainer, and a copy has no pushes of its own."""
        return type(self), ()

    def add_checkpoint(self, push: CheckpointPush, *, replaceable: bool) -> None:
        """A `replaceable` push gives way to the next one, if it has not gone through by then."""
        with self._changed:
            self._make_room(push)
            self._add(_Job(push, replaceable))

    def add_model(self, push: Push) -> Future[CommitInfo]:
        future = Future[CommitInfo]()
        future.set_running_or_notify_cancel()
        with self._changed:
            self._add(_Job(push, future=future))
        self._finish_at_exit()
        return future

    def finish(self) -> None:
        """Wait for every push. Those that still fail are given up."""
        with self._changed:
            self._finishing = True
            self._changed.notify_all()
            try:
                self._changed.wait_for(lambda: not self._working)
            finally:
                self._finishing = False

    @property
    def is_busy(self) -> bool:
        return self._working

    def _finish_at_exit(self) -> None:
        """The client needs thread pools, which close before `atexit` runs. This hook runs before they close."""
        threading._register_atexit(self.finish)  # type: ignore[attr-defined]

    def _add(self, job: _Job) -> None:
        for older in [older for older in self._waiting if older.replaceable]:
            self._drop(older)
        self._waiting.append(job)
        self._changed.notify_all()
        if not self._working:
            threading.Thread(target=self._work, name="hf_pretrain push", daemon=True).start()
            self._working = True

    def _make_room(self, newest: CheckpointPush) -> None:
        """Snapshots keep rotated checkpoints on the disk, which must not cost the run its next save."""
        for job in [job for job in self._waiting if job.future is None and not job.replaceable]:
            if shutil.disk_usage(newest.files).free < _ROOM_IN_CHECKPOINTS * newest.checkpoint_bytes:
                logger.warning(f'The push "{job.push.message}" is given up, because the disk is nearly full.')
                self._drop(job)

    def _drop(self, job: _Job) -> None:
        self._waiting.remove(job)
        job.push.discard()

    def _work(self) -> None:
        pause = _FIRST_PAUSE
        while job := self._next():
            if self._settle(job):
                job.push.discard()
                pause = _FIRST_PAUSE
            else:
                self._put_back(job, max(pause, job.push.repository.seconds_to_wait))
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _next(self) -> _Job | None:
        with self._changed:
            if self._waiting:
                return self._waiting.pop(0)
            self._working = False
            self._changed.notify_all()
            return None

    def _settle(self, job: _Job) -> bool:
        """False if the push is to be tried again later."""
        is_last_chance = self._finishing or job.future is not None
        try:
            commit = job.push.send_patiently() if is_last_chance else job.push.send()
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
        error = failure(job.push.origin, job.push.repository, cause)
        error.__cause__ = cause
        logger.warning(str(error))
        if job.future:
            job.future.set_exception(error)
            return
        with self._changed:  # Only the newest is worth the wait for a Hub that is down.
            for older in [older for older in self._waiting[:-1] if older.future is None]:
                logger.warning(f'The push "{older.push.message}" is given up too.')
                self._drop(older)

    def _put_back(self, job: _Job, pause: float) -> None:
        with self._changed:
            self._waiting.insert(0, job)
            if job.replaceable and len(self._waiting) > 1:
                self._drop(job)
            elif not self._finishing:
                self._changed.wait(pause)  # A new push, or the end of the run, cuts this short.
