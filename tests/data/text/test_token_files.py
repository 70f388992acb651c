import json
import os
import pickle
import re
import shutil
import struct
import threading
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import TokenizersBackend

from hf_pretrain.data.text import ConsecutiveWindows, Corpus, LengthFilter, LongText, RandomWindows
from hf_pretrain.data.text.blocks import WorkerShard
from hf_pretrain.data.text.document_rows import rows_for
from hf_pretrain.data.text.packing import PackingCollator
from hf_pretrain.data.text.token_files import arrays, store
from hf_pretrain.errors import InputError, collecting_notices
from hf_pretrain.files import cache

EOS, BOS = 99, 98
MEGATRON_CODES = {"u1": 1, "i1": 2, "i2": 3, "i4": 4, "i8": 5, "f8": 6, "f4": 7, "u2": 8}


def words(size=100, eos=EOS, bos=None):
    """A tokenizer that reads "7" as id 7."""
    vocabulary = {f"<{index}>" if index in (eos, bos) else str(index): index for index in range(size)}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="1"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return TokenizersBackend(tokenizer_object=backend, eos_token=f"<{eos}>", bos_token=bos and f"<{bos}>")


@pytest.fixture(scope="module")
def tokenizer():
    return words()


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """Make every scan cross the edges of its parts."""
    monkeypatch.setattr(arrays, "ITEMS_AT_ONCE", 37)
    monkeypatch.setattr("hf_pretrain.data.text.token_files.views.ITEMS_AT_ONCE", 37)


def random_documents(count=60, seed=0, longest=30):
    rng = np.random.default_rng(seed)
    return [[*rng.integers(0, 90, rng.integers(1, longest)).tolist(), EOS] for _ in range(count)]


def flat(documents, dtype="u2"):
    return np.array([token for document in documents for token in document], dtype)


