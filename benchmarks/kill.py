"""Kills each recipe at seeded random moments, runs the same command again, and compares with an unbroken run.

python -m benchmarks.kill [--trials 20] [SET-UP...]

A trial is two SIGKILLs and a run to the end. One kill falls anywhere in the run, and the other inside a save. In
the damaged set-ups each kill also spoils a file of the newest checkpoint, which must still be there at the end.
"""

import argparse
import gc
import importlib
import multiprocessing.connection
import os
import random
import socket
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.timing import markdown_table
from hf_pretrain.files.checkpoints import Manifest, checkpoints_in, fault_of, is_unfinished
from hf_pretrain.trainers.callbacks import curves

_TEXT = "--hidden_size 32 --max_length 64 --per_device_train_batch_size 4 --gradient_accumulation_steps 2"
RECIPES = {
    "pretrain_rwkv": _TEXT,
    "pretrain_rwkv7": f"{_TEXT} --head_dim 16",
    "pretrain_open_llama": f"{_TEXT} --intermediate_size 48",
    "pretrain_baichuan": f"{_TEXT} --intermediate_size 48 --streaming",
    "pretrain_geneformer": "--hidden_size 32 --max_length 32 --dropout 0.1 --gradient_accumulation_steps 2",
    "classify_cells": "--hidden_size 32 --max_length 32 --dropout 0.1",
    "classify_genes": "--hidden_size 32 --max_length 32 --dropout 0.1 --max_cells 200",
    "train_ppo": "--config ppo-throughput-tiny --save_strategy steps --ppo_epochs 3 --target 0.1 --scale_reward running"
    " --reward_fn benchmarks.kill:variety",
    "train_grpo": "--per_device_train_batch_size 8 --num_generations 4 --num_iterations 3 --beta 0.1 --log_completions"
    " --eval_on_start false --reward_funcs benchmarks.kill:variety",
}
_SHARED = "--max_steps 12 --save_steps 2 --save_total_limit 1 --eval_strategy no --disable_tqdm true"
_FSDP = "--fsdp"
# What a run would otherwise import as it goes, which takes longer than its steps.
_PRELOADED = [
    *(f"hf_pretrain.recipes.{recipe}" for recipe in RECIPES),
    *("datasets", "deepspeed", "numba", "peft"),
]


@dataclass(frozen=True)
class SetUp:
    recipe: str
    flags: str = ""
    processes: int = 1
    is_damaged: bool = False


SET_UPS = {recipe: SetUp(recipe) for recipe in RECIPES} | {
    "background": SetUp("pretrain_baichuan", "--save_in_background"),
    "damaged": SetUp("pretrain_open_llama", "--save_total_limit 2", is_damaged=True),
    "fsdp": SetUp("pretrain_open_llama", _FSDP, processes=2),
    "fsdp-background-damaged": SetUp(
        "pretrain_open_llama", f"{_FSDP} --save_in_background --save_total_limit 2", processes=2, is_damaged=True
    ),
}


@dataclass
class Outcome:
    exact: int = 0
    kills: int = 0
    half_written: int = 0
    """Kills that left a checkpoint which was incomplete."""
    damaged: int = 0


def variety(outputs: list[str]) -> list[int]:
    return [len(set(output)) for output in outputs]


class Job:
    """A set-up's command, on processes that are forked from a server which has done the imports."""

    def __init__(self, set_up: SetUp, output: Path) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        self.processes = [
            context.Process(target=_run_recipe, args=(set_up, output, rank, port)) for rank in range(set_up.processes)
        ]
        for process in self.processes:
            process.start()

    def runs_on_after(self, seconds: float | None) -> bool:
        """Wait that long, or until a process ends. Return whether none has."""
        return not multiprocessing.connection.wait([process.sentinel for process in self.processes], seconds)

    def kill(self, chance: random.Random) -> None:
        """Kill one process and, a moment later, the others, as a launcher does."""
        for process in chance.sample(self.processes, len(self.processes)):
            process.kill()
            process.join()


