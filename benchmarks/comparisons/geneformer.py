"""A training step of the 6-layer Geneformer with its dropout, against the stock Trainer."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset, load_from_disk
from transformers import BertConfig, BertForMaskedLM, DataCollatorForLanguageModeling, Trainer, TrainingArguments

from benchmarks.harness import chunked_loss
from benchmarks.harness.matmuls import LIMIT, Matmul, attention, multiply_alone, trained
from benchmarks.harness.race import race
from benchmarks.harness.report import Headline, Report
from benchmarks.harness.settings import Settings, real_data
from benchmarks.harness.training import OURS, STOCK, Training, plain_and_compiled
from benchmarks.harness.turns import Side

VOCAB, BATCH, HEADS, MASKED = 25_426, 4, 4, 0.15
CELLS = "cells/pbmc_facs_2048.dataset"


class Sizes(NamedTuple):
    layers: int = 6
    width: int = 256
    genes: int = 1000

    @classmethod
    def of(cls, settings: Settings) -> "Sizes":
        return cls(2, 16, 30) if settings.quick else cls()


def choose_cells(genes: int) -> list[list[int]]:
    """Of nearly one length, which leaves the stock Trainer almost no padding to pay for."""
    if folder := real_data(CELLS):
        cells = load_from_disk(str(folder))
        nearest = np.abs(np.array(cells["length"][:]) - genes).argsort(stable=True)[:BATCH]
        return [cells[int(row)]["input_ids"][:genes] for row in nearest]
    rng = np.random.default_rng(0)
    return [(rng.permutation(VOCAB - 2)[: genes - 5 * row] + 2).tolist() for row in range(BATCH)]


def bert(sizes: Sizes) -> BertForMaskedLM:
    config = BertConfig(
        vocab_size=VOCAB,
        hidden_size=sizes.width,
        intermediate_size=2 * sizes.width,
        num_hidden_layers=sizes.layers,
        num_attention_heads=HEADS,
        max_position_embeddings=2048,
        hidden_act="relu",
        hidden_dropout_prob=0.02,
        attention_probs_dropout_prob=0.02,
    )
    return BertForMaskedLM(config)


def cells(sizes: Sizes) -> Dataset:
    return Dataset.from_dict({"input_ids": choose_cells(sizes.genes)})


def dictionary() -> dict[str, int]:
    tokens = ["<pad>", "<mask>", *(f"gene{number}" for number in range(VOCAB - 2))]
    return {token: token_id for token_id, token in enumerate(tokens)}


def ours(sizes: Sizes, keywords: dict[str, Any]) -> Trainer:
    from hf_pretrain import GeneformerTrainer

    args = TrainingArguments(per_device_train_batch_size=BATCH, **keywords)
    return GeneformerTrainer(bert(sizes), args, train_dataset=cells(sizes), token_dictionary=dictionary())


def stock(sizes: Sizes, collator: Any, chunked: bool, keywords: dict[str, Any]) -> Trainer:
    model = chunked_loss.MaskedLM(bert(sizes)) if chunked else bert(sizes)
    return Trainer(model, TrainingArguments(per_device_train_batch_size=BATCH, **keywords), collator, cells(sizes))


def matmuls(sizes: Sizes) -> list[Matmul]:
    """But for its keys and values, the last layer is needed only at the masked genes. So is the output layer."""
    layers, width, lengths = sizes.layers, sizes.width, [len(cell) for cell in choose_cells(sizes.genes)]
    tokens, masked = sum(lengths), round(MASKED * sum(lengths))
    forward = [Matmul(tokens, width, width, 4 * layers - 2), Matmul(masked, width, width, 3)]
    for rows, count in (tokens, layers - 1), (masked, 1):
        forward += [Matmul(rows, width, 2 * width, count), Matmul(rows, 2 * width, width, count)]
    for length in lengths:
        forward += attention(length, length, width // HEADS, HEADS, layers - 1)
        forward += attention(round(MASKED * length), length, width // HEADS, HEADS, 1)
    return trained([*forward, Matmul(masked, width, VOCAB)])


def setups(settings: Settings) -> dict[str, Training]:
    from hf_pretrain.data.cells.vocabulary import GeneVocabulary

    collator = DataCollatorForLanguageModeling(GeneVocabulary.load(dictionary()).tokenizer(), mlm_probability=MASKED)
    build = partial(stock, Sizes.of(settings), collator)
    plain = {STOCK: Training(partial(build, False), settings)}
    if chunked_loss.IS_AVAILABLE:
        plain[f"{STOCK}, chunked loss"] = Training(partial(build, True), settings)
    return plain_and_compiled(plain)


def sides(settings: Settings) -> dict[str, Side]:
    sizes = Sizes.of(settings)
    limit = partial(multiply_alone, matmuls(sizes), settings)
    return {OURS: Training(partial(ours, sizes), settings), **setups(settings), LIMIT: limit}


def compare(settings: Settings) -> Report:
    results, peer, tables = race(sides(settings), settings, seconds=70)
    sizes = Sizes.of(settings)
    model, batch = f"{sizes.layers} layers of width {sizes.width}", f"cells of about {sizes.genes:,} genes"
    data = f"real blood {batch} (Zheng et al. 2017)" if real_data(CELLS) else f"random {batch} (stand-ins)"
    headline = Headline("Geneformer", f"{model}, {BATCH} {batch}, {settings.precision}", [OURS, peer])
    about = f"{model} in {settings.precision}, on {BATCH} {data}."
    return Report([about, *tables], results, headline, ["numba"])
