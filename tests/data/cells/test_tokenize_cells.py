import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from datasets import load_from_disk
from scipy import sparse

from hf_pretrain import InputError
from hf_pretrain.cli import main
from hf_pretrain.data.cells import count_file, ranking, tokenized, tokenizing
from hf_pretrain.data.cells.vocabulary import GeneVocabulary
from tests.data.cells import count_files as files
from tests.data.cells.count_files import COUNTS, EXPECTED, GENES, IDS, MEDIANS, SYMBOLS, h5ad, loom, mtx, tokenize

LOGGED = np.log1p(COUNTS)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_real_cells_equal_geneformers_own_but_for_near_ties(shared):
    folder = shared / "data/cells"
    vocabulary = GeneVocabulary.load(folder / "token_dictionary.pkl", folder / "gene_median_dictionary.pkl")
    ours, report = tokenize(folder / "pbmc_facs.h5ad", vocabulary=vocabulary, attributes=["cell_type"])
    theirs = load_from_disk(str(folder / "pbmc_facs_2048.dataset"))
    assert load_from_disk("out").features["input_ids"] == theirs.features["input_ids"]
    theirs = theirs.to_dict()
    assert (ours["length"], ours["cell_type"]) == (theirs["length"], theirs["cell_type"])
    assert (report.known_genes, report.truncated_cells, report.tokens) == (13_907, 32, 2_628_813)

    differing = [cell for cell in range(3774) if ours["input_ids"][cell] != theirs["input_ids"][cell]]
    assert len(differing) <= 2
    cells, genes = anndata.read_h5ad(folder / "pbmc_facs.h5ad"), list(vocabulary.token_ids)
    for cell in differing:
        counts = dict(zip(cells.var["ensembl_id"], cells.X[cell].toarray()[0].tolist(), strict=True))
        scores = [
            [counts[genes[token]] / vocabulary.medians[genes[token]] for token in side["input_ids"][cell]]
            for side in (ours, theirs)
        ]
        np.testing.assert_allclose(*scores, rtol=1e-6)


def test_the_published_v2_dictionary_and_symbol_table(shared):
    folder = shared / "data/cells"
    vocabulary = GeneVocabulary.load(folder / "token_dictionary_v2.pkl", folder / "gene_median_dictionary.pkl")
    assert (len(vocabulary), vocabulary.special_ids) == (20_275, (0, 1, 2, 3))
    by_symbol = h5ad(COUNTS[:, :2], ["CD3E", "MS4A1"], path="symbols.h5ad")
    by_id = h5ad(COUNTS[:, :2], ["ENSG00000198851", "ENSG00000156738"])
    cells, _ = tokenize([by_symbol, by_id], vocabulary=vocabulary, gene_names=folder / "gene_name_id_dict.pkl")
    half = len(cells["input_ids"]) // 2
    assert cells["input_ids"][:half] == cells["input_ids"][half:] and set(cells["length"]) == {3, 4}


def test_a_vocabulary_and_medians_worked_by_hand():
    counts = [[5, 0, 4, 0, 1], [2, 0, 0, 12, 6], [1, 0, 3, 0, 1], [0, 0, 5, 5, 0]]  # Totals: 10, 20, 5 and 10.
    anndata.AnnData(np.array(counts), var=pd.DataFrame(index=list("EDCBA"))).write_h5ad("cells.h5ad")
    cells, report = tokenize("cells.h5ad", vocabulary=None)
    vocabulary = GeneVocabulary.from_folder("out")
    assert vocabulary.token_ids == {"<pad>": 0, "<mask>": 1, "A": 2, "B": 3, "C": 4, "E": 5}
    assert vocabulary.medians == pytest.approx({"A": 2000, "B": 5500, "C": 5000, "E": 2000})
    assert cells["input_ids"] == [[5, 4, 2], [2, 3, 5], [4, 2, 5], [4, 3]]
    assert (report.known_genes, report.unknown_genes) == (4, 1)


def test_fitted_medians_count_unknown_genes_and_leave_out_filtered_cells(caplog):
    path = h5ad(obs={"filter_pass": np.arange(23) < 15})
    tokenize(path, vocabulary=GeneVocabulary.load(files.TOKEN_IDS))
    scaled = (COUNTS / COUNTS.sum(1, keepdims=True) * 10_000)[:15].T
    expected = {gene: np.median(values[values > 0]) for gene, values in zip(IDS[:10], scaled, strict=False)}
    assert GeneVocabulary.from_folder("out").medians == pytest.approx(expected)
    assert "No gene medians were given" in caplog.text


