"""Which of a folder's files are data, and how source code, tables and Spark's or Ray's Parquet are read."""

import gzip
import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hf_pretrain.data.text.columns import Example
from hf_pretrain.data.text.shards import find_shards
from hf_pretrain.errors import InputError
from hf_pretrain.files.reading_options import ReadingOptions

CODE = "\ndef f(x):\n\tif x:  \n        return 1\n\n"
PICTURE = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + np.random.default_rng(0).bytes(2000)


def fill(folder, files):
    for name, contents in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, dict):
            pq.write_table(pa.table(contents), path)
        else:
            path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return folder


def read(source, legacy=False, **reading):
    options = ReadingOptions(**reading)
    shards = find_shards(source, options, legacy=legacy)
    raws = [raw for shard in shards for _, raw in shard.read(options, Counter())]
    return [raw.input_ids.tolist() if isinstance(raw, Example) else raw[0] for raw in raws]


def records(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


@pytest.mark.parametrize(
    ("name", "contents", "documents"),
    [
        ("requirements.txt", "torch\nnumpy\n", ["torch\nnumpy\n"]),
        ("z.txt", " a\nb\n" * 900, [" a\nb\n" * 900]),
        ("package.json", '{\n"name": "a"\n}', ['{\n"name": "a"\n}']),
        ("z.json", str([1] * 900), [str([1] * 900)]),
        ("z.csv", "x,y\n1,2\n", ["x,y\n1,2\n"]),
        ("z.jsonl", records("a", "b"), ["a", "b"]),
        ("z.parquet", {"x": [1]}, []),
        ("z.png", PICTURE, []),
        ("program", PICTURE, []),
        ("LICENSE", "Free.", []),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 17 else "",
)
def test_source_code_is_one_document_a_file_whatever_lies_beside_it(name, contents, documents, tmp_path):
    code = {"a/__init__.py": CODE, "a/notice.c": "{\n  x;\n}\n", "b.md": "# A\n\n    b\n"}
    assert read(fill(tmp_path, code | {name: contents})) == [*code.values(), *documents]


def test_a_named_file_or_a_glob_of_code_keeps_its_whitespace(tmp_path):
    fill(tmp_path, {"a.py": CODE.replace("\n", "\r\n")})
    assert read(tmp_path / "a.py") == read(tmp_path / "**") == read(tmp_path, text_unit="file") == [CODE]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"1.txt": "a\nb\n", "2.jsonl": records("c" * 50), "get.py": CODE, "get.log": "x"}, ["a", "b", "c" * 50]),
        ({"1.txt": "a" * 500, "get.py": CODE, "README.md": "x" * 900}, ["a" * 500]),
        ({"1.txt": "a\n" * 500, "x.py": CODE, "y.py": CODE}, ["a"] * 500 + [CODE, CODE]),
        ({"1.log": "a\nb", "2.log": "c", "z.txt": "notes"}, ["a", "b", "c", "notes"]),
        ({"1.csv": "text\na", "z.txt": "notes"}, ["a", "notes"]),
    ],
)
def test_files_are_left_out_only_if_data_outnumbers_and_outweighs_them(files, expected, tmp_path):
    assert read(fill(tmp_path, files)) == expected


def test_the_releases_reading_is_kept_under_the_releases_key(tmp_path):
    fill(tmp_path, {"a/a.py": CODE, "a/b.csv": "text,id\nb,1", "b/a.py": CODE, "b/requirements.txt": "torch"})
    assert read(tmp_path / "a", legacy=True) == ["def f(x):", "if x:", "return 1", "text,id", "b,1"]
    assert read(tmp_path / "b", legacy=True) == ["torch"]
    for name, is_same in ("a/a.py", False), ("a/b.csv", False), ("b/requirements.txt", True):
        (then,), (now,) = find_shards(tmp_path / name, legacy=True), find_shards(tmp_path / name)
        assert (then.stamp() == now.stamp()) == (then.outline() == now.outline()) == is_same


TEXTS = ['One, "two";', " three\n\n\tfour ", "é"]
QUOTED = '"One, ""two"";"', '" three\n\n\tfour "', "é"


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.csv", "id,text\n1,{}\n2,{}\n3,{}\n".format(*QUOTED)),
        ("a.CSV", "\ufeff Text ;id\n{};1\n;\n\n{};2\n Text ;id\n{}".format(*QUOTED).replace("\n", "\r\n")),
        ("a.tsv", "\ttext\n0\t{}\n1\t{}\n2\t{}\n".format(*QUOTED).encode("utf-16")),
        ("a.csv.gz", gzip.compress("content\n{}\n{}\n{}\n".format(*QUOTED).encode())),
        ("a.csv", 'sep=,\nid, "text"\n1, {}\n2, {}\n3, {}\n'.format(*QUOTED)),
    ],
    ids=range(5),
)
def test_a_table_gives_its_text_column(name, contents, tmp_path):
    assert read(fill(tmp_path, {name: contents})) == TEXTS


