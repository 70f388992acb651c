"""Geneformer's statistics of perturbation, under its column names.

`scores` is a data frame from `perturb_cells`. The tables of a screen have its genes as their index, and leave out
those that were perturbed in fewer than `min_cells` cells.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, stats
from sklearn.mixture import GaussianMixture

from hf_pretrain.cells.perturbation import CONTROL, SHIFT

MIN_CELLS = 5
SIGNIFICANT_FDR = 0.05
_LARGEST_POOL = 100_000


def goal_statistics(
    scores: pd.DataFrame, goal: Any, alternatives: Sequence[Any] = (), *, min_cells: int = MIN_CELLS
) -> pd.DataFrame:
    """Test each gene's shifts towards a state against the shifts of all genes, by a two-sided rank-sum test."""
    genes = scores["gene"]
    counts = _count_cells(scores, min_cells)
    table = pd.DataFrame(index=counts.index)
    for column, (mean, test, suffix) in _state_columns(goal, alternatives).items():
        shifts = pool = scores[column].to_numpy()
        if len(pool) > _LARGEST_POOL:
            pool = np.random.default_rng(42).choice(pool, _LARGEST_POOL, replace=False)
        # This is `stats.ranksums`, with the pool sorted once for all genes: a value's rank among its own gene's values
        # cancels out of the statistic, which leaves the number of pooled values below it.
        pool = np.sort(pool)
        below = (pool.searchsorted(shifts, "left") + pool.searchsorted(shifts, "right")) / 2
        sums = pd.Series(below, scores.index).groupby(genes).sum()[counts.index]
        z = (sums - counts * len(pool) / 2) / np.sqrt(counts * len(pool) * (counts + len(pool) + 1) / 12)
        p_values = 2 * stats.norm.sf(z.abs())
        table[mean] = scores[column].groupby(genes).mean()[counts.index]
        table[f"{test}_vs_random_pval{suffix}"] = p_values
        table[f"{test}_FDR{suffix}"] = stats.false_discovery_control(p_values)
    table["N_Detections"], table["Sig"] = counts, (table["Goal_end_FDR"] < SIGNIFICANT_FDR).astype(int)
    return table.sort_values(["Sig", "Shift_to_goal_end"], ascending=False)


def null_statistics(scores: pd.DataFrame, null: pd.DataFrame, *, min_cells: int = MIN_CELLS) -> pd.DataFrame:
    """Test each gene's cosines against its cosines in `null`, the same screen of other cells.

    The p-value is 1 for a gene that `null` lacks.
    """
    counts = _count_cells(scores, min_cells)
    tested, others = (each.groupby("gene")["cosine"] for each in (scores, null))
    table = pd.DataFrame(index=counts.index).assign(Test_avg_shift=tested.mean(), Null_avg_shift=others.mean())
    table = table.loc[counts.index]
    table["Test_vs_null_avg_shift"] = table["Test_avg_shift"] - table["Null_avg_shift"]
    null_counts = others.size().reindex(counts.index, fill_value=0)
    table["Test_vs_null_pval"] = p_values = [
        stats.ranksums(tested.get_group(gene), others.get_group(gene)).pvalue if count else 1.0
        for gene, count in null_counts.items()
    ]
    table["Test_vs_null_FDR"] = stats.false_discovery_control(p_values)
    table["N_Detections_test"], table["N_Detections_null"] = counts, null_counts
    table["Sig"] = (table["Test_vs_null_FDR"] < SIGNIFICANT_FDR).astype(int)
    return table.sort_values(["Sig", "Test_vs_null_avg_shift"], ascending=[False, True])


