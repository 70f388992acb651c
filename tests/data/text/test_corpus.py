import gzip
import json
from collections import Counter

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hf_pretrain import CharTokenizer, InputError, SentencePieceTokenizer
from hf_pretrain.data.text import Corpus, LengthFilter
from hf_pretrain.data.text.blocks import WorkerShard
from hf_pretrain.data.text.packing import PackingPlan

TEXTS = ["Première ligne.", "中文", "third\u2028one"]
ROWS = [{"text": text} for text in TEXTS]
TOKENIZER = CharTokenizer.from_text([*TEXTS, "user:system\n 0123456789abQA"])


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def decoded(documents):
    pieces = documents.read(range(len(documents)), [0] * len(documents), documents.lengths)
    return [TOKENIZER.decode(piece.input_ids.tolist()) for piece in pieces]


def streamed(stream, worker_shard=None, epoch=0):
    batches = stream.reader(worker_shard or WorkerShard(), 0, epoch)
    return [TOKENIZER.decode(document.input_ids.tolist()) for batch in batches for document in batch]


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


FILES = {
    "a.txt": "\n".join(TEXTS),
    "windows.txt": ("\ufeff" + " \r\n\r\n".join(TEXTS) + "\r\n").encode("utf-16-le"),
    "a.txt.gz": gzip.compress("\n".join(TEXTS).encode()),
    "no_suffix": "\n".join(TEXTS),
    "a.jsonl": jsonl(ROWS),
    "joined.JSONL": "".join("\ufeff" + jsonl([row]).replace("\n", "\r\n\r\n") for row in ROWS),
    "a.jsonl.zst": pa.compress(jsonl(ROWS).encode(), "zstd", asbytes=True),
    "bare.gz": gzip.compress(jsonl(ROWS).encode()),
    "lines.json": jsonl(ROWS),
    "array.json": json.dumps(ROWS, indent=2),
    "a.parquet": parquet(ROWS),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_documents_in_both_modes(name, tmp_path):
    corpus = Corpus(write(tmp_path / name, FILES[name]))
    expected = [text + "<eos>" for text in TEXTS]
    assert decoded(corpus.tokenize(TOKENIZER)) == streamed(corpus.stream(TOKENIZER)) == expected


def test_a_folder_mixes_layouts_and_ignores_strays(tmp_path, caplog):
    write(tmp_path / "1.jsonl", jsonl([{"title": "a", "content": "b", "id": 1}]))
    dialogue = [{"from": who, "value": what} for who, what in [("human", "Q"), ("gpt", "A")] * 2]
    write(tmp_path / "2.jsonl", jsonl([{"text": "1", "meta": {}}, {"conversations": dialogue}, {"text": " "}]))
    for stray in (".DS_Store", "README.md", "LICENSE", "plot.png"):
        write(tmp_path / stray, b"\0\1")
    assert decoded(Corpus([tmp_path, tmp_path / "1.jsonl"]).tokenize(TOKENIZER)) == [
        "a\nb<eos>",
        "1<eos>",
        "user:Q\nassistant:A<eos>" * 2,
    ]
    assert "skipping 3 files" in caplog.text
    assert "left out 1 empty document." in caplog.text


def test_a_file_can_be_one_document(tmp_path):
    write(tmp_path / "a.txt", "a\r\n\r\n b\r\n")
    assert list(Corpus(tmp_path / "*.txt", text_unit="file").texts()) == ["a\n\n b"]


def test_a_saved_dataset_keeps_its_ids_and_labels(tmp_path):
    rows = datasets.Dataset.from_dict({"input_ids": [[1, 2], [3, 4]], "labels": [[1, 2], [-100, 4]]})
    datasets.DatasetDict(train=rows, test=rows.select([0])).save_to_disk(tmp_path / "saved", num_shards={"train": 2})
    pieces = Corpus(tmp_path / "saved").tokenize(TOKENIZER).read([0, 1], [0, 0], [2, 2])
    assert [[column.tolist() for column in piece] for piece in pieces] == [[[1, 2], [1, 2]], [[3, 4], [-100, 4]]]


def test_a_hub_name_is_streamed_through_datasets(tmp_path, monkeypatch):
    files = [str(write(tmp_path / f"{index}.jsonl", jsonl([row]))) for index, row in enumerate(ROWS)]
    load = datasets.load_dataset

    def from_the_hub(name, configuration, **options):
        assert (name, configuration) == ("someone/corpus", "en")
        return load("json", data_files=files, cache_dir=str(tmp_path / "hub"), **options)

    with pytest.raises(InputError, match="no such file or folder, and the Hub gave no dataset"):
        Corpus("someone/corpus")
    monkeypatch.setattr(datasets, "load_dataset", from_the_hub)
    assert list(Corpus("someone/corpus:en").texts()) == TEXTS


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not JSON"),
        (b'["a"]', "is not an object"),
        (b'{"text": 5}', "text is 5, but must be a string"),
        (b'{"body": "a"}', r"no known layout has the fields \['body'\]"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        (b'{"text": "caf\xe9"}', "undecodable bytes"),
        (b'{"input_ids": ["a"]}', "lists of whole numbers"),
        (b'{"input_ids": [1, 2], "attention_mask": [1]}', "of one length"),
        (b'{"text": "' + b"a" * 500 + b'"}', "a document of over"),
    ],
    ids=range(9),
)
def test_a_broken_line_is_named_or_counted(line, cause, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("hf_pretrain.data.text.file_formats.LONGEST_DOCUMENT", 100)
    path = write(tmp_path / "a.jsonl", b'{"text": "a"}\n\n' + line + b'\n{"text": "b"}')
    with pytest.raises(InputError, match=rf"a\.jsonl, line 3: .*{cause}.*--skip_broken_lines"):
        Corpus(path).tokenize(TOKENIZER)
    for _ in range(2):
        assert decoded(Corpus(path, skip_broken_lines=True).tokenize(TOKENIZER)) == ["a<eos>", "b<eos>"]
    assert "left out 1 broken line." in caplog.text


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.zst", "a.parquet"])
def test_a_truncated_file_is_named_or_counted(name, tmp_path, caplog):
    rows = [{"text": str(number**3)} for number in range(40_000)]
    codec = "gzip" if name.endswith("gz") else "zstd"
    whole = parquet(rows) if "parquet" in name else pa.compress(jsonl(rows).encode(), codec, asbytes=True)
    path = write(tmp_path / name, whole[: len(whole) * 3 // 4])
    kept = list(Corpus(path, skip_broken_lines=True).texts())
    assert kept == [row["text"] for row in rows[: len(kept)]]
    assert f"{len(kept) + 1}: the file is damaged" in caplog.text
    assert "left out 1 damaged file's end" in caplog.text
    with pytest.raises(InputError, match=rf"{name}, (line|row) {len(kept) + 1}: the \w+ is cut short"):
        list(Corpus(path).texts())


def test_workers_fill_the_cache_as_one_process_does(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_pretrain.data.text.text_sources._BATCH_CHARACTERS", 50)
    paths = [write(tmp_path / name, "\n".join(map(str, range(500)))) for name in ("a.txt", "b.txt")]
    alone, together = (Corpus(path).tokenize(TOKENIZER, workers=n) for path, n in zip(paths, (1, 2), strict=True))
    assert decoded(together) == [f"{number}<eos>" for number in range(500)]
    assert together.digest == alone.digest


@pytest.mark.parametrize(
    ("length_filter", "kept", "report"),
    [
        (LengthFilter(min_tokens=3), ["ab<eos>", "0123456789<eos>"], "1 document under min_tokens, 2 tokens in"),
        (LengthFilter(0, "truncate", 4), ["a<eos>", "ab<eos>", "012<eos>"], "7 tokens of documents longer"),
    ],
)
def test_filters_report_what_they_drop(length_filter, kept, report, tmp_path, caplog):
    corpus = Corpus(write(tmp_path / "a.txt", "a\nab\n0123456789"))
    assert decoded(corpus.tokenize(TOKENIZER, length_filter)) == kept
    assert report in caplog.text


def test_sampled_windows_favour_the_opening_and_end_in_eos(tmp_path):
    stream = Corpus(write(tmp_path / "a.txt", "0123456789")).stream(TOKENIZER, LengthFilter(0, "sample", 4))
    windows = Counter(streamed(stream, epoch=epoch)[0] for epoch in range(400))
    assert set(windows) == {"0123456789"[start : start + 3] + "<eos>" for start in range(8)}
    assert windows["012<eos>"] / 400 == pytest.approx(1 / 4 + 3 / 4 / 8, abs=0.07)


@pytest.mark.parametrize("streaming", [False, True])
def test_weights_are_shares_of_tokens_and_use_every_document(streaming, tmp_path):
    large = write(tmp_path / "large.txt", "\n".join(f"a{number:04}" for number in range(3000)))
    small = write(tmp_path / "small.txt", "\n".join(f"b{number:09}" for number in range(70)))
    corpus = Corpus([large, small], weights=[1, 3])
    texts = streamed(corpus.stream(TOKENIZER)) if streaming else decoded(corpus.tokenize(TOKENIZER))
    tokens = Counter()
    for text in texts:
        tokens[text[0]] += len(text) - 4
    assert tokens["b"] / tokens["a"] == pytest.approx(3, rel=0.02)
    assert len(set(texts)) == 3070


def test_held_out_documents_are_few_and_never_trained_on(tmp_path):
    texts = [str(number) for number in range(1000, 4000)]
    write(tmp_path / "a.txt", "\n".join(texts[:2000]))
    write(tmp_path / "b.txt", "\n".join(texts[2000:]))
    train, held_out = Corpus(tmp_path).hold_out()
    assert 20 < len(list(held_out.texts())) <= 30
    assert sorted([*train.texts(), *held_out.texts()]) == texts
    assert Corpus(write(tmp_path / "tiny" / "c.txt", "a\nb")).hold_out()[1] is None


@pytest.mark.parametrize("sizes", [[900], [30, 800, 70], [100] * 9])
def test_workers_share_uneven_files_evenly_and_completely(sizes, tmp_path):
    numbers = np.split(np.arange(1000, 1900), np.cumsum(sizes)[:-1])
    for index, part in enumerate(numbers):
        write(tmp_path / f"{index}.txt", "".join(f"{number}\n" for number in part))
    stream = Corpus(tmp_path).stream(TOKENIZER)
    worker_shards = [
        streamed(stream, WorkerShard(process, 2, worker, 2)) for process in range(2) for worker in range(2)
    ]
    assert sorted(text for worker_shard in worker_shards for text in worker_shard) == [
        f"{number}<eos>" for number in range(1000, 1900)
    ]
    assert all(abs(len(worker_shard) - 225) <= 5 for worker_shard in worker_shards)


@pytest.mark.parametrize(
    "name", ["tinyshakespeare.txt", "wikitext2_valid.txt", "part-pile-1.jsonl.zst", "part-wudao-1.jsonl.zst"]
)
def test_real_text_fills_its_rows(name, shared):
    tokenizer = SentencePieceTokenizer(shared / "data/tokenizers/4w_cn_vocab_wudao15.model")
    documents = Corpus(shared / "data/text" / name).tokenize(tokenizer)
    for max_length in (256, 2048, 4096):
        fill = documents.num_tokens / (PackingPlan(documents.lengths, max_length).num_rows * max_length)
        assert fill >= 0.99
