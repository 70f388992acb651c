"""Writing a checkpoint while training goes on: its tensors are copied to host memory, and a thread writes them."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.staging import StateDictStager

T = TypeVar("T")


class BackgroundWriter:
    """Writes one checkpoint at a time. Every process must make one, and call `start` for each checkpoint.

    Args:
        timeout: The seconds for which the thread waits for the other processes' threads.
    """

    def __init__(self, timeout: int) -> None:
        self.group = (
            dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout)) if dist.is_initialized() else None
        )
        """For the thread's collectives, which would otherwise be interleaved with those of training."""
        self.is_abandoned = False
        """Set when training ends without waiting for the thread, which must then begin no further write."""
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._stagers: list[StateDictStager] = []
        self._copies = 0
        self._writes: list[Callable[[], object]] = []
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def copy(self, state: T) -> T:
        """Return a copy of `state` with its tensors in host memory. The next checkpoint reuses that memory."""
        # Each call has its own buffers, since a weight may be copied twice with different values: a schedule-free
        # optimizer's are saved for evaluation and for training.
        on_gpu = self._gpu is not None
        if self._copies == len(self._stagers):
            # The `DefaultStager` around it would be simpler, but in torch 2.11 it fails at its second use.
            self._stagers.append(StateDictStager(pin_memory=on_gpu))
        copied = self._stagers[self._copies].stage(state, non_blocking=on_gpu)
        self._copies += 1
        if on_gpu:
            torch.cuda.synchronize()
        return copied

    def later(self, write: Callable[[], object]) -> None:
        """Have the thread call `write`, after those that were added before it."""
        self._writes.append(write)

    def start(self, job: Callable[[list[Callable[[], object]]], None]) -> None:
        """Call `job` on the thread, with the writes that have been added."""
        writes, self._writes, self._copies = self._writes, [], 0
        # A daemon, so that a second Ctrl-C does not wait for it.
        self._thread = threading.Thread(target=self._run, args=(job, writes), name="checkpoint", daemon=True)
        self._thread.start()

    def _run(self, job: Callable[..., None], writes: list[Callable[[], object]]) -> None:
        try:
            if self._gpu is not None:  # A new thread starts on GPU 0, and torch's writer asks it for a stream.
                torch.cuda.set_device(self._gpu)
            job(writes)
        except BaseException as error:  # torch.distributed.checkpoint's is no `Exception`.
            self._error = error

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def wait(self) -> None:
        """Wait for the thread, and raise its error if it had one."""
        if self._thread is not None:
            self._thread.join()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def close(self) -> None:
        """Free the host memory and the process group, once the thread has ended."""
        for stager in self._stagers:
            stager.close()
        if self.group is not None:
            dist.destroy_process_group(self.group)
