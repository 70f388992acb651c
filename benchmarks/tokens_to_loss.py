"""Tokens and time to a given loss: the stock Trainer with AdamW, against CausalLMTrainer with Muon.

A Llama of 418,272 parameters trains on 32 rows of 128 tokens a step, on one thread. Every run has its own full
schedule, and all sides see the same rows in the same order for a seed. The loss is over 512 held-out rows.
"""

import argparse
import math
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from benchmarks.timing import describe_machine, markdown_table
from hf_pretrain import CausalLMTrainer, MuonConfig
from hf_pretrain.data.text import Corpus
from hf_pretrain.optim import zero_output_projections

VOCAB_SIZE, LENGTH, BATCH_SIZE, HELD_OUT_ROWS = 1024, 128, 32, 512
SIZES = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 3}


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


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tokens_to_loss", description=__doc__)
    parser.add_argument("data", nargs="+", help="files of documents, as a recipe's --data")
    parser.add_argument("--steps", type=int, default=256, help="of the two AdamW baselines")
    parser.add_argument("--shares", type=float, nargs="+", default=[1 / 3, 1 / 2, 2 / 3], help="of them, for Muon")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--sweep", action="store_true", help="run the baselines at half and twice their rates instead")
    options = parser.parse_args(argv)
    torch.set_num_threads(1)
    rows, held_out = read_rows(options.data)
    print(f"{describe_machine(['torch', 'transformers'])}\n{rows.size:,} training tokens\n")

    if options.sweep:
        runs = [(side, side.rate * factor, options.steps) for side in (STOCK, TUNED) for factor in (0.5, 2)]
    else:
        runs = [(side, side.rate, options.steps) for side in (STOCK, TUNED)]
        runs += [(MUON, MUON.rate, int(share * options.steps)) for share in options.shares]
    results: list[list[Result]] = [[] for _ in runs]
    for seed in options.seeds:  # The sides take turns, so that a slow spell of the machine hits all alike.
        for (side, rate, steps), found in zip(runs, results, strict=True):
            found.append(run(side, rate, steps, seed, rows, held_out))

    table = []
    for (side, rate, steps), found in zip(runs, results, strict=True):
        loss, seconds, share = map(statistics.fmean, zip(*found, strict=True))
        losses = ", ".join(f"{result.loss:.3f}" for result in found)
        tokens = f"{steps * BATCH_SIZE * LENGTH:,}"
        table.append([side.name, rate, tokens, losses, f"{loss:.3f}", f"{seconds:.1f}", f"{share:.1%}"])
    print(markdown_table(["side", "rate", "tokens", "loss by seed", "mean", "seconds", "optimizer / step"], table))


if __name__ == "__main__":
    main()
