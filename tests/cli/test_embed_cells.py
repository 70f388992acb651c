import json
import pickle
import shutil
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import anndata
import numpy as np
import pandas as pd
import pytest
import torch
from datasets import ClassLabel, Dataset
from transformers import BertForSequenceClassification

from hf_pretrain import InputError
from hf_pretrain.cells.embedding_plot import draw_cells, draws_umap, principal_components
from hf_pretrain.cells.embeddings import embed_cells
from hf_pretrain.cells.label_scores import label_accuracies
from hf_pretrain.cli import main
from tests.cell_models import V2, bert, saved_bert
from tests.data.cells.count_files import (
    CELLS,
    COUNTS,
    EXPECTED,
    MEDIANS,
    TOKEN_IDS,
    VOCABULARY,
    h5ad,
    mtx,
    ranked,
    tokenize,
)

V2_CELLS = [[2, *cell, 3] for cell in ranked(COUNTS, V2.token_ids)]


@pytest.fixture(autouse=True)
def drawn(tmp_path, monkeypatch):
    """What the last picture was coloured by. Drawing it would take longer than the rest."""
    monkeypatch.chdir(tmp_path)
    attributes = []

    def draw(path, points, shares, attribute):
        attributes[:] = [attribute]
        path.touch()

    monkeypatch.setattr("hf_pretrain.cells.embedding_plot.draw_cells", draw)
    return attributes


def embed(*arguments):
    main(["embed-cells", "model", *map(str, arguments), "--output", "out.h5ad", "--overwrite"])
    return anndata.read_h5ad("out.h5ad")


@torch.no_grad()
def one_by_one(model, cells, layers_run=2, tokens=slice(None)):
    outputs = [model.bert(torch.tensor([cell]), output_hidden_states=True) for cell in cells]
    return np.stack([output.hidden_states[layers_run][0, tokens].mean(0) for output in outputs])


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_counts_give_each_cells_own_embedding_in_input_order(drawn):
    model = saved_bert()
    obs = {"type": pd.Categorical(["T", "B", None] * 7 + ["T"] * 2), "umis": COUNTS.sum(1), "doublet": COUNTS[:, 0] > 9}
    before = Path(h5ad(obs=obs)).read_bytes()
    result = embed("cells.h5ad", "--color_by", "type", "--tokens_per_batch", 40)
    assert_close(result.X, one_by_one(model, EXPECTED))
    pd.testing.assert_frame_equal(result.obs, pd.DataFrame(obs | {"embedded": True}, index=CELLS))
    assert drawn[0].equals(result.obs["type"]) and Path("out.png").exists()
    assert Path("cells.h5ad").read_bytes() == before


@pytest.mark.parametrize(
    ("mode", "layer", "layers_run", "tokens"),
    [("cell", 0, 3, slice(1, -1)), ("cell", -3, 0, slice(1, -1)), ("cls", -1, 2, slice(1))],
)
def test_modes_and_layers(mode, layer, layers_run, tokens):
    model = saved_bert(vocabulary=V2)
    result = embed(h5ad(), "--emb_mode", mode, "--emb_layer", layer)
    assert_close(result.X, one_by_one(model, V2_CELLS, layers_run, tokens))
    assert (result.uns["embedding"]["mode"], result.uns["embedding"]["layer"]) == (mode, layer)


@pytest.mark.parametrize("hooked", [False, True])
def test_padding_is_skipped_unless_the_model_has_a_hook(hooked, monkeypatch):
    model, rows, linear = bert().eval(), set(), torch.nn.functional.linear
    expected = one_by_one(model, EXPECTED)
    if hooked:
        model.bert.encoder.register_forward_hook(lambda *_: None)

    def counting(hidden, *weights):
        rows.add(hidden.shape[:-1].numel())
        return linear(hidden, *weights)

    monkeypatch.setattr(torch.nn.functional, "linear", counting)
    assert_close(embed_cells(model, Dataset.from_dict({"input_ids": EXPECTED}), VOCABULARY).embeddings, expected)
    lengths = [len(cell) for cell in EXPECTED]
    assert rows == {max(lengths) * len(lengths) if hooked else sum(lengths)}


