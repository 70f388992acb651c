import gzip
import hashlib
import json
import multiprocessing
import os
import random
import select
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import normalizers

from hf_pretrain import CharTokenizer, InputError, cli
from hf_pretrain.data.text import Corpus, LengthFilter, shard_writing, tokenize_to_shards
from hf_pretrain.data.text.manifest import read_manifest
from hf_pretrain.data.text.tokenizing import map_in_order
from hf_pretrain.formats.sentencepiece_training import train_sentencepiece
from hf_pretrain.formats.tokenizers import load_tokenizer

RNG = random.Random(0)
TEXTS = [f"{number} " + "".join(RNG.choices("abc é中", k=RNG.choice([1, 9, 60]))) + "." for number in range(120)]
LETTERS = "0123456789abc é中.:\nusertinA"
CHAT = {"messages": [{"role": "user", "content": "abc"}, {"role": "assistant", "content": "cba"}]}
FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    write_records("a.jsonl", [{"text": text} for text in TEXTS])


@pytest.fixture
def letters():
    return CharTokenizer.from_text(LETTERS)


def write_records(name, records):
    Path(name).write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")


def tokenize(tokenizer, data="a.jsonl", output="out", **options):
    return tokenize_to_shards(data, output, tokenizer, **{"shard_size": 1500, "workers": 1} | options)


def stored(folder):
    """Each document's ids and labels, read as datatrove describes its layout."""
    documents = []
    for path in sorted(Path(folder).glob("*.ds")):
        first, count, _ = Path(f"{path}.metadata").read_text().split("\n")
        ids = np.fromfile(path, f"<u{first.split('|')[1]}").astype(int)
        assert len(ids) == int(count)
        labels = np.where(np.fromfile(f"{path}.loss", bool), ids, -100) if Path(f"{path}.loss").exists() else ids
        ends = np.fromfile(f"{path}.index", "<u8").tolist()
        documents += [(ids[a:b].tolist(), labels[a:b].tolist()) for a, b in zip([0, *ends], ends, strict=False)]
    return documents


def trained_on(data, tokenizer, *filters, assistant_only=False, **reading):
    store = Corpus(data, **reading).tokenize(tokenizer, *filters, start_token=True, assistant_only=assistant_only)
    documents = store.read(range(len(store)), [0] * len(store), store.lengths)
    return [(ids.tolist(), labels.tolist()) for ids, labels in documents]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


FILES = {
    "b.txt": ("\n".join(TEXTS).encode(), True),
    "windows.txt": ("\r\n\r\n".join(TEXTS).encode("utf-8-sig"), True),
    "long.txt": (f"a\n{'b' * 5000}\nc\n".encode(), True),
    "mac.txt": ("\r".join(TEXTS).encode(), False),
    "wide.txt": ("\n".join(TEXTS).encode("utf-16"), False),
    "b.txt.gz": (gzip.compress("\n".join(TEXTS).encode()), False),
    "b.json": (json.dumps([{"text": text} for text in TEXTS], indent=1).encode(), False),
    "b.csv": ("\n".join(["text", *(f'"{text}\n{text}"' for text in TEXTS)]).encode(), False),
    "b.py": ("\n  ".join(TEXTS).encode(), False),
    "b.parquet": (None, True),
    "a.jsonl": (None, True),
}


@pytest.mark.parametrize("name", FILES)
def test_shards_hold_the_documents_of_the_text_and_a_file_is_cut_where_it_can_be(name, letters):
    data, is_cut = FILES[name]
    pq.write_table(pa.table({"text": TEXTS}), "b.parquet", row_group_size=25)
    if data:
        Path(name).write_bytes(data)
    manifest = tokenize(letters, name, shard_size=700)
    assert stored("out") == trained_on(name, letters) == trained_on("out", letters)
    assert (len(manifest.paths) > 1) == is_cut


def test_a_run_knows_the_start_token(letters):
    tokenize(letters)
    tokenize(letters, output="bare", start_token=False)
    assert [Corpus(name).tokenize(letters).start_token_id for name in ("out", "bare")] == [letters.eos_token_id, None]


def test_a_cut_at_any_byte_keeps_every_line_once(letters):
    Path("b.txt").write_bytes("a\r\n中\n\nb c\né".encode())
    tokenize(letters, "b.txt", shard_size=1)
    assert [letters.decode(ids[1:-1]) for ids, _ in stored("out")] == ["a", "中", "b c", "é"]


def test_the_bytes_depend_on_neither_tasks_nor_workers_and_the_shares_are_even(letters):
    Path("b.txt").write_text("abc\n")
    whole = tokenize(letters, ["a.jsonl", "b.txt", "./a.jsonl"], "one", shard_size=400, workers=2)
    assert whole.documents == len(TEXTS) + 1
    for count in (3, 20):
        totals = [0]
        for task in reversed(range(count)):
            options = {"shard_size": 400, "task": task, "num_tasks": count}
            totals.append(tokenize(letters, ["a.jsonl", "b.txt", "./a.jsonl"], f"of{count}", **options).tokens)
        assert contents(f"of{count}") == contents("one")
        assert count == 20 or np.diff(totals) == pytest.approx(whole.tokens / 3, rel=0.2)


