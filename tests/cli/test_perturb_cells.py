"""`perturb-cells` and `embed-genes`, against the functions that tests/cells holds to their definitions."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import torch
from datasets import Dataset
from transformers import BertForMaskedLM

from hf_pretrain.cells import embed_genes, perturb_cells, state_embeddings, statistics
from hf_pretrain.cells.perturbation import Experiment
from hf_pretrain.cli import main
from tests.cell_models import saved_bert
from tests.data.cells.count_files import CELLS, COUNTS, EXPECTED, IDS, NAMES, SYMBOLS, VOCABULARY, h5ad
from tests.launch import launch, outcomes_of

KINDS = ["B cell", "T cell", "=NK"] * 7 + ["B cell"] * 2
STATES = ["--state_attribute", "kind", "--start", "B cell", "--goal", "T cell", "--alternatives", "=NK"]
PASSED = [row for row in range(23) if row not in (3, 22)]
DATASET = Dataset.from_dict(
    {"input_ids": [cell * (row in PASSED) for row, cell in enumerate(EXPECTED)], "kind": KINDS, "cell_name": CELLS}
)
B_CELLS = [row for row in PASSED if KINDS[row] == "B cell"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    saved_bert(folder / "model")
    obs = {"kind": KINDS, "donor": np.arange(23) % 2, "filter_pass": np.isin(range(23), PASSED)}
    h5ad(COUNTS, IDS, path=folder / "cells.h5ad", var={"symbol": SYMBOLS}, obs=obs)
    return folder


@pytest.fixture(scope="module")
def model(inputs):
    return BertForMaskedLM.from_pretrained(inputs / "model")


@pytest.fixture(autouse=True)
def figures(inputs, tmp_path, monkeypatch):
    """The figures that were drawn. Rendering them would take longer than the rest."""
    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    drawn = []
    monkeypatch.setattr(
        "hf_pretrain.cells.perturbation_report.save_figure", lambda figure, path: (drawn.append(figure), path.touch())
    )
    return drawn


def perturb(*flags, output="out", cells="cells.h5ad"):
    main(["perturb-cells", "model", cells, "--output", output, *flags])
    return {path.stem: pd.read_csv(path) for path in Path(output).glob("*.csv")}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def refusal(capsys, *flags, **keywords):
    with pytest.raises(SystemExit, match="2"):
        perturb(*flags, **keywords)
    return capsys.readouterr().err.splitlines()[-1]


def test_a_goal_screen_of_counts(model, figures, capsys):
    tables = perturb(*STATES, "--min_cells", "4")
    expected = perturb_cells(model, DATASET, VOCABULARY, states=state_embeddings(model, DATASET, VOCABULARY, "kind"))
    expected = expected[expected["cell"].isin(B_CELLS)].reset_index(drop=True)
    cells, genes = tables["cells"], tables["genes"]
    pd.testing.assert_frame_equal(cells.drop(columns="gene_name"), expected, atol=1e-7, rtol=0)
    assert cells["gene_name"].map(NAMES).equals(cells["gene"])

    table = statistics.goal_statistics(expected, "T cell", ["=NK"], min_cells=4)
    assert 1 < len(table) < 10
    assert list(genes) == ["Gene", "Gene_name", "Ensembl_ID", *table]
    assert genes["Ensembl_ID"].tolist() == table.index.tolist() == genes["Gene_name"].map(NAMES).tolist()
    assert genes["Gene"].tolist() == [VOCABULARY.token_ids[gene] for gene in table.index]
    np.testing.assert_allclose(genes[table.columns], table, atol=1e-7)
    strongest = genes.sort_values("Shift_to_goal_end", ascending=False)["Gene_name"].tolist()
    assert [label.get_text() for label in figures[0].axes[0].get_yticklabels()] == strongest
    assert strongest[0] in capsys.readouterr().out


def test_a_list_by_symbol_in_a_dataset_whose_text_stays_text(model, figures, caplog, monkeypatch):
    monkeypatch.setattr("hf_pretrain.cells.perturbation_report._PAIRS_NAMED_AT_ONCE", 3)
    names = ["=1+1", 'a,"b"\nc', *CELLS[2:]]
    DATASET.remove_columns("cell_name").add_column("cell_name", names).save_to_disk("cells")
    Path("names.csv").write_text(f"CD3E,{IDS[0]}\n@$\\bad$,{IDS[1]}\n")
    flags = ["--genes", f"{IDS[1]}.4,", "cd3e", "--gene_names", "names.csv", "--gene_cosines", "--min_cells", "2"]
    tables = perturb("--perturbation", "overexpress", *flags, cells="cells")
    assert "ignored" not in caplog.text
    assert "GB" not in caplog.text
    settings = {"perturbation": "overexpress", "genes": IDS[1::-1], "control": True, "gene_cosines": True}
    expected = perturb_cells(model, DATASET, VOCABULARY, **settings)
    cells, summary = tables["cells"], tables["summary"].iloc[0]
    assert cells["cell_name"][:2].tolist() == ["'=1+1", names[1]]
    columns = ["cell", "cosine", "control_cosine"]
    np.testing.assert_allclose(cells[columns], expected[columns], atol=1e-12)
    assert (summary["Gene_name"], summary["Ensembl_ID"]) == ("'@$\\bad$ CD3E", f"{IDS[1]} {IDS[0]}")
    assert summary[3:].tolist() == pytest.approx(statistics.list_statistics(expected).iloc[0].tolist())
    means = pd.DataFrame(list(expected["gene_cosines"])).mean().sort_values()
    assert tables["affected_genes"]["Affected_Ensembl_ID"].tolist() == means.index.tolist()
    np.testing.assert_allclose(tables["affected_genes"]["Cosine_sim_mean"], means)
    assert sum(bar.get_height() for bar in figures[0].axes[0].patches) == expected[columns[1:]].count().sum()
    figures[0].draw_without_rendering()  # As a formula, the symbol would raise.


def test_chosen_genes_with_an_anchor_and_against_a_null(model, capsys, caplog, monkeypatch):
    monkeypatch.setattr("hf_pretrain.cli.perturb_cells._BYTES_IN_MEMORY", 1e9)
    Path("genes.txt").write_text("Gene\nMS4A1\nLYZ\nXIST\n")
    flags = ["--genes_file", "genes.txt", "--screen", "--anchor", "CD3E", "--min_cells", "1"]
    null = perturb(*flags, "--where", "donor=0", "--gene_cosines", "--state_cells", "9", output="null")
    assert f"{2 * len(VOCABULARY.token_ids)}.0 GB of memory" in caplog.text
    assert "--state_cells is ignored without a --goal" in caplog.text
    assert "tested against each other" in caplog.text
    assert "lacks them: 1, such as XIST" in caplog.text
    assert set(null["genes"]["Gene_name"]) == set(null["affected_genes"]["Gene_name"]) == {"MS4A1", "LYZ"}
    assert "Impact_component" in null["genes"]

    flags += ["--null", "null", "--where", "donor=1", "kind=B cell", "kind=T cell"]
    assert "was made with emb_layer -1" in refusal(capsys, *flags, "--emb_layer", "0")
    tested = perturb(*flags)
    every = perturb_cells(model, DATASET, VOCABULARY, genes=[IDS[1], IDS[5]], screen=True, anchor=IDS[0])
    is_odd = every["cell"] % 2 == 1
    ours = every[is_odd & (np.array(KINDS)[every["cell"]] != "=NK")]
    expected = statistics.null_statistics(ours, every[~is_odd], min_cells=1)
    np.testing.assert_allclose(tested["genes"][expected.columns], expected)


def run_until_killed(folder, flags, parts):
    """Die by SIGKILL as the part after the first `parts` is being written."""
    from pyarrow import parquet

    os.chdir(folder)
    tempfile.tempdir = str(folder)  # A killed process leaves its tokens behind.
    write, written = parquet.write_table, []

    def write_or_die(table, path):
        if len(written) == parts:
            path.write_bytes(b"PAR1")
            os.kill(os.getpid(), signal.SIGKILL)
        written.append(write(table, path))

    parquet.write_table = write_or_die
    perturb(*flags)


def run_and_list_cells(folder, flags):
    os.chdir(folder)
    run, rows = Experiment.run, []
    Experiment.run = lambda self, own, *others: (rows.extend(own), run(self, own, *others))[1]
    main(["perturb-cells", "model", "cells.h5ad", "--output", "out", *flags])
    return rows


def test_a_killed_run_resumes_on_two_processes_and_equals_an_unbroken_one(tmp_path, capsys):
    flags = [*STATES, "--perturbation", "overexpress", "--genes", "LYZ", "CD3E", "--gene_cosines", "--min_cells", "1"]
    [killed] = outcomes_of(run_until_killed, tmp_path, flags, 2, processes=1)
    assert killed.status == -signal.SIGKILL, killed.output
    shutil.copy("out/scores/part-000000.parquet", "out/scores/part-000099.parquet")  # No stray file is merged.
    before = contents("out/scores")

    assert "was begun with seed 42. Repeat" in refusal(capsys, *flags, "--seed", "1")
    assert "was begun with other cells" in refusal(capsys, *flags, "--no_filter")
    shutil.move("model", "right")
    other = BertForMaskedLM.from_pretrained(shutil.copytree("right", "model"))
    with torch.no_grad():
        other.bert.encoder.layer[0].output.dense.bias[0] += 1e-3
    other.save_pretrained("model")
    assert "was begun with another model" in refusal(capsys, *flags)
    shutil.copytree("right", "model", dirs_exist_ok=True)
    assert contents("out/scores") == before

    assert launch(run_and_list_cells, tmp_path, flags) == [B_CELLS[2::2], B_CELLS[3::2]]
    assert Path("out/plot.png").read_bytes().startswith(b"\x89PNG")
    perturb(*flags, output="unbroken")
    for name in "cells.csv", "summary.csv", "affected_genes.csv", "perturbation.json":
        assert Path("out", name).read_bytes() == Path("unbroken", name).read_bytes()


def test_results_are_replaced_only_on_request(capsys, monkeypatch):
    few = ["--max_cells", "3"]
    assert perturb(*few)["genes"].empty
    Path("out/notes.txt").write_text("mine")
    before = contents("out")
    assert "is finished" in refusal(capsys, *few)
    assert "has no gene CD3X" in refusal(capsys, "--genes", "CD3X", "--overwrite")
    assert contents("out") == before
    with monkeypatch.context() as patch:
        patch.delattr(Experiment, "run")
        assert len(perturb(*few, "--min_cells", "1", "--overwrite")["genes"]) > 5
    Path("out/scores/part-000001.parquet").write_bytes(b"")
    assert "part-000001.parquet: cannot be read" in refusal(capsys, *few, "--overwrite")
    tables = perturb("--genes", "LYZ", "--max_cells", "2", "--no_control", "--overwrite")
    assert (set(tables), list(tables["cells"])) == ({"cells", "summary"}, ["cell", "cell_name", "cosine"])
    assert (len(list(Path("out/scores").iterdir())), Path("out/notes.txt").read_text()) == (2, "mine")
    assert "holds other files" in refusal(capsys, output="model")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--genes", "LYZ", "MS4A2"], "has no gene MS4A2. Did you mean MS4A1?"),
        (["--genes", "ENSG00000000099"], "No cell can be perturbed: all 23 lack"),
        (["--goal", "T cell"], "also needs --state_attribute and --start"),
        ([*STATES, "--goal", "T cells"], "--goal: no cell has the kind T cells. They have: =NK, B cell, T cell. Did"),
        ([*STATES, "--goal", "B cell"], "must all be different"),
        ([*STATES, "--where", "kind=B cell"], "--goal T cell: --where leaves no cell"),
        (["--where", "donors=1"], "no attribute donors"),
        (["--where", "donor"], "write NAME=VALUE"),
        (["--null", "model"], "another, finished screen"),
        (["--null", "model", "--genes", "LYZ"], "neither a list"),
        (["--anchor", ""], "--anchor: the model's vocabulary has no gene"),
        (["--max_cells", "0"], "--max_cells is 0"),
    ],
)
def test_a_mistake_writes_nothing(capsys, flags, message):
    assert message in refusal(capsys, *flags)
    assert not Path("out").exists()


def test_embed_genes_writes_a_table_or_an_h5ad(model, capsys):
    expected = embed_genes(model, DATASET.select(B_CELLS), VOCABULARY, layer=0)
    counts = pd.Series((COUNTS[B_CELLS] > 0).sum(0), IDS)[expected.index]
    expected = expected[counts >= 4]
    command = ["embed-genes", "model", "cells.h5ad", "--where", "kind=B cell", "--emb_layer", "0", "--min_cells", "4"]
    main([*command, "--output", "new/genes.csv"])
    main([*command, "--output", "genes.h5ad"])
    table, stored = pd.read_csv("new/genes.csv", index_col="gene"), anndata.read_h5ad("genes.h5ad")
    for genes, values in (table, table.iloc[:, 2:]), (stored.obs, stored.X):
        assert genes.index.tolist() == expected.index.tolist() == [NAMES[name] for name in genes["gene_name"]]
        assert genes["cells"].tolist() == counts[expected.index].tolist()
        np.testing.assert_allclose(values, expected, atol=1e-6)
    with pytest.raises(SystemExit):
        main([*command, "--output", "genes.h5ad"])
    assert "already exists" in capsys.readouterr().err
