"""Runs a function on several real processes, with the environment that a launcher gives them.

The processes are forked from a server that has imported the libraries once, so each launch starts clean and at once.
The function must be importable, and its arguments and result picklable.
"""

import gc
import multiprocessing
import multiprocessing.connection
import os
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from hf_pretrain.distributed.launching import prepare_launch
from tests.overheads import remember_package_metadata

_SERVER = multiprocessing.get_context("forkserver")
_OURS = [f"hf_pretrain.{name}" for name in ("runs.text", "runs.cells", "runs.ppo", "trainers.causal_lm")]
_LIBRARIES = ["anndata", "datasets", "deepspeed", "numba", "peft", "pytest", "torch._inductor.compile_fx"]
_SERVER.set_forkserver_preload([*_OURS, *_LIBRARIES])


class Outcome(NamedTuple):
    status: int
    result: Any
    output: str


def launch(function, *arguments, **layout):
    """Each process's result. They must all succeed."""
    outcomes = outcomes_of(function, *arguments, **layout)
    assert not any(outcome.status for outcome in outcomes), "\n".join(outcome.output for outcome in outcomes)
    return [outcome.result for outcome in outcomes]


def outcomes_of(function, *arguments, processes=2, machines=1, timeout=300):
    """How each process ended. One that still runs after `timeout`, or long after another has failed, is killed."""
    per_machine = processes // machines
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(per_machine)}
    with tempfile.TemporaryDirectory() as name:
        files = [(Path(name, f"{rank}.result"), Path(name, f"{rank}.log")) for rank in range(processes)]
        started = []
        try:
            for rank, paths in enumerate(files):
                environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank % per_machine)}
                started.append(_SERVER.Process(target=_run, args=(function, arguments, environment, *paths)))
                started[-1].start()
            _wait(started, time.monotonic() + timeout)
        finally:
            for process in filter(lambda process: process.is_alive(), started):
                process.kill()
                process.join()
        return [
            Outcome(
                process.exitcode,
                torch.load(result, weights_only=False) if result.exists() else None,
                log.read_text(errors="replace") if log.exists() else "",
            )
            for process, (result, log) in zip(started, files, strict=True)
        ]


def launched_arguments(output_dir, **settings):
    """`TrainingArguments` as a recipe makes them, so `deepspeed` may be a name such as "zero3". Build models after."""
    from transformers import TrainingArguments

    settings = {"output_dir": str(output_dir), "disable_tqdm": True, **settings}
    prepare_launch(settings)
    return TrainingArguments(**settings)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _wait(processes, deadline):
    while (running := [process.sentinel for process in processes if process.is_alive()]) and (
        left := deadline - time.monotonic()
    ) > 0:
        multiprocessing.connection.wait(running, left)
        if any(process.exitcode for process in processes):
            deadline = min(deadline, time.monotonic() + 30)


def _run(function, arguments, environment, result, log):
    gc.freeze()  # accelerate and DeepSpeed run full collections, which would walk all that the libraries import.
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    remember_package_metadata()
    # A picture takes longer than a tiny model's whole run.
    mock.patch("hf_pretrain.trainers.callbacks.curves.plot_log", lambda history, path, figures: path.touch()).start()
    if ops := sys.modules.get("deepspeed.ops"):
        ops.__compatible_ops__ = {}  # Filling this table takes seconds, and only an inference kernel is looked up.
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    torch.save(function(*arguments), result)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