def test_the_manifest_has_counts_and_checksums_and_the_tokenizer_is_saved(capsys):
    pieces = train_sentencepiece(TEXTS, 290)
    pieces.save_pretrained("pieces")
    cli.main(["tokenize", "--data", "a.jsonl", "--tokenizer_path", "pieces", "--output", "out", "--min_tokens", "9"])
    expected = trained_on("a.jsonl", pieces, LengthFilter(9))
    manifest = json.loads(Path("out/manifest.json").read_text())
    assert stored("out") == expected and manifest["tokenizer"]["name"] == "pieces"
    assert (manifest["documents"], manifest["dropped"]["short_documents"]) == (len(expected), 120 - len(expected))
    data = Path("out/00000.ds").read_bytes()
    assert len(data) == 2 * manifest["tokens"] == 2 * sum(len(ids) for ids, _ in expected)
    assert manifest["shards"][0]["files"][".ds"] == {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    assert "Train with --data out\n" in capsys.readouterr().out
    assert trained_on("out", load_tokenizer("out/tokenizer")) == expected
    with pytest.raises(InputError, match="already tokenized"):
        tokenize(pieces, "out", "again")


@pytest.mark.parametrize(("size", "width"), [(1 << 16, 2), ((1 << 16) + 1, 4)])
def test_ids_take_two_bytes_while_they_fit(size, width, letters, monkeypatch):
    vocabulary = letters.get_vocab() | {"last": size - 1}
    monkeypatch.setattr(CharTokenizer, "get_vocab", lambda _: vocabulary)
    write_records("ids.jsonl", [{"input_ids": [1, size - 1]}])
    tokenize(letters, "ids.jsonl")
    assert stored("out")[0][0] == [1, size - 1] and Path("out/00000.ds").stat().st_size == 2 * width


def test_chats_keep_their_loss_masks_and_their_template(letters, monkeypatch):
    monkeypatch.setattr(shard_writing, "_BATCH_CHARACTERS", 50)  # The first mask comes after several batches.
    write_records("b.jsonl", [*({"text": text} for text in TEXTS[:20]), CHAT, *({"text": text} for text in TEXTS)])
    manifest = tokenize(letters, "b.jsonl", assistant_only=True)
    assert stored("out") == trained_on("b.jsonl", letters, assistant_only=True) == trained_on("out", letters)
    assert -100 in stored("out")[20][1] and len(list(Path("out").glob("*.loss"))) == 1
    with pytest.raises(InputError, match="no loss masks"):
        tokenize(letters, "b.jsonl", "unmasked").check(letters, assistant_only=True)
    text_only = tokenize(letters, output="text")
    letters.chat_template = "{{ messages[0].content }}"
    text_only.check(letters, assistant_only=True)
    with pytest.raises(InputError, match="another chat template"):
        manifest.check(letters)


def test_another_tokenizer_is_refused_but_an_added_token_is_not(letters):
    tokenize(letters)
    lowercase, other_end = CharTokenizer.from_text(LETTERS), CharTokenizer.from_text(LETTERS)
    lowercase.backend_tokenizer.normalizer, other_end.eos_token = normalizers.Lowercase(), other_end.pad_token
    reordered = CharTokenizer.from_characters(letters.characters[::-1])
    for other, words in [(reordered, "another vocabulary"), (lowercase, "differently"), (other_end, "ends documents")]:
        with pytest.raises(InputError, match=f"{words}.*--tokenizer_path .*out/tokenizer"):
            trained_on("out", other)
    letters.add_special_tokens({"pad_token": "<padding>"})
    assert trained_on("out", letters) == stored("out")


def test_a_task_that_is_killed_at_any_write_can_be_repeated(letters):
    def die_at(count):
        def replace(self, target):
            original(self, target) if next(left, None) is not None else os._exit(9)

        left, original, Path.replace = iter(range(count)), Path.replace, replace
        tokenize(letters, output=f"killed{count}", shard_size=4000)

    tokenize(letters, shard_size=4000)
    for count in range(len(contents("out"))):
        (process := FORK.Process(target=die_at, args=[count])).start()
        process.join()
        assert process.exitcode == 9
        if 0 < count < len(contents("out")) - 1:
            with pytest.raises(InputError, match=r"incomplete: it lacks [12] of 2 shards"):
                Corpus(f"killed{count}")
        for task in range(2):
            tokenize(letters, output=f"killed{count}", shard_size=4000, task=task, num_tasks=2)
        assert contents(f"killed{count}") == contents("out")


def test_tasks_and_their_duplicates_run_at_once(letters):
    tokenize(letters, shard_size=300)
    shares = [{"output": "many", "shard_size": 300, "task": task % 2, "num_tasks": 2} for task in range(4)]
    processes = [FORK.Process(target=tokenize, args=[letters], kwargs=share) for share in shares]
    for process in processes:
        process.start()
    assert [process.join() or process.exitcode for process in processes] == [0] * 4
    assert contents("many") == contents("out")


def flip(path, keep_time=False):
    before, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    time.sleep(0.02 * keep_time)
    path.write_bytes(data)
    if keep_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("00001.ds", flip, "has changed"),
        ("00001.ds", lambda path: flip(path, keep_time=True), "has changed"),
        ("00001.ds.index", flip, "has changed"),
        ("00001.ds", lambda path: os.truncate(path, 10), "has 10 bytes"),
        ("00001.ds.index", Path.unlink, "is missing"),
        ("00001.ds.loss", Path.touch, "is not in the manifest"),
    ],
)
def test_a_damaged_shard_is_refused_and_a_repeat_writes_only_that(name, damage, words, letters):
    tokenize(letters)
    before, inode = contents("out"), Path("out/00000.ds").stat().st_ino
    damage(Path("out", name))
    with pytest.raises(InputError, match=f"{name}: {words}"):
        Corpus("out")
    tokenize(letters)
    assert contents("out") == before and Path("out/00000.ds").stat().st_ino == inode


