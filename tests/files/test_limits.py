"""Every reader of settings, dictionaries and records refuses what is past its limits, and takes what is at them."""

import json
import pickle
from collections import Counter

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hf_pretrain.data.cells.checks import check_batch_ids
from hf_pretrain.data.cells.inputs import open_counts
from hf_pretrain.data.cells.rows import CellRows
from hf_pretrain.data.cells.vocabulary import read_dictionary
from hf_pretrain.data.text.json_arrays import array_items
from hf_pretrain.data.text.shards import find_shards
from hf_pretrain.errors import InputError
from hf_pretrain.files.limits import DEEPEST, MIB
from hf_pretrain.files.reading_options import ReadingOptions
from hf_pretrain.files.settings import read_settings
from hf_pretrain.hub.card import chosen_metadata


def nested(depth):
    return "[" * depth + "]" * depth


def packed(contents):
    return pa.compress(contents, "zstd", asbytes=True)


def aliases(first, template):
    levels = (f"a{n}: &a{n} " + template.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12))
    return "\n".join([f"a0: &a0 {first}", *levels])


def shared(kind, levels=40):
    value = kind("a")
    for _ in range(levels):
        value = kind([value, value])
    return value


def documents(path):
    return [raw for shard in find_shards(path) for _, raw in shard.read(ReadingOptions(), Counter())]


def dictionary(path):
    return read_dictionary(path, "token_dictionary")[0]


def counts(path):
    with open_counts(path, None, False) as file:
        return list(file.blocks(path.parent, False))


