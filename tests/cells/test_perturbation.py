import json

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import BertForMaskedLM, BertForSequenceClassification

from hf_pretrain import InputError
from hf_pretrain.cells import embed_genes, perturb_cells, state_embeddings
from hf_pretrain.cells.edits import Editor
from tests.cells.plain_perturbation import GENES, Study


@pytest.fixture(scope="module", params=["v1", "v2"])
def study(request):
    return Study(request.param)


def perturb(study, cells=None, **settings):
    return perturb_cells(study.model, study.cells if cells is None else cells, study.dictionary, **settings)


def assert_plain(study, frame, expected, perturbation, **settings):
    """`expected` has the cell and the perturbed genes of each row."""
    assert frame["cell"].tolist() == [cell for cell, _ in expected]
    for row, (cell, genes) in zip(frame.to_dict("records"), expected, strict=True):
        scores, by_gene = study.perturb(study.genes[cell], perturbation, genes, **settings)
        assert (row.pop("cell"), row.pop("cell_name"), row.pop("gene", genes[-1])) == (cell, f"cell {cell}", genes[-1])
        assert row.pop("gene_cosines", by_gene) == pytest.approx(by_gene, abs=2e-6)
        assert row == pytest.approx(scores, abs=2e-6)


@pytest.mark.parametrize("perturbation", ["delete", "overexpress"])
@pytest.mark.parametrize(
    ("layer", "has_goal", "gene_cosines"), [(-1, False, True), (0, True, False), (-2, False, False), (-3, True, True)]
)
def test_a_screen_equals_one_copy_at_a_time(study, perturbation, layer, has_goal, gene_cosines):
    """Each gene cosine stands under its own gene's name too, which upstream's overexpression screen gets wrong."""
    states = {"x": np.arange(16.0), "y": torch.ones(16)} if has_goal else None
    settings = {"perturbation": perturbation, "layer": layer, "states": states}
    frame = perturb(study, study.cells.select(range(4)), gene_cosines=gene_cosines, tokens_per_batch=70, **settings)
    first = int(perturbation == "overexpress")
    assert_plain(study, frame, [(at, [gene]) for at in range(4) for gene in study.genes[at][first:]], **settings)


@pytest.mark.parametrize("has_goal", [False, True])
def test_overexpression_cuts_the_original_by_just_what_overflows(study, has_goal):
    """The cells have 0 to 3 free places, and only some hold each gene. The last list has a full cell's last gene."""
    settings = {"perturbation": "overexpress", "states": {"x": np.arange(16.0)} if has_goal else None}
    for genes in GENES[20:21], [GENES[21], GENES[20]], [GENES[3], GENES[20]], [GENES[20], study.genes[1][-1]]:
        frame = perturb(study, genes=genes, gene_cosines=True, **settings)
        assert_plain(study, frame, [(at, genes) for at in range(8)], **settings)


def test_a_list_is_deleted_from_the_cells_that_hold_all_of_it(study, caplog):
    genes = study.genes[0][3:0:-2]
    holders = [at for at, cell in enumerate(study.genes) if set(genes) < set(cell)]
    assert 1 < len(holders) < 8
    assert_plain(study, perturb(study, genes=genes), [(at, genes) for at in holders], "delete")
    assert f"{8 - len(holders)} of 8" in caplog.text
    sampled = perturb(study, genes=genes, max_cells=2)["cell"].tolist()
    assert len(sampled) == 2
    assert set(sampled) <= set(holders)
    nothing = perturb(study, genes=GENES[20:22])
    assert (len(nothing), list(nothing)) == (0, ["cell", "cell_name", "cosine"])


@pytest.mark.parametrize("perturbation", ["delete", "overexpress"])
def test_chosen_genes_and_an_anchor(study, perturbation, caplog):
    chosen, anchor, first = [*GENES[:4], GENES[25]], study.genes[0][2], int(perturbation == "overexpress")
    frame = perturb(study, perturbation=perturbation, genes=chosen, screen=True)
    expected = [(at, [gene]) for at, cell in enumerate(study.genes) for gene in cell[first:] if gene in chosen]
    assert_plain(study, frame, expected, perturbation)
    assert f"to perturb: 1, such as {GENES[25]}" in caplog.text
    frame = perturb(study, perturbation=perturbation, genes=chosen, screen=True, anchor=anchor)
    holders = [(at, cell) for at, cell in enumerate(study.genes) if anchor in cell]
    expected = [(at, [anchor, gene]) for at, cell in holders for gene in cell if gene in chosen and gene != anchor]
    assert_plain(study, frame, expected, perturbation)


