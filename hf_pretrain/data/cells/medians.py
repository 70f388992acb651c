"""Each gene's median value, in memory that does not grow with the number of cells.

The first four million values are kept, and give exact medians. Past that, each gene has a histogram with 32 bins to a
doubling, 3 KiB in all, which puts its median within 2.2% of the exact one whatever the order of the cells.
"""

import numpy as np

EXACT_VALUES = 1 << 22
_BINS_PER_DOUBLING = 32
_LOWEST_POWER, _HIGHEST_POWER = -10, 14  # Counts per 10,000: from one in ten million, to all.
_BINS = (_HIGHEST_POWER - _LOWEST_POWER) * _BINS_PER_DOUBLING


class GeneMedians:
    def __init__(self, genes: int) -> None:
        self._genes = genes
        self._kept: list[tuple[np.ndarray, np.ndarray]] = []
        self._seen = 0
        self._histograms: np.ndarray | None = None

    def add(self, genes: np.ndarray, values: np.ndarray) -> None:
        self._kept.append((genes.astype(np.int32), values))
        self._seen += len(values)
        if self._seen <= EXACT_VALUES:
            return
        if self._histograms is None:
            self._histograms = np.zeros((self._genes, _BINS), np.uint32)
        while self._kept:
            genes, values = self._kept.pop()
            bins = ((np.log2(values) - _LOWEST_POWER) * _BINS_PER_DOUBLING).clip(0, _BINS - 1).astype(np.int64)
            np.add.at(self._histograms.reshape(-1), genes.astype(np.int64) * _BINS + bins, np.uint32(1))

    def result(self) -> np.ndarray:
        """NaN for a gene with no value."""
        if self._histograms is not None:
            return np.array([_histogram_median(histogram) for histogram in self._histograms])
        medians = np.full(self._genes, np.nan)
        if self._seen:
            genes, values = map(np.concatenate, zip(*self._kept, strict=True))
            values = values[np.lexsort((values, genes))]
            sizes = np.bincount(genes, minlength=self._genes)
            starts, sizes, detected = (sizes.cumsum() - sizes)[sizes > 0], sizes[sizes > 0], sizes > 0
            medians[detected] = (values[starts + (sizes - 1) // 2] + values[starts + sizes // 2]) / 2
        return medians


def _histogram_median(histogram: np.ndarray) -> float:
    """Takes the values in a bin to be evenly spread, so that few genes share a median."""
    ends = histogram.cumsum(dtype=np.int64)
    if not (size := ends[-1]):
        return np.nan
    middle = np.array([(size - 1) // 2, size // 2]) + 0.5
    bins = np.searchsorted(ends, middle)
    places = bins + 1 - (ends[bins] - middle) / histogram[bins]
    return np.exp2(places / _BINS_PER_DOUBLING + _LOWEST_POWER).mean()