def test_ties_go_by_token_id_whatever_the_order_of_the_columns():
    genes = [f"ENSG{number:011}" for number in range(100)]
    token_ids = {token: number for number, token in enumerate(["<pad>", "<mask>", *genes[::-1]])}
    order = np.random.default_rng(0).permutation(100)
    path = h5ad(np.tile(1 + order % 2, (23, 1)), [genes[gene] for gene in order])
    cells, _ = tokenize(path, vocabulary=GeneVocabulary.load(token_ids, dict.fromkeys(genes, 1.0)))
    assert cells["input_ids"][0] == [*range(2, 102, 2), *range(3, 102, 2)]


def test_v2_keeps_the_top_genes_between_cls_and_eos():
    token_ids = {token: number for number, token in enumerate(["<pad>", "<mask>", "<cls>", "<eos>", *GENES])}
    cells, report = tokenize(h5ad(), vocabulary=GeneVocabulary.load(token_ids, MEDIANS), max_length=7)
    assert cells["input_ids"] == [[2, *cell[:5], 3] for cell in files.ranked(COUNTS, token_ids)]
    assert cells["length"] == list(map(len, cells["input_ids"]))
    assert report.truncated_tokens == sum(len(cell[5:]) for cell in EXPECTED)
    cells, report = tokenize(h5ad(), "fitted", vocabulary=None, cls_and_eos=True)
    assert {(cell[0], cell[-1]) for cell in cells["input_ids"]} == {(2, 3)} and report.max_length == 4096


def test_ids_past_int16_are_kept():
    token_ids = {token: number for number, token in enumerate(["<pad>", "<mask>", *map(str, range(32_760)), *GENES])}
    cells, _ = tokenize(h5ad(), vocabulary=GeneVocabulary.load(token_ids, MEDIANS))
    assert cells["input_ids"] == files.ranked(COUNTS, token_ids)


def test_a_saved_folder_lends_its_vocabulary_and_length():
    first, _ = tokenize(h5ad(), "first", vocabulary=None, max_length=4)
    assert tokenize(h5ad(COUNTS[::-1].copy()), vocabulary="first")[0]["input_ids"] == first["input_ids"][::-1]
    files.VOCABULARY.save("model")
    Path("model/config.json").write_text('{"max_position_embeddings": 3}')
    assert tokenize(h5ad(), "third", vocabulary="model")[0]["input_ids"] == [cell[:3] for cell in EXPECTED]


def test_many_files_become_shards_in_input_order(monkeypatch):
    monkeypatch.setattr(tokenized, "SHARD_BYTES", 500)
    monkeypatch.setattr(count_file, "BLOCK_ENTRIES", 40)
    Path("study/a").mkdir(parents=True)
    h5ad(sparse.csr_matrix(COUNTS), path="study/b.h5ad", obs={"age": [30] * 23, "donor": [7] * 23})
    h5ad(COUNTS[::-1].copy(), path="study/a/z.h5ad", obs={"age": [0.5] * 23, "donor": [None, *["d"] * 22]})
    cells, _ = tokenize(["study", "study/*.h5ad"], attributes={"age": "years", "donor": "donor", "source_file": "file"})
    assert len(list(Path("out").glob("*.arrow"))) > 2
    assert cells["input_ids"] == EXPECTED[::-1] + EXPECTED
    assert cells["years"] == [0.5] * 23 + [30] * 23 and cells["donor"] == [None] + ["d"] * 22 + ["7"] * 23
    assert cells["file"] == ["a/z.h5ad"] * 23 + ["b.h5ad"] * 23


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_memory_does_not_grow_with_the_cells(layout, monkeypatch):
    monkeypatch.setattr(count_file, "BLOCK_ENTRIES", 10_000)
    monkeypatch.setattr(count_file, "_POINTERS_AT_ONCE", 2_000)
    monkeypatch.setattr(ranking, "EXACT_VALUES", 10_000)
    tokenize(h5ad())  # Loads the libraries.
    peaks = []
    for copies in (200, 2000):
        counts = sparse.csr_matrix(np.tile(COUNTS, (copies, 1))).asformat(layout)
        anndata.AnnData(counts, var=pd.DataFrame(index=IDS)).write_h5ad("cells.h5ad")
        tracemalloc.start()
        try:
            tokenizing.tokenize_cells("cells.h5ad", str(copies))
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[1] <= 1.5 * peaks[0]


def cut_short(path, keep=0.6):
    Path(path).write_bytes((stored := Path(path).read_bytes())[: int(keep * len(stored))])
    return path


def edited(path, old, new):
    path.write_text(path.read_text().replace(old, new, 1))
    return path.parent


def without(path):
    path.unlink()
    return path.parent


def with_array(name, values):
    with h5py.File(path := h5ad(sparse.csr_matrix(COUNTS)), "a") as file:
        del file[name]
        file[name] = values
    return path


