"""A training step of RWKV L6-D512 in fp32, against transformers' RWKV under the stock Trainer.

python -m benchmarks.rwkv_step
"""

from functools import partial
from typing import Any

import torch
from transformers import RwkvConfig, RwkvForCausalLM, Trainer, TrainingArguments

from benchmarks.steps import measure_steps
from benchmarks.timing import describe_machine, markdown_table
from hf_pretrain import CausalLMTrainer, Rwkv4Config, Rwkv4ForCausalLM

SIZES: dict[str, Any] = {"vocab_size": 205, "hidden_size": 512, "num_hidden_layers": 6, "context_length": 1024}
BATCH, LENGTH = 2, 1024


def build(ours: bool, length: int, settings: dict[str, Any]) -> Trainer:
    rows = torch.randint(SIZES["vocab_size"], (BATCH * settings["max_steps"], length))
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    args = TrainingArguments(per_device_train_batch_size=BATCH, **settings)
    if ours:
        model = Rwkv4ForCausalLM(Rwkv4Config(**SIZES | {"context_length": length}))
        return CausalLMTrainer(model=model, args=args, train_dataset=dataset, max_length=length)
    return Trainer(model=RwkvForCausalLM(RwkvConfig(**SIZES)), args=args, train_dataset=dataset)


def main() -> None:
    contenders = {
        f"transformers, {BATCH} x {LENGTH}": partial(build, False, LENGTH),
        f"hf_pretrain, {BATCH} x {LENGTH}": partial(build, True, LENGTH),
        f"hf_pretrain, {BATCH} x {10 * LENGTH}": partial(build, True, 10 * LENGTH),
    }
    results = measure_steps(contenders, steps=3, rounds=2)
    stock, ours, longer = results.values()
    print(describe_machine(), end="\n\n")
    print(markdown_table(["", "step", "added memory"], [(name, r.time, r.memory) for name, r in results.items()]))
    print(f"\nAgainst transformers: {stock.time.median / ours.time.median:.1f}x")
    print(
        f"At 10 times the length: {longer.time.median / ours.time.median:.1f} times the time, "
        f"{longer.added_bytes / ours.added_bytes:.1f} times the added memory"
    )


if __name__ == "__main__":
    main()