def test_shards_are_not_read_where_they_were_written_and_once_in_a_copy(letters, monkeypatch):
    digest, hashed, file_digest = tokenize(letters).digest, [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, name: hashed.append(file.name) or file_digest(file, name))
    assert read_manifest(Path("out")).digest == digest and not hashed
    shutil.copytree("out", "copy", copy_function=shutil.copy, ignore=shutil.ignore_patterns("receipts", "plan.json"))
    assert read_manifest(Path("copy")).digest == read_manifest(Path("copy")).digest == digest
    assert sorted(name for name in hashed if ".ds" in name) == sorted(map(str, Path("copy").glob("*.ds*")))


def test_a_folder_is_never_mixed_with_other_work(letters):
    with pytest.raises(InputError, match="no field body"):
        tokenize(CharTokenizer.from_text("ab"), text_field="body")  # It finishes no shard, so its plan can be replaced.
    tokenize(letters, num_tasks=2)
    read = contents("out")
    for tokenizer, options, words in [
        (CharTokenizer.from_text("ab"), {}, "another tokenizer"),
        (letters, {"start_token": False}, "another --start_token"),
        (letters, {"shard_size": 500}, "another set of files or --shard_size"),
        (letters, {"data": "."}, "lies inside"),
        (letters, {"output": "."}, "holds other files"),
        (letters, {"task": 1}, "from 0 to 0"),
    ]:
        with pytest.raises(InputError, match=words):
            tokenize(tokenizer, **options)
    Path("a.jsonl").write_bytes(Path("a.jsonl").read_bytes().replace(b"a", b"b", 1))
    with pytest.raises(InputError, match=r"another version of a\.jsonl"):
        tokenize(letters)
    assert contents("out") == read
    Path("manifest.json").write_text('{"audio": "a.wav"}')
    assert read_manifest(Path()) is None


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"text": 5}, r"^b\.jsonl, line 121: text is 5"),
        ({"input_ids": [1, 70000]}, "line 121: the id 70000"),
        ({"input_ids": [1, 2], "labels": [2, 3]}, "neither the ids nor -100"),
    ],
)
def test_a_record_that_cannot_be_stored_is_an_error(record, words, letters):
    write_records("b.jsonl", [*({"text": text} for text in TEXTS), record])
    with pytest.raises(InputError, match=words):
        tokenize(letters, "b.jsonl")
    assert not list(Path("out").glob(".*"))
    if "text" in record:
        assert tokenize(letters, "b.jsonl", skip_broken_lines=True).dropped == {"broken_lines": 1}


def test_workers_end_when_their_parent_is_killed():
    def parent():
        for _, worker in map_in_order(lambda _: os.getpid(), enumerate(range(100)), workers=2):
            if worker != os.getpid():
                os.write(writer, " ".join(str(child.pid) for child in multiprocessing.active_children()).encode())
                os.kill(os.getpid(), signal.SIGKILL)

    reader, writer = os.pipe()  # It reaches its end when no process holds `writer`.
    (process := FORK.Process(target=parent)).start()
    os.close(writer)
    workers = os.read(reader, 100).split()
    ended = select.select([reader], [], [], 20)[0]
    for worker in () if ended else workers:
        os.kill(int(worker), signal.SIGKILL)
    process.join()
    os.close(reader)
    assert len(workers) == 2 and ended
