"""Runs each side of a comparison in a process of its own, and lets them work one lap at a time, in turn.

A change in the machine's load thus falls on all of them, and none sees another's memory.
"""

import contextlib
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.harness.memory import forget_peak, reuse_freed_memory, used_bytes
from benchmarks.harness.settings import Settings

FEWEST_LAPS, MOST_LAPS = 3, 9
# On a CPU, two laps give a side's memory, since the blocks that it keeps for reuse afterwards would inflate that.
WARM_UP_LAPS = {"cpu": 3, "cuda": 1}
_MOST_RESERVED = 6 * 2**30
# Forking from a process that has imported these saves each side several seconds. CUDA does not survive a fork.
_PRELOADED = ["torch", "datasets", "transformers.trainer", "deepspeed"]


@dataclass
class Measurement:
    seconds: list[float] = field(default_factory=list)
    """Of each lap."""
    peak_bytes: int = 0
    added_bytes: int = 0
    """The peak, less what was in use when the clock started."""
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


class Clock:
    """A side's view of the turns. It prepares, calls `start`, and then calls `lap` for ever: the last one exits."""

    def __init__(self, hand_over: Callable[[Measurement], None], device: str) -> None:
        """`hand_over` takes the figures so far, and returns when it is this side's turn again."""
        self._hand_over, self._device = hand_over, device
        self._measurement = Measurement()
        self.notes = self._measurement.notes

    def start(self, warm: bool = False) -> None:
        """The first laps warm up and are not timed, unless the side is `warm` already."""
        self._warm_ups_left = 0 if warm else WARM_UP_LAPS[self._device]
        self._bytes_before, self._measures_memory = used_bytes(self._device), True
        forget_peak(self._device)
        if warm:
            reuse_freed_memory()
            self._hand_over(self._measurement)
        self._started = self.now()

    def lap(self, seconds: float | None = None) -> None:
        """End a lap and wait for the next turn. `seconds` replaces the time since the last one."""
        measurement = self._measurement
        if self._warm_ups_left:
            self._warm_ups_left -= 1
        else:
            measurement.seconds.append(self.now() - self._started if seconds is None else seconds)
        if self._measures_memory:
            measurement.peak_bytes = max(measurement.peak_bytes, used_bytes(self._device, peak=True))
            measurement.added_bytes = measurement.peak_bytes - self._bytes_before
        if self._warm_ups_left == 1:
            self._measures_memory = False
            reuse_freed_memory(min(2 * measurement.added_bytes, _MOST_RESERVED))
        if not self._warm_ups_left:
            self._hand_over(self._measurement)
        self._started = self.now()

    def now(self) -> float:
        if self._device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


Side = Callable[[Clock], object]


def take_turns(
    sides: Mapping[str, Side], settings: Settings, *, seconds: float, laps: int | None = None
) -> dict[str, Measurement]:
    """Go round as often as fits into `seconds`, warming up included, within the limits above. Or exactly `laps`."""
    fewest, most = (laps, laps) if laps else (1, 1) if settings.quick else (FEWEST_LAPS, MOST_LAPS)
    deadline = time.monotonic() + seconds
    with contextlib.ExitStack() as stack:
        players = [stack.enter_context(contextlib.closing(_Player(*side, settings.device))) for side in sides.items()]
        for done in range(1, most + 1):
            started = time.monotonic()
            results = {player.name: player.take_turn() for player in players}
            next_end = time.monotonic() + (time.monotonic() - started)
            if done >= fewest and next_end > deadline:
                break
    return results


class _Player:
    def __init__(self, name: str, side: Side, device: str) -> None:
        """Returns once the side has warmed up."""
        multiprocessing.set_forkserver_preload(_PRELOADED)
        context: Any = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        self.name = name
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_play, args=(side, theirs, device))
        self._process.start()
        theirs.close()
        try:
            self._receive()
        except BaseException:
            self.close()
            raise

    def take_turn(self) -> Measurement:
        self._connection.send(None)
        return self._receive()

    def close(self) -> None:
        self._connection.close()
        self._process.join(timeout=10)
        if self._process.is_alive():
            self._process.kill()

    def _receive(self) -> Measurement:
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise RuntimeError(f"{self.name!r} ended early, with status {self._process.exitcode}") from None


def _play(side: Side, connection: Connection, device: str) -> None:
    def wait_for_turn(measurement: Measurement) -> None:
        try:
            connection.send(measurement)
            connection.recv()
        except (EOFError, ConnectionError):
            sys.exit()

    torch.manual_seed(0)
    with contextlib.suppress(KeyboardInterrupt):
        side(Clock(wait_for_turn, device))
