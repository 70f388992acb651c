"""Compiled blocks on several processes, which is how a preset runs on GPUs."""

import pytest
import torch

from tests.distributed.test_sharding import assert_like_one_process, finish, new_trainer, start


def compiled(folder, run, engine):
    """With activation checkpointing, a CPU compiles block by block as a GPU does."""
    settings = {"activation_checkpointing": True, "max_steps": 2, "save_strategy": "no", "eval_strategy": "no"}
    if engine is None:
        return finish(new_trainer(folder, run, **settings))
    settings["torch_compile_backend"] = "aot_eager"
    logs = finish(new_trainer(folder, run, None if engine == "ddp" else engine, **settings))
    counters = torch._dynamo.utils.counters
    print(f"graphs: {counters['stats']['unique_graphs']}, breaks: {counters['graph_break'].total()}")
    return logs


@pytest.mark.parametrize("engine", ["ddp", "zero2", "zero3"])
def test_equals_one_uncompiled_process(engine, tmp_path):
    start("llama", tmp_path)
    output = assert_like_one_process(compiled, tmp_path, engine)
    assert "graphs: 1, breaks: 0" in output
    assert ("fuses only the norms" in output) == (engine == "zero3")
