import numpy as np
import pytest
from datasets import ClassLabel, Dataset

from hf_pretrain import InputError
from hf_pretrain.data.cells.tokenized import attribute_of, subset
from hf_pretrain.files.guesswork import read_gene_table


@pytest.mark.parametrize(
    ("header", "line", "numbers", "kept"),
    [
        ("", "{}\tA1BG\tGene Expression", [1, 2, 3, 4, 9], True),
        ("", "{}\tA1BG\tGene Expression", [1, 2, 3], True),
        ("", "{}\tENSG01", [1, 2, 3, 4, 9], True),
        ("GeneID,Symbol\n", "{},A1BG", [1, 2, 3, 9, 10], True),
        ("GeneID,Symbol\n", "{},A1BG", [1, 2, 3], True),
        (",symbol\n", "{},A1BG", [1, 2, 3, 9, 10], True),
        (",symbol\n", "{},A1BG", [0, 1, 2, 3, 7], False),
        ('"","id","symbol"\n', '"{}","7157","TP53"', [1, 2, 3, 4], False),
        ('"","id","symbol"\n', '"{}","7157","TP53"', [1, 2, 3, 7], False),
        ('"id" "symbol"\n', '"{}" "7157" "TP53"', [1, 2, 3, 4], False),
        ("", "{}\tENSG01\tA1BG", [1, 2, 3, 4], False),
        ("", "{}\tFBgn01\tabd", [1, 2, 3, 4], False),
    ],
)
def test_gene_ids_that_count_up_are_told_from_row_numbers(header, line, numbers, kept, tmp_path):
    (tmp_path / "genes").write_text(header + "\n".join(map(line.format, numbers)))
    assert (list(read_gene_table(tmp_path / "genes"))[-1][0] == str(numbers[-1])) == kept


def test_a_stray_quote_is_refused_only_where_it_would_swallow_rows(tmp_path):
    def read(description):
        (tmp_path / "genes").write_text(f"A,ENSG1,{description}\nB,ENSG2,b\nC,ENSG3,c\n")
        return [row[0] for row in read_gene_table(tmp_path / "genes")]

    assert read('"DEAD" box') == read('"two\nlines"') == ["A", "B", "C"]
    with pytest.raises(InputError, match="unclosed quote"):
        read('"DEAD box')


def test_attributes_and_subsets_follow_a_shuffled_dataset():
    table = Dataset.from_dict({"row": list(range(9)), "kind": [0, 1, 2] * 3})
    dataset = table.cast_column("kind", ClassLabel(names=list("abc"))).select([7, 2, 3, 8]).shuffle(seed=0)
    rows = list(dataset["row"])
    assert attribute_of(dataset, "kind").to_pylist() == ["abc"[row % 3] for row in rows]
    assert list(subset(dataset, np.array([True, False, True, True]))["row"]) == [rows[0], *rows[2:]]
