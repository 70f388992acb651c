"""Tokens and time to a given loss: the stock Trainer with AdamW, against CausalLMTrainer with Muon.

A Llama of 418,272 parameters trains on 32 rows of 128 tokens a step. Every run has its own full
schedule, and all sides see the same rows in the same order for a seed. The loss is over 512 held-out rows.
"""

import argparse
import math
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from benchmarks.harness.memory import reuse_freed_memory
from benchmarks.harness.report import Report
from benchmarks.harness.settings import Settings, real_data
from benchmarks.timing import describe_machine, markdown_table
from hf_pretrain import CausalLMTrainer, MuonConfig
from hf_pretrain.data.text import Corpus
from hf_pretrain.optim import zero_output_projections

VOCAB_SIZE, LENGTH, BATCH_SIZE, HELD_OUT_ROWS = 1024, 128, 32, 512
SIZES = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 3}
STEPS, SHARES, SEEDS = 256, (1 / 3, 1 / 2), (0, 1, 2)
DATA = "text/part-pile-1.jsonl.zst"


@dataclass(frozen=True)
class Side:
    name: str
    rate: float
    """The best of a sweep on the Pile's sample. `--sweep` tries half and twice as much too."""
    tuned: bool = False
    """Warm-up-stable-decay, betas of 0.8 and 0.95, and zeroed output projections."""
    muon: bool = False


STOCK, TUNED, MUON = Side("stock", 3e-3), Side("tuned AdamW", 3e-3, tuned=True), Side("Muon", 3e-2, True, True)
MUON_CONFIG = MuonConfig(initial_momentum=0.8, embedding_rate_scale=2, output_rate_scale=0.4, norm_rate_scale=0.1)


Run = tuple[Side, float, int]
"""A side, its rate and its steps."""


class Result(NamedTuple):
    loss: float
    seconds: float
    optimizer_share: float


class OptimizerClock(TrainerCallback):
    """Adds up the time in whole steps, and in the optimizer alone."""

    steps = optimizer = 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.steps -= time.perf_counter()

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.optimizer -= time.perf_counter()

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.optimizer += time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.steps += time.perf_counter()