def mixture_statistics(scores: pd.DataFrame, *, min_cells: int = MIN_CELLS) -> pd.DataFrame:
    """Fit two Gaussians to the genes' mean cosines, and mark the genes of the lower one as having an impact."""
    counts = _count_cells(scores, min_cells)
    scores = scores[scores["gene"].isin(counts.index)]
    means = scores.groupby("gene")["cosine"].mean()
    table = pd.DataFrame({"Test_avg_shift": means, "Impact_component": 0, "Impact_component_percent": 0.0})
    if means.nunique() > 1:
        # Unscaled, cosines near 1 vary by less than the 1e-6 that scikit-learn adds to each variance.
        of_genes, of_cells = ((each.to_numpy() - means.mean()) / means.std() for each in (means, scores["cosine"]))
        mixture = GaussianMixture(2, random_state=0).fit(of_genes[:, None])
        table["Impact_component"] = _has_impact(mixture, of_genes).astype(int)
        percents = pd.Series(100.0 * _has_impact(mixture, of_cells), scores.index)
        table["Impact_component_percent"] = percents.groupby(scores["gene"]).mean()
    table["N_Detections"] = counts
    return table.sort_values(["Impact_component", "Test_avg_shift"], ascending=[False, True])


def list_statistics(scores: pd.DataFrame, goal: Any = None, alternatives: Sequence[Any] = ()) -> pd.DataFrame:
    """Return one row with a list's mean scores, and a two-sided signed-rank test against any control in each cell."""
    row: dict[str, float] = {}
    columns = {"cosine": ("Cosine_sim", "Cosine_sim", "")} if goal is None else _state_columns(goal, alternatives)
    for column, (mean, test, suffix) in columns.items():
        row[mean] = scores[column].mean()
        if CONTROL + column in scores:
            differences = (scores[column] - scores[CONTROL + column]).dropna()
            row[f"{test}_random{suffix}"] = scores[CONTROL + column].mean()
            row[f"{test}_above_random_percent{suffix}"] = 100 * (differences > 0).mean()
            row[f"{test}_vs_random_pval{suffix}"] = stats.wilcoxon(differences).pvalue if differences.any() else 1.0
    return pd.DataFrame([row | {"N_Detections": len(scores)}])


def pair_statistics(
    batches: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]], size: int, *, min_cells: int = MIN_CELLS
) -> pd.DataFrame:
    """Summarize gene cosines for each pair of a perturbed and an affected gene, from running sums. Lowest mean first.

    Args:
        batches: Each has the perturbed tokens, the affected tokens and the cosines, as three arrays of one length.
        size: The number of tokens in the vocabulary.
    """
    moments = [sparse.csr_array((size, size)) for _ in range(3)]
    for perturbed, affected, cosines in batches:
        for power in range(3):  # Of the distance from 1, whose variance does not cancel as that of the cosine would.
            moments[power] += sparse.csr_array(((1 - cosines) ** power, (perturbed, affected)), (size, size))
    pairs = (moments[0] >= min_cells).nonzero()
    counts, sums, squares = (each[pairs] if len(pairs[0]) else np.zeros(0) for each in moments)
    table = pd.DataFrame({"Perturbed": pairs[0], "Affected": pairs[1], "Cosine_sim_mean": 1 - sums / counts})
    table["Cosine_sim_stdev"] = np.sqrt((squares / counts - (sums / counts) ** 2).clip(min=0))
    table["N_Detections"] = counts.astype(int)
    return table.sort_values("Cosine_sim_mean", kind="stable", ignore_index=True)


def _count_cells(scores: pd.DataFrame, min_cells: int) -> pd.Series:
    counts = scores.groupby("gene").size()
    return counts[counts >= min_cells]


def _state_columns(goal: Any, alternatives: Sequence[Any]) -> dict[str, tuple[str, str, str]]:
    """Map each state's column of scores to the name of its mean, and to the prefix and suffix of its other figures."""
    others = {f"{SHIFT}{name}": (f"Shift_to_alt_end_{name}", "Alt_end", f"_{name}") for name in alternatives}
    return {f"{SHIFT}{goal}": ("Shift_to_goal_end", "Goal_end", "")} | others


def _has_impact(mixture: GaussianMixture, values: np.ndarray) -> np.ndarray:
    """Whether each value belongs to the lower component. Beyond either mean, the wider one must not claim it."""
    centres = mixture.means_[:, 0]
    is_lower = mixture.predict(values[:, None]) == centres.argmin()
    return (values < centres.min()) | (is_lower & (values <= centres.max()))
