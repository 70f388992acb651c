import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from transformers import AutoModelForTokenClassification, BertForSequenceClassification, TrainingArguments

from hf_pretrain.cells import class_plots
from hf_pretrain.cells.class_plots import draw_confusion, draw_roc_curves
from hf_pretrain.cells.class_scores import Predictions
from hf_pretrain.recipes import classify_cells, classify_genes
from hf_pretrain.runs.run import Run
from hf_pretrain.trainers.callbacks import curves
from tests.cell_models import saved_bert
from tests.data.cells.count_files import CELLS, EXPECTED, IDS, NAMES, SYMBOLS, TOKEN_IDS, h5ad, tokenize
from tests.launch import launch

SHORT = "--max_steps 2 --eval_strategy no --per_device_train_batch_size 4 --disable_tqdm true --save_strategy no"
OBS = {"cell_type": [*["=T", "B", "NK"] * 7, "=T", None], "donor": [f"d{row // 6}" for row in range(23)]}
KINDS = dict(zip(SYMBOLS[:8], "abababab", strict=True))


def study(folder=Path()):
    saved_bert(folder / "model", num_hidden_layers=1)
    h5ad(obs=OBS, var={"symbol": SYMBOLS}, path=folder / "cells.h5ad")
    (folder / "kinds.json").write_text(json.dumps(KINDS))


def on_cells(flags="", folder="run", inputs="."):
    given = f"--model_name_or_path {inputs}/model --data {inputs}/cells.h5ad"
    classify_cells.main(f"{SHORT} {given} --output_dir {folder} {flags}".split())


def on_genes(flags="", folder="run", inputs="."):
    given = f"--model_name_or_path {inputs}/model --data {inputs}/cells.h5ad --gene_classes {inputs}/kinds.json"
    classify_genes.main(f"{SHORT} {given} --output_dir {folder} {flags}".split())


def report(folder="run"):
    scores = json.loads(Path(folder, "eval_results.json").read_text())
    return pd.read_csv(f"{folder}/held_out_predictions.csv"), scores


def test_each_cell_is_scored_once_by_the_model_that_never_saw_its_donor():
    study()
    on_cells("--folds 2 --split_by donor")
    table, scores = report()
    assert table["cell_name"].tolist() == CELLS[:22] and table["group"].tolist() == OBS["donor"][:22]
    assert table["label"].tolist() == [name.replace("=", "'=") for name in OBS["cell_type"][:22]]
    assert (table.groupby("group")["fold"].nunique() == 1).all()
    for fold, rows in table.groupby("fold"):
        folder = Path(f"run/held_out_folds/fold-{fold}")
        model = BertForSequenceClassification.from_pretrained(folder).requires_grad_(False)
        expected = torch.cat([model(torch.tensor([EXPECTED[row]])).logits.softmax(1) for row in rows["cell"]])
        np.testing.assert_allclose(rows.filter(like="probability_"), expected, atol=1e-5)
        assert scores["eval_accuracy_by_fold"][fold - 1] == (rows["label"] == rows["predicted_label"]).mean()
        assert json.loads((folder / "run.json").read_text())["settings"]["fold"]["train"] == 22 - len(rows)
    area = metrics.roc_auc_score(table["label"], table.filter(like="probability_"), multi_class="ovr")
    assert scores["eval_roc_auc"] == pytest.approx(area)
    confusion = pd.read_csv("run/held_out_confusion.csv").filter(like="predicted_")
    assert (confusion.to_numpy() == metrics.confusion_matrix(table["label"], table["predicted_label"])).all()


def test_cells_of_samples_that_share_barcodes_are_named_with_their_file():
    study()
    shutil.copy("cells.h5ad", "more.h5ad")
    on_cells("--data cells.h5ad more.h5ad --held_out 0.5")
    table, _ = report()
    assert table["source_file"].tolist() == ["cells.h5ad" if row < 23 else "more.h5ad" for row in table["cell"]]
    assert table["cell_name"].tolist() == [CELLS[row % 23] for row in table["cell"]]


