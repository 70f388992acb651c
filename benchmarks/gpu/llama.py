"""Llama 1.1B on packed rows, against the stock Trainer with variable-length flash attention."""

import importlib.util
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    DataCollatorWithFlattening,
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainingArguments,
)

from benchmarks.gpu.bars import LLAMA
from benchmarks.gpu.comparison import (
    LAPS,
    REHEARSED_LAYERS,
    Comparison,
    Result,
    best_peer,
    compile_backend,
    compiled,
    our_mfu,
    speedup,
)
from benchmarks.harness.settings import Settings
from benchmarks.harness.training import OURS, STOCK, Training
from benchmarks.harness.turns import Side

OURS_LIGER, STOCK_LIGER, STOCK_COMPILED = f"{OURS}, Liger, not compiled", f"{STOCK}, Liger", f"{STOCK}, compiled"


class Sizes(NamedTuple):
    """By default TinyLlama's."""

    layers: int = 22
    width: int = 2048
    inner: int = 5632
    heads: int = 32
    key_heads: int = 4
    vocab: int = 32_000
    # A row's documents. Each takes over half of the room that is left, so best-fit packing finds these very rows.
    lengths: tuple[int, ...] = (2113, 1031, 523, 269, 107, 53)
    rows: int = 4
    steps_per_lap: int = 4


TINY = Sizes(1, 32, 64, 4, 2, 96, lengths=(9, 5, 2), rows=1, steps_per_lap=1)


def llama(sizes: Sizes, device: str = "cuda") -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=sizes.vocab,
        hidden_size=sizes.width,
        intermediate_size=sizes.inner,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.key_heads,
        max_position_embeddings=sum(sizes.lengths),
        use_cache=False,
    )
    with torch.device(device):
        return LlamaForCausalLM(config)


def documents(sizes: Sizes) -> list[dict[str, list[int]]]:
    rng, rows = np.random.default_rng(0), sizes.rows * sizes.steps_per_lap * (LAPS + 2)
    return [{"input_ids": rng.integers(3, sizes.vocab, length).tolist()} for length in sizes.lengths * rows]


def ours(sizes: Sizes, liger: bool, keywords: dict[str, Any]) -> Trainer:
    from hf_pretrain import CausalLMTrainer

    fusion = {"use_liger_kernel": True} if liger else compiled()
    args = TrainingArguments(per_device_train_batch_size=sizes.rows, **fusion, **keywords)
    return CausalLMTrainer(llama(sizes), args, train_dataset=documents(sizes), max_length=sum(sizes.lengths))


def flash_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, scaling: float, **kwargs: Any
) -> tuple[Tensor, None]:
    """transformers' "flash_attention_2" on a flattened batch, through the copy of that kernel which torch ships.

    Takes (1, heads, tokens, head size), and returns (1, tokens, heads, head size).
    """
    inputs = (x.squeeze(0).transpose(0, 1).to(torch.bfloat16) for x in (query, key, value))
    layout = (kwargs[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))
    output = torch.ops.aten._flash_attention_forward(*inputs, *layout, 0.0, True, False, scale=scaling)[0]
    return output.unsqueeze(0), None


def stock(sizes: Sizes, liger: bool, keywords: dict[str, Any]) -> Trainer:
    """It gets a step's documents as one row, in the same layout at every step, so it never has to recompile."""
    AttentionInterface.register("torch_varlen", flash_attention)
    model = llama(sizes)
    model.config._attn_implementation = "torch_varlen"
    if not liger:
        # `torch_compile=True` fuses much the same, but traces each of the 22 layers, which would not fit the time.
        for block in [*model.model.layers, model.model.norm]:
            block.compile(backend=compile_backend())
        model.loss_function = torch.compile(model.loss_function, backend=compile_backend())
    args = TrainingArguments(
        per_device_train_batch_size=sizes.rows * len(sizes.lengths),
        train_sampling_strategy="sequential",
        accelerator_config={"non_blocking": True},
        use_liger_kernel=liger,
        **keywords,
    )
    collator = DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    return Trainer(model, args, collator, train_dataset=documents(sizes))


def sides(sizes: Sizes, settings: Settings) -> dict[str, Side]:
    builders = {OURS: partial(ours, sizes, False), STOCK_COMPILED: partial(stock, sizes, False)}
    if importlib.util.find_spec("liger_kernel"):
        builders |= {STOCK_LIGER: partial(stock, sizes, True), OURS_LIGER: partial(ours, sizes, True)}
    return {name: Training(build, settings, sizes.steps_per_lap) for name, build in builders.items()}


def figures(results: Mapping[str, Result]) -> dict[str, float | None]:
    best = best_peer(results, STOCK_LIGER, STOCK_COMPILED)
    return {
        "llama_speed": speedup(results, STOCK_LIGER, STOCK_COMPILED),
        "llama_memory": None if best is None else results[OURS].measurement.peak_bytes / best.measurement.peak_bytes,
        "llama_mfu": our_mfu(results),
    }


def comparisons(settings: Settings) -> list[Comparison]:
    from hf_pretrain.trainers.base.flops import FlopCounter

    sizes = TINY if settings.quick else Sizes()
    lengths = sizes.lengths * sizes.rows * sizes.steps_per_lap
    about = (
        f"{sizes.layers} layers of width {sizes.width:,}. A step is {sizes.rows} x {sum(sizes.lengths):,} random "
        f"tokens, in documents of {min(lengths):,} to {max(lengths):,}."
    )
    flops = FlopCounter(llama(sizes, "meta"), causal=True)(lengths)
    rehearsals = sides(sizes._replace(layers=min(sizes.layers, REHEARSED_LAYERS)), settings)
    return [Comparison(LLAMA, about, sides(sizes, settings), sum(lengths), flops, figures, rehearsals)]
