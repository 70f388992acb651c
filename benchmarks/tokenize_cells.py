"""Whether tokenising ten times the cells takes at most 12 times the time and 1.5 times the memory.

python -m benchmarks.tokenize_cells [--cells 10000] [--rounds 3]

The cells are synthetic, with about 700 of 20,000 genes detected. The larger file takes 6 kB a cell on disk.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks.steps import in_new_process, resident_bytes
from benchmarks.timing import describe_machine, markdown_table
from hf_pretrain.data.cells.tokenizing import tokenize_cells

GENES = 20_000
CASES = [("csr", "given"), ("csc", "given"), ("csr", "fitted")]


def write_cells(folder: Path, cells: int) -> None:
    rng = np.random.default_rng(0)
    expression = rng.lognormal(0, 2.5, GENES)
    depths = rng.lognormal(7.4, 0.5, cells).astype(int)
    genes = rng.choice(GENES, depths.sum(), p=expression / expression.sum())
    pointers = np.concatenate([[0], depths.cumsum()])
    counts = sparse.csr_matrix((np.ones(len(genes), np.float32), genes, pointers), shape=(cells, GENES))
    counts.sum_duplicates()
    var = pd.DataFrame(index=[f"ENSG{number:011}" for number in range(GENES)])
    for name, matrix in [("few", counts[:200]), (cells, counts), (10 * cells, sparse.vstack([counts] * 10))]:
        for layout in ("csr", "csc"):
            anndata.AnnData(matrix.asformat(layout), var=var).write_h5ad(folder / f"{name}-{layout}.h5ad")


def measure(folder: Path, cells: int, layout: str, vocabulary: str) -> tuple[float, int, int]:
    """Seconds, peak memory, and what tokenising added to the memory. A few cells go first, to load the libraries."""
    given = folder / "vocabulary" if vocabulary == "given" else None
    tokenize_cells(folder / f"few-{layout}.h5ad", folder / "out", vocabulary=given, overwrite=True)
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")
    started = time.perf_counter()
    tokenize_cells(folder / f"{cells}-{layout}.h5ad", folder / "out", vocabulary=given, overwrite=True)
    seconds, peak = time.perf_counter() - started, resident_bytes(peak=True)
    return seconds, peak, max(peak - before, 2**20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=10_000, help="in the smaller file")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    sizes = args.cells, 10 * args.cells
    runs: dict[tuple, list] = {(size, *case): [] for case in CASES for size in sizes}
    with tempfile.TemporaryDirectory() as name:
        write_cells(folder := Path(name), args.cells)
        tokenize_cells(folder / f"{args.cells}-csr.h5ad", folder / "vocabulary")
        for _, run in itertools.product(range(args.rounds), runs):
            runs[run].append(in_new_process(measure, folder, *run))

    rows = []
    for case in CASES:
        small, large = (
            [statistics.median(values) for values in zip(*runs[size, *case], strict=True)] for size in sizes
        )
        for size, (seconds, peak, added) in zip(sizes, (small, large), strict=True):
            rows.append([*case, f"{size:,}", f"{seconds:.2f} s", f"{peak / 2**20:.0f} MiB", f"{added / 2**20:.0f} MiB"])
        rows.append([*case, "10x", *(f"{more / less:.2f}x" for less, more in zip(small, large, strict=True))])
    print(describe_machine(["numpy", "h5py", "pyarrow"]), end="\n\n")
    print(markdown_table(["layout", "vocabulary", "cells", "time", "peak memory", "added by tokenising"], rows))


if __name__ == "__main__":
    main()