def test_long_cells_unquoted_tsv_and_named_columns(tmp_path):
    fill(tmp_path, {"a.csv": f'text,body\nx,"{"a" * 200_000}"', "a.tsv": 'text\tid\n"Hi," I said\t1\n"Open\t2\nb\t3'})
    assert read(tmp_path / "a.csv", text_field="body") == ["a" * 200_000]
    assert read(tmp_path / "a.tsv") == ['"Hi," I said', '"Open', "b"]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("id,body\n1,a", r"line 1: no column text among \['id', 'body'\].*--text_field"),
        ("text,text\na,b", "line 1: two columns are called text"),
        ('text\n"a\nb"\nc, d\ne', "line 4: 2 cells under a header of 1"),
        ('text\n"a\nb"\n"c\ne', "line 4: not CSV"),
    ],
)
def test_a_broken_table_names_its_line(contents, message, tmp_path):
    fill(tmp_path, {"a.csv": contents})
    with pytest.raises(InputError, match=rf"a\.csv, {message}"):
        read(tmp_path)
    if "line 4" in message:
        assert read(tmp_path, skip_broken_lines=True) == ["a\nb", "e"]


@pytest.mark.parametrize("pattern", ["", "*", "**/*.parquet"])
def test_a_jobs_parquet_is_read_without_its_temporary_files(pattern, tmp_path):
    files = {
        "lang=de/day=1/part-0.snappy.parquet": {"input_ids": pa.array([[1, 2]], pa.large_list(pa.int32()))},
        "lang=en/0_0.parquet": {"input_ids": [{"data": [3, 4], "shape": [2]}, {"data": [5], "shape": [1, 1]}]},
        "lang=en/part-1.parquet": {"input_ids": [[6.0]]},
        "_temporary/0/task/part-0.parquet": {"input_ids": [[9]]},
        "lang=en/.part-1.parquet.crc": b"crc\0",
        "lang=en/part-2.parquet.tmp": b"PAR1",
        "_SUCCESS": "",
        "_committed_12": '{"added": []}',
    }
    assert read(fill(tmp_path, files) / pattern) == [[1, 2], [3, 4], [5], [6]]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
@pytest.mark.parametrize(
    ("column", "value"),
    [("input_ids", value) for value in (1.5, float("nan"), 2**31, 2**32 + 1, 1e30, -1, None)] + [("labels", 2.5)],
)
def test_a_number_that_is_no_id_is_named_with_its_place(column, value, suffix, tmp_path):
    table = {"input_ids": [[1, 2]] * 3} | {column: [[1, 2], [1, 2], [3, value]]}
    lines = "\n".join(map(json.dumps, ({name: table[name][row] for name in table} for row in range(3))))
    fill(tmp_path, {f"a.{suffix}": table if suffix == "parquet" else lines})
    with pytest.raises(InputError, match=rf"a\.{suffix}, (row|line) 3: `{column}` holds") as error:
        read(tmp_path)
    assert str(value) in str(error.value)
    assert ("skip_broken_lines" in str(error.value)) == (suffix == "jsonl")


def test_a_tensor_that_is_not_flat_is_refused(tmp_path):
    fill(tmp_path, {"a.parquet": {"input_ids": [{"data": [1, 2, 3, 4], "shape": [2, 2]}]}})
    with pytest.raises(InputError, match=r"row 1: input_ids is a tensor of shape \[2, 2\]"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["a.npy", "a.txt", "a.jsonl", "a.csv", "a.py", "a.parquet"])
@pytest.mark.parametrize("contents", [PICTURE, np.arange(5000, dtype="<u2").tobytes()], ids=["picture", "ids"])
def test_a_binary_file_has_no_lines_to_skip(name, contents, tmp_path):
    fill(tmp_path, {name: contents})
    with pytest.raises(InputError, match=name) as error:
        read(tmp_path / name)
    assert "skip_broken_lines" not in str(error.value)
    assert read(tmp_path / name, skip_broken_lines=True) == []
