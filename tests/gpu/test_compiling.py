"""What the compiler of blocks does on a CUDA device, apart from any model."""

from types import SimpleNamespace

import pytest
import torch
from accelerate.utils import TorchDynamoPlugin
from torch._inductor.select_algorithm import create_precompile_key
from torch.utils.checkpoint import checkpoint
from transformers.utils import enable_tf32

from hf_pretrain.fastpaths.compiling import Compiler


def new_compiler(**options):
    state = SimpleNamespace(dynamo_plugin=TorchDynamoPlugin(**options))
    accelerator = SimpleNamespace(state=state, device=torch.device("cuda"))
    return Compiler(accelerator, torch.nn.Identity(), wanted=True, gathers_weights=False)


def square(values):
    return values * values


def test_a_recomputation_runs_the_graph_of_its_forward_pass(monkeypatch):
    """As when documents run as separate batches: the second shape makes a graph that also fits the first."""
    calls, compile = [], torch.compile

    def backend(graph, inputs):
        def run(*args):
            calls.append(graph)
            return graph(*args)

        return run

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=backend))
    compiler = new_compiler(backend="eager")
    batches = [torch.ones(length, device="cuda", requires_grad=True) for length in (3, 5)]
    results = [
        compiler.run(square, batch, checkpoint=lambda *args: checkpoint(*args, use_reentrant=False))
        for batch in batches
    ]
    torch.cat(results).sum().backward()
    static, dynamic, *recomputed = calls
    assert static is not dynamic
    assert recomputed == [dynamic, static]


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_no_mode_records_cuda_graphs(mode, monkeypatch, caplog):
    chosen = {}
    monkeypatch.setattr(torch, "compile", lambda function, **options: chosen.update(options) or function)
    new_compiler(backend="inductor", mode=mode).run(square, 2)
    settings = torch._inductor.list_mode_options(chosen.get("mode", "default"))
    assert not settings.get("triton.cudagraphs")
    assert settings.get("max_autotune", False) == (mode == "max-autotune")
    assert "rules out CUDA graphs" in caplog.text


def test_the_backend_of_cuda_graphs_is_ignored(caplog):
    assert not new_compiler(backend="cudagraphs").enabled
    assert "rules out CUDA graphs" in caplog.text


def test_the_autotuner_can_read_the_precision_that_trainer_set():
    enable_tf32(True)
    new_compiler(backend="inductor", mode="max-autotune-no-cudagraphs")
    assert "high" in create_precompile_key("mm", "inputs", []).split(":")
