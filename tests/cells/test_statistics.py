import json

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset
from scipy import stats
from transformers import BertForMaskedLM

from hf_pretrain.cells import perturb_cells, state_embeddings, statistics


def screen(seed=0, **columns):
    """Gene g is in 2 + 3g cells. The scores are rounded, so that many tie, and the last gene's are higher."""
    genes = np.repeat(np.arange(8), 2 + 3 * np.arange(8))
    random = np.random.default_rng(seed)
    scores = {name: (random.normal(size=len(genes)) + lift * (genes == 7)).round(1) for name, lift in columns.items()}
    return pd.DataFrame({"gene": genes, **scores}).sample(frac=1, random_state=0)


def test_a_goal_screen_is_scipys_rank_sum_test_against_all_shifts():
    scores = screen(shift_to_T=3, shift_to_B=0)
    table = statistics.goal_statistics(scores, "T", ["B"])
    assert (table.index[0], table["Sig"].iloc[0], sorted(table.index)) == (7, 1, [*range(1, 8)])
    assert table["N_Detections"].tolist() == [2 + 3 * gene for gene in table.index]
    assert table.groupby("Sig")["Shift_to_goal_end"].is_monotonic_decreasing.all()
    for state, names in {
        "T": ["Shift_to_goal_end", "Goal_end_vs_random_pval", "Goal_end_FDR"],
        "B": ["Shift_to_alt_end_B", "Alt_end_vs_random_pval_B", "Alt_end_FDR_B"],
    }.items():
        pool = scores[f"shift_to_{state}"]
        own = [pool[scores["gene"] == gene] for gene in table.index]
        p_values = [stats.ranksums(shifts, pool).pvalue for shifts in own]
        expected = [[shifts.mean() for shifts in own], p_values, stats.false_discovery_control(p_values)]
        np.testing.assert_allclose(table[names].T, expected, rtol=1e-10, atol=1e-15)


def test_a_large_pool_is_sampled_down(monkeypatch):
    monkeypatch.setattr(statistics, "_LARGEST_POOL", 10)
    scores = pd.DataFrame({"gene": [0] * 999 + [1], "shift_to_T": np.arange(1000.0)})
    found = statistics.goal_statistics(scores, "T", min_cells=1).loc[1, "Goal_end_vs_random_pval"]
    assert found == pytest.approx(stats.ranksums([11], range(10)).pvalue)


def test_against_a_null_screen():
    scores, null = screen(cosine=-3), screen(1, cosine=0).query("gene != 3")
    table = statistics.null_statistics(scores, null)
    ours, theirs = (each.query("gene == 7")["cosine"] for each in (scores, null))
    p_value = stats.ranksums(ours, theirs).pvalue
    expected = [ours.mean(), theirs.mean(), ours.mean() - theirs.mean(), p_value, 7 * p_value, 23, 23, 1]
    assert (table.index[0], table.iloc[0].tolist()) == (7, pytest.approx(expected))
    assert table.loc[3, ["Test_vs_null_pval", "N_Detections_null", "Sig"]].tolist() == [1, 0, 0]


def test_the_mixture_finds_the_lower_component_whichever_is_fitted_first():
    """The cosines are as close to 1 as a large model's, and the hits come first, last or anywhere."""
    for seed in range(6):
        random = np.random.default_rng(seed)
        is_hit = random.permutation(60) < (10, 45)[seed % 2]
        cosines = 0.9999 - 2e-4 * is_hit[:, None] + 1e-5 * random.normal(size=(60, 5))
        table = statistics.mixture_statistics(
            pd.DataFrame({"gene": np.arange(60).repeat(5), "cosine": cosines.ravel()})
        )
        assert table["Test_avg_shift"].is_monotonic_increasing
        assert table["Impact_component"].sort_index().tolist() == is_hit.tolist()
        assert table["Impact_component_percent"].sort_index().tolist() == pytest.approx(100 * is_hit, abs=20)


def test_a_list_is_tested_against_each_cells_own_control():
    random = np.random.default_rng(0)
    controls = random.normal(size=30)
    shifts = controls + 0.01 * random.normal(1, 1, 30)
    scores = pd.DataFrame({"shift_to_T": [*shifts, 5], "control_shift_to_T": [*controls, np.nan]})
    row = statistics.list_statistics(scores, "T").iloc[0]
    assert row["Goal_end_vs_random_pval"] == pytest.approx(stats.wilcoxon(shifts, controls).pvalue)
    assert row["Goal_end_vs_random_pval"] < 1e-3
    assert row["Goal_end_above_random_percent"] == pytest.approx(100 * np.mean(shifts > controls))
    assert (row["Shift_to_goal_end"], row["N_Detections"]) == (scores["shift_to_T"].mean(), 31)
    assert list(statistics.list_statistics(pd.DataFrame({"cosine": [0.5]}))) == ["Cosine_sim", "N_Detections"]


def test_running_sums_give_each_pairs_mean_and_deviation():
    random = np.random.default_rng(0)
    perturbed, affected = random.integers(0, 4, (2, 90))
    cosines = 1 - 1e-7 * random.random(90) * (affected != 2)
    batches = zip(*(np.split(each, 3) for each in (perturbed, affected, cosines)), strict=True)
    table = statistics.pair_statistics(batches, 6)
    assert table["Cosine_sim_mean"].is_monotonic_increasing
    assert len(table) == np.sum(np.bincount(4 * perturbed + affected) >= 5) < 16
    for first, second, *figures in table.itertuples(index=False):
        own = cosines[(perturbed == first) & (affected == second)]
        np.testing.assert_allclose(figures, [own.mean(), own.std(), len(own)], rtol=1e-9, atol=1e-15)


def test_no_gene_or_one_has_enough_cells():
    scores = screen(cosine=0, shift_to_T=0)
    for min_cells, genes in (23, [7]), (24, []):
        assert statistics.goal_statistics(scores, "T", min_cells=min_cells).index.tolist() == genes
        assert statistics.null_statistics(scores, scores, min_cells=min_cells).index.tolist() == genes
        assert statistics.mixture_statistics(scores, min_cells=min_cells).index.tolist() == genes
    assert statistics.pair_statistics([], 4).empty


@pytest.mark.parametrize("tokens_per_batch", [1, 4096])
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_upstreams_table(shared, version, tokens_per_batch):
    folder = shared / "reference/perturbation" / version
    expected = json.loads((folder / "expected.json").read_text())
    model, dictionary = BertForMaskedLM.from_pretrained(folder / "model"), folder / "token_dictionary.json"
    cells, settings = Dataset.from_list(expected["cells"]), {"layer": 0, "tokens_per_batch": tokens_per_batch}
    states = state_embeddings(model, cells, dictionary, "state", **settings)
    scores = perturb_cells(model, cells.select(range(5)), dictionary, states=states, **settings)
    table = statistics.goal_statistics(scores, "goal", ["alt"], min_cells=1)
    [rows] = [case["statistics"] for case in expected["cases"] if "statistics" in case]
    upstream = pd.DataFrame(rows).set_index("Ensembl_ID").drop(columns="Gene")
    assert (table.index.tolist(), set(table)) == (upstream.index.tolist(), set(upstream))
    np.testing.assert_allclose(table[upstream.columns], upstream, atol=1e-6, rtol=0)