@pytest.mark.filterwarnings("ignore:Forward slashes", "ignore:Observation names are not unique")
def test_dropped_cells_keep_their_rows_across_files(caplog):
    model, counts, passed = saved_bert(), COUNTS.copy(), np.arange(23) != 5
    counts[[0, 22]] = 0
    result = embed(h5ad(counts, obs={"filter_pass": passed, "a/b": range(23), "embedded": "yes"}), mtx(Path("second")))
    kept = np.concatenate([passed & counts.any(1), np.ones(23, bool)])
    assert list(result.obs_names) == CELLS * 2 and (result.obs["embedded"] == kept).all()
    assert_close(result.X[kept], one_by_one(model, EXPECTED * 2)[kept])
    assert np.isnan(result.X[~kept]).all() and "without an embedding: 3" in caplog.text
    assert result.obs["a_b"].tolist() == [*range(23), *[pd.NA] * 23] and result.obs["input_embedded"].iloc[0] == "yes"
    assert result.obs["source_file"].tolist() == ["cells.h5ad"] * 23 + ["second/matrix.mtx"] * 23


def test_a_tokenized_dataset_is_cut_as_its_counts_would_be(caplog):
    model = saved_bert(vocabulary=V2, max_position_embeddings=7)
    tokenize(h5ad(obs={"donor": range(23)}), "tokens", V2, attributes=["donor"])
    expected = one_by_one(model, [[*cell[:-1][:6], 3] for cell in V2_CELLS], tokens=slice(1, -1))
    for result in embed("tokens"), embed("cells.h5ad"):
        assert_close(result.X, expected)
        assert list(result.obs_names) == CELLS and result.obs["donor"].tolist() == list(range(23))
    assert f"7 tokens: {sum(len(cell) > 7 for cell in V2_CELLS)}." in caplog.text


def test_a_model_and_a_dataset_without_a_vocabulary():
    (model := bert()).save_pretrained("model")
    Path("tokens.json").write_text(json.dumps(TOKEN_IDS))
    Path("medians.json").write_text(json.dumps(MEDIANS))
    cells = Dataset.from_dict({"input_ids": [[], *EXPECTED[:2]], "kind": [1, -1, 0], "umap": [[0.0, 1.0]] * 3})
    cells.cast_column("kind", ClassLabel(names=["B", "T"])).save_to_disk("tokens")
    result = embed("tokens", "--token_dictionary", "tokens.json")
    assert_close(result.X[1:], one_by_one(model, EXPECTED[:2]))
    assert result.obs.astype(str).to_dict("list") == {"kind": ["T", "nan", "B"], "embedded": ["False", "True", "True"]}
    result = embed(h5ad(), "--token_dictionary", "tokens.json", "--gene_medians", "medians.json")
    assert_close(result.X, one_by_one(model, EXPECTED))


def test_a_classifier_also_names_each_cells_class(drawn):
    classes = ["CD4+/CD25", "B", "NK"]
    model = saved_bert("model", BertForSequenceClassification, id2label=dict(enumerate(classes)))
    result = embed(h5ad(obs={"filter_pass": np.arange(23) > 0}))
    expected = torch.cat([model(torch.tensor([cell])).logits.softmax(1) for cell in EXPECTED[1:]]).detach()
    assert_close(result.obsm["probabilities"][1:], expected)
    assert_close(result.X[1:], one_by_one(model, EXPECTED[1:]))
    assert result.obs["predicted_label"].astype(str).tolist() == ["nan", *(classes[at] for at in expected.argmax(1))]
    assert drawn[0].name == "predicted_label" and list(result.uns["embedding"]["classes"]) == classes


def test_a_file_names_the_classes_of_a_published_classifier(capsys):
    model = saved_bert("model", BertForSequenceClassification, num_labels=3)
    classes = ["T", "B", "NK"]
    Path("classes.pkl").write_bytes(pickle.dumps({2: "NK", 0: "T", 1: "B"}))
    result = embed(h5ad(), "--class_names", "classes.pkl")
    expected = [classes[model(torch.tensor([cell])).logits.argmax()] for cell in EXPECTED]
    assert result.obs["predicted_label"].tolist() == expected and list(result.uns["embedding"]["classes"]) == classes

    Path("two.txt").write_text("T\nB\n")
    with pytest.raises(SystemExit):
        embed("cells.h5ad", "--class_names", "two.txt")
    assert "names 2 classes, but the model has 3" in capsys.readouterr().err
    saved_bert()
    with pytest.raises(SystemExit):
        embed("cells.h5ad", "--class_names", "classes.pkl")
    assert "is not a classifier of cells" in capsys.readouterr().err


def test_from_python_a_shuffled_dataset_keeps_its_order_and_dropout_is_off():
    model, cells = bert(hidden_dropout_prob=0.5).train(), Dataset.from_dict({"input_ids": EXPECTED}).shuffle(0)
    assert_close(embed_cells(model, cells, VOCABULARY).embeddings, one_by_one(model.eval(), cells["input_ids"]))