PAST_A_LIMIT = {
    "deep.yaml": (read_settings, f"a: {nested(DEEPEST)}", "line 1: nested too deeply"),
    "deeper.yaml": (read_settings, f"a: {nested(5000)}", "nested too deeply"),
    "deep-alias.yaml": (read_settings, f"a: &a {nested(40)}\nb: {'[' * 40}*a{']' * 40}", "line 2: nested too deeply"),
    "aliases.yaml": (read_settings, aliases("[x]", "[{}]"), "20,000 values"),
    "merges.yaml": (read_settings, aliases("{x: 1}", "{{<<: [{}]}}"), "20,000 values"),
    "long-alias.yaml": (read_settings, aliases("x" * 20_000, "[{}]"), "line 3: .* 1 MiB, aliases included"),
    "loop.yaml": (read_settings, "a: &a [*a]", "holds it"),
    "number.yaml": (read_settings, "a: 0x" + "f" * 5000, "over 4,300 digits"),
    "packed.yaml": (read_settings, packed(b"a: " + b"x" * MIB), "over 1 MiB unpacked"),
    "deep.jsonl": (documents, f'{{"text": "a", "b": {nested(DEEPEST)}}}', "line 1: .*nested too deeply"),
    "deep.json": (documents, f'[{{"text": "a", "b": {nested(DEEPEST)}}}]', "item 1: .*nested too deeply"),
    "deeper.json": (documents, nested(50_000), "line 1: nested too deeply"),
    "number.jsonl": (documents, f'{{"text": "a", "b": {"1" * 5000}}}', "over 4,300 digits"),
    "number.json": (documents, f'[\n{{"b": {"1" * 5000}}}]', "line 2: .* over 4,300 digits"),
    "wide.jsonl": (documents, f'{{"b": [{"[]," * MIB} 1]}}', "lists and objects"),
    "spaces.json": (documents, packed(b"[" + b" " * 33 * MIB + b"]"), "an item of over"),
    "deep-genes.json": (dictionary, f'{{"a": {nested(5000)}}}', "nested too deeply"),
    "packed-genes.json": (dictionary, packed(b" " * 65 * MIB), "over 64 MiB unpacked"),
    "lists.pkl": (dictionary, pickle.dumps({"a": shared(list)}), "lists and objects"),
    "tuples.pkl": (dictionary, pickle.dumps({"a": shared(tuple)}), "nested tuples"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_past_a_limit_the_answer_is_one_line(name, tmp_path):
    read, contents, message = PAST_A_LIMIT[name]
    (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    with pytest.raises(InputError, match=rf"^[^\n]*{name}.*{message}.{{0,100}}$"):
        read(tmp_path / name)


def test_what_is_at_a_limit_is_read(tmp_path):
    record = {"text": "[{" * MIB, "b": json.loads(nested(DEEPEST - 1))}
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    (tmp_path / "a.json").write_text(json.dumps([record]))
    (tmp_path / "a.yaml").write_text(f"b: {nested(DEEPEST - 1)}")
    assert documents(tmp_path / "a.jsonl") == documents(tmp_path / "a.json") == [[record["text"]]]
    assert read_settings(tmp_path / "a.yaml")["b"].value == record["b"]


@pytest.mark.parametrize("window", [1, 2, 7, 64])
def test_an_array_is_parsed_as_json_parses_it_wherever_its_reads_end(window, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_pretrain.data.text.json_arrays._CHARACTERS_AT_ONCE", window)
    items = [{"a": 'é😀 ]"\\', "b": [True, None, -1.5e-7]}, 12345, -2.5e100, "x" * 99, [], False, float("-inf")]
    (path := tmp_path / "a.json").write_text(text := json.dumps(items, indent=1))
    assert list(array_items(path, None, 1000)) == items
    for broken in (text[:-2], text + "\n1", text.replace("12345,", "12345"), text.replace("12345,", "12345,,")):
        path.write_text(broken)
        with pytest.raises(json.JSONDecodeError) as expected:
            json.loads(broken)
        with pytest.raises(InputError, match=f"line {expected.value.lineno}: not JSON"):
            list(array_items(path, None, 1000))


def test_parquet_rows_are_measured_before_they_are_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_pretrain.data.text.file_formats._LARGEST_ROW", MIB)
    pq.write_table(pa.table({"input_ids": [np.ones(MIB, np.int8)]}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="rows of over 1 MiB unpacked"):
        documents(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    ("layout", "cells", "genes", "message"),
    [
        ("dense", 10**12, 2, "1,000,000,000,000 cells, but 2 names"),
        ("csc_matrix", 10**12, 2, "1,000,000,000,000 cells, but 2 names"),
        ("dense", 1, 2, "1 cells, but 2 names"),
        ("dense", 2, 10**12, "declares 1,000,000,000,000 genes"),
        ("csr_matrix", 2, 2, "does not fit its pointers"),
    ],
)
def test_an_h5ad_that_contradicts_itself_is_refused(layout, cells, genes, message, tmp_path):
    with h5py.File(tmp_path / "a.h5ad", "w") as file:
        for group, count in ("obs", 2), ("var", genes):
            file.create_group(group).attrs["_index"] = "_index"
            file[group].create_dataset("_index", (count,), "S1", chunks=(2,))[:2] = [b"a", b"b"]
        if layout == "dense":
            file.create_dataset("X", (cells, genes), "f4", chunks=(min(cells, 1024), 2))
        else:
            file.create_group("X").attrs.update({"encoding-type": layout, "shape": (cells, genes)})
            file["X/data"], file["X/indices"], file["X/indptr"] = [3.0, 4], [0, 1], [0, 1, 10**12]
    with pytest.raises(InputError, match=message):
        counts(tmp_path / "a.h5ad")


def test_a_packed_list_of_genes_is_refused(tmp_path):
    (tmp_path / "matrix.mtx").write_text("%%MatrixMarket matrix coordinate integer general\n1 1 1\n1 1 1\n")
    (tmp_path / "barcodes.tsv").write_text("a\n")
    (tmp_path / "features.tsv.gz").write_bytes(packed(b"a" * 3 * MIB))
    with pytest.raises(InputError, match="a line of over 1 MiB, so not a list of genes"):
        counts(tmp_path / "matrix.mtx")


def test_a_cell_with_an_id_beyond_the_dictionary_is_named():
    def collate(cells, seeds):
        return {"input_ids": np.array(cells)}

    rows = CellRows([[1, 2], [3, 99], [4, 5]], collate, lambda epoch: np.array([2, 0, 1]), 0)
    with pytest.raises(InputError, match="id 99 in a batch, from cell 2 of the dataset"):
        check_batch_ids(rows.batch(0, range(3)), 10)


def test_a_cards_metadata_is_not_expanded_past_the_limits():
    assert chosen_metadata(b"---\nlicense: mit\n---\nText") == {"license": "mit"}
    assert chosen_metadata(f"---\n{aliases('[x]', '[{}]')}\n---\nText".encode()) == {}