def run_trials(name: str, trials: int, folder: Path) -> Outcome:
    set_up = SET_UPS[name]
    _run_to_the_end(set_up, folder / "warm-up")  # Fills the caches, so that the next run takes the usual time.
    seconds = _run_to_the_end(set_up, folder / "unbroken")
    expected, outcome = (folder / "unbroken/model.safetensors").read_bytes(), Outcome()
    for trial in range(trials):
        chance, output, damaged = random.Random(trial), folder / f"trial-{trial}", set()
        for inside_a_save in chance.sample([True, False], 2):
            job = Job(set_up, output)
            while set_up.is_damaged and len(_complete(output)) < 2 and job.runs_on_after(0.01):
                pass  # With nothing to fall back on, the run would rightly be refused.
            span = seconds / 4 if set_up.is_damaged else seconds
            if inside_a_save:
                _wait_for_a_save(job, output, after=chance.uniform(0, span / 2))
            outcome.kills += job.runs_on_after(chance.uniform(0, 0.01 if inside_a_save else span))
            job.kill(chance)
            outcome.half_written += any(map(is_unfinished, checkpoints_in(output)))
            if set_up.is_damaged and len(complete := _complete(output)) > 1:
                damaged.add(_damage(complete[0], chance))
        _run_to_the_end(set_up, output)
        outcome.damaged += len(damaged)
        are_kept = all(data in map(Path.read_bytes, output.rglob(file)) for file, data in damaged)
        outcome.exact += are_kept and (output / "model.safetensors").read_bytes() == expected
    return outcome


def _complete(output: Path) -> list[Path]:
    return [path for path in checkpoints_in(output) if fault_of(path) is None]


def _damage(checkpoint: Path, chance: random.Random) -> tuple[str, bytes]:
    """Spoil one file, at the same size, and return its name and contents."""
    files = Manifest.read(checkpoint).files or {}
    path = checkpoint / chance.choice([name for name in files if not name.endswith("config.json")])  # May be edited.
    data = bytearray(path.read_bytes())
    at = chance.choice([place for place, byte in enumerate(data) if byte])
    if chance.random() < 0.5:
        data[at] ^= 1 << chance.randrange(8)
    else:
        data[at : at + 4096] = bytes(len(data[at : at + 4096]))
    path.write_bytes(data)
    return path.name, bytes(data)


def _wait_for_a_save(job: Job, output: Path, after: float) -> None:
    job.runs_on_after(after)
    before = set(output.glob("checkpoint-*"))
    while before.issuperset(output.glob("checkpoint-*")) and job.runs_on_after(0.001):
        pass


def _run_to_the_end(set_up: SetUp, output: Path) -> float:
    job, start = Job(set_up, output), time.perf_counter()
    job.runs_on_after(None)
    for process in job.processes:
        process.join(30)  # It would wait much longer for one that has failed.
    job.kill(random.Random(0))
    if any(process.exitcode for process in job.processes):
        raise RuntimeError(f"{set_up} failed:\n{output.with_suffix('.log').read_text(encoding='utf-8')}")
    return time.perf_counter() - start


def _run_recipe(set_up: SetUp, output: Path, rank: int, port: int) -> None:
    gc.freeze()  # Otherwise many kills would fall in a collection of all that the libraries import.
    os.environ["HF_PRETRAIN_CACHE"] = str(output.parent / "cache")
    curves.plot_log = lambda *_, **__: None  # Drawing would take a third of the run, and of the kills.
    if set_up.processes > 1:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(set_up.processes)))
    with output.with_suffix(".log").open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    flags = f"{_SHARED} {RECIPES[set_up.recipe]} {set_up.flags}".split()
    importlib.import_module(f"hf_pretrain.recipes.{set_up.recipe}").main([*flags, "--output_dir", str(output)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SET-UP", help=f"by default all of: {', '.join(SET_UPS)}")
    parser.add_argument("--trials", type=int, default=20)
    options, rows = parser.parse_args(), []
    if unknown := [name for name in options.names if name not in SET_UPS]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(SET_UPS)}")
    for name in options.names or SET_UPS:
        with tempfile.TemporaryDirectory() as folder:
            outcome = run_trials(name, options.trials, Path(folder))
        rows.append(
            [name, f"{outcome.exact} of {options.trials}", outcome.kills, outcome.half_written, outcome.damaged]
        )
    print(markdown_table(["set-up", "same weights", "kills", "left a half-written checkpoint", "damaged files"], rows))


if __name__ == "__main__":
    main()