def test_controls_are_other_genes_of_like_rank():
    is_gene, cell, frequencies = np.arange(300) > 1, np.arange(2, 202), np.zeros(300)
    frequencies[[5, 250, 251, 260]] = 50, 9, 1, 50
    editor, listed = Editor("overexpress", is_gene, 200), np.array([150, 260, 20, 21])
    controls = []
    for seed in range(100):
        edits = editor.with_control(editor.joint(cell, listed), frequencies, np.random.default_rng(seed))
        first, control = edits.copies(slice(None)).input_ids[:, :4]
        assert first.tolist() == listed.tolist()
        assert len({*first, *control}) == 8
        controls.append(control)
    distances = np.abs(np.array(controls) - listed)[:, [0, 2, 3]]
    assert (distances.min(), distances.max() <= 7, len(np.unique(distances[:, 0]))) == (1, True, 5)
    assert 80 < [control[1] for control in controls].count(250) < 100
    assert {control[1] for control in controls} == {250, 251}


@pytest.mark.parametrize("perturbation", ["delete", "overexpress"])
def test_a_control_is_scored_as_its_own_list_would_be(study, perturbation):
    genes = study.genes[0][:1] if perturbation == "delete" else [GENES[20]]
    frame = perturb(study, perturbation=perturbation, genes=genes, control=True)
    plain = perturb(study, perturbation=perturbation, genes=genes)
    assert frame["cosine"].tolist() == pytest.approx(plain["cosine"].tolist(), abs=1e-6)
    for at, score in zip(frame["cell"][:2], frame["control_cosine"], strict=False):
        cell = study.genes[at]
        others = set(cell if perturbation == "delete" else set(GENES[:16]) - set(cell)) - set(genes)
        assert min(abs(study.perturb(cell, perturbation, [gene])[0]["cosine"] - score) for gene in others) < 2e-6


def test_cells_too_small_to_perturb_or_to_control(study):
    cells = study.dataset([[], GENES[:1], GENES[:3], GENES[:4]])
    assert perturb(study, cells)["cell"].unique().tolist() == [1] * study.is_v2 + [2, 3]
    assert perturb(study, cells, genes=GENES[:2], control=True)["control_cosine"].isna().tolist() == [True, False]
    alone = perturb(study, cells, perturbation="overexpress", genes=GENES[:2], gene_cosines=True).iloc[0]
    assert (alone["cell"], np.isnan(alone["cosine"]), alone["gene_cosines"]) == (1, not study.is_v2, {})


def test_states_keep_their_values_and_skip_cells_without_one(study):
    cells = study.dataset([GENES[:3], GENES[:4], GENES[:5]], day=[7, None, 0], tags=[[1]] * 3)
    states = state_embeddings(study.model, cells, study.dictionary, "day")
    assert list(perturb(study, cells, states=states))[2:] == ["shift_to_7", "shift_to_0"]
    for attribute, message in ("days", "Did you mean day"), ("tags", "several values"):
        with pytest.raises(InputError, match=message):
            state_embeddings(study.model, cells, study.dictionary, attribute)


def test_a_broken_model_gives_no_scores():
    study = Study("v1")
    study.model.bert.embeddings.word_embeddings.weight.data[study.dictionary[GENES[20]]] = torch.inf
    with pytest.raises(InputError, match="not finite"):
        perturb(study, perturbation="overexpress", genes=GENES[20:21])


def test_long_and_padded_cells_give_the_results_of_clean_ones(study):
    stored = Dataset.from_dict({"input_ids": [study.tokens(GENES), [*study.tokens(GENES[:3]), 0, 0]]})
    clean = study.dataset([GENES[: study.room], GENES[:3]])
    assert perturb(study, stored.with_format("torch")).equals(perturb(study, clean))


@pytest.mark.parametrize("tokens_per_batch", [1, 4096])
def test_state_and_gene_embeddings(study, tokens_per_batch):
    arguments, settings = (study.model, study.cells, study.dictionary), {"tokens_per_batch": tokens_per_batch}
    vectors, by_gene = zip(*map(study.embed, study.genes), strict=True)
    means = state_embeddings(*arguments, "state", **settings)
    assert list(means) == ["a", "b"]
    np.testing.assert_allclose(means["b"], torch.stack(vectors[1::2]).mean(0), atol=1e-5)
    medians = state_embeddings(*arguments, "state", summary="median", **settings)
    np.testing.assert_allclose(medians["a"], np.sort(torch.stack(vectors[::2]), 0)[1], atol=1e-5)
    single = state_embeddings(*arguments, "state", max_cells=1)["a"]
    assert any(np.allclose(single, vector, atol=1e-5) for vector in vectors[::2])

    frame = embed_genes(*arguments, **settings)
    assert frame.index.tolist() == sorted(set().union(*study.genes))
    for gene, values in frame.iterrows():
        np.testing.assert_allclose(values, np.mean([cell[gene] for cell in by_gene if gene in cell], 0), atol=1e-5)


