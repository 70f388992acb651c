"""A training step of a small Llama on a packed row, against the stock Trainer and TRL's SFTTrainer."""

import importlib.util
import itertools
import sys
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer, models
from transformers import (
    DataCollatorWithFlattening,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)

from benchmarks.harness import chunked_loss
from benchmarks.harness.matmuls import LIMIT, Matmul, attention, multiply_alone, trained
from benchmarks.harness.race import race
from benchmarks.harness.report import Headline, Report
from benchmarks.harness.settings import Settings, install_peer, real_data
from benchmarks.harness.training import OURS, STOCK, Training, plain_and_compiled
from benchmarks.harness.turns import Side

TRL_VERSION = "1.20.0"
TRL, HEADS = "TRL 1.20", 4
TEXT, TOKENIZER = "text/wikitext2_valid.txt", "tokenizers/4w_cn_vocab_wudao15.model"


class Sizes(NamedTuple):
    layers: int = 4
    width: int = 256
    inner: int = 688
    vocab: int = 64_000
    lengths: tuple[int, ...] = (96, 131, 164, 197, 223, 251, 278, 296, 322, 351, 384, 419, 463, 521)

    @classmethod
    def of(cls, settings: Settings) -> "Sizes":
        return cls(2, 32, 64, 500, (9, 23, 32)) if settings.quick else cls()

    @property
    def row(self) -> int:
        return sum(self.lengths)


def llama(sizes: Sizes) -> LlamaForCausalLM:
    shape = {"hidden_size": sizes.width, "intermediate_size": sizes.inner, "num_hidden_layers": sizes.layers}
    config = LlamaConfig(vocab_size=sizes.vocab, max_position_embeddings=sizes.row, num_attention_heads=HEADS, **shape)
    return LlamaForCausalLM(config)


def documents(sizes: Sizes) -> list[dict[str, list[int]]]:
    """One row's worth, so that every step of every side has the same tokens, and their losses must agree."""
    if (text := real_data(TEXT)) and (tokenizer := real_data(TOKENIZER)):
        ids = SentencePieceProcessor(str(tokenizer)).encode(text.read_text(encoding="utf-8")[: 10 * sizes.row])
        tokens = iter([token % sizes.vocab for token in ids])
    else:
        tokens = iter(np.random.default_rng(0).integers(3, sizes.vocab, sizes.row).tolist())
    return [{"input_ids": list(itertools.islice(tokens, length))} for length in sizes.lengths]


def ours(sizes: Sizes, keywords: dict[str, Any]) -> Trainer:
    model, args = llama(sizes), TrainingArguments(per_device_train_batch_size=1, **keywords)
    from hf_pretrain import CausalLMTrainer

    return CausalLMTrainer(model=model, args=args, train_dataset=documents(sizes), max_length=sizes.row)


def stock(sizes: Sizes, keywords: dict[str, Any], liger: bool = False, chunked: bool = False) -> Trainer:
    return Trainer(
        model=chunked_loss.CausalLM(llama(sizes)) if chunked else llama(sizes),
        args=TrainingArguments(per_device_train_batch_size=len(sizes.lengths), use_liger_kernel=liger, **keywords),
        data_collator=DataCollatorWithFlattening(),
        train_dataset=documents(sizes),
    )


def trl(sizes: Sizes, keywords: dict[str, Any]) -> Trainer:
    model = llama(sizes)
    sys.path.insert(0, str(install_peer("trl", TRL_VERSION)))
    from trl import SFTConfig, SFTTrainer

    words = Tokenizer(models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, unk_token="<pad>"))
    plain = {"activation_checkpointing": False, "learning_rate": TrainingArguments.learning_rate}
    trainer = SFTTrainer(
        model=model,
        args=SFTConfig(per_device_train_batch_size=1, packing=True, max_length=sizes.row, **plain, **keywords),
        train_dataset=Dataset.from_list(documents(sizes)),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>"),
    )
    assert [len(row["input_ids"]) for row in trainer.train_dataset] == [sizes.row]
    assert not trainer.args.activation_checkpointing
    return trainer


def matmuls(sizes: Sizes) -> list[Matmul]:
    layers, width, inner, vocab, lengths = sizes
    forward = [
        Matmul(sizes.row, width, width, 4 * layers),
        Matmul(sizes.row, width, inner, 2 * layers),
        Matmul(sizes.row, inner, width, layers),
        Matmul(sizes.row - len(lengths), width, vocab),
    ]
    for length in lengths:
        forward += attention(length, length, width // HEADS, HEADS, layers, causal=True)
    return trained(forward)


def has_liger(settings: Settings) -> bool:
    return settings.device == "cuda" and importlib.util.find_spec("liger_kernel") is not None


def setups(settings: Settings) -> dict[str, Training]:
    sizes = Sizes.of(settings)
    plain = {STOCK: Training(partial(stock, sizes), settings)}
    if chunked_loss.IS_AVAILABLE:
        plain[f"{STOCK}, chunked loss"] = Training(partial(stock, sizes, chunked=True), settings)
    others = {TRL: Training(partial(trl, sizes), settings)}
    if has_liger(settings):
        others[f"{STOCK}, Liger"] = Training(partial(stock, sizes, liger=True), settings)
    return plain_and_compiled(plain) | others


def sides(settings: Settings) -> dict[str, Side]:
    sizes = Sizes.of(settings)
    limit = partial(multiply_alone, matmuls(sizes), settings)
    return {OURS: Training(partial(ours, sizes), settings), **setups(settings), LIMIT: limit}


def compare(settings: Settings) -> Report:
    results, peer, tables = race(sides(settings), settings, seconds=90)
    sizes = Sizes.of(settings)
    model = f"{sizes.layers} layers of width {sizes.width}"
    data = "WikiText-2" if real_data(TEXT) and real_data(TOKENIZER) else "random tokens (stand-ins for text)"
    about = (
        f"{model} in {settings.precision}, with a vocabulary of {sizes.vocab:,}, on a row of {sizes.row:,} tokens in "
        f"{len(sizes.lengths)} documents of {data}."
    )
    losses = "{:.4f} and {:.4f}".format(*(results[name].notes["loss"] for name in (OURS, peer)))
    detail = f"{model}, a row of {sizes.row:,}, {settings.precision}"
    return Report(
        [about, *tables, f"The last losses of hf_pretrain and its peer are {losses}."],
        results,
        Headline("Packed Llama", detail, [OURS, peer]),
        ["liger-kernel"] if has_liger(settings) else [],
    )
