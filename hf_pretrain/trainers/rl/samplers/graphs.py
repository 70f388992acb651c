"""CUDA graphs for decoding: a step's kernels are recorded once, and then launched together.

A graph holds the addresses of the weights' cast copies and of the cache. None is replayed after its batch has ended, so
none can read weights from before an update, and no cache stays allocated while the model trains.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch

T = TypeVar("T")


class Replayed(Generic[T]):
    """Calls a function plainly the first time, records it the second time, and from then on replays the recording.

    The function must always read the same tensors and run the same kernels, and each result overwrites the last.
    """

    def __init__(self, device: torch.device) -> None:
        self._recorder = recorder_for(device)
        self._is_warm = False
        self._recording: tuple[Callable[[], None], T] | None = None

    def __call__(self, function: Callable[[], T]) -> T:
        if not self._is_warm:
            self._is_warm = True
            return self._recorder.warm_up(function)
        if self._recording is None:
            self._recording = self._recorder.record(function)
        replay, result = self._recording
        replay()
        return result


class Recorder:
    """Records graphs on one device. Only one is in use at a time, so all share one pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # The default stream cannot be recorded.
        self._first: torch.cuda.CUDAGraph | None = None  # It is kept, because the pool lasts only as long as a graph.
        self._latest: torch.cuda.CUDAGraph | None = None

    def warm_up(self, function: Callable[[], T]) -> T:
        """End the latest graph, and call `function` on the stream, so that compiling and cuBLAS's set-up are done."""
        # Ending a graph may free the stream's cuBLAS workspace, so it cannot wait until the next one has recorded that.
        if self._latest is not None and self._latest is not self._first:
            self._latest.reset()
        self._latest = None
        with self._on_own_stream():
            return function()

    def record(self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Record `function` without running its kernels. Return what replays it, and the result that this fills in."""
        graph, pool = torch.cuda.CUDAGraph(), None if self._first is None else self._first.pool()
        # `torch.cuda.graph` would also wait for the device and empty the allocator's cache, each time.
        with self._on_own_stream():
            # Other threads may use the device meanwhile, such as NCCL's watchdog or a checkpoint's writer.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                graph.capture_end()
        self._first, self._latest = self._first or graph, graph
        return graph.replay, result

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """Queue the block's work on the recorder's stream, in order with what comes before and after it."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)


@functools.cache
def recorder_for(device: torch.device) -> Recorder:
    return Recorder(device)


def waits_for_gpu(function: Callable[[], object]) -> bool:
    """Call `function`, and return whether it made the host wait for a GPU, which a graph cannot record."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing CUDA operation" in str(each.message) for each in caught)
