import json
import os
import pickle
import shutil
from pathlib import Path

import datasets
import pytest

from hf_pretrain import CharTokenizer
from hf_pretrain.data.text import Corpus
from hf_pretrain.data.text.tokenizing import Encoder
from hf_pretrain.files import cache

TOKENIZER = CharTokenizer.from_text("0123456789")
ROWS = {
    "a": [{"input_ids": [3, 4, 5], "labels": [-100, 4, 5]}, *({"input_ids": [6] * n} for n in range(1, 40))],
    "b": [{"input_ids": [7, 8]}, {"input_ids": [9, 9, 9], "labels": [9, -100, 9]}],
    "c": [{"input_ids": [2]}],
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_PRETRAIN_CACHE", "cache")
    monkeypatch.setattr("hf_pretrain.data.text.text_sources._BATCH_CHARACTERS", 100)
    for name, rows in ROWS.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def tokenize(names):
    return Corpus([f"{name}.jsonl" for name in names]).tokenize(TOKENIZER, workers=1)


def assert_holds(documents, names):
    pieces = documents.read(range(len(documents)), [0] * len(documents), [99] * len(documents))
    expected = [(row["input_ids"], row.get("labels", row["input_ids"])) for name in names for row in ROWS[name]]
    assert [(piece.input_ids.tolist(), piece.labels.tolist()) for piece in pieces] == expected


def only_entry():
    (tokens,) = cache.root().glob("*/tokens.arrow")
    return tokens.parent


def test_other_sources_do_not_matter_to_an_entry(monkeypatch):
    tokenize("ab")
    tokenize("c")
    monkeypatch.setattr(Encoder, "__call__", None)
    assert_holds(tokenize("cba"), "cba")
    assert sorted(entry.sources[0].stem for entry in cache.entries()) == ["a", "b", "c"]


def test_documents_keep_no_file_open_and_pickle_without_their_tokens():
    before = len([*Path("/dev/fd").iterdir()])
    assert_holds(documents := tokenize("abc"), "abc")
    assert len([*Path("/dev/fd").iterdir()]) == before
    pickled = pickle.dumps(documents)
    assert bytes([6, 0, 0, 0]) * 8 not in pickled
    assert_holds(pickle.loads(pickled), "abc")


def test_tokenized_documents_still_offer_their_dataset():
    assert tokenize("bc").dataset[:].to_pylist() == [{"labels": None} | row for row in ROWS["b"] + ROWS["c"]]


def test_datasets_opens_an_entry():
    tokenize("b")
    assert datasets.Dataset.from_file(str(only_entry() / "tokens.arrow"))["input_ids"] == [[7, 8], [9, 9, 9]]


def change_a_token(path):
    times = path.stat()
    path.write_bytes(path.read_bytes().replace(bytes([6, 0, 0, 0]), bytes([5, 0, 0, 0]), 30))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


DAMAGE = [
    change_a_token,
    lambda path: path.write_bytes(bytes(path.stat().st_size)),
    lambda path: os.truncate(path, path.stat().st_size // 2 | 1),
    lambda path: os.truncate(path, path.stat().st_size // 16 * 8),
    os.remove,
]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["tokens.arrow", "index.bin", "summary.json"])
def test_a_damaged_entry_is_made_again(name, damage):
    tokenize("a")
    damage(only_entry() / name)
    assert_holds(tokenize("a"), "a")


@pytest.mark.parametrize("change", [('"digest": "', '"digest": "0'), ('"digest"', '"digesu"'), ("format_version", "")])
def test_a_summary_that_is_damaged_but_still_json_is_noticed(change):
    digest, path = tokenize("a").digest, only_entry() / "summary.json"
    path.write_text(path.read_text().replace(*change))
    assert tokenize("a").digest == digest
    assert change[0] in path.read_text()


def test_a_copied_cache_is_checked_once(monkeypatch):
    tokenize("a")
    monkeypatch.setenv("HF_PRETRAIN_CACHE", str(shutil.copytree("cache", "copy")))
    monkeypatch.setattr(Encoder, "__call__", None)
    tokenize("a")
    monkeypatch.setattr(cache, "sha256_of", None)
    assert_holds(tokenize("a"), "a")


def write_as_released(names, monkeypatch):
    """Write one entry for all sources, with no index and no checksums. Return the digest of their own entries."""
    digest = tokenize(names).digest
    shutil.rmtree("cache")
    corpus, keys = Corpus([f"{name}.jsonl" for name in names]), []
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_entry_of", lambda key, original=cache._entry_of: keys.append(key) or original(key))
        together = Corpus([f"{name}.jsonl" for name in names])
        together._sources = [[shard for shards in corpus._sources for shard in shards]]
        together._names = ["all"]
        together.tokenize(TOKENIZER, workers=1)
    entry = only_entry().rename(cache._entry_of(["documents", corpus.stamp(), *keys[-1][2:]]))
    summary = json.loads((entry / "summary.json").read_text()) | {"documents": [len(ROWS[name]) for name in names]}
    del summary["entry"]
    (entry / "summary.json").write_text(json.dumps(summary))
    (entry / "index.bin").unlink()
    return digest


@pytest.mark.parametrize("writable", [True, False])
@pytest.mark.parametrize("names", ["a", "abc"])
def test_an_entry_of_all_sources_is_used_as_it_is(names, writable, monkeypatch):
    digest = write_as_released(names, monkeypatch)
    monkeypatch.setattr(Encoder, "__call__", None)
    monkeypatch.setattr(cache, "is_writable", lambda: writable)
    assert_holds(documents := tokenize(names), names)
    assert documents.digest == digest
    assert len(list(cache.entries())) == 1 + writable


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("names", ["a", "abc"])
def test_damage_to_an_entry_without_checksums_is_noticed(names, damage, monkeypatch, caplog):
    write_as_released(names, monkeypatch)
    tokenize(names)
    damage(only_entry() / "tokens.arrow")
    assert_holds(tokenize(names), names)
    assert "damaged" in caplog.text
