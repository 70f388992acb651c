"""Places cells in a plane for their picture, by UMAP where two principal components would show too little."""

import importlib.util
import warnings

import numpy as np

from hf_pretrain.data.cells.splits import fixed_sample
from hf_pretrain.errors import InputError, notify_once

_INSTALL = "`pip install 'hf_pretrain[umap]'`"
_ENOUGH_VARIANCE = 0.9
_MIN_CELLS, _MAX_CELLS = 500, 50_000
_NEIGHBOURS = 15


def require_umap() -> None:
    """Raise an error that says how to install UMAP, without the seconds that importing it takes."""
    if importlib.util.find_spec("umap") is None:
        raise InputError(f"--layout umap needs umap-learn. Run {_INSTALL}.")


def draws_umap(layout: str, cells: int, shares: np.ndarray) -> bool:
    """Whether to draw by UMAP, given `--layout` and the first two principal components' shares of the variance."""
    if layout == "umap" and cells <= _NEIGHBOURS:
        notify_once(f"UMAP needs more than {_NEIGHBOURS} cells, so the picture shows principal components.")
        return False
    if layout != "auto":
        return layout == "umap"
    if cells < _MIN_CELLS or shares.sum() >= _ENOUGH_VARIANCE:
        return False
    if importlib.util.find_spec("umap") is None:
        notify_once(
            f"The picture's two components hold {shares.sum():.0%} of the variance. For a UMAP, run {_INSTALL}."
        )
        return False
    return True


def umap_points(embeddings: np.ndarray) -> np.ndarray:
    """Return the UMAP of (cells, dimensions) as (cells, 2), with NaN for a cell without an embedding or not sampled."""
    embedded = np.flatnonzero(np.isfinite(embeddings).all(1))
    rows = fixed_sample(embedded, _MAX_CELLS)
    if len(rows) < len(embedded):
        notify_once(f"The UMAP shows {len(rows):,} of the {len(embedded):,} cells, chosen at random.")
    points = np.full((len(embeddings), 2), np.nan, np.float32)
    with warnings.catch_warnings(action="ignore"):  # About its own optional parts and its start, which it handles.
        from umap import UMAP

        # scanpy's settings, so that the picture looks as the field expects. The seed needs a single thread.
        points[rows] = UMAP(_NEIGHBOURS, min_dist=0.5, random_state=0, n_jobs=1).fit_transform(embeddings[rows])
    return points