def test_only_the_needed_work_is_done(study, monkeypatch):
    rows, linear = {}, torch.nn.functional.linear
    names = {id(weight): name.removesuffix(".weight") for name, weight in study.model.named_parameters()}

    def counting(values, weight, bias):
        rows[names[id(weight)]] = rows.get(names[id(weight)], 0) + values.shape[:-1].numel()
        return linear(values, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", counting)
    perturb(study, study.cells.select([1]))
    assert {name[:20] for name in rows} == {"bert.encoder.layer.0", "bert.encoder.layer.1"}
    tokens = 14 + study.room * 13
    assert rows["bert.encoder.layer.0.attention.self.key"] <= 3 * 14
    assert rows["bert.encoder.layer.1.attention.self.key"] == tokens
    assert rows["bert.encoder.layer.1.output.dense"] == (1 + study.room if study.is_v2 else tokens)


def test_a_classifier_an_adapter_and_a_hook(caplog):
    study = Study("v2", BertForSequenceClassification)
    study.model = get_peft_model(study.model, LoraConfig(target_modules=["query", "value"], init_lora_weights=False))
    expected = [(0, [gene]) for gene in study.genes[0]]
    study.model.train()
    assert_plain(study, perturb(study, study.cells.select([0]), layer=0), expected, "delete", layer=0)
    assert not caplog.text
    study.model.bert.encoder.layer[0].register_forward_hook(lambda module, inputs, output: output.flip(-1))
    assert_plain(study, perturb(study, study.cells.select([0])), expected, "delete")
    assert "has a forward hook" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"genes": [GENES[0], "CD4"]}, "Not genes of the token dictionary: CD4"),
        ({"genes": ["<mask>"]}, "Not genes"),
        ({"genes": GENES[0]}, "must be a list"),
        ({"genes": []}, "must be a list"),
        ({"perturbation": "inhibit"}, "delete or overexpress"),
        ({"layer": 1}, "0 for the last layer"),
        ({"states": {"x": np.ones(3)}}, "The state x must be 16"),
        ({"states": {}}, "dict of vectors"),
        ({"control": True}, "for a list"),
        ({"genes": GENES[:1], "anchor": GENES[1]}, "add it to the list"),
        ({"max_cells": 0}, "max_cells"),
        ({"cells": [[4, 5]]}, "datasets.Dataset"),
    ],
)
def test_mistakes(settings, message):
    with pytest.raises(InputError, match=message):
        perturb(Study("v1"), **settings)


@pytest.mark.parametrize("tokens_per_batch", [1, 100, 4096])
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_upstreams_results(shared, version, tokens_per_batch):
    folder = shared / "reference/perturbation" / version
    expected = json.loads((folder / "expected.json").read_text())
    model, dictionary = BertForMaskedLM.from_pretrained(folder / "model"), folder / "token_dictionary.json"
    names = {token: gene for gene, token in json.loads(dictionary.read_text()).items()}
    cells, batch = Dataset.from_list(expected["cells"]), {"tokens_per_batch": tokens_per_batch}

    means = {}
    for entry in expected["state_embeddings"]:
        summary = entry["summary"].removeprefix("exact_")
        states = state_embeddings(model, cells, dictionary, "state", layer=entry["layer"], summary=summary, **batch)
        means.setdefault(entry["layer"], states)
        for name, values in entry["values"].items():
            np.testing.assert_allclose(states[name], values, atol=1e-5, rtol=0)
    genes = embed_genes(model, cells, dictionary, layer=expected["gene_embeddings"]["layer"], **batch)
    assert set(genes.index) == set(expected["gene_embeddings"]["values"])
    for gene, values in expected["gene_embeddings"]["values"].items():
        np.testing.assert_allclose(genes.loc[gene], values, atol=1e-5, rtol=0)

    for case in expected["cases"]:
        is_screen = case["tokens"] == "all"
        frame = perturb_cells(
            model,
            cells.select(range(5)) if is_screen or case["goal"] else cells,
            dictionary,
            perturbation=case["perturbation"],
            genes="all" if is_screen else [names[token] for token in case["tokens"]],
            states=means[case["layer"]] if case["goal"] else None,
            layer=case["layer"],
            gene_cosines=any("gene_cosines" in row for row in case["rows"]),
            **batch,
        )
        found = {(row["cell"], row.get("gene")): row for row in frame.to_dict("records")}
        assert len(frame) == len(case["rows"])
        for row in case["rows"]:
            ours = found[row["cell"], names.get(row.get("token"))]
            scores = {f"shift_to_{name}": shift for name, shift in row.get("shift", {}).items()}
            scores = scores or {"cosine": row["cosine"]}
            assert {name: ours[name] for name in scores} == pytest.approx(scores, abs=1e-5)
            if "gene_cosines" in row:
                by_gene = {names[int(token)]: value for token, value in row["gene_cosines"].items()}
                assert ours["gene_cosines"] == pytest.approx(by_gene, abs=1e-5)
