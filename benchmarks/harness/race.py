"""A trainer's step against the best stock set-up that runs on this machine."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.harness.matmuls import LIMIT
from benchmarks.harness.report import against_peers, duration, mebibytes
from benchmarks.harness.settings import Settings
from benchmarks.harness.training import OURS
from benchmarks.harness.turns import Clock, Measurement, Side, take_turns

_WITH_ONEDNN = "{}, with oneDNN"


class Race(NamedTuple):
    results: dict[str, Measurement]
    peer: str
    """The name of the fastest set-up."""
    paragraphs: list[str]


def race(sides: Mapping[str, Side], settings: Settings, *, seconds: float, lap: str = "step") -> Race:
    """Try each stock set-up alone, and then let the fastest take turns with hf_pretrain and the limit.

    They are tried apart because each keeps its memory, and together they would not fit.
    """
    setups = [name for name in sides if name not in (OURS, LIMIT)]
    peer, trials = setups[0], {}
    if len(setups) > 1:
        trials = {name: take_turns({name: sides[name]}, settings, seconds=0, laps=2)[name] for name in setups}
        peer = min(trials, key=lambda name: min(trials[name].seconds))
    chosen = {name: side for name, side in sides.items() if name == peer or name not in setups}
    with_onednn = {name: sides[name] for name in (OURS, LIMIT) if name in sides and onednn_is_used(settings)}
    if with_onednn:
        chosen = {name: partial(_without_onednn, side) for name, side in chosen.items()}
    renamed = {_WITH_ONEDNN.format(name): side for name, side in with_onednn.items()}
    results = take_turns(chosen | renamed, settings, seconds=seconds)

    paragraphs = [against_peers({name: results[name] for name in chosen}, lap)]
    slower = [
        f"{name}, {duration(min(trial.seconds))} and {mebibytes(trial.added_bytes)} added"
        for name, trial in trials.items()
        if name != peer
    ]
    if slower:
        paragraphs.append(f"Also tried, at the best step: {'; '.join(slower)}.")
    if with_onednn:
        ours, *limit = ((name, results[_WITH_ONEDNN.format(name)]) for name in with_onednn)
        paragraphs.append("With oneDNN, which hf_pretrain chooses on this processor:")
        paragraphs.append(against_peers(dict([ours, (peer, results[peer]), *limit]), lap))
    return Race(results, peer, paragraphs)


def onednn_is_used(settings: Settings) -> bool:
    from hf_pretrain.ops.cpu_matmul import onednn_is_faster

    return settings.device == "cpu" and not settings.bf16 and onednn_is_faster()


def _without_onednn(side: Side, clock: Clock) -> None:
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    side(clock)