MOUSE_IDS = [gene.replace("ENSG", "ENSMUSG") for gene in IDS]
TENX = Path("sample")
REFUSALS = {
    "logged": (lambda: h5ad(LOGGED), {}, "X holds fractions .* normalized or log-transformed. Give raw counts"),
    "logged loom": (lambda: loom(LOGGED), {}, "normalized"),
    "logged raw": (lambda: h5ad(LOGGED, raw=LOGGED), {}, "normalized"),
    "scaled": (lambda: h5ad(COUNTS - 2), {"fractional_counts": True}, "which no count can be"),
    "NaN": (lambda: h5ad(np.where(COUNTS, COUNTS, np.nan)), {}, "the value nan"),
    "logged in part": (lambda: h5ad(np.vstack([COUNTS[:22], LOGGED[22:]])), {}, "cell 23: fractions"),
    "unusual layer": (lambda: h5ad(LOGGED, layers={"spliced": COUNTS}), {}, "in spliced: choose one with --layer"),
    "misspelt layer": (lambda: h5ad(layers={"counts": COUNTS}), {"layer": "count"}, "Did you mean counts"),
    "symbols": (lambda: h5ad(genes=SYMBOLS), {}, r"only 0 of its 12 genes \(0.0%\).* --gene_names"),
    "mouse ids": (lambda: h5ad(genes=MOUSE_IDS), {}, "only 0 of its 12 genes .*ENSMUSG.* another species"),
    "mouse symbols": (lambda: h5ad(genes=[s.capitalize() for s in SYMBOLS]), {"gene_names": files.NAMES}, "species"),
    "few genes": (lambda: h5ad(genes=IDS[:2] + MOUSE_IDS[2:]), {}, r"only 2 of its 12 genes \(16.7%\)"),
    "mixed names": (lambda: [loom(), h5ad(genes=SYMBOLS)], {"vocabulary": None}, "in the files before it"),
    "misspelt column": (loom, {"gene_column": "ensembl"}, "Did you mean ensembl_id"),
    "misspelt attribute": (loom, {"attributes": ["doner"]}, "Did you mean donor"),
    "taken name": (loom, {"attributes": {"donor": "length"}}, "'length' is not free"),
    "odd filter": (lambda: h5ad(obs={"filter_pass": ["maybe"] * 23}), {}, "filter_pass holds 'maybe'"),
    "missing filter": (h5ad, {"filter_column": "qc"}, "no attribute qc"),
    "all filtered": (lambda: h5ad(obs={"filter_pass": [0] * 23}), {}, "No cell is left: 23 failed"),
    "all empty": (lambda: h5ad(COUNTS * 0), {"vocabulary": None}, "No cell is left.* 23 have no count"),
    "two genomes": (lambda: files.tenx_h5(genomes=["hg19", "mm10"]), {}, "genomes hg19, mm10"),
    "cut h5ad": (lambda: cut_short(h5ad()), {}, "cells.h5ad: cannot be read: .*truncated"),
    "cut loom": (lambda: cut_short(loom()), {}, "cells.loom: cannot be read: .*truncated"),
    "empty h5": (lambda: cut_short(files.tenx_h5(), 0), {}, "cells.h5: cannot be read"),
    "cut mtx": (lambda: cut_short(mtx(TENX) / "matrix.mtx"), {}, "matrix.mtx: cannot be read"),
    "cut mtx.gz": (lambda: cut_short(mtx(TENX, gz=True) / "matrix.mtx.gz", 0.9), {}, "cut short"),
    "cut barcodes": (lambda: cut_short(mtx(TENX) / "barcodes.tsv").parent, {}, "is 13 by 23, but 13 genes and 1. b"),
    "lost entries": (lambda: edited(mtx(TENX) / "matrix.mtx", "\n1 ", "\n%"), {}, "its header promises"),
    "counted from 0": (lambda: edited(mtx(TENX) / "matrix.mtx", "\n1 ", "\n0 "), {}, "an entry lies outside"),
    "no features": (lambda: without(mtx(TENX) / "features.tsv"), {}, "no features.tsv or genes.tsv"),
    "short pointers": (lambda: with_array("X/indptr", [0, 3]), {}, "pointers do not fit"),
    "short values": (lambda: with_array("X/data", [1]), {}, "cannot be read"),
    "short names": (lambda: with_array("obs/_index", ["a"]), {}, "has 23 cells, but 1 names"),
    "no such file": (lambda: h5ad()[1:], {}, "no such file or folder. Did you mean cells.h5ad"),
    "packed": (lambda: Path(h5ad()).rename("cells.h5ad.gz"), {}, "gunzip"),
    "no room": (h5ad, {"max_length": 0}, "leaves no room"),
}


