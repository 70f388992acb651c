"""An epoch's order of cells against transformers' sampler: its cost, and the padding and waiting that it leaves."""

import collections
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from datasets import load_from_disk
from transformers.trainer_pt_utils import LengthGroupedSampler as StockSampler

from benchmarks.comparisons.geneformer import CELLS
from benchmarks.harness.report import Report, against_peers
from benchmarks.harness.settings import Settings, real_data
from benchmarks.harness.training import OURS
from benchmarks.harness.turns import Clock, Measurement, take_turns
from benchmarks.timing import markdown_table

BATCH, RANKS = 12, 12
COUNTS = 3_000_000, 27_406_208  # The second is the size of Genecorpus-30M.
SIDES = {OURS: True, "stock sampler": False}


def read_lengths(folder: str | Path | None) -> np.ndarray:
    if folder is None:  # About those of blood cells in droplet data.
        return np.random.default_rng(0).lognormal(np.log(600), 0.45, 10_000).clip(150, 2048).astype(np.int16)
    from hf_pretrain.data.cells.checks import cell_lengths

    return cell_lengths(load_from_disk(str(folder)))


def resample(lengths: np.ndarray, count: int) -> np.ndarray:
    return np.random.default_rng(0).choice(lengths, count)


def sampler(ours: bool, lengths: np.ndarray) -> Iterable[int]:
    """Each gets the lengths in the form that suits it best."""
    if not ours:
        return StockSampler(BATCH, lengths=lengths.tolist(), generator=torch.Generator().manual_seed(0))
    from hf_pretrain import LengthGroupedSampler

    return LengthGroupedSampler(lengths, BATCH, world_size=RANKS)


def epochs(ours: bool, lengths: np.ndarray, count: int, clock: Clock) -> None:
    """A side whose lap yields every index."""
    list(sampler(ours, lengths))
    order = sampler(ours, resample(lengths, count))
    clock.start(warm=True)
    while True:
        collections.deque(order, maxlen=0)
        clock.lap()


def waste(order: Iterable[int], lengths: np.ndarray) -> float:
    """accelerate deals batches to the ranks in turn, and each step lasts as long as its longest cell."""
    ordered, size = lengths[list(order)].astype(np.int64), BATCH * RANKS
    steps = ordered[: len(ordered) // size * size].reshape(-1, size)
    return 1 - steps.sum() / (steps.max(1).sum() * size)


def compare(settings: Settings) -> Report:
    lengths, counts = read_lengths(real_data(CELLS)), (30_000,) if settings.quick else COUNTS
    data = "resampled from real blood cells (Zheng et al. 2017)" if real_data(CELLS) else "log-normal (stand-ins)"
    paragraphs = [f"The lengths are {data}, for {RANKS} ranks with {BATCH} cells each."]
    results: dict[str, Measurement] = {}
    for count in counts:
        sides = {name: partial(epochs, ours, lengths, count) for name, ours in SIDES.items()}
        measured = take_turns(sides, replace(settings, device="cpu"), seconds=15)
        paragraphs.append(against_peers(measured, f"an epoch of {count:,} cells"))
        results |= {f"{name}, {count:,} cells": side for name, side in measured.items()}

    epoch = resample(lengths, counts[0])
    wasted = [(name, f"{waste(sampler(ours, epoch), epoch):.1%}") for name, ours in SIDES.items()]
    return Report([*paragraphs, markdown_table(["", "padding plus waiting"], wasted)], results, packages=["numpy"])
