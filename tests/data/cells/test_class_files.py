import json
import pickle
from pathlib import Path

import pandas as pd
import pytest
from transformers import BertConfig

from hf_pretrain import InputError
from hf_pretrain.data.cells.class_files import class_names
from hf_pretrain.data.cells.gene_classes import read_gene_classes
from hf_pretrain.data.cells.gene_names import GeneNames
from hf_pretrain.files.count_options import CountOptions
from hf_pretrain.files.tables import write_csv
from tests.data.cells.count_files import IDS, NAMES, SYMBOLS, VOCABULARY, h5ad, tenx_h5

GENE_NAMES = GeneNames(VOCABULARY, CountOptions(gene_names=NAMES))
# A class may be called like a gene.
CLASSES = {"LYZ": IDS[:4], "other": IDS[6:9]}
PAIRS = [(gene, GENE_NAMES.symbol(gene), name) for name, genes in CLASSES.items() for gene in genes]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(contents, name="classes.csv"):
    Path(name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return name


def table(row, header=""):
    return header + "".join(row.format(*pair, n=number + 1) + "\n" for number, pair in enumerate(PAIRS))


def test_genes_are_found_by_id_or_symbol_from_a_table_or_from_the_counts():
    files = [Path(h5ad(var={"symbol": SYMBOLS})), Path(tenx_h5())]
    for names in GENE_NAMES, *(GeneNames(VOCABULARY, count_files=[file]) for file in files):
        assert names.require(["ms4a1", f"{IDS[0]}.12", " C1ORF112", "MS4A1"], "") == [IDS[1], IDS[0], IDS[4]]
        assert names.symbol(IDS[4]) == "C1orf112" and names.find("XIST") is None
    for names, label, advice in [
        (GENE_NAMES, "CD3EE", "Did you mean CD3E"),
        (GENE_NAMES, "2-Sep", "turned into a date"),
        (GeneNames(VOCABULARY), "CD3E", "--gene_names"),
    ]:
        with pytest.raises(InputError, match=f"--genes: .* no gene {label}.*{advice}"):
            names.require([label], "--genes")


FILES = {
    "upstream.pickle": pickle.dumps(CLASSES),
    "by_gene.json": json.dumps({symbol: name for _, symbol, name in PAIRS}),
    "sets.gmt": "".join("\t".join([name, "na", *genes]) + "\n" for name, genes in CLASSES.items()),
    "bare.tsv": table("{2}\t{0}.3"),
    "excel.csv": table("{1} ;{2};0,{n}5", "Table S1;;\n;;\nGene;Kind;pLI\n").replace("\n", "\r\n").encode("utf-16"),
    "pandas.csv": table("{n},{1},{0},{2}", ",symbol,ensembl_id,kind\n"),
    "r.txt": table('"{n}" "{1}" "{2}"', '"gene" "kind"\n'),
    "r_by_gene.tsv": table("{1}\t{2}\tchr1{2}", "class\tplace\n"),
    "dated.csv": table("{1},{2}", "Exported,2024-05-01\ngene,kind\n"),
    "commented.tsv": table("{1}\t{2}\tchr1{2}", "# From the atlas\n# gene\tclass\tplace\n"),
    "more.csv": table("{1},{2},chr1", "gene,class,chromosome\n") + "HLA-A,NA,chr2\nHLA-A,other,chr2\n",
    "wide.csv": pd.DataFrame({name: pd.Series(genes) for name, genes in CLASSES.items()}).to_csv(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_gives_the_same_classes(name, caplog):
    assert read_gene_classes([saved(FILES[name], name)], GENE_NAMES) == CLASSES
    assert "not in the vocabulary" not in caplog.text


def test_a_list_is_a_class_and_what_is_left_out_is_counted(caplog):
    files = [saved("\n".join([*genes, "CD14", "1-Mar"]), f"{name}.txt") for name, genes in CLASSES.items()]
    assert read_gene_classes(files, GENE_NAMES) == CLASSES
    assert "1 gene is in several classes, and left out: CD14" in caplog.text
    assert "1 gene is not in the vocabulary, and left out: 1-Mar. 1-Mar looks like" in caplog.text


def test_a_headed_column_names_the_classes_of_several_files_and_a_total_is_no_class(caplog):
    rows = table("{1},{2}").splitlines(keepends=True)
    files = [saved("".join(["gene,class\n", *rows[:4]]), "a.csv"), saved("".join([",class\n", *rows[4:], "Total,7"]))]
    for column in None, "class":
        assert read_gene_classes(files, GENE_NAMES, column) == CLASSES
    assert "1 gene is not in the vocabulary, and left out: Total" in caplog.text


def test_one_of_several_columns_must_be_named():
    file = saved(table("{1},{2},x{2}", "gene,kind,role\n"))
    assert read_gene_classes([file], GENE_NAMES, "kind") == CLASSES
    for column, message in (None, "any of kind, role"), ("knd", "Did you mean kind"):
        with pytest.raises(InputError, match=message):
            read_gene_classes([file], GENE_NAMES, column)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.csv", "CD3E\nLYZ", "has the one class a"),
        ("a.csv", "CD3E,LYZ\nMS4A1,GNLY", "Head each with the name of its class"),
        ("a.csv", table("{1},{2}") + "CD14,Other", "classes other and Other"),
        ("a.csv", "gene,class\nFOO,a\nBAR,b", "none of its genes: FOO, BAR"),
        ("a.csv", table("{1},{2}é").encode("cp1252"), "line 1: not UTF-8"),
        ("a.xlsx", b"PK", "Save its sheet as CSV"),
        ("a.json", '{"a": {"b": 1}}', "neither a class nor a list"),
        ("a.pkl", pickle.dumps({"a": Path()}), "only strings and numbers are loaded"),
    ],
)
def test_an_unclear_file_is_refused(name, contents, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_gene_classes([saved(contents, name)], GENE_NAMES)


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("id_class_dict.pkl", pickle.dumps({1: "hcm", 0: "nf, old", 2: "dcm"})),
        ("names.json", '{"dcm": 2, "hcm": 1, "nf, old": 0}'),
        ("names.json", '["nf, old", "hcm", "dcm"]'),
        ("names.csv", 'id,name\n2,dcm\n0,"nf, old"\n1,hcm\n'),
        ("pandas.csv", pd.Series(["nf, old", "hcm", "dcm"]).to_csv()),
        ("pandas.csv", pd.DataFrame({"id": [2, 0, 1], "name": ["dcm", "nf, old", "hcm"]}).to_csv()),
        ("pandas.csv", pd.DataFrame({"name": ["dcm", "nf, old", "hcm"], "id": [2, 0, 1]}).to_csv()),
        ("names.txt", "1: hcm\n0: nf, old\n2: dcm"),
        ("names.txt", "nf, old\r\nhcm\r\ndcm\r\n\r\n"),
    ],
)
def test_class_names(name, contents):
    assert class_names(BertConfig(num_labels=3), saved(contents, name)) == ["nf, old", "hcm", "dcm"]
    with pytest.raises(InputError, match="names 3 classes, but the model has 2"):
        class_names(BertConfig(), name)


def test_text_in_a_csv_stays_text():
    part = pd.DataFrame({"=a": ["=1+1", " @x", "a\rb", None], "b": pd.Categorical(["-x", "y"] * 2), "c": -1.5})
    write_csv([part, part], Path("out.csv"))
    read = pd.read_csv("out.csv").fillna("").to_dict("list")
    assert read == {"'=a": ["'=1+1", "' @x", "a\rb", ""] * 2, "b": ["'-x", "y"] * 4, "c": [-1.5] * 8}
