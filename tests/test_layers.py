"""Which part of the package may import which, and what each trainer loads."""

import itertools

import pytest

from tests.test_imports import PACKAGE, ROOT, imports_of, python

# From the top down. Each part may import only those after it.
LAYERS = [
    *("cli", "runs", "trainers", "cells", "hub", "generation", "fastpaths", "optim"),
    *("data", "formats", "distributed", "ops", "files", "errors", "models", "_moved"),
]


def upward_imports(lower, higher, package=PACKAGE):
    paths = [*package.glob(f"{lower}.py"), *package.glob(f"{lower}/**/*.py")]
    imports = [(path.name, name) for path in paths for name in imports_of(path)]
    return [(file, name) for file, name in imports if name.split(".")[:2] == ["hf_pretrain", higher]]


def test_every_folder_and_root_module_has_a_layer():
    parts = {path.stem for path in PACKAGE.glob("*.py")} | {path.parent.name for path in PACKAGE.glob("*/*.py")}
    assert parts - {"__init__"} == set(LAYERS)


@pytest.mark.parametrize("lower", LAYERS)
def test_imports_point_down(lower):
    higher = ["recipes", *LAYERS[: LAYERS.index(lower)]]
    if lower == "models":  # Inside a `try`, they pick up the kernels where the package is installed.
        higher.remove("ops")
    assert [found for name in higher for found in upward_imports(lower, name)] == []


def test_an_upward_import_is_found_for_any_pair(tmp_path):
    for higher, lower in itertools.combinations(LAYERS, 2):
        (tmp_path / lower).mkdir(exist_ok=True)
        (tmp_path / lower / "part.py").write_text(f"def late():\n    from hf_pretrain import {higher}\n")
        assert upward_imports(lower, higher, tmp_path) == [("part.py", f"hf_pretrain.{higher}")]


def test_a_trainer_loads_no_other_trainers_modules():
    own = {
        "CausalLMTrainer": ["trainers.causal_lm", "data.text", "fastpaths.decoder"],
        "GeneformerTrainer": [
            "trainers.cells",
            "data.cells",
            "cells",
            "fastpaths.unpadded_bert",
            "fastpaths.masked_lm",
        ],
        "PPOTrainer": ["trainers.rl"],
    }
    # Each trainer is imported in a fork of one process, which saves importing transformers three times.
    lines = python(
        "import os, sys, hf_pretrain\n"
        "from transformers import Trainer\n"
        f"for name in {list(own)}:\n"
        "    if os.fork() == 0:\n"
        "        getattr(hf_pretrain, name)\n"
        "        print(*sys.modules, flush=True)\n"
        "        os._exit(0)\n"
        "    os.wait()",
        cwd=ROOT,
    ).splitlines()
    for trainer, line in zip(own, lines, strict=True):
        foreign = {f"hf_pretrain.{module}" for other in own.keys() - {trainer} for module in own[other]}
        assert set(line.split()) & {*foreign, "hf_pretrain.runs"} == set(), trainer
