"""RWKV-4 L24-D1024 in its preset's settings, and its WKV kernel alone against flash-linear-attention's."""

import importlib.util
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer, TrainingArguments

from benchmarks.comparisons import wkv
from benchmarks.comparisons.rwkv import VOCAB
from benchmarks.gpu.bars import RWKV
from benchmarks.gpu.comparison import (
    REHEARSED_LAYERS,
    Comparison,
    compiled,
    our_mfu,
    preset,
    speedup,
    step_arguments,
    time_calls,
)
from benchmarks.harness.settings import Settings
from benchmarks.harness.training import OURS, Training
from benchmarks.harness.turns import Clock, Side

FLA = "flash-linear-attention"
TINY = {"num_hidden_layers": 2, "hidden_size": 16, "head_qk_dim": 8, "max_length": 8, "per_device_train_batch_size": 1}

Sizes = Mapping[str, Any]


def rwkv(sizes: Sizes, device: str = "cuda") -> PreTrainedModel:
    from hf_pretrain import Rwkv4Config, Rwkv4ForCausalLM

    shape = {name: sizes[name] for name in ("num_hidden_layers", "hidden_size", "head_qk_dim")}
    with torch.device(device):
        return Rwkv4ForCausalLM(Rwkv4Config(vocab_size=VOCAB, context_length=sizes["max_length"], **shape))


def ours(sizes: Sizes, keywords: dict[str, Any]) -> Trainer:
    from hf_pretrain import CausalLMTrainer

    windows = torch.randint(VOCAB, (sizes["per_device_train_batch_size"] * keywords["max_steps"], sizes["max_length"]))
    args = TrainingArguments(**step_arguments(sizes), **compiled(), **keywords)
    dataset = [{"input_ids": window} for window in windows.tolist()]
    return CausalLMTrainer(rwkv(sizes), args, train_dataset=dataset, max_length=sizes["max_length"])


def training(sizes: Sizes, settings: Settings) -> Comparison:
    from hf_pretrain.trainers.base.flops import FlopCounter

    rows, length, steps = sizes["per_device_train_batch_size"], sizes["max_length"], 1 if settings.quick else 8
    lengths = [length] * rows * steps
    shallow = {**sizes, "num_hidden_layers": REHEARSED_LAYERS}
    return Comparison(
        title=RWKV,
        about=f"{sizes['num_hidden_layers']} layers of width {sizes['hidden_size']:,}, with headQK. A step is "
        f"{rows} x {length:,} random tokens of {VOCAB}.",
        sides={OURS: Training(partial(ours, sizes), settings, steps)},
        tokens=sum(lengths),
        flops=FlopCounter(rwkv(sizes, "meta"), causal=True)(lengths),
        figures=lambda results: {"rwkv_mfu": our_mfu(results)},
        rehearsals={OURS: Training(partial(ours, shallow), settings, steps)},
    )


def kernel_calls(function: wkv.Implementation, shape: wkv.Shape, settings: Settings, clock: Clock) -> None:
    """In fp32, a kernel must first agree with the textbook loop, which also shows that it is called correctly."""
    wkv.check("the kernel", function, wkv.unbind_loop, wkv.random_inputs((2, 8, shape[2]), torch.float32, "cuda"))
    inputs = wkv.random_inputs(shape, settings.dtype, "cuda")
    time_calls(partial(wkv.forward_and_backward, function, inputs, torch.randn_like(inputs[3])), settings, clock)


def kernel(sizes: Sizes, settings: Settings) -> Comparison:
    shape = sizes["per_device_train_batch_size"], sizes["max_length"], sizes["hidden_size"]
    functions: dict[str, wkv.Implementation] = {OURS: partial(wkv.ours, backend="triton")}
    if importlib.util.find_spec("fla"):
        functions[FLA] = wkv.fla
    sides: dict[str, Side] = {name: partial(kernel_calls, each, shape, settings) for name, each in functions.items()}
    return Comparison(
        title="WKV alone",
        about="Forward and backward at batch {}, length {:,} and width {:,}.".format(*shape),
        sides=sides,
        tokens=shape[0] * shape[1],
        flops=None,
        figures=lambda results: {"wkv_speed": speedup(results, FLA)},
        rehearsals=sides,
    )


def comparisons(settings: Settings) -> list[Comparison]:
    sizes = preset("rwkv-L24-D1024") | (TINY if settings.quick else {})
    return [training(sizes, settings), kernel(sizes, settings)]
