"""The package as a user gets it, far from the checkout. `make test` tries the wheel, and `make test-installs` all."""

import json
import shutil
from pathlib import Path

import pytest

from tests.installs.environment import ROOT, distribution, install, run

WAYS = ["wheel", "sdist", "git"]


def files_in(folder):
    files = (path.relative_to(folder) for path in folder.rglob("[!.]*") if path.is_file())
    return {path for path in files if "__pycache__" not in path.parts}


def steps_in(folder):
    assert (folder / "model.safetensors").is_file()
    return json.loads((folder / "trainer_state.json").read_text())["global_step"]


@pytest.mark.parametrize("way", [WAYS[0], *(pytest.param(way, marks=pytest.mark.slow_install) for way in WAYS[1:])])
def test_every_recipe_runs_without_extras(way, tmp_path):
    commands = install(distribution(way, tmp_path), tmp_path / "environment")
    (installed,) = commands.parent.glob("lib/*/site-packages/hf_pretrain")
    beside = {name / path for name in map(Path, ["recipes", "ds_configs"]) for path in files_in(ROOT / name)}
    assert files_in(installed) == files_in(ROOT / "hf_pretrain") | beside

    run(commands / "python", shutil.copy(Path(__file__).with_name("first_use.py"), tmp_path), cwd=tmp_path)
    steps = {folder.name: steps_in(folder) for folder in (tmp_path / "mes résultats").iterdir()}
    recipes = {recipe.stem for recipe in (ROOT / "recipes").glob("[!_]*.py")}
    assert steps == dict.fromkeys(recipes - {"tokenize_corpus"}, 2)  # That one trains nothing, and needs an extra.


@pytest.mark.slow_install
@pytest.mark.parametrize("way", WAYS)
def test_the_launcher_runs_a_recipe_with_a_shipped_deepspeed_file(way, tmp_path):
    commands = install(distribution(way, tmp_path), tmp_path / "environment", extras=["deepspeed"])
    assert "tokenize-cells" in run(commands / "hf-pretrain", "--help", cwd=tmp_path)
    launch = "-m accelerate.commands.launch --num_processes 1 -m hf_pretrain.recipes.pretrain_baichuan"
    flags = "--deepspeed zero2 --max_steps 2 --eval_strategy no --hidden_size 16 --max_length 16 --output_dir run"
    run(commands / "python", *launch.split(), *flags.split(), cwd=tmp_path)
    assert steps_in(tmp_path / "run") == 2
    assert list(tmp_path.glob("run/checkpoint-2/global_step2/*optim_states.pt"))
