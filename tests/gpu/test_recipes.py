"""Each pretraining recipe on a CUDA device, in a real preset's settings at a small size."""

import importlib.util
import json

import pytest

from hf_pretrain.runs import Run
from tests.gpu import simulated
from tests.gpu.observer import observe_steps
from tests.gpu.training import COMPILE_BACKEND

DECODER = "--vocab_size 400 --hidden_size 32 --intermediate_size 64 --num_attention_heads 2 --max_length 64"
# The recipe, the flags that shrink the preset, the real data, and the kernel that mixes tokens.
PRESETS = {
    "lm-125m": ("pretrain_lm", f"{DECODER} --head_dim 16", "text/binidx/wikitext.jsonl", "flash_backward"),
    "baichuan2-13b": ("pretrain_baichuan", DECODER, "text/binidx/wikitext.jsonl", "flash_backward"),
    "open-llama-13b": ("pretrain_open_llama", DECODER, "text/binidx/wikitext.jsonl", "flash_backward"),
    "rwkv-L24-D1024": (
        "pretrain_rwkv",
        "--hidden_size 16 --max_length 16 --head_qk_dim 8",
        "text/tinyshakespeare.txt",
        "replay",
    ),
    "rwkv7-0.4b": (
        "pretrain_rwkv7",
        "--vocab_size 320 --hidden_size 16 --head_dim 16 --max_length 16 --windows",
        "text/binidx/wikitext.jsonl",
        "chunk_dplr_bwd_kernel_dhu",
    ),
    "geneformer-v2-104m": (
        "pretrain_geneformer",
        "--hidden_size 32 --intermediate_size 64 --num_attention_heads 2 --max_length 64",
        "cells/pbmc_facs.h5ad",
        "flash_backward",
    ),
}
SHORT = "--num_hidden_layers 2 --per_device_train_batch_size 2 --gradient_accumulation_steps 1 --max_steps 4"
SHORT += " --eval_strategy no --logging_steps 4 --logging_first_step false --save_strategy no --disable_tqdm true"


@pytest.fixture
def data_flags(request):
    """Names the real data where there is any. Elsewhere a recipe trains on its own demonstration data."""
    try:
        folder = request.getfixturevalue("shared") / "data"
    except pytest.skip.Exception:
        return lambda name: []
    return lambda name: ["--data", str(folder / name)]


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_trains_on_its_tuned_path(preset, data_flags, tmp_path, monkeypatch, caplog):
    recipe, flags, data, kernel = PRESETS[preset]
    if recipe == "pretrain_rwkv7" and (simulated.is_active() or not importlib.util.find_spec("fla")):
        pytest.skip("needs fla-core, and is too slow in Triton's interpreter")
    train, observed = Run.train, []

    def observed_train(run, trainer):
        with observe_steps(trainer) as steps:
            train(run, trainer)
        observed.extend(steps)
        assert trainer.args.bf16
        assert trainer.args.device.type == "cuda"

    monkeypatch.setattr(Run, "train", observed_train)
    monkeypatch.setattr(Run, "show_sample", lambda *args: None)
    argv = [
        *f"--config {preset} {flags} {SHORT}".split(),
        *data_flags(data),
        "--torch_compile_backend",
        COMPILE_BACKEND,
    ]
    importlib.import_module(f"hf_pretrain.recipes.{recipe}").main([*argv, "--output_dir", str(tmp_path / "run")])

    first, *middle, _ = observed
    assert first.graphs
    assert not first.graph_breaks
    for step in middle:
        assert step.kernels[kernel] == (4 if kernel == "replay" else 2), step.kernels
        assert step.waits.total() == 1, step.waits
        assert not (step.graphs or step.graph_breaks or step.recompiles)
    assert not [message for message in caplog.messages if "slower" in message or "uncompiled" in message]
    logged = json.loads((tmp_path / "run/trainer_state.json").read_text())["log_history"][0]
    assert 0 < logged["mfu"] < 1
