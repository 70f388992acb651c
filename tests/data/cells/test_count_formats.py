"""The same cells give the same tokens, however a lab saved them."""

import json
import pickle
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from hf_pretrain.data.cells import count_file
from hf_pretrain.data.cells.inputs import find_count_files, open_counts
from hf_pretrain.data.cells.vocabulary import GeneVocabulary
from tests.data.cells import count_files as files
from tests.data.cells.count_files import CELLS, COUNTS, EXPECTED, IDS, NAMES, SYMBOLS, h5ad, loom, mtx, tokenize

LOGGED = np.log1p(COUNTS)
TENX = Path("sample")
# The first gene's counts, shared between its own column and a last one.
SPLIT = np.column_stack([COUNTS[:, 0] - COUNTS[:, 0] // 2, COUNTS[:, 1:], COUNTS[:, 0] // 2])
NUMBERS = list(map(str, range(12)))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_stored_zeros():
    matrix = sparse.csr_matrix(COUNTS + 1)
    matrix.data -= 1
    return matrix


def with_unsorted_repeats():
    indices = np.tile([*range(12), 0][::-1], 23)
    return sparse.csr_matrix((SPLIT[:, ::-1].ravel(), indices, np.arange(24) * 13), shape=COUNTS.shape)


def in_chunks():
    with h5py.File(path := h5ad(None), "a") as file:
        file.create_dataset("X", data=COUNTS.astype(np.float32), chunks=(5, 3), compression="gzip")
    return path


LAYOUTS = {
    "dense": h5ad,
    "dense in chunks": in_chunks,
    "csr": lambda: h5ad(sparse.csr_matrix(COUNTS, dtype=np.float32)),
    "csc": lambda: h5ad(sparse.csc_matrix(COUNTS, dtype=np.uint16), compression="lzf"),
    "loom": loom,
    "loom in rows of genes": lambda: loom(chunks=(1, 23)),
    "10x h5": files.tenx_h5,
    "10x mtx.gz": lambda: mtx(TENX, gz=True),
}
FORMS = LAYOUTS | {
    "anndata 0.6": files.h5ad_0_6,
    "anndata 0.7": files.h5ad_0_7,
    "written by R": lambda: files.h5ad_0_7(wrap=lambda text: [text]),
    "velocyto's loom": lambda: loom(column="Accession", chunks=None, layers={"spliced": COUNTS // 2}),
    "loom with a counts layer": lambda: loom(LOGGED, layers={"counts": COUNTS}),
    "Cell Ranger 2 h5": lambda: files.tenx_h5(genomes=["GRCh38"]),
    "Cell Ranger 2 mtx": lambda: mtx(TENX, old=True) / "matrix.mtx",
    "GEO's prefixes": lambda: mtx(TENX, gz=True, prefix="GSM1_a_"),
    "a shell's glob": lambda: sorted(mtx(TENX, prefix="GSM1_").iterdir()),
    "mtx of cells by genes": lambda: mtx(TENX, transpose=True, dtype=np.float64),
    "mtx of unsigned numbers": lambda: mtx(TENX, dtype=np.uint32),
    "ensembl_id": lambda: h5ad(genes=SYMBOLS, var={"ensembl_id": IDS}),
    "gene_ids": lambda: h5ad(genes=SYMBOLS, var={"gene_ids": pd.Categorical(IDS)}),
    "feature_id": lambda: h5ad(genes=NUMBERS, var={"feature_name": SYMBOLS, "feature_id": IDS}),
    "an unusual column": lambda: h5ad(genes=SYMBOLS, var={"stable": IDS}),
    "nullable strings": lambda: h5ad(
        genes=SYMBOLS, var={"gene_id": pd.array(IDS, "string")}, convert_strings_to_categoricals=False
    ),
    "versioned": lambda: h5ad(genes=[f"{gene}.{number + 1}" for number, gene in enumerate(IDS)]),
    "lower case and spaces": lambda: h5ad(genes=[f" {gene.lower()} " for gene in IDS]),
    "genome prefix": lambda: h5ad(genes=[f"GRCh38_{gene}" for gene in IDS]),
    "genes in another order": lambda: h5ad(COUNTS[:, ::-1].copy(), IDS[::-1]),
    "an id twice": lambda: h5ad(SPLIT, [*IDS, IDS[0]]),
    "an id made unique": lambda: h5ad(SPLIT, [*IDS, f"{IDS[0]}-1"]),
    "a copy on Y": lambda: h5ad(SPLIT, [*IDS, f"{IDS[0]}.3_PAR_Y"]),
    "stored zeros": lambda: h5ad(with_stored_zeros()),
    "unsorted, repeated entries": lambda: h5ad(with_unsorted_repeats()),
    "wrong n_counts": lambda: h5ad(obs={"n_counts": np.zeros(23)}),
    "counts layer": lambda: h5ad(LOGGED, layers={"counts": sparse.csr_matrix(COUNTS)}),
    "no X": lambda: h5ad(None, layers={"counts": COUNTS}),
    "raw with all genes": lambda: h5ad(LOGGED[:, :5] - 1, IDS[:5], layers={"counts": COUNTS[:, :5]}, raw=COUNTS),
    "merged feature types": lambda: h5ad(
        var={"feature_types": ["Gene Expression", None, "gene expression", "nan"] * 3}
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_tokens_and_is_left_unchanged(form):
    def on_disk():
        paths = [path for path in Path().rglob("*") if path.is_file() and path.parts[0] != "out"]
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}

    inputs, before = FORMS[form](), on_disk()
    cells, _ = tokenize(inputs)
    assert cells == {"input_ids": EXPECTED, "length": list(map(len, EXPECTED)), "cell_name": CELLS}
    assert on_disk() == before


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tiny_blocks_fit_the_same_vocabulary_and_give_the_same_tokens(layout, monkeypatch):
    whole, _ = tokenize(h5ad(path="plain.h5ad"), "whole", vocabulary=None)
    monkeypatch.setattr(count_file, "BLOCK_ENTRIES", 8)
    monkeypatch.setattr(count_file, "_MOST_PARTS", 3)
    assert tokenize(LAYOUTS[layout](), vocabulary=None)[0] == whole
    assert GeneVocabulary.from_folder("out") == GeneVocabulary.from_folder("whole")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_block_outgrows_its_limit(layout, monkeypatch):
    monkeypatch.setattr(count_file, "BLOCK_ENTRIES", 32)
    monkeypatch.setattr(count_file, "_DENSE_VALUES_PER_ENTRY", 1)
    with open_counts(*find_count_files(LAYOUTS[layout]()), None, False) as file:
        sizes = [len(block.entries) for block in file.blocks(Path(), False)]
    assert max(sizes) <= 32 and sum(sizes) == np.count_nonzero(COUNTS)


def rows(pattern):
    return "".join(pattern.format(symbol=s, gene=g, number=n) for n, (s, g) in enumerate(NAMES.items()))


NAME_TABLES = {
    "names.pkl": pickle.dumps(NAMES),
    "inverted.json": json.dumps({gene: symbol for symbol, gene in NAMES.items()}).encode("utf-8-sig"),
    "features.tsv": rows("{gene}\t{symbol}\tGene Expression\n").encode(),
    "pandas.csv": (",symbol,id\n" + rows("{number},{symbol},{gene}.4\n")).encode(),
    "excel.csv": ("sep=;\r\nName;ID;Note\r\n" + rows("{symbol};{gene};protéine\r\n") + ";;\r\n").encode("cp1252"),
    "unicode.txt": rows("{symbol}\t{gene}\r\n").encode("utf-16"),
    "spaces.txt": rows("{symbol}   {gene}\n").encode(),
    "biomart.txt": ("Gene stable ID,Chromosome/scaffold name,Gene name\n" + rows("{gene},X,{symbol}\n")).encode(),
}


@pytest.mark.parametrize("name", NAME_TABLES)
def test_symbols_with_a_name_table(name):
    Path(name).write_bytes(NAME_TABLES[name])
    assert tokenize(h5ad(genes=SYMBOLS), gene_names=name)[0]["input_ids"] == EXPECTED


@pytest.mark.parametrize("repeat", ["CD3E", "CD3E-1", "CD3E.1", "cd3e"])
def test_a_repeated_symbol_is_added_up(repeat):
    cells, report = tokenize(h5ad(SPLIT, [*SYMBOLS, repeat]), gene_names=NAMES)
    assert cells["input_ids"] == EXPECTED and report.repeated_columns == 1


def test_a_symbol_that_only_looks_repeated_is_its_own_gene():
    symbols = [*SYMBOLS[:-1], "NKX2"]
    cells, report = tokenize(h5ad(genes=symbols), gene_names=dict(zip(symbols, IDS, strict=True)))
    assert cells["input_ids"] == EXPECTED and report.repeated_columns == 0


def test_aliases_are_added_to_their_gene():
    old = "ENSG00000000777"
    assert tokenize(h5ad(SPLIT, [*IDS, old]), gene_aliases={old: IDS[0]})[0]["input_ids"] == EXPECTED


@pytest.mark.parametrize(
    ("genes", "var", "fitted"),
    [
        (NUMBERS, {"feature_name": SYMBOLS}, SYMBOLS),
        (SYMBOLS, {"gene_ids": [f"FBgn{number}" for number in NUMBERS]}, [f"FBgn{number}" for number in NUMBERS]),
        (SYMBOLS, {"gene_ids": [*IDS[:10], "nan", None]}, IDS[:10]),
    ],
)
def test_a_fitted_vocabulary_holds_neither_row_numbers_nor_missing_ids(genes, var, fitted):
    tokenize(h5ad(genes=genes, var=var), vocabulary=None)
    assert list(GeneVocabulary.from_folder("out").medians) == sorted(fitted)


def test_antibodies_are_not_fitted_whatever_their_column_is_called():
    ids, _, types = map(list, zip(*files.FEATURES, strict=True))
    _, report = tokenize(h5ad(files.WITH_ANTIBODY, ids, var={"feature_types-0": types}), vocabulary=None)
    assert (report.known_genes, report.other_features) == (12, 1)


def test_named_layers_columns_and_genomes_are_obeyed():
    path = h5ad(COUNTS[::-1].copy(), IDS[::-1], var={"mine": IDS}, layers={"soupx": COUNTS / 4})
    cells, _ = tokenize(path, layer="soupx", gene_column="mine", fractional_counts=True)
    assert cells["input_ids"] == EXPECTED
    assert tokenize(files.tenx_h5(genomes=["hg19", "mm10"]), "other", layer="hg19")[0]["input_ids"] == EXPECTED


def test_a_guessed_layer_is_announced(caplog):
    tokenize(h5ad(LOGGED, raw=COUNTS))
    assert "X does not hold raw counts, so they are read from raw" in caplog.text


@pytest.mark.parametrize(
    ("heading", "line"),
    [("", "{name}\r\n"), ("barcode\n", "{name}\n"), (",0\n", "{number},{name}\n"), ('"x"\n', '"{number}" "{name}"\n')],
)
def test_barcodes_as_pandas_and_r_write_them(heading, line):
    names = [f"day 3 {cell}" for cell in CELLS]
    text = heading + "".join(line.format(name=name, number=number) for number, name in enumerate(names))
    (mtx(TENX) / "barcodes.tsv").write_bytes(text.encode())
    cells, _ = tokenize(TENX)
    assert cells["cell_name"] == names and cells["input_ids"] == EXPECTED


@pytest.mark.parametrize("write", [files.h5ad_0_6, files.h5ad_0_7, loom])
def test_attributes_in_older_encodings(write):
    assert tokenize(write(), attributes=["donor"])[0]["donor"] == ["Zoë"] * 23


@pytest.mark.parametrize(
    ("keep", "drop"), [(1, 0), (1.0, np.nan), (True, False), ("1", "0"), ("True", "False"), ("PASS", None)]
)
def test_filtered_and_empty_cells_are_dropped_and_counted(keep, drop):
    counts = COUNTS.copy()
    counts[0], counts[5, :10] = 0, 0
    obs = {"filter_pass": [drop if cell in (3, 22) else keep for cell in range(23)], "place": range(23)}
    cells, report = tokenize(h5ad(sparse.csr_matrix(counts), obs=obs), attributes=["place"])
    kept = [cell for cell in range(23) if cell not in (0, 3, 5, 22)]
    assert (cells["place"], cells["cell_name"]) == (kept, [CELLS[cell] for cell in kept])
    assert cells["input_ids"] == [EXPECTED[cell] for cell in kept]
    assert (report.cells, report.filtered_cells, report.empty_cells) == (19, 2, 2)


@pytest.mark.parametrize("inputs", ["outs", ["outs/raw_feature_bc_matrix.h5", "outs/filtered_feature_bc_matrix.h5"]])
def test_cell_rangers_copies_of_a_sample_are_read_once(inputs, caplog):
    for kind in ("raw", "filtered"):
        files.tenx_h5(f"{mtx(Path(f'outs/{kind}_feature_bc_matrix'), gz=True)}.h5")
    Path("outs/molecule_info.h5").touch()
    cells, _ = tokenize(inputs, attributes=["source_file"])
    assert cells["source_file"] == ["filtered_feature_bc_matrix.h5"] * 23
    assert "Skipping other copies" in caplog.text and "empty droplets" not in caplog.text
    tokenize("outs/raw_feature_bc_matrix.h5", "droplets")
    assert "empty droplets" in caplog.text
