"""Which part of the package may import which, and what each trainer loads."""

import ast
import itertools
import re

import pytest

from tests.test_imports import PACKAGE, ROOT, imports_of, python

# From the top down. Each part may import only those after it.
LAYERS = [
    *("cli", "runs", "trainers", "cells", "hub", "generation", "fastpaths", "optim"),
    *("data", "formats", "distributed", "ops", "files", "all_processes", "errors", "models", "_moved"),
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


def names_in(path):
    """Every identifier in a file's code, and every string that is one, as for `getattr`."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        for field in ("id", "attr", "name", "module", "value"):
            if isinstance(name := getattr(node, field, None), str) and name.replace(".", "").isidentifier():
                yield name


def test_only_distributed_asks_which_engine_runs():
    asks = re.compile(r"is_(deepspeed|fsdp)\w*|deepspeed_plugin|deepspeed\..*|ds_(id|shape|numel|tensor)|\w+Engine")
    # A model's files run without the package, so they have to look for themselves.
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent.name not in ("distributed", "models")]
    found = {(path.name, name) for path in paths for name in names_in(path) if asks.fullmatch(name)}
    assert found - {("unpadded_bert.py", "deepspeed.")} == set()  # That one lists the owners of harmless hooks.


def test_shared_code_names_no_trainer_or_family():
    named = re.compile(r"ppo|geneformer|rwkv|baichuan|open_?llama|causal_?lm_?trainer", re.IGNORECASE)
    shared = ["trainers/base", "trainers/callbacks", "hub", "fastpaths", "optim", "distributed", "files"]
    paths = [path for folder in shared for path in (PACKAGE / folder).glob("*.py")]
    paths += [PACKAGE / f"formats/{name}.py" for name in ("families", "loading", "conversion")]
    paths += [PACKAGE / f"runs/{name}.py" for name in ("arguments", "presets", "run", "record", "folder")]
    paths += [PACKAGE / f"runs/planning/{name}.py" for name in ("reading", "memory", "report")]
    words = {(path.name, word) for path in paths for name in names_in(path) for word in re.split(r"[._]", name)}
    assert {(file, word) for file, word in words if named.match(word)} == set()