def megatron(folder, documents, dtype="u2", sentence=7, code=None):
    sequences = [[document[at : at + sentence] for at in range(0, len(document), sentence)] for document in documents]
    lengths = np.array([len(sequence) for document in sequences for sequence in document], "i4")
    offsets = (np.cumsum(lengths, dtype="i8") - lengths) * np.dtype(dtype).itemsize
    firsts = np.cumsum([0, *map(len, sequences)], dtype="i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code or MEGATRON_CODES[dtype], len(lengths), len(firsts))
    (folder / "a.v1.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + firsts.tobytes())
    flat(documents, dtype).tofile(folder / "a.v1.bin")


def datatrove(folder, documents, dtype="u2", shards=3, sides=("index", "metadata")):
    for shard, numbers in enumerate(np.array_split(range(len(documents)), shards)):
        own = [documents[number] for number in numbers]
        flat(own, dtype).tofile(folder / f"{shard}.ds")
        if "index" in sides:
            np.cumsum([*map(len, own)], dtype="u8").tofile(folder / f"{shard}.ds.index")
        if "metadata" in sides:
            (folder / f"{shard}.ds.metadata").write_text(f"gpt2|{np.dtype(dtype).itemsize}\n{len(flat(own))}\n1 kT")


def llmc(folder, documents, dtype="u2", shards=12):
    for shard, ids in enumerate(np.array_split(flat(documents, dtype), shards), 1):
        magic = (20240520, 1) if dtype == "u2" else (20240801, 7)
        (folder / f"web_train_{shard}.bin").write_bytes(struct.pack("<3i1012x", *magic, len(ids)) + ids.tobytes())


def leading(documents, separator=EOS):
    return [[separator, *document[:-1]] for document in documents]


def whole(documents):
    return documents.read(range(len(documents)), [0] * len(documents), [10**9] * len(documents))


def ids_in(documents):
    found = [document.input_ids.tolist() for document in whole(documents)]
    assert np.diff(documents.offsets(0, len(documents))).tolist() == [*map(len, found)]
    return found


def read(paths, tokenizer, **reading):
    return ids_in(Corpus(paths, **reading).tokenize(tokenizer, start_token=True))


def as_text(path, documents):
    path.write_text("".join(" ".join(map(str, document[:-1])) + "\n" for document in documents))
    return path


def patch(path, offset, value, dtype):
    with path.open("r+b") as file:
        file.seek(offset, os.SEEK_SET if offset >= 0 else os.SEEK_END)
        file.write(np.array(value, dtype).tobytes())


def cut(path, by):
    os.truncate(path, path.stat().st_size - by)


WRITERS = {
    **{f"megatron {dtype}": lambda f, d, dtype=dtype: megatron(f, d, dtype) for dtype in MEGATRON_CODES},
    "megatron with the floats' codes swapped": lambda f, d: megatron(f, d, "f4", code=6),
    "datatrove": datatrove,
    "datatrove with more shards than documents": lambda f, d: datatrove(f, d, shards=70),
    "wide datatrove without metadata": lambda f, d: datatrove(f, d, "u4", sides=["index"]),
    "wide datatrove without an index": lambda f, d: datatrove(f, d, "u4", sides=["metadata"]),
    "llm.c": llmc,
    "wide llm.c with shards inside a document": lambda f, d: llmc(f, d, "u4", shards=150),
    "nanoGPT": lambda f, d: flat(d).tofile(f / "train.bin"),
}


@pytest.mark.parametrize("layout", WRITERS)
def test_every_document_and_piece_is_read_exactly(tmp_path, tokenizer, layout):
    documents = leading(random_documents()) if "llm.c" in layout else random_documents()
    WRITERS[layout](tmp_path, documents)
    opened = Corpus(tmp_path, token_dtype="uint16" if layout == "nanoGPT" else None).tokenize(tokenizer)
    assert ids_in(opened) == documents
    order = np.random.default_rng(0).permutation(len(documents))
    pieces = opened.read(order, [2] * len(order), [15] * len(order))
    assert [piece.labels.tolist() for piece in pieces] == [documents[index][2:15] for index in order]
    assert pieces[0].input_ids.dtype.kind in "iu"
    highest = flat(documents).argmax()
    assert opened.highest_id[0] == EOS and ("datatrove" in layout or f"token {highest + 1} " in opened.highest_id[1])


@pytest.mark.parametrize("name", ["megatron", "datatrove", "llmc"])
@pytest.mark.parametrize("width", ["", "_wide"])
def test_files_of_the_original_writers(shared, name, width):
    folder = shared / "data" / "tokens" / f"{name}{width}"
    sample = json.loads(folder.with_suffix(".json").read_text())
    assert read(folder, words(sample["vocab_size"], sample["separator"])) == sample["documents"]


def test_rwkvs_own_binidx(shared):
    folder = shared / "data" / "text" / "binidx"
    documents = read(folder / "wikitext", words(65536, 0))
    assert len(documents) == 267 and all(document.index(0) == len(document) - 1 for document in documents)
    assert flat(documents).tobytes() == (folder / "wikitext.bin").read_bytes()


def test_a_prefix_either_file_a_glob_and_a_shells_list_name_the_same_documents(tmp_path, tokenizer, monkeypatch):
    documents = [[], *random_documents(), [], []]
    (tmp_path / "data").mkdir()
    megatron(tmp_path / "data", documents)
    monkeypatch.chdir(tmp_path)
    for paths in ["data/a.v1", "data/a.v1.bin", "data/a.v1.idx", "data/*.idx", ".", sorted(Path("data").iterdir())]:
        assert read(paths, tokenizer) == documents


def test_shards_that_a_shell_lists_hold_out_one_sample(tmp_path, tokenizer):
    datatrove(tmp_path, random_documents(2000))
    listed, whole = (Corpus(data).hold_out()[1].tokenize(tokenizer) for data in (sorted(tmp_path.iterdir()), tmp_path))
    assert ids_in(listed) == ids_in(whole)


def test_documents_straddle_only_consecutive_shards(tmp_path, tokenizer):
    llmc(tmp_path, [[EOS, 1, 2, 3], [EOS, 4, 5, 6]], shards=4)
    shards = sorted(tmp_path.iterdir())
    assert read(shards, tokenizer) == [[EOS, 1, 2, 3], [EOS, 4, 5, 6]]
    shards[2].unlink()
    assert read(tmp_path, tokenizer) == [[EOS, 1, 2, 3], [5, 6]]


def test_llmc_separates_by_bos_where_the_files_have_it(tmp_path):
    documents = [[BOS, 1, EOS, 2], [BOS, 3]]
    llmc(tmp_path, documents, shards=2)
    assert read(tmp_path, words(bos=BOS)) == documents


def test_a_file_without_separators_is_a_long_text_whose_end_is_held_out(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(store, "_PIECE_WITHOUT_SEPARATOR", 800)
    ids = (np.arange(2400) % 90).tolist()
    flat([ids]).tofile(tmp_path / "train.bin")
    with collecting_notices(show=False) as notices:
        parts = [part.tokenize(tokenizer) for part in Corpus(tmp_path, token_dtype="uint16").hold_out()]
    assert [*map(ids_in, parts)] == [[ids[:800], ids[800:1600], ids[1600:-21]], [ids[-21:]]]
    assert parts[1].read([0], [3], [5])[0].input_ids.tolist() == ids[-18:-16]
    assert "one long text" in notices[0]


def test_a_folders_validation_shard_is_not_trained_on(tmp_path, tokenizer):
    flat([[1, EOS]]).tofile(tmp_path / "train.bin")
    flat([[2, EOS]]).tofile(tmp_path / "val.bin")
    (tmp_path / "meta.pkl").write_bytes(b"\x80")
    assert read(tmp_path, tokenizer, token_dtype="uint16") == [[1, EOS]]
    assert read(tmp_path / "val.bin", tokenizer, token_dtype="uint16") == [[2, EOS]]
    with pytest.raises(InputError, match=r"train\.bin: .* Give --token_dtype"):
        Corpus(tmp_path)
    with pytest.raises(InputError, match="token_dtype is 'float16'"):
        Corpus(tmp_path, token_dtype="float16")


def test_no_stray_file_decides_what_a_folder_holds(tmp_path, tokenizer):
    text, tokens = random_documents(seed=1), random_documents()
    as_text(tmp_path / "a.txt", text)
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK\3\4" + bytes(10_000))
    (tmp_path / "firmware.bin").write_bytes(bytes(10_000))
    assert [*Corpus(tmp_path).texts()] == [*Corpus(tmp_path / "a.txt").texts()]
    (tmp_path / "firmware.bin").unlink()
    megatron(tmp_path, tokens[:1])
    assert len(read(tmp_path, tokenizer)) == len(text)
    megatron(tmp_path, tokens)
    (tmp_path / "all.ds.metadata").write_text("gpt2|2\n5\n5 T")
    assert read(tmp_path, tokenizer) == tokens
    assert ids_in(Corpus(tmp_path, legacy_files=True).tokenize(tokenizer)) == text
    began_on_text = Corpus(tmp_path / "a.txt", dialogue_format="paired").tokenize(tokenizer).digest
    assert ids_in(Corpus(tmp_path).tokenize(tokenizer).as_recorded(began_on_text)) == text


@pytest.mark.parametrize("stray", ["firmware.bin", "scene.ds", "a fixture"])
def test_a_stray_token_file_does_not_hide_source_code(tmp_path, stray):
    code = [f"x = {number}\n" * 50 for number in range(5)]
    for number, text in enumerate(code):
        (tmp_path / f"{number}.py").write_text(text)
    if stray == "a fixture":
        megatron(tmp_path, random_documents(2))
    else:
        (tmp_path / stray).write_bytes(bytes(10_000))
    assert [*Corpus(tmp_path).texts()] == code


def test_a_script_beside_bare_ids_is_not_trained_on_in_their_place(tmp_path):
    flat(random_documents()).tofile(tmp_path / "train.bin")
    for name in ("prepare.py", "readme.md", "config.yaml"):
        (tmp_path / name).write_text("1")
    with pytest.raises(InputError, match="--token_dtype"):
        Corpus(tmp_path)


def test_a_jobs_unfinished_token_files_are_left_out(tmp_path, tokenizer):
    (unfinished := tmp_path / "_temporary").mkdir()
    datatrove(tmp_path, documents := random_documents())
    datatrove(unfinished, documents)
    assert read(tmp_path, tokenizer) == read(sorted(tmp_path.iterdir()), tokenizer) == documents


def test_a_loss_mask_reaches_documents_streams_and_windows(tmp_path, tokenizer):
    datatrove(tmp_path, [[1, 2, 3, EOS], [4, 5, EOS]], shards=1)
    (tmp_path / "0.ds.loss").write_bytes(bytes([0, 0, 1, 1, 1, 0, 1]))
    labels = [[-100, -100, 3, EOS], [4, -100, EOS]]
    documents = Corpus(tmp_path).tokenize(tokenizer)
    assert [document.labels.tolist() for document in whole(documents)] == labels
    assert documents.read([1], [1], [2])[0].labels.tolist() == [-100]
    assert [example["labels"].tolist() for example in Corpus(tmp_path).stream(tokenizer)] == labels
    packed = rows_for(documents, tokenizer, PackingCollator(8), None, training=False).batch(0, [0])
    assert packed["labels"].tolist() == [[-100, -100, 3, EOS, -100, -100, EOS, -100]]
    batch = ConsecutiveWindows(LongText(tmp_path).tokenize(tokenizer), 6).batch(0, [0])
    assert batch["input_ids"].tolist() == [[1, 2, 3, EOS, 4, 5]]
    assert batch["shift_labels"].tolist() == [[-100, 3, EOS, 4, -100, EOS]]


THREE = [[1, 2, EOS], [3, 4, 5, EOS], [6, EOS]]  # In Megatron's index: lengths at 34, offsets at 46, documents at 70.
FAULTS = {
    "megatron": [
        (lambda f: cut(f / "a.v1.bin", 2), r"a\.v1\.bin, byte 16: the file is cut short, as a\.v1\.idx calls for 18"),
        (lambda f: cut(f / "a.v1.bin", -2), r"a\.v1\.bin, byte 18: the file goes on to 20"),
        (lambda f: cut(f / "a.v1.idx", 8), r"a\.v1\.idx, byte 94: the file is cut short"),
        (lambda f: os.truncate(f / "a.v1.idx", 5), r"a\.v1\.idx, byte 5: the file is cut short, inside its header"),
        (lambda f: (f / "a.v1.bin").unlink(), r"a\.v1\.idx: belongs to a\.v1\.bin, which is missing"),
        (lambda f: (f / "a.v1.idx").unlink(), r"a\.v1\.bin: has no a\.v1\.idx and no header"),
        (lambda f: patch(f / "a.v1.idx", 0, b"TNTIDX", "S6"), "old `lazy` or `cached` layout"),
        (lambda f: patch(f / "a.v1.idx", 0, b"other", "S5"), "not Megatron's index"),
        (lambda f: patch(f / "a.v1.idx", 17, 9, "u1"), r"a\.v1\.idx, header: has version 1, type 9"),
        (lambda f: patch(f / "a.v1.idx", 18, 2**63, "u8"), r"a\.v1\.idx, byte 102: the file is cut short"),
        (lambda f: patch(f / "a.v1.idx", 34, 2, "i4"), r"a\.v1\.idx, sequence 2: .* from byte 6, but .* byte 4"),
        (lambda f: patch(f / "a.v1.idx", 86, 0, "i8"), r"a\.v1\.idx, document 2: ends before it starts"),
        (lambda f: patch(f / "a.v1.idx", 94, 2, "i8"), r"a\.v1\.idx, document 3: .* from 0 to 2, but there are 3"),
        (lambda f: patch(f / "a.v1.bin", 8, 100, "u2"), r"a\.v1\.bin, token 5 \(byte 8\): the id 100 is outside"),
        (lambda f: megatron(f, [[1, -1]], "i4"), r"token 2 \(byte 4\): the id -1 is outside"),
        (lambda f: megatron(f, [[1, 2**32 + 1]], "i8"), "the id 4294967297 is outside"),
        (lambda f: megatron(f, [[1, 2.5]], "f4"), r"token 2 \(byte 4\): the id 2\.5 is not a whole number"),
        (lambda f: megatron(f, [[np.nan]], "f8"), "the id nan is not a whole number"),
        (lambda f: megatron(f, []), "holds no documents"),
    ],
    "datatrove": [
        (lambda f: cut(f / "0.ds", 2), r"0\.ds, byte 16: the file is cut short, as 0\.ds\.index"),
        (lambda f: cut(f / "0.ds.index", 8), r"0\.ds, byte 14: the file goes on to 18 bytes, but 0\.ds\.index"),
        (lambda f: cut(f / "0.ds.index", 3), r"0\.ds\.index, byte 16: the file ends inside"),
        (lambda f: patch(f / "0.ds.index", 8, 2, "u8"), r"0\.ds\.index, document 2: ends before it starts"),
        (lambda f: (f / "0.ds.loss").write_bytes(bytes(8)), r"0\.ds\.loss, byte 8: the file is cut short"),
        (lambda f: ((f / "0.ds.index").unlink(), cut(f / "0.ds", 2)), r"cut short, as 0\.ds\.metadata"),
        (lambda f: (f / "0.ds").unlink(), r"0\.ds\.index: belongs to 0\.ds"),
    ],
    "llm.c": [
        (lambda f: cut(f / "web_train_1.bin", 2), r"web_train_1\.bin, byte 1,040: the file is cut short"),
        (lambda f: cut(f / "web_train_1.bin", 500), "inside its header"),
        (lambda f: patch(f / "web_train_1.bin", 4, 2, "i4"), "has version 2"),
        (lambda f: patch(f / "web_train_1.bin", -2, 500, "u2"), r"token 9 \(byte 1,040\): the id 500 is outside"),
    ],
}


@pytest.mark.parametrize(("layout", "damage", "message"), [(name, *each) for name in FAULTS for each in FAULTS[name]])
def test_a_fault_is_refused_with_its_file_and_place(tmp_path, tokenizer, layout, damage, message):
    if layout == "megatron":
        megatron(tmp_path, THREE)
    else:
        (datatrove if layout == "datatrove" else llmc)(tmp_path, THREE, shards=1)
    damage(tmp_path)
    with pytest.raises(InputError, match=message) as caught:
        read(tmp_path, tokenizer, skip_broken_lines=True)
    assert not re.search("line|\n", str(caught.value).replace(str(tmp_path), ""))


def test_files_are_scanned_once_and_never_copied(tmp_path, tokenizer, monkeypatch):
    documents = leading(random_documents(longest=300))
    llmc(tmp_path, documents)
    read(tmp_path, tokenizer)
    assert sum(file.stat().st_size for file in cache.root().rglob("*") if file.is_file()) < flat(documents).nbytes / 5
    with monkeypatch.context() as patched:
        patched.setattr(arrays.FileArray, "read", None)
        assert read(tmp_path, tokenizer) == documents
    patch(tmp_path / "web_train_5.bin", 1100, 100, "u2")
    assert 100 in flat(read(tmp_path, words(size=101)))
    with pytest.raises(InputError, match=r"web_train_5\.bin, token 39 .* vocabulary of 100"):
        read(tmp_path, tokenizer)


def test_files_are_scanned_side_by_side(tmp_path, tokenizer, monkeypatch):
    datatrove(tmp_path, documents := random_documents())
    all_three, scan = threading.Barrier(3, timeout=20), store._scan
    monkeypatch.setattr(store, "_scan", lambda *arguments: (all_three.wait(), scan(*arguments))[1])
    assert read(tmp_path, tokenizer) == documents


def test_a_digest_follows_the_contents_and_not_the_place(tmp_path, tokenizer):
    def digests(folder):
        return Corpus(folder).tokenize(tokenizer).digest, Corpus(folder).stream(tokenizer).digest

    (first := tmp_path / "first").mkdir()
    datatrove(first, THREE, shards=1)
    seen = [digests(first)]
    assert digests(shutil.copytree(first, tmp_path / "copy")) == seen[0]
    for name, dtype in [("0.ds", "u2"), ("0.ds.index", "u8")]:
        patch(first / name, 0, 2, dtype)
        seen.append(digests(first))
    (first / "0.ds.loss").write_bytes(bytes(9))
    assert len(set(np.ravel([*seen, digests(first)]))) == 8


def test_shards_hold_no_descriptors_and_pickle_without_their_tokens(tmp_path, tokenizer, monkeypatch):
    documents = random_documents(50, longest=5000)
    monkeypatch.setattr(arrays, "ITEMS_AT_ONCE", 5000)
    datatrove(tmp_path, documents, shards=50)
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    (opened,) = Corpus(tmp_path).tokenize(tokenizer).stores
    assert ids_in(opened) == documents and len(os.listdir("/dev/fd")) <= before  # noqa: PTH208
    assert len(pickle.dumps(opened)) < flat(documents).nbytes / 5
    assert ids_in(pickle.loads(pickle.dumps(opened))) == documents


def test_a_file_that_changes_during_a_run_is_not_read(tmp_path, tokenizer):
    megatron(tmp_path, THREE)
    opened = Corpus(tmp_path).tokenize(tokenizer)
    cut(tmp_path / "a.v1.bin", 2)
    with pytest.raises(InputError, match=r"a\.v1\.bin: has changed"):
        whole(opened)


def test_memory_does_not_grow_with_the_documents(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(arrays, "ITEMS_AT_ONCE", 1 << 13)
    monkeypatch.setattr("hf_pretrain.data.text.token_files.views.ITEMS_AT_ONCE", 1 << 13)
    count = 1_000_000
    for name in ("indexed", "bare"):
        np.tile(np.array([1, EOS], "u2"), count).tofile(tmp_path / f"{name}.bin")
    columns = np.full(count, 2, "i4"), np.arange(count) * 4, np.arange(count + 1)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1)
    (tmp_path / "indexed.idx").write_bytes(header + b"".join(map(np.ndarray.tobytes, columns)))
    megatron(tmp_path, THREE)
    read(tmp_path / "a.v1", tokenizer)  # Imports take memory too.

    tracemalloc.start()
    corpus, _ = Corpus([tmp_path / "indexed", tmp_path / "bare"], weights=[1, 3], token_dtype="uint16").hold_out()
    documents = corpus.tokenize(tokenizer, LengthFilter(min_tokens=2))
    assert documents.read([5, len(documents) - 5], [0, 0], [2, 2])[1].input_ids.tolist() == [1, EOS]
    RandomWindows(LongText(tmp_path / "indexed").tokenize(tokenizer), 8, 10).batch(0, [0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * count


def test_the_held_out_documents_are_spread_over_the_source_and_not_trained_on(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(arrays, "ITEMS_AT_ONCE", 5000)
    documents = [[*divmod(number, 90), *document] for number, document in enumerate(random_documents(4000))]
    llmc(tmp_path, documents := leading(documents), shards=2)
    for corpus in (Corpus(tmp_path), Corpus(sorted(tmp_path.iterdir()), weights=[1, 1])):
        train, held_out = corpus.hold_out()
        sample, trained_on = (ids_in(part.tokenize(tokenizer)) for part in (held_out, train))
        assert 0.007 < len(flat(sample)) / len(flat(documents)) < 0.01
        assert set(map(tuple, sample)).isdisjoint(map(tuple, trained_on))
        assert {documents.index(document) // 1000 for document in sample if document in documents} == {0, 1, 2, 3}
    train, held_out = Corpus(tmp_path).hold_out()
    assert sorted(ids_in(train.tokenize(tokenizer)) + ids_in(held_out.tokenize(tokenizer))) == sorted(documents)


def test_a_tiny_source_holds_out_nothing_unless_each_source_must(tmp_path, tokenizer):
    megatron(tmp_path, THREE * 5)
    assert Corpus(tmp_path).hold_out()[1] is None
    assert ids_in(Corpus(tmp_path).hold_out(each_source=True)[1].tokenize(tokenizer)) == [[6, EOS]]


@pytest.mark.parametrize("long_documents", ["keep", "truncate", "sample"])
def test_length_filters_treat_token_files_as_they_do_lists_of_ids(tmp_path, tokenizer, long_documents):
    documents = random_documents() + leading(random_documents())
    megatron(tmp_path, documents)
    (tmp_path / "ids.jsonl").write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in documents))
    results = []
    for name in ("a.v1", "ids.jsonl"):
        with collecting_notices(show=False) as notices:
            kept = Corpus(tmp_path / name).tokenize(tokenizer, LengthFilter(9, long_documents, 16), start_token=True)
        results.append((ids_in(kept), notices[-1].partition(": ")[2], kept.read([3], [2], [6])[0].input_ids.tolist()))
    assert results[0] == results[1] and len(results[0][0]) < len(documents)


def test_token_files_mix_with_text(tmp_path, tokenizer):
    tokens, text = random_documents(), random_documents(10, seed=1)
    megatron(tmp_path, tokens)
    paths = [as_text(tmp_path / "a.txt", text), tmp_path / "a.v1"]
    documents = Corpus(paths).tokenize(tokenizer)
    assert ids_in(documents) == text + tokens and [*documents.source_sizes.values()] == [10, 60]
    weighted = Counter(map(tuple, ids_in(Corpus(paths, weights=[1, 1]).tokenize(tokenizer))))
    assert {weighted[tuple(document)] for document in tokens} == {1}
    assert sum(weighted[tuple(ids)] * len(ids) for ids in text) == pytest.approx(len(flat(tokens)), rel=0.05)
    assert next(iter(Corpus(paths[1]).stream(tokenizer)))["input_ids"].dtype == np.int64
    streamed = [example["input_ids"].tolist() for example in Corpus(paths).stream(tokenizer)]
    assert sorted(streamed) == sorted(text + tokens)
    with pytest.raises(InputError, match=r"a\.v1\.bin: holds token ids, not text.*--tokenizer_path"):
        next(Corpus(paths).texts())


@pytest.mark.parametrize("isolate_documents", [True, False])
def test_narrow_ids_pack_into_the_rows_that_text_does(tmp_path, tokenizer, isolate_documents):
    megatron(tmp_path, documents := random_documents(), "u1")
    collator, batches = PackingCollator(16, isolate_documents=isolate_documents), []
    for path in (tmp_path / "a.v1", as_text(tmp_path / "a.txt", documents)):
        rows = rows_for(Corpus(path).tokenize(tokenizer), tokenizer, collator, 0, training=True)
        batch = rows.batch(0, range(len(rows)))
        batches.append([batch[name].tolist() for name in ("input_ids", "labels")])
    assert batches[0] == batches[1]


def test_a_stream_shares_the_documents_among_workers_and_resumes(tmp_path, tokenizer):
    documents = random_documents(700)
    megatron(tmp_path, [[], *documents])
    stream, found = Corpus(tmp_path).stream(tokenizer), []
    for process in range(2):
        worker = WorkerShard(process, 2)
        reader = stream.reader(worker, 1, 0)
        batches = [next(iter(reader))]
        batches += stream.reader(worker, 1, 0, reader.cursor())
        found.append([document.input_ids.tolist() for batch in batches for document in batch])
    assert sorted(found[0] + found[1]) == sorted(documents) and abs(len(found[0]) - 350) < 20


def test_windows_run_over_token_files_and_text_as_over_one_sequence(tmp_path, tokenizer):
    documents = [[], *random_documents(), [], [7]]
    megatron(tmp_path, documents)
    (tmp_path / "a.txt").write_text("1 2 3")
    text = LongText([tmp_path / "a.v1.bin", tmp_path / "a.v1.idx", tmp_path / "a.txt"])
    tokens, expected = text.tokenize(tokenizer), flat([*documents, [1, 2, 3]]).tolist()
    assert len(tokens) == len(expected) and tokens.read(0, 5).dtype == np.int64
    for start in range(0, len(expected), 13):
        assert tokens.read(start, start + 40).tolist() == expected[start : start + 40]
    with pytest.raises(InputError, match="holds token ids, not text"):
        text.characters()
