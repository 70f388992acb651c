"""Whether a stream's memory and its time to resume stay flat as the corpus grows.

python -m benchmarks.streaming

The corpus is one zstd file of synthetic documents of about 300 tokens: a single shard is the hardest case for resuming.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from transformers import TrainingArguments

from benchmarks.steps import in_new_process, resident_bytes
from benchmarks.timing import describe_machine, markdown_table
from hf_pretrain import CausalLMTrainer, Rwkv4Config, Rwkv4ForCausalLM
from hf_pretrain.data.text import Corpus, demo_text
from hf_pretrain.formats.sentencepiece_training import train_sentencepiece
from hf_pretrain.formats.tokenizers import load_tokenizer

SMALL, LARGE = 12_000, 120_000
EARLY, LATE = 1_000, 100_000
ROUNDS = 5


def write_corpus(path: Path, documents: int) -> None:
    rng, words = np.random.default_rng(0), np.array(demo_text().read_text(encoding="utf-8").split(), dtype=object)
    with pa.output_stream(str(path), compression="zstd") as file:
        for length in rng.integers(100, 350, documents):
            file.write(json.dumps({"text": " ".join(rng.choice(words, length))}).encode() + b"\n")


def trainer_for(folder: Path, documents: int) -> CausalLMTrainer:
    tokenizer = load_tokenizer(folder / "tokenizer")
    return CausalLMTrainer(
        model=Rwkv4ForCausalLM(
            Rwkv4Config(vocab_size=len(tokenizer), hidden_size=8, num_hidden_layers=1, context_length=4096)
        ),
        args=TrainingArguments(folder / "run", use_cpu=True, max_steps=10**6, per_device_train_batch_size=1),
        train_dataset=Corpus(folder / f"{documents}.jsonl.zst").stream(tokenizer),
        max_length=4096,
    )


def read_through(folder: Path, documents: int) -> tuple[int, int]:
    """Load an epoch, saving the position on the way. Returns the peak memory, and the memory before."""
    stream, seen, marks = trainer_for(folder, documents).get_train_dataloader(), 0, [EARLY, LATE]
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")
    for batch in stream:
        seen += len(batch.lengths)
        if marks and seen >= marks[0]:
            (checkpoint := folder / f"{documents}-after-{marks.pop(0)}").mkdir()
            stream.save(checkpoint)
        if seen >= documents:
            break
    return resident_bytes(peak=True), before


def time_resuming(folder: Path, after: int) -> tuple[float, float]:
    """Seconds to the first batch, and to the 512th, by when the saved rows are used up and the file is read again."""
    started = time.perf_counter()
    stream: Any = trainer_for(folder, LARGE).get_train_dataloader()
    stream.load(folder / f"{LARGE}-after-{after}")
    times = [time.perf_counter() - started for _ in zip(range(512), stream, strict=False)]
    return times[0], times[-1]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        train_sentencepiece(Corpus(demo_text()).texts(), 4000).save_pretrained(folder / "tokenizer")
        memory = {}
        for documents in SMALL, LARGE:
            write_corpus(folder / f"{documents}.jsonl.zst", documents)
            memory[documents] = in_new_process(read_through, folder, documents)
        time_resuming(folder, EARLY)
        rounds = [[time_resuming(folder, after) for after in (EARLY, LATE)] for _ in range(ROUNDS)]

    print(describe_machine(), end="\n\n")
    rows = [
        (f"{n:,}", f"{peak / 2**20:.0f} MiB", f"{(peak - base) / 2**20:.0f} MiB") for n, (peak, base) in memory.items()
    ]
    print(markdown_table(["documents", "peak memory", "added by streaming"], rows))
    print(f"\nAt 10 times the corpus: {memory[LARGE][0] / memory[SMALL][0]:.3f} times the peak memory\n")
    early, late = ([statistics.median(turn[side][which] for turn in rounds) for which in (0, 1)] for side in (0, 1))
    rows = [(f"{n:,}", f"{t[0] * 1e3:.0f} ms", f"{t[1] * 1e3:.0f} ms") for n, t in [(EARLY, early), (LATE, late)]]
    print(markdown_table(["resuming after", "first batch", "512 batches"], rows))
    print(f"\nLate against early: {late[0] / early[0]:.2f} to the first batch, {late[1] / early[1]:.2f} to the 512th")


if __name__ == "__main__":
    main()
