"""An epoch's order of cells against transformers' sampler: its cost, and the padding and waiting that it leaves.

python -m benchmarks.cell_order [--cells DATASET]
"""

import argparse
import collections
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from transformers.trainer_pt_utils import LengthGroupedSampler as StockSampler

from benchmarks.steps import in_new_process, resident_bytes
from benchmarks.timing import describe_machine, markdown_table
from hf_pretrain import LengthGroupedSampler
from hf_pretrain.data.cells.lengths import cell_lengths

BATCH, RANKS = 12, 12
SIDES = {"transformers": False, "hf_pretrain": True}


def read_lengths(folder: str | None) -> np.ndarray:
    if folder is None:  # About those of blood cells in droplet data.
        return np.random.default_rng(0).lognormal(np.log(600), 0.45, 10_000).clip(150, 2048).astype(np.int16)
    from datasets import load_from_disk

    return cell_lengths(load_from_disk(folder))


def resample(lengths: np.ndarray, count: int) -> np.ndarray:
    return np.random.default_rng(0).choice(lengths, count)


def sampler(ours: bool, lengths: np.ndarray) -> Iterable[int]:
    """Each gets the lengths in the form that suits it best."""
    if ours:
        return LengthGroupedSampler(lengths, BATCH, world_size=RANKS)
    return StockSampler(BATCH, lengths=lengths.tolist(), generator=torch.Generator().manual_seed(0))


def cost(ours: bool, lengths: np.ndarray, count: int) -> tuple[float, int]:
    """The CPU seconds and the added peak memory of yielding every index."""
    order = sampler(ours, resample(lengths, count))
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
    start = time.process_time()
    collections.deque(order, maxlen=0)
    return time.process_time() - start, resident_bytes(peak=True) - before


def waste(order: Iterable[int], lengths: np.ndarray) -> float:
    """accelerate deals batches to the ranks in turn, and each step lasts as long as its longest cell."""
    ordered, size = lengths[list(order)].astype(np.int64), BATCH * RANKS
    steps = ordered[: len(ordered) // size * size].reshape(-1, size)
    return 1 - steps.sum() / (steps.max(1).sum() * size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", help="A tokenised dataset whose lengths are resampled. By default, log-normal ones.")
    parser.add_argument("--counts", type=int, nargs="+", default=[3_000_000, 27_406_208])
    options = parser.parse_args()
    lengths = read_lengths(options.cells)
    print(describe_machine(["numpy", "torch", "transformers"]))
    print(f"{'Real' if options.cells else 'Log-normal'} lengths, {RANKS} ranks with {BATCH} cells each\n")

    rows = []
    for count in options.counts:
        costs = {name: in_new_process(cost, ours, lengths, count) for name, ours in SIDES.items()}
        stock_seconds, stock_bytes = costs["transformers"]
        for name, (seconds, added) in costs.items():
            memory = f"{added / 2**20:,.0f} MiB", f"{added / stock_bytes:.3f}"
            rows.append((f"{count:,}", name, f"{seconds:.2f} s", f"{stock_seconds / seconds:.1f}x", *memory))
    print(markdown_table(["cells", "", "CPU time", "speed", "added memory", "of stock"], rows), end="\n\n")

    epoch = resample(lengths, options.counts[0])
    wasted = [(name, f"{waste(sampler(ours, epoch), epoch):.1%}") for name, ours in SIDES.items()]
    print(markdown_table(["", "padding plus waiting"], wasted))


if __name__ == "__main__":
    main()
