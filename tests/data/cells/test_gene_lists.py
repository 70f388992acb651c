import pytest

from hf_pretrain.data.cells.gene_lists import read_gene_list
from hf_pretrain.data.cells.gene_names import GeneNames
from hf_pretrain.files.count_options import CountOptions
from tests.data.cells.count_files import IDS, NAMES, VOCABULARY


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "genes.csv").write_bytes(text.encode())
        return read_gene_list(tmp_path / "genes.csv", GeneNames(VOCABULARY, CountOptions(gene_names=NAMES)))

    return read


@pytest.mark.parametrize(
    "text",
    [
        "# markers\r\nXIST\r\n\r\nCD3E\r\nLYZ\r\nMS4A1",
        "XIST, CD3E, LYZ, MS4A1",
        "XIST, CD3E,\nLYZ, MS4A1\n",
        "XIST CD3E LYZ\nMS4A1\n",
        "Gene symbol\nXIST\nCD3E, LYZ\nMS4A1\n",
        "sep=;\nTable S1;\np;Gene symbol\n0,1;XIST\n0,2;CD3E\n0,3;LYZ\n0,4;MS4A1",
        '"x"\n"1","XIST"\n"2","CD3E"\n"3","LYZ"\n"4","MS4A1"',
        ",0\n0,XIST\n1,CD3E\n2,LYZ\n3,MS4A1\n",
        ",group,names,scores\n0,B cell,XIST,9\n1,B cell,CD3E,8\n2,B cell,LYZ,7\n3,B cell,MS4A1,6\n",
        "XIST 9\nCD3E 8\nLYZ 7\nMS4A1 6\n",
    ],
)
def test_every_layout_gives_the_same_list_with_its_unknown_gene(read, text, caplog):
    assert read(text) == ["XIST", "CD3E", "LYZ", "MS4A1"]
    assert not caplog.text


def test_ids_are_preferred_to_symbols(read):
    assert read(f"Gene,Gene_name,Ensembl_ID\n7,CD3E,{IDS[0]}\n4,MS4A1,{IDS[1]}\n") == IDS[:2]


def test_genes_in_another_column_are_reported(read, caplog):
    assert read("gene,p,target\nCD3E,0.1,LYZ\nMS4A1,0.2,LYZ\n") == ["CD3E", "MS4A1"]
    assert "in other columns: 1, such as LYZ" in caplog.text


def test_a_table_without_a_known_gene_gives_its_names(read):
    assert read("n,gene\n1,XIST\n2,TSIX\n") == ["XIST", "TSIX"]
    assert read("gene,p\n") == []
