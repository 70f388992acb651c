"""Whether a stream's memory and its time to resume stay flat as the corpus grows.

The corpus is one zstd file: a single shard is the hardest case for resuming.
"""

import json
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from transformers import TrainingArguments

from benchmarks.comparisons.llama import TEXT
from benchmarks.harness.report import Report, duration, growth, spread
from benchmarks.harness.settings import Settings, real_data
from benchmarks.harness.turns import Clock, take_turns
from benchmarks.timing import markdown_table
from hf_pretrain import CausalLMTrainer, Rwkv4Config, Rwkv4ForCausalLM
from hf_pretrain.data.text import Corpus, demo_text
from hf_pretrain.formats.sentencepiece_training import train_sentencepiece
from hf_pretrain.formats.tokenizers import load_tokenizer

ROW = 4096


def write_corpus(path: Path, text: Path, documents: int) -> None:
    """Each document is a run of words from a random place in the text."""
    rng, words = np.random.default_rng(0), text.read_text(encoding="utf-8").split()
    starts, lengths = rng.integers(len(words) - 350, size=documents), rng.integers(100, 350, documents)
    with pa.output_stream(str(path), compression="zstd") as file:
        for start, length in zip(starts, lengths, strict=True):
            file.write(json.dumps({"text": " ".join(words[start : start + length])}).encode() + b"\n")


def open_stream(folder: Path, documents: int) -> Any:
    tokenizer = load_tokenizer(folder / "tokenizer")
    config = Rwkv4Config(vocab_size=len(tokenizer), hidden_size=8, num_hidden_layers=1, context_length=ROW)
    return CausalLMTrainer(
        model=Rwkv4ForCausalLM(config),
        args=TrainingArguments(folder / "run", use_cpu=True, max_steps=10**6, per_device_train_batch_size=1),
        train_dataset=Corpus(folder / f"{documents}.jsonl.zst").stream(tokenizer),
        max_length=ROW,
    ).get_train_dataloader()


def read_through(folder: Path, documents: int, marks: list[int], clock: Clock) -> None:
    """A side of one lap: it loads an epoch, and saves its position after each number of documents in `marks`."""
    stream, seen = open_stream(folder, documents), 0
    clock.start(warm=True)
    for batch in stream:
        seen += len(batch.lengths)
        if marks and seen >= marks[0]:
            (checkpoint := folder / f"{documents}-after-{marks.pop(0)}").mkdir()
            stream.save(checkpoint)
        if seen >= documents:
            break
    clock.lap()


def resume(folder: Path, documents: int, after: int, batches: int, clock: Clock) -> None:
    """A side whose lap lasts until the saved rows are used up, and the file has been read again."""
    to_first = clock.notes["to_first_batch"] = []
    open_stream(folder, documents)
    clock.start(warm=True)
    while True:
        started, stream = clock.now(), open_stream(folder, documents)
        stream.load(folder / f"{documents}-after-{after}")
        times = [clock.now() - started for _ in zip(range(batches), stream, strict=False)]
        to_first.append(round(times[0], 4))
        clock.lap(times[-1])


def compare(settings: Settings) -> Report:
    small, marks, batches = (120, [10, 1000], 4) if settings.quick else (12_000, [1000, 100_000], 512)
    settings, folder, text = replace(settings, device="cpu"), settings.scratch, real_data(TEXT) or demo_text()
    train_sentencepiece(Corpus(text).texts(), 4000).save_pretrained(folder / "tokenizer")
    for documents in small, 10 * small:
        write_corpus(folder / f"{documents}.jsonl.zst", text, documents)

    readers = {f"{count:,} documents": partial(read_through, folder, count, marks) for count in (small, 10 * small)}
    read = take_turns(readers, settings, seconds=0, laps=1)
    resumers = {f"after {mark:,} documents": partial(resume, folder, 10 * small, mark, batches) for mark in marks}
    resumed = take_turns(resumers, settings, seconds=30)

    firsts = {name: side.notes["to_first_batch"] for name, side in resumed.items()}
    rows = [[name, duration(*times), spread(resumed[name])] for name, times in firsts.items()]
    early, late = ((statistics.median(firsts[name]), side.median) for name, side in resumed.items())
    rows.append(["ratio", *(f"**{more / less:.2f}**" for less, more in zip(early, late, strict=True))])
    data = "WikiText-2" if real_data(TEXT) else "the demo's text (a stand-in)"
    paragraphs = [
        f"Documents of 100 to 350 words from {data}, packed into rows of {ROW:,}.",
        growth(read, "an epoch"),
        markdown_table(["resuming", "to the first batch", f"to batch {batches}"], rows),
    ]
    return Report(paragraphs, read | resumed, packages=["sentencepiece", "pyarrow"])
