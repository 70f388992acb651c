"""Geneformer V2-104M on cells of real lengths, against the stock Trainer with its batches grouped by length."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import (
    BertConfig,
    BertForMaskedLM,
    DataCollatorForLanguageModeling,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)

from benchmarks.gpu.bars import GENEFORMER
from benchmarks.gpu.comparison import (
    REHEARSED_LAYERS,
    Comparison,
    Result,
    compile_backend,
    compiled,
    preset,
    speedup,
    step_arguments,
)
from benchmarks.harness.settings import Settings
from benchmarks.harness.training import OURS, STOCK, Training
from benchmarks.harness.turns import Side

STOCK_COMPILED = f"{STOCK}, compiled"
SPECIAL_TOKENS = ["<pad>", "<mask>", "<cls>", "<eos>"]
# Every fifth percentile of the lengths of 3,774 blood cells (Zheng et al. 2017), as Geneformer's tokenizer gives them.
PERCENTILES = np.array(
    [151, 346, 393, 419, 444, 467, 487, 511, 533, 558, 580, 610, 642, 680, 723, 788, 879, 1030, 1237, 1486, 2048]
)
# transformers' `LengthGroupedSampler` sorts 50 batches at a time. A lap is one such group.
REAL = {"vocab_size": 20_275, "steps_per_lap": 50, "shrink": 1, "workers": 4}
TINY = {"vocab_size": 96, "steps_per_lap": 2, "shrink": 24, "workers": 0, "per_device_train_batch_size": 3}
TINY |= {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}

Sizes = Mapping[str, Any]


def lengths_of(sizes: Sizes) -> list[int]:
    """A lap's cells, longest first."""
    count = sizes["per_device_train_batch_size"] * sizes["steps_per_lap"]
    lengths = np.quantile(PERCENTILES, (np.arange(count, 0, -1) - 0.5) / count) / sizes["shrink"]
    return lengths.round().astype(int).tolist()


def dictionary(sizes: Sizes) -> dict[str, int]:
    genes = [f"gene{number}" for number in range(len(SPECIAL_TOKENS), sizes["vocab_size"])]
    return {token: token_id for token_id, token in enumerate(SPECIAL_TOKENS + genes)}


def cells(sizes: Sizes) -> Dataset:
    rng, genes = np.random.default_rng(0), np.arange(len(SPECIAL_TOKENS), sizes["vocab_size"])
    first, last = SPECIAL_TOKENS.index("<cls>"), SPECIAL_TOKENS.index("<eos>")
    rows = [[first, *rng.choice(genes, length - 2, replace=False).tolist(), last] for length in lengths_of(sizes)]
    return Dataset.from_dict({"input_ids": rows})


def bert(sizes: Sizes, device: str = "cuda") -> BertForMaskedLM:
    names = ("vocab_size", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    config = BertConfig(
        hidden_act="relu",
        max_position_embeddings=sizes["max_length"],
        hidden_dropout_prob=sizes["dropout"],
        attention_probs_dropout_prob=sizes["dropout"],
        **{name: sizes[name] for name in names},
    )
    with torch.device(device):
        return BertForMaskedLM(config)


def ours(sizes: Sizes, keywords: dict[str, Any]) -> Trainer:
    from hf_pretrain import GeneformerTrainer

    args = TrainingArguments(**step_arguments(sizes), **compiled(), **keywords)
    return GeneformerTrainer(bert(sizes), args, train_dataset=cells(sizes), token_dictionary=dictionary(sizes))


def stock(sizes: Sizes, is_compiled: bool, keywords: dict[str, Any]) -> Trainer:
    """Padding to a multiple of 64 leaves few shapes, so cuDNN has a plan for each before the timing starts."""
    model = bert(sizes)
    if is_compiled:
        for block in [*model.bert.encoder.layer, model.cls]:
            block.compile(backend=compile_backend(), dynamic=True)
    args = TrainingArguments(
        train_sampling_strategy="sequential",  # The cells are sorted already.
        accelerator_config={"non_blocking": True},
        dataloader_num_workers=sizes["workers"],
        dataloader_persistent_workers=sizes["workers"] > 0,
        **step_arguments(sizes),
        **keywords,
    )
    words = Tokenizer(models.WordLevel(dictionary(sizes), unk_token="<pad>"))
    roles = dict(zip(["pad_token", "mask_token", "cls_token", "eos_token"], SPECIAL_TOKENS, strict=True))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, **roles)
    collator = DataCollatorForLanguageModeling(tokenizer, pad_to_multiple_of=64)
    return Trainer(model, args, collator, train_dataset=cells(sizes))


def sides(sizes: Sizes, settings: Settings) -> dict[str, Side]:
    builders = {
        OURS: partial(ours, sizes),
        STOCK: partial(stock, sizes, False),
        STOCK_COMPILED: partial(stock, sizes, True),
    }
    return {name: Training(build, settings, sizes["steps_per_lap"]) for name, build in builders.items()}


def figures(results: Mapping[str, Result]) -> dict[str, float | None]:
    return {"geneformer_speed": speedup(results, STOCK, STOCK_COMPILED)}


def comparisons(settings: Settings) -> list[Comparison]:
    from hf_pretrain.trainers.base.flops import FlopCounter

    sizes = preset("geneformer-v2-104m") | (TINY if settings.quick else REAL)
    lengths = lengths_of(sizes)
    about = (
        f"{sizes['num_hidden_layers']} layers of width {sizes['hidden_size']}, with dropout. A step is "
        f"{sizes['per_device_train_batch_size']} cells of random genes, {min(lengths):,} to {max(lengths):,} long."
    )
    flops = FlopCounter(bert(sizes, "meta"), causal=False)(lengths)
    rehearsals = sides(sizes | {"num_hidden_layers": REHEARSED_LAYERS}, settings)
    return [Comparison(GENEFORMER, about, sides(sizes, settings), sum(lengths), flops, figures, rehearsals)]
