"""A training step of the 6-layer Geneformer in fp32 with its dropout, against the stock Trainer.

python -m benchmarks.geneformer_step [--cells DATASET]
"""

import argparse
from functools import partial
from typing import Any

import numpy as np
from datasets import Dataset, load_from_disk
from transformers import BertConfig, BertForMaskedLM, DataCollatorForLanguageModeling, Trainer, TrainingArguments

from benchmarks.steps import measure_steps
from benchmarks.timing import describe_machine, markdown_table
from hf_pretrain import GeneformerTrainer
from hf_pretrain.data.cells.vocabulary import GeneVocabulary

VOCAB, BATCH, GENES = 25_426, 4, 1000
MODEL: dict[str, Any] = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "hidden_act": "relu",
    "hidden_dropout_prob": 0.02,
    "attention_probs_dropout_prob": 0.02,
}


def choose_cells(folder: str | None) -> list[list[int]]:
    """Of nearly one length, which leaves the stock Trainer almost no padding to pay for."""
    if folder is None:
        rng = np.random.default_rng(0)
        return [(rng.permutation(VOCAB - 2)[: GENES - 5 * row] + 2).tolist() for row in range(BATCH)]
    cells = load_from_disk(folder)["input_ids"]
    return sorted((cell for cell in cells if len(cell) <= GENES), key=len)[-BATCH:]


def build(ours: bool, stock_collator: bool, cells: list[list[int]], settings: dict[str, Any]) -> Trainer:
    tokens = ["<pad>", "<mask>", *(f"gene{number}" for number in range(VOCAB - 2))]
    vocabulary = GeneVocabulary.load({token: token_id for token_id, token in enumerate(tokens)})
    trainer = partial(GeneformerTrainer, token_dictionary=vocabulary) if ours else Trainer
    return trainer(
        model=BertForMaskedLM(BertConfig(vocab_size=VOCAB, **MODEL)),
        args=TrainingArguments(per_device_train_batch_size=BATCH, **settings),
        data_collator=DataCollatorForLanguageModeling(vocabulary.tokenizer()) if stock_collator else None,
        train_dataset=Dataset.from_dict({"input_ids": cells}),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", help="A dataset tokenised with the V1 dictionary. By default, random genes.")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    cells = choose_cells(options.cells)
    contenders = {
        "Trainer": partial(build, False, True, cells),
        "GeneformerTrainer": partial(build, True, False, cells),
        "GeneformerTrainer, stock collator": partial(build, True, True, cells),
    }
    results = measure_steps(contenders, steps=3, rounds=options.rounds)
    stock = results["Trainer"]
    rows = [
        (
            name,
            r.time,
            f"{stock.time.median / r.time.median:.1f}x",
            r.memory,
            f"{r.added_bytes / stock.added_bytes:.2f}",
        )
        for name, r in results.items()
    ]
    print(describe_machine())
    print(f"{'Real' if options.cells else 'Random'} cells of {[len(cell) for cell in cells]} genes\n")
    print(markdown_table(["", "step", "speed", "added memory", "of stock"], rows))


if __name__ == "__main__":
    main()
