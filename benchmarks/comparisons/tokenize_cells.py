"""Whether the time of tokenizing grows no faster than the number of cells, and its memory hardly at all."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks.harness.report import Report, growth
from benchmarks.harness.settings import Settings, real_data
from benchmarks.harness.turns import Clock, take_turns
from hf_pretrain.data.cells.tokenizing import tokenize_cells

COUNTS = "cells/pbmc_facs.h5ad"
CASES = [("csr", "given"), ("csc", "given"), ("csr", "fitted")]


def draw_cells(cells: int) -> tuple[sparse.csr_matrix, pd.DataFrame]:
    rng = np.random.default_rng(0)
    if path := real_data(COUNTS):
        real = anndata.read_h5ad(path)
        return sparse.csr_matrix(real.X)[rng.integers(real.n_obs, size=cells)], real.var
    expression = rng.lognormal(0, 2.5, 20_000)  # About 700 of these genes are detected in a cell.
    depths = rng.lognormal(7.4, 0.5, cells).astype(int)
    genes = rng.choice(len(expression), depths.sum(), p=expression / expression.sum())
    pointers = np.concatenate([[0], depths.cumsum()])
    counts = sparse.csr_matrix((np.ones(len(genes), np.float32), genes, pointers), shape=(cells, len(expression)))
    counts.sum_duplicates()
    return counts, pd.DataFrame(index=[f"ENSG{number:011}" for number in range(len(expression))])


def write_cells(folder: Path, cells: int) -> None:
    counts, var = draw_cells(cells)
    for name, matrix in [("few", counts[:50]), (cells, counts), (10 * cells, sparse.vstack([counts] * 10))]:
        for layout in ("csr", "csc"):
            anndata.AnnData(matrix.asformat(layout), var=var).write_h5ad(folder / f"{name}-{layout}.h5ad")


def tokenize(folder: Path, cells: int, layout: str, vocabulary: str, clock: Clock) -> None:
    """A side whose lap is the whole file. A few cells go first, to load the libraries."""
    given = folder / "vocabulary" if vocabulary == "given" else None
    tokenize_cells(folder / f"few-{layout}.h5ad", folder / "out", vocabulary=given, overwrite=True)
    clock.start(warm=True)
    while True:
        tokenize_cells(folder / f"{cells}-{layout}.h5ad", folder / "out", vocabulary=given, overwrite=True)
        clock.lap()


def compare(settings: Settings) -> Report:
    folder, small = settings.scratch, 100 if settings.quick else 10_000
    write_cells(folder, small)
    tokenize_cells(folder / f"{small}-csr.h5ad", folder / "vocabulary")
    sides = {
        f"{cells:,} cells, {layout.upper()}, vocabulary {vocabulary}": partial(
            tokenize, folder, cells, layout, vocabulary
        )
        for layout, vocabulary in CASES
        for cells in (small, 10 * small)
    }
    results = take_turns(sides, replace(settings, device="cpu"), seconds=50)
    data = "resampled from real blood cells (Zheng et al. 2017)" if real_data(COUNTS) else "synthetic (stand-ins)"
    return Report([f"The counts are {data}.", growth(results, "time")], results, packages=["numpy", "h5py", "pyarrow"])