def read_rows(paths: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the training rows and the held-out ones, from every tenth document, in a new byte-level BPE."""
    texts = list(Corpus(paths).texts())
    training, held_out = [text for index, text in enumerate(texts) if index % 10], texts[::10]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    settings: dict[str, Any] = {"vocab_size": VOCAB_SIZE, "special_tokens": ["<eos>"], "initial_alphabet": alphabet}
    tokenizer.train_from_iterator(training, trainers.BpeTrainer(**settings, show_progress=False))

    def rows(documents: list[str]) -> np.ndarray:
        tokens = np.concatenate([[*encoded.ids, 0] for encoded in tokenizer.encode_batch(documents)])
        return tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH)

    return rows(training), np.random.default_rng(0).permutation(rows(held_out))[:HELD_OUT_ROWS]


def run(side: Side, rate: float, steps: int, seed: int, rows: np.ndarray, held_out: np.ndarray) -> Result:
    """Train one model. The time covers making the trainer and all of `train()`, but not the evaluation."""
    torch.manual_seed(seed)
    config = LlamaConfig(vocab_size=VOCAB_SIZE, max_position_embeddings=LENGTH, **SIZES)
    model, clock = LlamaForCausalLM(config), OptimizerClock()
    order = np.resize(np.random.default_rng(seed).permutation(len(rows)), steps * BATCH_SIZE)
    data = [{"input_ids": row, "labels": row} for row in rows[order].tolist()]
    settings: dict[str, Any] = {"learning_rate": rate, "max_steps": steps, "warmup_steps": math.ceil(0.05 * steps)}
    if side.tuned:
        zero_output_projections(model)
        decay = {"num_decay_steps": round(0.4 * steps), "decay_type": "linear"}
        settings |= {"lr_scheduler_type": "warmup_stable_decay", "lr_scheduler_kwargs": decay}
        settings |= {"warmup_steps": math.ceil(0.02 * steps), "adam_beta1": 0.8, "adam_beta2": 0.95}
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "seed": seed}
        batches = {"per_device_train_batch_size": BATCH_SIZE, "train_sampling_strategy": "sequential"}
        args = TrainingArguments(folder, **settings, **quiet, **batches)
        started = time.perf_counter()
        if side.tuned:
            muon = side.muon and MUON_CONFIG
            trainer = CausalLMTrainer(model, args, train_dataset=data, max_length=LENGTH, muon=muon)
        else:
            trainer = Trainer(model, args, train_dataset=data)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(clock)
        trainer.train()
        seconds = time.perf_counter() - started
    with torch.no_grad():
        batches_of_ids = torch.from_numpy(held_out).split(BATCH_SIZE)
        total = sum(model.eval()(ids, labels=ids).loss.item() * len(ids) for ids in batches_of_ids)
    return Result(total / len(held_out), seconds, clock.optimizer / clock.steps)


def schedule(steps: int, shares: Sequence[float]) -> list[Run]:
    """The two baselines for all the steps, and Muon for each share of them."""
    baselines = [(side, side.rate, steps) for side in (STOCK, TUNED)]
    return baselines + [(MUON, MUON.rate, int(share * steps)) for share in shares]


def measure(paths: Sequence[str], runs: Sequence[Run], seeds: Sequence[int]) -> str:
    """Train every run with every seed, on one thread, and return the table."""
    torch.set_num_threads(1)
    reuse_freed_memory()
    rows, held_out = read_rows(paths)
    results: list[list[Result]] = [[] for _ in runs]
    for seed in seeds:  # The sides take turns, so that a slow spell of the machine hits all alike.
        for (side, rate, steps), found in zip(runs, results, strict=True):
            found.append(run(side, rate, steps, seed, rows, held_out))

    table = []
    for (side, rate, steps), found in zip(runs, results, strict=True):
        loss, seconds, share = map(statistics.fmean, zip(*found, strict=True))
        losses = ", ".join(f"{result.loss:.3f}" for result in found)
        tokens = f"{steps * BATCH_SIZE * LENGTH:,}"
        table.append([side.name, rate, tokens, losses, f"{loss:.3f}", f"{seconds:.1f}", f"{share:.1%}"])
    return markdown_table(["side", "rate", "tokens", "loss by seed", "mean", "seconds", "optimizer / step"], table)


def compare(settings: Settings) -> Report:
    if not (path := real_data(DATA)):
        raise FileNotFoundError(f"{DATA} is absent, and no stand-in for text would give a meaningful loss.")
    steps, seeds = (6, SEEDS[:1]) if settings.quick else (STEPS, SEEDS)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # It changes its process's settings.
        table = pool.submit(measure, [str(path)], schedule(steps, SHARES), seeds).result()
    return Report(["On Python's documentation, in fp32 on one thread of the CPU.", table], {})


def main(argv: Sequence[str] | None = None) -> None:
    """Run on another corpus, or sweep the baselines' rates."""
    parser = argparse.ArgumentParser("python -m benchmarks.comparisons.tokens_to_loss", description=__doc__)
    parser.add_argument("data", nargs="+", help="files of documents, as a recipe's --data")
    parser.add_argument("--steps", type=int, default=STEPS, help="of the two AdamW baselines")
    parser.add_argument("--shares", type=float, nargs="+", default=SHARES, help="of them, for Muon")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--sweep", action="store_true", help="run the baselines at half and twice their rates instead")
    options = parser.parse_args(argv)
    runs = schedule(options.steps, options.shares)
    if options.sweep:
        runs = [(side, side.rate * factor, options.steps) for side in (STOCK, TUNED) for factor in (0.5, 2)]
    table = measure(options.data, runs, options.seeds)
    print(f"{describe_machine(['torch', 'transformers'])}\n\n{table}")


if __name__ == "__main__":
    main()
