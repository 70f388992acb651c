"""A training step of a small Llama on packed rows in fp32, against the stock Trainer and TRL's SFTTrainer.

python -m benchmarks.packed_llama
"""

import importlib.util
from typing import Any

import numpy as np
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, Trainer, TrainingArguments

from benchmarks.steps import measure_steps
from benchmarks.timing import describe_machine, markdown_table
from hf_pretrain import CausalLMTrainer, PackingCollator

VOCAB, ROW, STEPS = 64_000, 4096, 3
SIZES = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4}
# Documents of about 300 tokens that fill a row exactly.
LENGTHS = [96, 131, 164, 197, 223, 251, 278, 296, 322, 351, 384, 419, 463, 521]
INSTALL_TRL = "pip install --no-deps --target build/trl trl==1.20.0, and run with PYTHONPATH=build/trl"


def llama() -> LlamaForCausalLM:
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB, max_position_embeddings=ROW, **SIZES))


def documents() -> list[dict[str, list[int]]]:
    """One row's worth, so that every step of every contender has the same real tokens, and their losses must agree."""
    rng = np.random.default_rng(0)
    return [{"input_ids": rng.integers(3, VOCAB, length).tolist()} for length in LENGTHS]


def stock(settings: dict[str, Any]) -> Trainer:
    return Trainer(
        model=llama(),
        args=TrainingArguments(per_device_train_batch_size=len(LENGTHS), **settings),
        data_collator=PackingCollator(ROW),
        train_dataset=documents(),
    )


def trl(settings: dict[str, Any]) -> Trainer:
    from trl import SFTConfig, SFTTrainer

    words = Tokenizer(models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, unk_token="<pad>"))
    plain = {"bf16": False, "activation_checkpointing": False, "learning_rate": TrainingArguments.learning_rate}
    trainer = SFTTrainer(
        model=llama(),
        args=SFTConfig(per_device_train_batch_size=1, packing=True, max_length=ROW, **plain, **settings),
        train_dataset=Dataset.from_list(documents()),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>"),
    )
    assert [len(row["input_ids"]) for row in trainer.train_dataset] == [ROW]
    assert not trainer.args.activation_checkpointing
    return trainer


def ours(settings: dict[str, Any]) -> Trainer:
    args = TrainingArguments(per_device_train_batch_size=1, **settings)
    return CausalLMTrainer(model=llama(), args=args, train_dataset=documents(), max_length=ROW)


def main() -> None:
    contenders = {"hf_pretrain": ours, "Trainer": stock}
    if importlib.util.find_spec("trl"):
        contenders["SFTTrainer"] = trl
    results = measure_steps(contenders, steps=STEPS, rounds=2)
    print(describe_machine(["torch", "transformers", "trl"]), end="\n\n")
    header = ["", "step", "tokens per second", "added memory", "last loss"]
    rows = [
        (name, result.time, f"{ROW / result.time.median:,.0f}", result.memory, f"{result.losses[-1]:.4f}")
        for name, result in results.items()
    ]
    print(markdown_table(header, rows), end="\n\n")
    fast = results.pop("hf_pretrain")
    for name, result in results.items():
        speed, memory = result.time.median / fast.time.median, fast.added_bytes / result.added_bytes
        print(f"Against {name}: {speed:.2f}x the tokens per second, in {memory:.0%} of the added memory")
    if "SFTTrainer" not in results:
        print(f"To compare with TRL: {INSTALL_TRL}.")


if __name__ == "__main__":
    main()
