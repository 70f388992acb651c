"""What a comparison on a GPU consists of, and the pieces that several share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from benchmarks.harness.settings import Settings
from benchmarks.harness.training import OURS
from benchmarks.harness.turns import Clock, Measurement, Side

LAPS = 3
REHEARSED_LAYERS = 2


class Result(NamedTuple):
    measurement: Measurement
    tokens_per_second: float
    mfu: float | None


@dataclass(frozen=True)
class Comparison:
    title: str
    about: str
    sides: Mapping[str, Side]
    tokens: int
    """In a lap, on every side."""
    flops: float | None
    """The model's, in a lap, with no padding or recomputation."""
    figures: Callable[[Mapping[str, Result]], Mapping[str, float | None]]
    """The figures for the bars, by their names in `BARS`, from the results of the sides that finished."""
    rehearsals: Mapping[str, Side] = field(default_factory=dict)

    def result(self, measurement: Measurement, peak_flops: float | None) -> Result:
        mfu = self.flops / measurement.median / peak_flops if self.flops and peak_flops else None
        return Result(measurement, self.tokens / measurement.median, mfu)


def best_peer(results: Mapping[str, Result], *peers: str) -> Result | None:
    """The fastest of `peers`. There is none to compare with unless they and our side all finished."""
    if not {OURS, *peers} <= results.keys():
        return None
    return max((results[peer] for peer in peers), key=lambda result: result.tokens_per_second)


def speedup(results: Mapping[str, Result], *peers: str) -> float | None:
    best = best_peer(results, *peers)
    return None if best is None else results[OURS].tokens_per_second / best.tokens_per_second


def our_mfu(results: Mapping[str, Result]) -> float | None:
    return results[OURS].mfu if OURS in results else None


def preset(name: str) -> dict[str, Any]:
    """A shipped preset's settings, as a recipe sees them on a GPU."""
    from hf_pretrain.runs.presets import lineage, merge

    layers = [layer for file in lineage(name) for layer in (file.own, file.on_gpu)]
    return merge([{key: setting.value for key, setting in layer.items()} for layer in layers])


def step_arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a preset's `TrainingArguments` that bear on the time of a step, apart from precision and compiling."""
    names = ("per_device_train_batch_size", "learning_rate", "weight_decay", "max_grad_norm", "tf32", "optim")
    return {name: settings[name] for name in names if name in settings}


def compile_backend() -> str:
    """Inductor writes machine code for a card, so the simulated device stops at the traced graphs."""
    return "inductor" if torch.backends.cuda.is_built() else "aot_eager"


def compiled() -> dict[str, Any]:
    return {"torch_compile": True, "torch_compile_backend": compile_backend()}


def time_calls(call: Callable[[], object], settings: Settings, clock: Clock) -> None:
    """Laps of many calls, each recorded as the mean. The host waits once a lap, so launches overlap as in training."""
    calls = 1 if settings.quick else 20
    clock.start()
    while True:
        started = clock.now()
        for _ in range(calls):
            call()
        clock.lap((clock.now() - started) / calls)