def test_from_python_a_token_dictionary_serves_as_the_vocabulary():
    model, cells = bert(), Dataset.from_dict({"input_ids": EXPECTED[:2]})
    assert_close(embed_cells(model, cells, TOKEN_IDS).embeddings, one_by_one(model, EXPECTED[:2]))


def test_from_python_only_the_chosen_rows_count_as_cut(caplog):
    cells = Dataset.from_dict({"input_ids": [[5] * 20, [6] * 20, [7]]}).select([2, 0])
    embed_cells(bert(), cells, VOCABULARY)
    assert "16 tokens: 1." in caplog.text


@pytest.mark.parametrize(
    ("of_model", "cells", "vocabulary", "message"),
    [
        (V2, Dataset.from_dict({"input_ids": EXPECTED}), V2, "do not start with it"),
        (VOCABULARY, Dataset.from_dict({"input_ids": [[2, 5, 3], [2, 6, 3]]}), VOCABULARY, "V2's <cls> and <eos>"),
        (V2, Dataset.from_dict({"input_ids": EXPECTED}), VOCABULARY, "vocab_size is 15"),
        (VOCABULARY, EXPECTED, VOCABULARY, "one datasets.Dataset"),
    ],
)
def test_from_python_cells_model_and_vocabulary_must_fit(of_model, cells, vocabulary, message):
    with pytest.raises(InputError, match=message):
        embed_cells(bert(vocabulary=of_model), cells, vocabulary)


def test_ids_of_unknown_origin_get_a_notice_unless_their_dictionary_is_named(caplog):
    saved_bert()
    Dataset.from_dict({"input_ids": EXPECTED}).save_to_disk("tokens")
    Path("tokens.json").write_text(json.dumps(TOKEN_IDS))
    embed("tokens", "--token_dictionary", "tokens.json")
    assert "taken to be the model's" not in caplog.text
    embed("tokens")
    assert "taken to be the model's" in caplog.text


def test_mistakes_get_one_line_and_write_nothing(capsys):
    saved_bert()
    bert().save_pretrained("bare")
    shutil.copytree("model", "deeper")
    bert(num_hidden_layers=4).config.save_pretrained("deeper")
    tokenize(h5ad(obs={"donor": range(23)}), "v2", V2)
    Dataset.from_dict({"input_ids": [[2, 5, 3], [2, 7, 6, 3]]}).save_to_disk("plain_v2")
    Dataset.from_dict({"input_ids": [[5, 99]]}).save_to_disk("large_id")
    Path("tokens.json").write_text(json.dumps(TOKEN_IDS))
    Path("v2.json").write_text(json.dumps(V2.token_ids))
    Path("taken.png").touch()
    before = set(Path().rglob("*"))
    for arguments, expected in {
        "model cells.h5ad --color_by donors": "Did you mean donor?",
        "model cells.h5ad --emb_mode cls": "no <cls> token",
        "model cells.h5ad --emb_layer 1": "down to -3",
        "model cells.h5ad --device cuda:99": "no such device",
        "model cells.h5ad --output out.csv": "ends in .h5ad",
        "model cells.h5ad --output taken.h5ad": "taken.png: already exists",
        "model cells.h5ad --output cells.h5ad --overwrite": "one of the inputs",
        "model cells.h5ad --token_dictionary v2.json": "not the vocabulary that model was saved with",
        "model v2": "another vocabulary",
        "model v2 cells.h5ad": "the only input",
        "model plain_v2": "V2's <cls> and <eos>",
        "model large_id": "token id 99",
        "./modle cells.h5ad": "Did you mean model?",
        "v2 cells.h5ad": "config.json",
        "deeper cells.h5ad": "lacks key encoder.layer.3",
        "bare cells.h5ad": "Give its --token_dictionary",
        "bare cells.h5ad --token_dictionary v2.json": "has 15 tokens, but the model has 13",
        "bare cells.h5ad --token_dictionary tokens.json": "Give --gene_medians",
    }.items():
        capsys.readouterr()
        with pytest.raises(SystemExit, match="2"):
            main(["embed-cells", "--output", "out.h5ad", *arguments.split()])
        assert expected in capsys.readouterr().err.splitlines()[-1], arguments
        assert set(Path().rglob("*")) == before


def test_principal_components_equal_the_svds():
    values = np.random.default_rng(0).normal(size=(50, 4)) * [1, 5, 2, 0.1] + 7
    left, singular, _ = np.linalg.svd(values - values.mean(0), full_matrices=False)
    points, shares = principal_components(values, 2)
    assert_close(abs(points), abs(left * singular)[:, :2])
    assert_close(shares, singular[:2] ** 2 / (singular**2).sum())