def test_held_out_genes_are_scored_by_occurrence_and_by_their_mean():
    study()
    for _ in range(2):  # The second finds it finished.
        on_genes("--held_out 0.5 --eval_do_concat_batches false")
    (table, scores), every = report(), pd.read_csv("run/all_genes_predictions.csv", index_col="gene")
    model, loading = AutoModelForTokenClassification.from_pretrained("run", output_loading_info=True)
    assert model.config.id2label == {0: "a", 1: "b"} and not any(loading.values())
    tokens = np.concatenate(EXPECTED)
    chances = torch.cat([model(torch.tensor([cell])).logits[0].softmax(1)[:, 1] for cell in EXPECTED]).data.numpy()
    for rows in table.set_index("gene"), every:
        found = [chances[tokens == TOKEN_IDS[gene]] for gene in rows.index]
        assert rows["cells"].tolist() == [*map(len, found)]
        np.testing.assert_allclose(rows["probability_b"], [*map(np.mean, found)], atol=1e-5)
    assert sorted(table["label"]) == [*"aabb"] and table["label"].tolist() == table["symbol"].map(KINDS).tolist()
    assert sorted([*table["gene"], *every.index[every["trained_on"]]]) == sorted(IDS[:8]) and len(every) == 10
    labels = pd.Series(tokens).map({TOKEN_IDS[row.gene]: row.label for row in table.itertuples()})
    assert scores["eval_roc_auc"] == pytest.approx(metrics.roc_auc_score(labels.dropna(), chances[labels.notna()]))
    assert scores["eval_gene_roc_auc"] == metrics.roc_auc_score(table["label"], table["probability_b"])


def test_a_table_of_symbols_is_not_called_ignored_where_it_names_the_genes_of_a_dataset(caplog):
    study()
    tokenize("cells.h5ad", "tokens")
    Path("names.json").write_text(json.dumps(NAMES))
    task = classify_genes.read_gene_task(
        classify_genes.Options(data=["tokens"], gene_names="names.json", layer="raw"),
        TrainingArguments("run"),
        ["kinds.json"],
        column=None,
        max_cells=100,
    )
    assert sorted([*task.split.train_genes, *task.split.held_out_genes]) == sorted(IDS[:8])
    assert "these are ignored: layer." in caplog.text


def test_without_arguments_a_gene_classifier_learns_the_markers_of_simulated_cells():
    classify_genes.main(f"{SHORT} --max_steps 30 --max_cells 300 --max_length 32 --output_dir run".split())
    assert report()[1]["eval_gene_roc_auc"] > 0.9  # From random embeddings it is about 0.5.


def test_cross_validation_goes_on_after_a_kill_and_is_replaced_whole(monkeypatch, caplog, refusal):
    study()
    flags, save = "--folds 2 --dropout 0.1 --save_strategy steps --save_steps 1", Run._commit

    def die_in_the_second_fold(run):
        save(run)
        if run.folder.name == "fold-2":
            raise MemoryError

    on_genes(flags, "whole")
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Run, "_commit", die_in_the_second_fold)
        on_genes(flags)
    on_genes(flags)
    assert "Resuming from run/held_out_folds/fold-2/checkpoint-1" in caplog.text
    shutil.rmtree("run/held_out_folds/fold-1")  # This one then starts in a process that has trained nothing.
    on_genes(flags)
    assert report()[0].equals(report("whole")[0]) and sorted(report()[0]["gene"]) == sorted(IDS[:8])
    card, accuracy = Path("run/README.md").read_text(), report()[1]["eval_gene_accuracy"]
    assert card.count("## Cross-validation") == 1 and f"| eval_gene_accuracy | {accuracy:.5g} |" in card
    assert "folds was 2, now 3" in refusal(on_genes, f"{flags} --folds 3")
    on_genes("--overwrite_output_dir")
    assert not Path("run/held_out_folds").exists() and "fold" not in report()[0]


