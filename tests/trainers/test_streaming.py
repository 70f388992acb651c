import dataclasses
import gzip
import json
import sys
from collections import Counter
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from hf_pretrain import CausalLMTrainer, CharTokenizer, InputError
from hf_pretrain.data.text import Corpus
from hf_pretrain.data.text.blocks import WorkerShard
from hf_pretrain.data.text.streams import as_stream
from hf_pretrain.data.text.tokenizing import Encoder
from hf_pretrain.files.checkpoints import Manifest
from tests.launch import launch
from tests.sweeps import further
from tests.trainers import two_processes
from tests.trainers.decoders import assert_same_weights, decoder, logged

TOKENIZER = CharTokenizer.from_text("0123456789")
TEXTS = [str(7**power)[:20] for power in range(1, 121)]
SHARDS = [TEXTS[:10], TEXTS[10:80], TEXTS[80:]]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("hf_pretrain.data.text.blocks._ROWS_IN_A_BLOCK", 4)
    monkeypatch.setattr("hf_pretrain.data.text.blocks._FEWEST_TOKENS_IN_A_BLOCK", 0)


class Plain(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"input_ids": [*TOKENIZER.encode(text), TOKENIZER.eos_token_id]} for text in TEXTS)


class Texts(torch.utils.data.IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return ({"text": str(number)} for number in self.numbers())


def from_shards(shards):
    yield from ({"text": text} for shard in shards for text in shard)


@pytest.fixture
def make_stream(tmp_path):
    def make(kind):
        files = [tmp_path / f"{index}.jsonl" for index in range(len(SHARDS))]
        for path, texts in zip(files, SHARDS, strict=True):
            path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        if kind in ("corpus", "weighted"):
            corpus = Corpus(tmp_path / "*.jsonl") if kind == "corpus" else Corpus(files, weights=[1, 2, 1])
            return corpus.stream(TOKENIZER)
        if kind == "json":
            paths = list(map(str, files))
            return datasets.load_dataset("json", data_files=paths, streaming=True, cache_dir=str(tmp_path))["train"]
        generated = datasets.IterableDataset.from_generator(from_shards, gen_kwargs={"shards": SHARDS})
        return {"generator": generated, "shuffled": generated.shuffle(seed=1, buffer_size=20), "plain": Plain()}[kind]

    return make


def trainer_for(stream, args, **changes):
    model = decoder("rwkv", **changes)
    return CausalLMTrainer(model=model, args=args, train_dataset=stream, processing_class=TOKENIZER, max_length=32)


def documents_in(batches):
    rows = (TOKENIZER.decode(row) for batch in batches for row in batch["input_ids"].tolist())
    return [text for row in rows for text in row.replace("<pad>", "").split("<eos>") if text]


@pytest.mark.parametrize(
    ("kind", "workers"),
    [("corpus", 0), ("corpus", 2), ("weighted", 0), ("json", 0), ("generator", 2), ("shuffled", 0), ("plain", 0)],
)
def test_resumed_equals_unbroken(kind, workers, make_stream, arguments):
    args = arguments(
        max_steps=16,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        save_strategy="steps",
        save_steps=1,
        dataloader_num_workers=workers,
    )
    unbroken = trainer_for(make_stream(kind), args)
    unbroken.train()
    for step in [3, 13, *further(1, 6)]:  # An epoch takes about 11.
        resumed = trainer_for(make_stream(kind), args)
        resumed.train(f"{args.output_dir}/checkpoint-{step}")
        assert_same_weights(resumed.model, unbroken.model, atol=0)


@pytest.mark.parametrize(("kind", "workers"), [("corpus", 0), ("corpus", 2), ("generator", 2), ("plain", 2)])
def test_every_document_comes_once_an_epoch_in_a_new_order(kind, workers, make_stream, arguments):
    args = arguments(max_steps=1, per_device_train_batch_size=3, dataloader_num_workers=workers)
    batches, seen = iter(trainer_for(make_stream(kind), args).get_train_dataloader()), []
    while len(seen) < 2 * len(TEXTS):
        seen += documents_in([next(batches)])
    first, second = seen[: len(TEXTS)], seen[len(TEXTS) :]
    assert Counter(first) == Counter(second) == Counter(TEXTS)
    assert first != second


def test_readers_share_no_epoch_or_position_through_the_users_dataset(make_stream):
    def first_document(reader):
        return next(iter(reader))[0].input_ids.tolist()

    dataset = make_stream("generator")
    stream, worker_shard = as_stream(dataset, TOKENIZER), WorkerShard(0, 1, 0, 1)
    reader = stream.reader(worker_shard, None, 0)
    first = first_document(reader)
    assert first_document(stream.reader(worker_shard, None, 0, reader.cursor())) != first
    assert first_document(stream.reader(worker_shard, None, 1)) == first
    stream.reader(worker_shard, 1, 3)
    assert dataset.epoch == 0


def test_accumulated_equals_one_large_batch_across_an_epochs_end(make_stream, arguments):
    trainers = [
        trainer_for(
            make_stream("corpus"),
            arguments(max_steps=6, per_device_train_batch_size=size, gradient_accumulation_steps=20 // size),
        )
        for size in (20, 4)
    ]
    for trainer in trainers:
        trainer.train()
    assert_same_weights(trainers[0].model, trainers[1].model)


def test_resuming_tokenizes_nothing_twice(make_stream, arguments, monkeypatch):
    tokenized, encode = [], Encoder.__call__
    monkeypatch.setattr(Encoder, "__call__", lambda self, batch, epoch: tokenized.extend(batch) or encode(self, batch))
    args = arguments(max_steps=8, save_strategy="steps", save_steps=5)
    trainer_for(make_stream("corpus"), args).train()
    unbroken, tokenized[:] = list(tokenized), []
    trainer_for(make_stream("corpus"), args).train(f"{args.output_dir}/checkpoint-5")
    assert 0 < len(tokenized) < len(unbroken) / 2
    assert tokenized == unbroken[-len(tokenized) :]


def test_another_worker_count_is_refused_on_resuming(make_stream, arguments):
    trainer_for(make_stream("corpus"), arguments(max_steps=1, save_strategy="steps")).train()
    with pytest.raises(InputError, match="had dataloader_num_workers 1, and now 2"):
        trainer_for(make_stream("corpus"), arguments(max_steps=2, dataloader_num_workers=2)).train(True)


def write_numbers(path, numbers):
    path.write_text("".join(f"{number}\n" for number in numbers))
    return path


@pytest.mark.parametrize(("workers", "rows_in_a_block"), [(0, 4), (0, 256), (2, 256)])
def test_a_weighted_source_is_covered_before_it_repeats(workers, rows_in_a_block, tmp_path, arguments, monkeypatch):
    monkeypatch.setattr("hf_pretrain.data.text.blocks._ROWS_IN_A_BLOCK", rows_in_a_block)
    small = [str(number) for number in range(100, 150)]
    write_numbers(tmp_path / "small-1.txt", small[:13])
    write_numbers(tmp_path / "small-2.txt", small[13:])
    sources = [tmp_path / "small-*.txt", write_numbers(tmp_path / "large.txt", range(10**6, 10**6 + 170))]
    args = arguments(max_steps=1, per_device_train_batch_size=1, dataloader_num_workers=workers)
    rows = iter(trainer_for(Corpus(sources, weights=[1, 1]).stream(TOKENIZER), args).get_train_dataloader())
    seen, tokens = Counter(), 0
    for _ in range(250):  # About three epochs, none of which is a whole number of the small source's rounds.
        texts = documents_in([next(rows)])
        seen.update(texts)
        tokens += sum(len(text) + 1 for text in texts)
        counts = [seen[text] for text in small]
        assert max(counts) - min(counts) <= 1
    assert 4 * sum(counts) / tokens == pytest.approx(0.5, abs=0.02)
    assert tokens / (250 * 32) > (0.96 if rows_in_a_block == 256 else 0.88)


@pytest.mark.parametrize("kind", ["other size", "same size", "datasets", "plain", "format 1"])
def test_other_data_is_read_from_its_start_without_the_old_rows(kind, tmp_path, arguments, monkeypatch):
    def stream(numbers):
        path = str(write_numbers(tmp_path / f"{numbers[0]}.txt", numbers))
        if kind == "datasets":
            return datasets.load_dataset("text", data_files=path, streaming=True, cache_dir=str(tmp_path))["train"]
        return Texts(lambda: numbers) if kind == "plain" else Corpus(path).stream(TOKENIZER)

    args = arguments(max_steps=1, per_device_train_batch_size=1, save_strategy="steps")
    trainer_for(stream(range(100, 200)), args).train()
    if kind == "format 1":
        as_format_1(Path(args.output_dir, "checkpoint-1"))
    new = range(500, 600 if kind == "same size" else 604)
    trainer, batches = trainer_for(stream(new), arguments(max_steps=14, per_device_train_batch_size=1)), []
    step = trainer.training_step
    monkeypatch.setattr(trainer, "training_step", lambda *inputs: batches.append(inputs[1]) or step(*inputs))
    trainer.train(f"{args.output_dir}/checkpoint-1", allow_changes=True)
    assert sorted(map(int, documents_in(batches))) == list(new)


@pytest.mark.parametrize("kind", ["read once", "never the same"])
def test_a_plain_dataset_resumes_without_repeats(kind, arguments, monkeypatch):
    readings = iter(range(1, 10))

    def stream():
        once = iter(range(1000, 2000, 10))
        return Texts(lambda: once if kind == "read once" else range(1000 + next(readings), 2000, 10))

    batches, step = [], CausalLMTrainer.training_step
    monkeypatch.setattr(CausalLMTrainer, "training_step", lambda *inputs: batches.append(inputs[2]) or step(*inputs))
    for steps, resume in ((1, None), (12 if kind == "never the same" else 19, True)):
        args = arguments(max_steps=steps, per_device_train_batch_size=1, save_strategy="steps")
        trainer_for(stream(), args).train(resume, allow_changes=True)
    seen = [int(text) // 10 for text in documents_in(batches)]
    assert len(set(seen)) == len(seen) >= (100 if kind == "read once" else 60)


def as_format_1(checkpoint):
    path = checkpoint / "stream_0.safetensors"
    with safe_open(path, "numpy") as file:
        position = json.loads(file.metadata()["position"])
    kept = {name: position[name] for name in ("layout", "epoch", "lanes", "dropped")}
    save_file(load_file(path), path, {"position": json.dumps(kept | {"format_version": 1})})
    dataclasses.replace(Manifest.read(checkpoint), files=None).seal(checkpoint)


def test_a_weighted_run_of_format_1_keeps_its_order_through_two_resumes(make_stream, arguments):
    args = arguments(max_steps=9, per_device_train_batch_size=16, save_strategy="steps", save_steps=1)
    unbroken = trainer_for(make_stream("weighted").mixing_rounds(), args)
    unbroken.train()
    as_format_1(Path(args.output_dir, "checkpoint-1"))
    for step in (1, 2):
        resumed = trainer_for(make_stream("weighted"), args)
        resumed.train(f"{args.output_dir}/checkpoint-{step}")
        assert_same_weights(resumed.model, unbroken.model, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="Counts descriptors in /proc.")
def test_sources_hold_no_descriptors_between_reads(tmp_path):
    for index in range(10):
        text = write_numbers(tmp_path / f"{index}.txt", range(100)).read_bytes()
        (tmp_path / f"{index}.txt.gz").write_bytes(gzip.compress(text))
        pq.write_table(pa.table({"text": text.decode().split()}), tmp_path / f"{index}.parquet")
    before = len([*Path("/proc/self/fd").iterdir()])
    reader = Corpus(sorted(tmp_path.iterdir())).stream(TOKENIZER).reader(WorkerShard(), 0, 0)
    assert max(len([*Path("/proc/self/fd").iterdir()]) for _ in reader) <= before


@pytest.mark.parametrize("prepare", [Corpus.stream, Corpus.tokenize])
def test_an_id_that_the_model_lacks_is_named_with_its_place(prepare, tmp_path, arguments):
    pq.write_table(pa.table({"input_ids": [[1, 2], [3, 5000], [4]]}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"a\.parquet, row 2: the id 5000 is outside the vocabulary"):
        trainer_for(prepare(Corpus(tmp_path / "a.parquet"), TOKENIZER), arguments(max_steps=1)).train()


@pytest.mark.parametrize("prepare", [Corpus.stream, Corpus.tokenize])
def test_the_releases_reading_of_a_folder_is_found_by_its_digest(prepare, tmp_path):
    (folder := tmp_path / "code").mkdir()
    write_numbers(folder / "a.py", [1, 2])
    then = prepare(Corpus(folder, legacy_files=True, dialogue_format="paired"), TOKENIZER)
    now = prepare(Corpus(folder, dialogue_format="paired"), TOKENIZER)
    assert now.digest != then.digest == now.as_recorded(then.digest).digest


def test_a_broken_line_in_a_worker_is_one_line_or_a_logged_count(tmp_path, arguments, caplog):
    (path := tmp_path / "a.jsonl").write_text('{"text": "12"}\n{"text"\n{"text": "345"}\n')
    args = arguments(max_steps=1, dataloader_num_workers=1)
    with pytest.raises(InputError, match=r"^[^\n]*a\.jsonl, line 2: not JSON[^\n]*$"):
        trainer_for(Corpus(path).stream(TOKENIZER), args).train()
    trainer = trainer_for(Corpus(path, skip_broken_lines=True).stream(TOKENIZER), args)
    trainer.train()
    assert logged(trainer, "dropped_broken_lines") == [1]
    assert "The stream has left out 1 broken line" in caplog.text


def test_an_empty_stream_is_refused(tmp_path, arguments):
    (tmp_path / "a.txt").write_text("\n")
    with pytest.raises(InputError, match="holds no tokens"):
        trainer_for(Corpus(tmp_path / "a.txt").stream(TOKENIZER), arguments(max_steps=1)).train()


def test_saving_by_epoch_is_refused(make_stream, arguments):
    with pytest.raises(InputError, match="save_strategy epoch"):
        trainer_for(make_stream("corpus"), arguments(max_steps=1, save_strategy="epoch")).train()


def test_two_processes(tmp_path):
    launch(two_processes.check, tmp_path)
