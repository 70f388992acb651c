"""Kills each recipe at seeded random moments, runs the same command again, and compares with an unbroken run.

python -m benchmarks.kill [--trials 20] [RECIPE...]

A trial is two SIGKILLs and a run to the end. One kill falls anywhere in the run, and the other inside a save.
"""

import argparse
import importlib
import multiprocessing
import os
import random
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path

from benchmarks.timing import markdown_table
from hf_pretrain.files.checkpoints import checkpoints_in, fault_of

_TEXT = "--hidden_size 32 --max_length 64 --per_device_train_batch_size 4 --gradient_accumulation_steps 2"
RECIPES = {
    "pretrain_rwkv": _TEXT,
    "pretrain_open_llama": f"{_TEXT} --intermediate_size 48",
    "pretrain_baichuan": f"{_TEXT} --intermediate_size 48 --streaming",
    "pretrain_geneformer": "--hidden_size 32 --max_length 32 --dropout 0.1 --gradient_accumulation_steps 2",
    "classify_cells": "--hidden_size 32 --max_length 32 --dropout 0.1",
    "train_ppo": "--config ppo-throughput-tiny --save_strategy steps --ppo_epochs 3 --target 0.1 --scale_reward running"
    " --reward_fn benchmarks.kill:variety",
}
_SHARED = "--max_steps 12 --save_steps 2 --save_total_limit 1 --eval_strategy no --disable_tqdm true"
_PRELOADED = ["hf_pretrain.trainers.causal_lm", "datasets", "numba", "matplotlib.figure", "peft"]


@dataclass
class Outcome:
    exact: int = 0
    kills: int = 0
    half_written: int = 0
    """Kills that left a checkpoint which was incomplete."""


def variety(outputs: list[str]) -> list[int]:
    return [len(set(output)) for output in outputs]


def run_trials(recipe: str, trials: int, folder: Path) -> Outcome:
    _run_to_the_end(recipe, folder / "warm-up")  # Fills the caches, so that the next run takes the usual time.
    seconds = _run_to_the_end(recipe, folder / "unbroken")
    expected, outcome = (folder / "unbroken/model.safetensors").read_bytes(), Outcome()
    for trial in range(trials):
        chance, output = random.Random(trial), folder / f"trial-{trial}"
        for inside_a_save in chance.sample([True, False], 2):
            process = _start(recipe, output)
            if inside_a_save:
                _wait_for_a_save(process, output, after=chance.uniform(0, seconds / 2))
            process.join(chance.uniform(0, 0.01 if inside_a_save else seconds))
            outcome.kills += process.is_alive()
            process.kill()
            process.join()
            outcome.half_written += any(map(fault_of, checkpoints_in(output)))
        _run_to_the_end(recipe, output)
        outcome.exact += (output / "model.safetensors").read_bytes() == expected
    return outcome


def _wait_for_a_save(process: BaseProcess, output: Path, after: float) -> None:
    process.join(after)
    before = set(output.glob("checkpoint-*"))
    while process.is_alive() and before.issuperset(output.glob("checkpoint-*")):
        time.sleep(0.001)


def _run_to_the_end(recipe: str, output: Path) -> float:
    process, start = _start(recipe, output), time.perf_counter()
    process.join()
    if process.exitcode:
        raise RuntimeError(f"{recipe} failed:\n{output.with_suffix('.log').read_text(encoding='utf-8')}")
    return time.perf_counter() - start


def _start(recipe: str, output: Path) -> BaseProcess:
    context = multiprocessing.get_context("forkserver")  # Imports once, where each new interpreter would take seconds.
    context.set_forkserver_preload(_PRELOADED)
    process = context.Process(target=_run_recipe, args=(recipe, output))
    process.start()
    return process


def _run_recipe(recipe: str, output: Path) -> None:
    os.environ["HF_PRETRAIN_CACHE"] = str(output.parent / "cache")
    with output.with_suffix(".log").open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    flags = f"{_SHARED} {RECIPES[recipe]}".split()
    importlib.import_module(f"hf_pretrain.recipes.{recipe}").main([*flags, "--output_dir", str(output)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(RECIPES))
    parser.add_argument("--trials", type=int, default=20)
    options, rows = parser.parse_args(), []
    for recipe in options.recipes:
        with tempfile.TemporaryDirectory() as folder:
            outcome = run_trials(recipe, options.trials, Path(folder))
        rows.append([recipe, f"{outcome.exact} of {options.trials}", outcome.kills, outcome.half_written])
    print(markdown_table(["recipe", "same weights", "kills", "left a half-written checkpoint"], rows))


if __name__ == "__main__":
    main()
