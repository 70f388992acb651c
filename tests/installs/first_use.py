"""A new user's first commands, all in one process because starting one takes seconds. Run by the installed Python."""

import contextlib
import io
import runpy
import shlex
import sys
from pathlib import Path

import hf_pretrain

STEPS = "--max_steps 2 --per_device_train_batch_size 2 --eval_strategy no --eval_on_start false"
DECODER = "--data 'mes données/café.txt' --vocab_size 300 --hidden_size 16 --max_length 16"
RECIPES = {
    "pretrain_rwkv": "--hidden_size 16",
    "pretrain_rwkv7": "--hidden_size 16 --head_dim 8",
    "pretrain_lm": DECODER,
    "pretrain_baichuan": DECODER,
    "pretrain_open_llama": f"--config 'mes données/réglages.yaml' {DECODER}",
    "pretrain_geneformer": "",
    "classify_cells": "--model_name_or_path 'mes résultats/pretrain_geneformer' --held_out 0.01",
    "classify_genes": "--model_name_or_path 'mes résultats/pretrain_geneformer' --max_cells 20",
    "train_ppo": "--model_name_or_path 'mes résultats/pretrain_baichuan' --prompts 'mes données/café.txt' "
    "--reward_fn 'mes données/récompense.py:reward' --num_rollouts 4 --max_new_tokens 2",
    "train_grpo": "--reward_funcs 'mes données/récompense.py:reward' --num_generations 2",
}
FILES = {
    "café.txt": "Le café est ouvert.\nLe thé est froid.\n",
    "réglages.yaml": "learning_rate: 1e-3\n",
    "récompense.py": "def reward(outputs):\n    return [float(len(output)) for output in outputs]\n",
}


def command(name, arguments):
    """The exit status and output of `hf-pretrain`, or of a recipe under `python -m`."""
    sys.argv[1:] = shlex.split(arguments)
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        try:
            if name == "hf-pretrain":
                runpy.run_path(str(Path(sys.executable).with_name(name)), run_name="__main__")
            else:
                runpy.run_module(f"hf_pretrain.recipes.{name}", run_name="__main__", alter_sys=True)
        except SystemExit as stop:
            return stop.code or 0, output.getvalue()
    return 0, output.getvalue()


def expect(status, text, name, arguments):
    outcome = command(name, arguments)
    assert outcome[0] == status and text in outcome[1], (name, arguments, *outcome)


def main():
    assert all(Path(path).is_relative_to(sys.prefix) for path in hf_pretrain.__path__), hf_pretrain.__path__
    Path("mes données").mkdir()
    for name, text in FILES.items():
        Path("mes données", name).write_text(text, encoding="utf-8")
    Path("cells.h5ad").write_bytes(b"\x89HDF\r\n\x1a\n")

    expect(0, "tokenize-cells", "hf-pretrain", "--help")
    for name, arguments in RECIPES.items():
        expect(0, f"Model: mes résultats/{name}", name, f"{STEPS} {arguments} --output_dir 'mes résultats/{name}'")
    expect(0, "The ", "hf-pretrain", "generate 'mes résultats/pretrain_rwkv' --prompt 'The ' --max_new_tokens 2")
    expect(2, "pip install 'hf_pretrain[deepspeed]'", "pretrain_rwkv", "--deepspeed zero2")
    job = "--data 'mes données/café.txt' --tokenizer_path 'mes résultats/pretrain_lm' --output 'mes jetons'"
    expect(0, "mes jetons is complete", "hf-pretrain", f"tokenize {job}")
    expect(2, "pip install 'hf_pretrain[datatrove]'", "tokenize_corpus", job)
    expect(2, "pip install 'hf_pretrain[cells]'", "hf-pretrain", "tokenize-cells cells.h5ad --output cells")


if __name__ == "__main__":
    main()
