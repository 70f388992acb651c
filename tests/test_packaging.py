"""What setup.cfg says, against what the source holds and imports."""

import ast
import configparser
import sys
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg")


def requirements(*extras):
    lists = [SETUP["options"]["install_requires"], *(SETUP["options.extras_require"][extra] for extra in extras)]
    return [Requirement(line) for text in lists for line in text.splitlines() if line]


def libraries_imported_by(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case (
                ast.ImportFrom(module=name, level=0)
                | ast.Call(func=ast.Attribute(attr="import_module"), args=[ast.Constant(name)])
            ):
                yield name


def test_every_package_is_listed_for_the_wheel():
    folders = {path.parent.relative_to(ROOT) for path in (ROOT / "hf_pretrain").rglob("*.py")}
    expected = {".".join(folder.parts) for folder in folders} | {"hf_pretrain.recipes", "hf_pretrain.ds_configs"}
    assert set(SETUP["options"]["packages"].split()) == expected


def test_the_requirements_are_what_the_package_imports():
    sources = [path for folder in ("hf_pretrain", "recipes") for path in (ROOT / folder).rglob("*.py")]
    imported = {name.partition(".")[0] for path in sources for name in libraries_imported_by(path)}
    extras = SETUP["options.extras_require"].keys() - {"dev"}
    declared = {each.name.replace("-", "_") for each in requirements(*extras)}
    renamed = {"yaml": "pyyaml", "fla": "fla_core", "sklearn": "scikit_learn", "umap": "umap_learn"}
    assert {renamed.get(name, name) for name in imported - sys.stdlib_module_names - {"hf_pretrain"}} == declared


def test_the_tested_versions_lie_in_the_supported_range():
    lines = (ROOT / "constraints.txt").read_text().lower().splitlines()
    tested = dict(line.split("==") for line in lines if not line.startswith("#"))
    for each in requirements(*SETUP["options.extras_require"]):
        assert each.name not in tested or tested[each.name] in each.specifier, each
