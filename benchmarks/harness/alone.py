"""Runs sides that each need a whole GPU: all prepare at once, and then each is measured alone.

Every side has a process of its own. It first rehearses with a shallow copy of its model. That compiles the block that
the deep model repeats, while the other sides compile theirs, and takes so little memory that all fit on the card.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.harness.profiling import kernel_table
from benchmarks.harness.turns import Clock, Measurement, Side


class SideFailedError(Exception):
    pass


class Contestant:
    """A side's process, which starts to rehearse at once."""

    def __init__(self, side: Side, rehearsal: Side | None, laps: int, profiled: bool = False) -> None:
        """If `profiled`, one more lap runs under the profiler, and the measurement's notes get its table."""
        # CUDA does not survive a fork. The simulated device does, and a new interpreter would lack it.
        context: Any = multiprocessing.get_context("spawn" if torch.backends.cuda.is_built() else "fork")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_compete, args=(side, rehearsal, laps, profiled, theirs))
        self._process.start()
        theirs.close()

    def wait_until_ready(self, deadline: float) -> None:
        self._receive(deadline)

    def measure(self, deadline: float) -> Measurement:
        with contextlib.suppress(ConnectionError):  # Receiving then says how the process ended.
            self._connection.send("go")
        return self._receive(deadline)

    def close(self) -> None:
        """End the process, with its data loaders and compiler workers, and so free its share of the card."""
        if self._connection.closed:
            return
        self._connection.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # In case it has not yet made its group.
        self._process.join()

    def _receive(self, deadline: float) -> Any:
        if not self._connection.poll(max(deadline - time.monotonic(), 0)):
            raise SideFailedError("ran out of time")
        try:
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(timeout=5)
            raise SideFailedError(f"ended early, with status {self._process.exitcode}") from None
        if isinstance(answer, SideFailedError):
            raise answer
        return answer


def _compete(side: Side, rehearsal: Side | None, laps: int, profiled: bool, connection: Connection) -> None:
    os.setpgrp()
    multiprocessing.set_start_method("fork", force=True)  # As in a training script, for the data loaders' workers.
    try:
        if rehearsal is not None:
            with contextlib.suppress(torch.OutOfMemoryError):  # On a small card, it compiles in its own turn.
                _run(rehearsal, laps=0)
        gc.collect()
        torch.cuda.empty_cache()
        connection.send("ready")
        connection.recv()
        connection.send(_run(side, laps, profiled))
    except EOFError:
        return
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        connection.send(SideFailedError(f"{type(error).__name__}: {first_line}"))


class _Finished(BaseException):
    """Ends a side, which would otherwise go on for ever, and carries its measurement."""


def _run(side: Side, laps: int, profiled: bool = False) -> Measurement:
    """One lap to warm up, and then `laps` timed ones."""
    profiler = profile(activities=[ProfilerActivity.CUDA])

    def stop_after_laps(measurement: Measurement) -> None:
        if len(measurement.seconds) > laps:
            profiler.stop()
            measurement.seconds.pop()
            measurement.notes["profile"] = kernel_table(profiler, measurement.median)
            raise _Finished(measurement)
        if len(measurement.seconds) == laps:
            if not profiled:
                raise _Finished(measurement)
            profiler.start()

    torch.manual_seed(0)
    left_by_rehearsal = torch.cuda.memory_allocated()
    try:
        side(Clock(stop_after_laps, "cuda"))
    except _Finished as finished:
        measurement = finished.args[0]
        measurement.peak_bytes -= left_by_rehearsal
        return measurement
    raise RuntimeError("the side ended before its last lap")