def test_the_picture_shows_labels_as_text_and_measurements_as_a_scale():
    points, shares = np.random.default_rng(0).normal(size=(30, 2)), np.array([0.5, 0.2])
    labels = pd.Series(["$\\oops$", "$\\oops$", "_hidden", "_hidden", None, *map("type {}".format, range(25))])
    legend = [text.get_text() for text in draw_cells(Path("a.png"), points, shares, labels).legends[0].get_texts()]
    assert legend[:2] == ["$\\oops$ (2)", "_hidden (2)"] and legend[-2:] == ["9 others (9)", "no value (1)"]
    figure = draw_cells(Path("b.png"), points, shares, pd.Series(points[:, 0], name="score"))
    assert figure.axes[1].get_ylabel() == "score" and Path("b.png").read_bytes().startswith(b"\x89PNG")


def typed_counts():
    """60 cells of two types, which differ in the counts of genes that all of them have. Two fail the filter."""
    is_b = np.arange(60) % 3 == 0
    rates = np.where(is_b[:, None] == (np.arange(COUNTS.shape[1]) % 2 == 0), 40, 10)
    obs = {"type": np.where(is_b, "B", "T"), "filter_pass": ~np.isin(np.arange(60), [1, 7]), "umis": np.arange(60) / 7}
    obs["type"][5] = ""
    genes = anndata.read_h5ad(h5ad()).var
    counts = np.random.default_rng(0).poisson(rates).astype(np.float32) + 1
    anndata.AnnData(counts, pd.DataFrame(obs, index=list(map(str, range(60)))), genes).write_h5ad("typed.h5ad")
    return "typed.h5ad"


def test_labels_are_scored_beside_pca_of_the_counts_or_else_of_the_tokens(capsys, drawn):
    saved_bert()
    result = embed(typed_counts(), "--color_by", "type")
    scores, known = result.uns["embedding"]["scores"], (result.obs["embedded"] & (result.obs["type"] != "")).to_numpy()
    assert scores["cells"] == 57 and scores["pca_neighbour_accuracy"] == scores["pca_probe_accuracy"] == 1
    assert label_accuracies(result.X[known], result.obs["type"][known].to_numpy(str)).items() <= scores.items()
    assert "100.0%  50 principal components of the log counts" in capsys.readouterr().out

    tokenize("typed.h5ad", "tokens", attributes=["type"])
    assert embed("tokens", "--label", "type").uns["embedding"]["scores"]["token_pca_probe_accuracy"] < 0.8
    assert "among each cell's tokens" in capsys.readouterr().out and drawn[0].name == "type"
    assert "scores" not in embed("typed.h5ad", "--color_by", "umis").uns["embedding"]
    for label, message in ("umis", "holds measurements"), ("tpye", "--label: the cells have no attribute tpye"):
        with pytest.raises(SystemExit):
            embed("typed.h5ad", "--label", label)
        assert message in capsys.readouterr().err


def test_umap_is_drawn_where_two_components_show_too_little(monkeypatch, caplog, capsys):
    class UMAP:
        """The real one compiles for half a minute."""

        def __init__(self, *args, **kwargs):
            self.fit_transform = lambda embeddings: embeddings[:, :2]

    saved_bert()
    module = ModuleType("umap")
    module.UMAP, module.__spec__ = UMAP, ModuleSpec("umap", None)
    monkeypatch.setitem(sys.modules, "umap", module)
    low, high = np.array([0.5, 0.3]), np.array([0.6, 0.35])
    assert draws_umap("auto", 1000, low) and not draws_umap("auto", 1000, high)
    assert draws_umap("umap", 16, high) and not draws_umap("umap", 15, low) and "more than 15 cells" in caplog.text
    monkeypatch.setattr("hf_pretrain.cells.embedding_plot._ENOUGH_VARIANCE", 2)
    assert "X_umap" not in embed(typed_counts()).obsm
    monkeypatch.setattr("hf_pretrain.cells.embedding_plot._MIN_CELLS", 50)
    result = embed("typed.h5ad")
    np.testing.assert_array_equal(result.obsm["X_umap"], result.X[:, :2])
    assert "Laying out 58 cells by UMAP" in caplog.text
    assert "X_umap" not in embed("typed.h5ad", "--layout", "pca").obsm

    monkeypatch.setitem(sys.modules, "umap", None)
    assert "X_umap" not in embed("typed.h5ad").obsm and "hf_pretrain[umap]" in caplog.text
    with pytest.raises(SystemExit):
        embed("typed.h5ad", "--layout", "umap")
    assert "needs umap-learn" in capsys.readouterr().err
