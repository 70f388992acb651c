"""Wrote interface.json and folders.tar.xz with the code of release 0.1.0. They are not to be written with newer code.

To add to them, export the release and put it first on the path:

    mkdir -p build/release && git archive a1b52b0 | tar -x -C build/release
    PYTHONPATH=build/release:. python -P -m tests.released.write
"""

import contextlib
import json
import os
import shutil
import signal
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import anndata
import numpy as np
import pandas as pd
from datasets import load_from_disk
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer, TrainerCallback, trainer

from hf_pretrain import cli
from tests.released import interface, programs

HERE = Path(__file__).resolve().parent
WORDS = ["cats", "crows", "met", "in", "the", "café", "Seven", "12", "old", "river", "sang", "and", "left."]
REWARDS = """def vowels(outputs, **_):
    return [sum(map(text.count, "aeiou")) + len(text) / 10 for text in outputs]
"""


def write_interface(path):
    """JSON with one name or flag to a line."""
    objects = interface.public_interface() | interface.recipe_definitions()
    sections = {
        "names": {name: interface.parameters(value) for name, value in objects.items()},
        "flags": interface.command_lines(),
    }
    parts = []
    for title, entries in sections.items():
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        parts.append(f'"{title}": {{\n{lines}\n}}')
    parts.append(f'"presets": {json.dumps(interface.preset_files(), indent=2)}')
    parts.append(f'"modules": {json.dumps(interface.module_paths(), indent=2)}')
    path.write_text("{\n" + ",\n".join(parts) + "\n}\n")


def write_inputs():
    rng = np.random.default_rng(0)
    lines = [" ".join(rng.choice(WORDS, rng.integers(3, 12))) for _ in range(240)]
    Path("book.txt").write_text("\n".join(lines[:200]), encoding="utf-8")
    Path("prompts.txt").write_text("\n".join(WORDS), encoding="utf-8")
    Path("rewards.py").write_text(REWARDS)
    write_records("chats.jsonl", [{"text": f"<s>{line}"} for line in lines[200:]])
    marks = {"completion_mask": [0, 0, 0, 1, 1] * 2, "position_ids": [0, 1, 2, 3, 4] * 2}
    write_records("masked.jsonl", [{"input_ids": ids, **marks} for ids in rng.integers(3, 290, (80, 10)).tolist()])
    cli.main(["train-tokenizer", "book.txt", "--output", "pieces", "--vocab_size", "300"])

    anndata.AnnData(
        rng.poisson(rng.uniform(0.3, 2, (60, 1)), (60, 30)).astype(np.float32),
        obs=pd.DataFrame({"cell_type": ["B", "T", "NK"] * 20}, index=[f"cell-{number}" for number in range(60)]),
        var=pd.DataFrame(index=[f"ENSG{number:011}" for number in range(30)]),
    ).write_h5ad("counts.h5ad")
    cli.main(["tokenize-cells", "counts.h5ad", "--output", "cells", "--attributes", "cell_type", "--max_length", "32"])


def write_records(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


class StopHalfway(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == programs.HALFWAY:
            signal.raise_signal(signal.SIGTERM)


def write_run(run):
    """Once to its end, and once until a signal stops it."""
    recipes = interface.ROOT / "recipes"
    programs.run_recipe(recipes, run, f"finished/{run}")
    for checkpoint in Path("finished", run).glob("checkpoint-*"):
        shutil.rmtree(checkpoint)
    stopping = [*trainer.DEFAULT_CALLBACKS, StopHalfway]
    with mock.patch.object(trainer, "DEFAULT_CALLBACKS", stopping), contextlib.suppress(SystemExit):
        programs.run_recipe(recipes, run, f"stopped/{run}")
    assert Path("stopped", run, f"checkpoint-{programs.HALFWAY}").is_dir()


def write_results():
    models = {run: AutoModelForCausalLM.from_pretrained(f"finished/{run}") for run in programs.DECODERS}
    models["geneformer"] = AutoModelForMaskedLM.from_pretrained("finished/geneformer")
    save_file({run: model(programs.INPUT_IDS).logits for run, model in models.items()}, "logits.safetensors")
    cli.main([*programs.EMBED_CELLS, "embeddings.h5ad"])

    tokenizers = {folder: AutoTokenizer.from_pretrained(folder) for folder in programs.TOKENIZERS}
    encoded = {folder: tokenizer(programs.TEXT)["input_ids"] for folder, tokenizer in tokenizers.items()}
    with mock.patch.dict(os.environ, HF_PRETRAIN_CACHE="token-cache"):
        cached = programs.cached_tokens(*tokenizers.values())
    results = {
        "tokens": {folder: [ids, tokenizers[folder].decode(ids)] for folder, ids in encoded.items()},
        "cached": cached,
        "cells": load_from_disk("cells").to_dict(),
        "steps": {run: programs.training_step(programs.remote_model(run)) for run in programs.DECODERS},
    }
    Path("results.json").write_text(json.dumps(results))
    shutil.rmtree("step")
    Path("embeddings.png").unlink()
    shutil.copytree(interface.ROOT / "recipes", "released-recipes", ignore=shutil.ignore_patterns("_*", "configs"))


def write_archive(path):
    """One archive, because every saved model repeats its source files."""

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    files = [file for file in Path().rglob("*") if file.is_file() and file.suffix not in (".lock", ".pyc")]
    with tarfile.open(path, "w:xz") as archive:
        for file in sorted(files, key=lambda file: (file.name, file)):
            for folder in (Path.cwd().parent, interface.ROOT, HERE, Path.home()):
                assert bytes(folder) not in file.read_bytes(), f"{file} names {folder}"
            archive.add(file, filter=anonymous)


def main():
    assert HERE.parents[1] != interface.ROOT.resolve(), "This is today's code. Put the release first on PYTHONPATH."
    write_interface(HERE / "interface.json")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HF_PRETRAIN_CACHE"] = f"{scratch}/cache"
        Path(scratch, "work").mkdir()
        with contextlib.chdir(Path(scratch, "work")):
            write_inputs()
            for run in programs.RUNS:
                write_run(run)
            write_results()
            write_archive(HERE / "folders.tar.xz")


if __name__ == "__main__":
    main()