@pytest.mark.parametrize("mistake", REFUSALS)
def test_a_refusal_names_the_cause_and_leaves_nothing_behind(mistake, monkeypatch):
    monkeypatch.setattr(count_file, "BLOCK_ENTRIES", 16)
    write, options, cause = REFUSALS[mistake]
    inputs, before = write(), set(Path().rglob("*"))
    with pytest.raises(InputError, match=cause):
        tokenize(inputs, **options)
    assert set(Path().rglob("*")) == before


def test_a_subset_of_genes_is_warned_of(caplog):
    tokenize(h5ad(COUNTS[:, :2], IDS[:2]))
    assert "has only 2 genes, and the vocabulary 11" in caplog.text


def test_a_dataset_is_replaced_only_on_request_and_only_by_a_whole_one(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tokenized, "SHARD_BYTES", 1)
        tokenize([h5ad(), loom()])
    Path("out/notes.txt").write_text("mine")
    before = contents("out")
    with pytest.raises(InputError, match=r"already exists.*--overwrite"):
        tokenize("cells.loom")
    with pytest.raises(InputError, match="No cell is left"):
        tokenize(h5ad(COUNTS * 0), overwrite=True)
    assert contents("out") == before
    tokenize("cells.loom", overwrite=True)
    tokenize("cells.loom", "fresh")
    assert contents("out") == contents("fresh") | {"notes.txt": b"mine"}


def test_a_models_tokenizer_is_never_replaced():
    files.VOCABULARY.save("model")
    before = contents("model")
    with pytest.raises(InputError, match="no tokenized dataset to replace"):
        tokenize(h5ad(), "model", vocabulary=None, overwrite=True)
    assert contents("model") == before


def test_a_dataset_that_appears_meanwhile_is_kept(monkeypatch):
    def write_and_lose_the_race(*arguments):
        tokenized.write_dataset(*arguments)
        Path("other").rename("out")

    tokenize(h5ad(), "other", max_length=2)
    before = contents("other")
    monkeypatch.setattr(tokenizing, "write_dataset", write_and_lose_the_race)
    with pytest.raises(InputError, match="meanwhile"):
        tokenize("cells.h5ad")
    assert contents("out") == before


def test_every_pass_shows_progress_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr("hf_pretrain.data.cells.report.QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    tokenize(h5ad(sparse.csc_matrix(COUNTS)), vocabulary=None)
    shown = capsys.readouterr().err
    assert all(bar in shown for bar in ("Checking", "Sorting by cell", "Fitting medians: 100%", "Tokenizing: 100%"))


def test_the_commands_flags(capsys):
    for name, dictionary in [("tokens", files.TOKEN_IDS), ("medians", MEDIANS), ("names", files.NAMES)]:
        Path(f"{name}.json").write_text(json.dumps(dictionary))
    h5ad(LOGGED, SYMBOLS, layers={"umi_total": COUNTS}, obs={"filter_pass": [0] * 23, "kind": ["T"] * 23})
    command = (
        "tokenize-cells cells.h5ad --output out --token_dictionary tokens.json --gene_medians medians.json "
        "--gene_names names.json --layer umi_total --attributes kind=label --no_filter --max_length 3"
    )
    main(command.split())
    cells = load_from_disk("out").to_dict()
    assert cells["input_ids"] == [cell[:3] for cell in EXPECTED] and cells["label"] == ["T"] * 23
    printed = capsys.readouterr().out
    assert printed.startswith("Wrote out: 23 cells") and "vocabulary: 10 of 12 (83.3%)" in printed
    assert json.loads(Path("out/tokenizing.json").read_text())["format_version"] == 1
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert capsys.readouterr().err == "error: out: already exists. Choose another name, or pass --overwrite.\n"


def test_nothing_is_written_to_a_cache_or_a_temporary_folder(tmp_path):
    """In a process of its own, because the libraries find their caches on import."""
    (home := tmp_path / "home").mkdir()
    places = ("HOME", "HF_HOME", "HF_DATASETS_CACHE", "HF_PRETRAIN_CACHE", "XDG_CACHE_HOME", "TMPDIR")
    command = [sys.executable, "-m", "hf_pretrain.cli", "tokenize-cells", mtx(TENX), "--output", "out"]
    environment = os.environ | dict.fromkeys(places, str(home)) | {"PYTHONPATH": str(Path(__file__).parents[3])}
    subprocess.run(command, env=environment, check=True)
    assert [path for path in home.rglob("*") if path.is_file()] == []
    assert sorted(path.name for path in tmp_path.iterdir()) == ["home", "out", "sample"]
    assert len(load_from_disk("out")) == 23
