"""Runs a text recipe's tiny preset, and sets its held-out loss beside that of token frequencies alone.

python -m benchmarks.text_recipes {baichuan,open_llama} --data PATH... --tokenizer_path FILE [recipe flags]
"""

import importlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.timing import describe_machine
from hf_pretrain.data.text.packing import PackingPlan
from hf_pretrain.data.text.stores import DocumentStore
from hf_pretrain.formats.tokenizers import load_tokenizer
from hf_pretrain.runs import parse_arguments
from hf_pretrain.runs.text import load_documents


def targets(documents: DocumentStore, max_length: int) -> np.ndarray:
    """Every token but the first of each piece, as in training."""
    pieces = documents.read(range(len(documents)), [0] * len(documents), documents.lengths)
    return np.concatenate([np.delete(document.input_ids, np.s_[::max_length]) for document in pieces])


def main() -> None:
    name, *flags = sys.argv[1:]
    recipe = importlib.import_module(f"hf_pretrain.recipes.pretrain_{name}")
    with tempfile.TemporaryDirectory() as folder:
        recipe.main(["--output_dir", folder, *flags])
        history = json.loads(Path(folder, "trainer_state.json").read_text(encoding="utf-8"))["log_history"]
        tokenizer = load_tokenizer(folder)
    loss = [entry["eval_loss"] for entry in history if "eval_loss" in entry][-1]

    preset = f"{name.replace('_', '-')}-tiny"
    options, args = parse_arguments(recipe.Options, recipe=name, default_config=preset, argv=[*flags, "--streaming=no"])
    train, held_out, _ = load_documents(options, args, tokenizer)
    counts = np.bincount(targets(train, options.max_length), minlength=len(tokenizer)) + 0.5
    unigram = -np.log(counts / counts.sum())[targets(held_out, options.max_length)].mean()

    print(f"\n{describe_machine()}")
    print(f"Trained on {history[-1]['num_input_tokens_seen']:,} of {train.num_tokens:,} tokens")
    print(f"Held-out loss {loss:.2f}, unigram loss {unigram:.2f}")
    for length in options.max_length, 4096:
        print(
            f"Fill in rows of {length}: {train.num_tokens / PackingPlan(train.lengths, length).num_rows / length:.2%}"
        )


if __name__ == "__main__":
    main()
