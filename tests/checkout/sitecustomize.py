"""Importing this makes the checkout importable without installing it.

setup.cfg maps `recipes/` and `ds_configs/` into the package, which only an installation would otherwise do. Python
imports a module of this name as it starts, so with this folder on PYTHONPATH child processes get the mapping too.
"""

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = {
    "hf_pretrain.recipes": ROOT / "recipes",
    "hf_pretrain.ds_configs": ROOT / "ds_configs",
    "tests": ROOT / "tests",  # It has no __init__.py, so any installed package of this name would hide it.
}


class CheckoutFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in FOLDERS:
            return None
        if (FOLDERS[name] / "__init__.py").exists():
            return spec_from_file_location(name, FOLDERS[name] / "__init__.py")
        namespace = ModuleSpec(name, loader=None, is_package=True)
        namespace.submodule_search_locations.append(str(FOLDERS[name]))
        return namespace


def use_checkout_in_children():
    paths = [str(Path(__file__).resolve().parent), str(ROOT), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


sys.meta_path.insert(0, CheckoutFinder)