@pytest.mark.parametrize(
    ("saved", "flags", "rows"),
    [(["x", "y", "z"], "", None), (None, "", None), (None, "--class_names id_class_dict.pkl", [1, 2, 0])],
)
def test_a_head_is_kept_only_for_its_own_classes(saved, flags, rows, weights, caplog):
    study()
    settings = {"id2label": dict(enumerate(saved))} if saved else {"num_labels": 3}
    head = saved_bert("model", BertForSequenceClassification, **settings).classifier.weight.detach()
    Path("id_class_dict.pkl").write_bytes(pickle.dumps({0: "NK", 1: "=T", 2: "B"}))
    on_cells(f"--learning_rate 0 {flags}")
    new = weights("run")["classifier.weight"]
    if rows:
        assert torch.equal(new, head[rows]) and "is trained further" in caplog.text
    else:
        assert not torch.isin(new, head).any() and "is replaced with a new one" in caplog.text


def test_mistakes_are_refused_before_training(refusal):
    study()
    for recipe, flags, expected in [
        (on_cells, "--folds 1", "at least 2"),
        (on_cells, "--folds 5 --split_by donor", "have 4 values of donor"),
        (on_cells, "--folds 9", "only 8 cells"),
        (on_cells, "--folds 2 --eval_data cells.h5ad", "Give one of them"),
        (on_cells, "--folds 2 --metric_for_best_model loss", "Set no best model"),
        (on_genes, "--folds 5", "4 genes of the class a, and 5 are needed"),
        (on_genes, "--held_out 0", "leaves no gene"),
        (on_genes, "--gene_classes absent.csv", "no such file"),
        (classify_genes.main, ["--data", "cells.h5ad"], "needs --gene_classes"),
    ]:
        assert expected in refusal(recipe, flags), flags
    assert not list(Path().glob("run/*"))


def test_the_pictures_show_the_counts_and_the_names_as_text():
    probabilities = np.array([[0.9, 0.1], [0.4, 0.6], [0.2, 0.8], [0.45, 0.55], [0.7, 0.3], [0.1, 0.9]])
    panels = {"": Predictions(np.arange(6), np.array([0, 0, 1, 1, 0, 1]), probabilities, np.array([1, 1, 1, 1, 2, 2]))}
    names = [r"$\nonsense$", "_b"]
    matrix = draw_confusion(Path("a.png"), panels, names).axes[0]
    assert {text.get_position(): text.get_text() for text in matrix.texts} == {(0, 0): "2", (1, 0): "1", (1, 1): "3"}
    assert [label.get_text() for label in matrix.get_yticklabels()] == names
    legend = draw_roc_curves(Path("b.png"), panels, names).axes[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["2 folds (AUC 0.875 ± 0.177)", "_b (AUC 0.889)"]


def in_folds(folder, flags):
    curves.plot_log = lambda history, path, figures: None  # As the fixture does, which a launched process lacks.
    class_plots.draw_confusion = class_plots.draw_roc_curves = lambda path, *_: path.touch()
    on_genes(f"--folds 2 --learning_rate 1e-2 --adam_epsilon 1e-3 {flags}", folder / "run", folder)


def test_two_processes_cross_validate_as_one_does(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])  # The launched processes import this file from here.
    for folder in tmp_path / "one", tmp_path / "two":
        study(folder)
    launch(in_folds, tmp_path / "two", "--per_device_train_batch_size 2 --per_device_eval_batch_size 3 --fsdp")
    in_folds(tmp_path / "one", "")
    for name in "held_out_predictions.csv", "all_genes_predictions.csv":
        one, two = (pd.read_csv(tmp_path / each / "run" / name) for each in ("one", "two"))
        pd.testing.assert_frame_equal(one, two, atol=1e-4)
