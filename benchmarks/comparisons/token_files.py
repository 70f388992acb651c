"""Measures training on token files: memory and start-up against the number of documents, fill, and loading speed.

A start is everything between a path and the first batch: `Corpus`, holding out, opening and packing. Each runs in a
new fork. Memory is Linux's RssAnon, which leaves out mapped files.
"""

import functools
import json
import multiprocessing
import os
import re
import statistics
import struct
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from benchmarks.harness.report import Report, duration
from benchmarks.harness.settings import Settings
from benchmarks.timing import markdown_table
from hf_pretrain.data.text import Corpus
from hf_pretrain.data.text.document_rows import rows_for
from hf_pretrain.data.text.packing import PackingCollator

VOCAB_SIZE, EOS = 1024, 1023
ROW, BATCH = 4096, 8
SHORT, LONG = 40, 900  # Mean tokens in a document: short ones keep ten million of them under a gigabyte.
DOCUMENTS_IN_A_SHARD = 250_000


def write_megatron(folder: Path, shard: int, ids: np.ndarray, lengths: np.ndarray) -> None:
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(lengths), len(lengths) + 1)
    columns = lengths.astype("<i4"), 2 * (np.cumsum(lengths) - lengths), np.arange(len(lengths) + 1)
    (folder / f"{shard}.idx").write_bytes(header + b"".join(column.tobytes() for column in columns))
    ids.tofile(folder / f"{shard}.bin")


def write_datatrove(folder: Path, shard: int, ids: np.ndarray, lengths: np.ndarray) -> None:
    ids.tofile(folder / f"{shard}.ds")
    np.cumsum(lengths).tofile(folder / f"{shard}.ds.index")


def write_llmc(folder: Path, shard: int, ids: np.ndarray, lengths: np.ndarray) -> None:
    header = struct.pack("<3i1012x", 20240520, 1, len(ids))
    (folder / f"train_{shard}.bin").write_bytes(header + np.roll(ids, 1).tobytes())


def write_json_lines(folder: Path, shard: int, ids: np.ndarray, lengths: np.ndarray) -> None:
    with (folder / f"{shard}.jsonl").open("w") as file:
        file.writelines(
            json.dumps({"input_ids": each.tolist()}) + "\n" for each in np.split(ids, lengths.cumsum()[:-1])
        )


LAYOUTS = {"Megatron": write_megatron, "datatrove": write_datatrove, "llm.c": write_llmc}


def write_corpus(folder: Path, write: Callable[..., None], documents: int, mean_length: int) -> None:
    """Write random documents of log-normal lengths, the same in every layout."""
    rng = np.random.default_rng(0)
    for shard, first in enumerate(range(0, documents, DOCUMENTS_IN_A_SHARD)):
        count = min(DOCUMENTS_IN_A_SHARD, documents - first)
        lengths = rng.lognormal(np.log(mean_length) - 0.5, 1, count).astype(np.int64) + 2
        ids = rng.integers(EOS, size=lengths.sum(), dtype=np.uint16)
        ids[lengths.cumsum() - 1] = EOS
        write(folder, shard, ids, lengths)


@functools.cache
def tokenizer() -> PreTrainedTokenizerBase:
    backend = Tokenizer(models.WordLevel({str(index): index for index in range(VOCAB_SIZE)}, unk_token="0"))
    return TokenizersBackend(tokenizer_object=backend, eos_token=str(EOS))


def packed(corpus: Corpus) -> Any:
    return rows_for(corpus.tokenize(tokenizer(), workers=1), tokenizer(), PackingCollator(ROW), seed=0, training=True)


def start(folder: Path, progress: float) -> float:
    """Return the seconds until the batch at this share of the second epoch, or of the first if it is 0."""
    began = time.perf_counter()
    rows = packed(Corpus(folder).hold_out()[0])
    first = int(progress * len(rows))
    rows.batch(int(progress > 0), range(first, first + BATCH))
    return time.perf_counter() - began


def megabytes_added(folder: Path) -> float:
    """Return the most memory that a start and a hundred batches add, as sampled every millisecond."""

    def used() -> int:
        return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    def watch() -> None:
        while not done.wait(0.001):
            samples.append(used())

    samples, done = [used()], threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    rows = packed(Corpus(folder).hold_out()[0])
    for first in np.linspace(0, len(rows) - 1, 100, dtype=int).tolist():
        rows.batch(0, range(first, first + BATCH))
    done.set()
    return (max(*samples, used()) - samples[0]) * 1024 / 1e6


def in_a_fork(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def measure_starts(layout: str, documents: int, repeats: int) -> list[object]:
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as caches:
        folder = Path(data)
        in_a_fork(write_corpus, folder, LAYOUTS[layout], documents, SHORT)
        os.environ["HF_PRETRAIN_CACHE"] = f"{caches}/timed"
        first = in_a_fork(start, folder, 0)
        later = [statistics.median(in_a_fork(start, folder, at) for _ in range(repeats)) for at in (0, 0.7)]
        os.environ["HF_PRETRAIN_CACHE"] = f"{caches}/watched"
        memory = [in_a_fork(megabytes_added, folder) for _ in range(2)]
    return [layout, f"{documents:,}", *map(duration, (first, *later)), ", ".join(f"{each:.0f} MB" for each in memory)]


def measure_loading(documents: int, repeats: int) -> list[list[object]]:
    """Load a whole epoch of the same documents from each layout, and from the token cache, by turns."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HF_PRETRAIN_CACHE"] = f"{scratch}/cache"
        sides = {}
        for name, write in {"token cache": write_json_lines, **LAYOUTS}.items():
            (folder := Path(scratch, name)).mkdir()
            write_corpus(folder, write, documents, LONG)
            sides[name] = packed(Corpus(folder))
        speeds, fills = {name: list[float]() for name in sides}, {}
        for epoch in range(repeats):
            for name, rows in sides.items():
                began = time.perf_counter()
                batches = (rows.batch(epoch, range(first, first + BATCH)) for first in range(0, len(rows), BATCH))
                tokens = sum(sum(batch.lengths) for batch in batches)
                speeds[name].append(tokens / (time.perf_counter() - began))
                fills[name] = tokens / (len(rows) * ROW)
    return [[name, f"{statistics.median(speeds[name]) / 1e6:.1f}", f"{fills[name]:.2%}"] for name in sides]


def compare(settings: Settings) -> Report:
    sizes, loaded, repeats = ([1000], 100, 1) if settings.quick else ([1_000_000, 10_000_000], 20_000, 5)
    tokenizer()
    with mock.patch.dict(os.environ):
        starts = [measure_starts(name, size, repeats) for name in LAYOUTS for size in sizes]
        loading = measure_loading(loaded, repeats)
    header = ["layout", "documents", "first start", "second start", "resuming", "memory at the first, and later"]
    paragraphs = [
        markdown_table(header, starts),
        f"Loading {loaded:,} documents, of {LONG} tokens on average, into rows of {ROW:,}:",
        markdown_table(["from", "million tokens a second", "fill"], loading),
    ]
    return Report(paragraphs, {}, packages=["numpy"])
