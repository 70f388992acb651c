"""Inspects a saved model's folder without loading the model."""

import json
import math
import re
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers.dynamic_module_utils import get_relative_import_files

from hf_pretrain.errors import InputError
from hf_pretrain.files.run_files import published_files
from hf_pretrain.files.writing import read_json_object
from hf_pretrain.formats.reading import explained, refuse_bare_shards

_CONFIGS_WITH_CODE = ("config.json", "tokenizer_config.json")


def require_model(folder: Path) -> None:
    """Raise an `InputError` unless `folder` holds a config and complete weights, of a model or of an adapter."""
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder. Give a saved model's folder.")
    weights = [folder / name for name in published_files(folder, ["weights"])]
    if not weights:
        refuse_bare_shards(folder)
        inside = sorted(folder.glob("*/*config.json"), key=lambda path: path.stat().st_mtime)
        advice = f"Give one of the models inside, such as {inside[-1].parent}." if inside else "Give a model's folder."
        raise InputError(f"{folder}: holds no weights in transformers' format. {advice}")
    if not (read_config(folder) or read_config(folder, "adapter_config.json")):
        raise InputError(f"{folder}: has no config.json, so nobody could load it. Save the model again.")
    for file in weights:
        with explained(f"{file}: is not whole"):
            if file.suffix == ".safetensors":
                safe_open(file, "pt")  # Checks the file's size against its header.
            elif file.suffix == ".json":
                for shard in set(read_json_object(file)["weight_map"].values()):
                    (folder / shard).stat()


def read_config(folder: Path, name: str = "config.json") -> dict[str, Any]:
    """Return one of the folder's JSON files, or an empty dict if the folder lacks it."""
    return read_json_object(folder / name, missing_ok=True)


def count_weights(folder: Path) -> int:
    """Return the number of parameters in the safetensors files, whose headers give full shapes under any sharding."""
    total = 0
    for name in published_files(folder, ["weights"]):
        if name.endswith(".safetensors"):
            with safe_open(folder / name, "pt") as file:
                total += sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
    return total


def has_code(folder: Path) -> bool:
    """Return whether the model or its tokenizer is saved as remote code."""
    return any("auto_map" in read_config(folder, name) for name in _CONFIGS_WITH_CODE)


def code_files(folder: Path) -> list[str]:
    """Return the names of the modules that an `auto_map` refers to, and of those that they import."""
    auto_maps = [read_config(folder, name).get("auto_map") for name in _CONFIGS_WITH_CODE]
    # The values are "module.Class", alone or in lists. One from another repository has a prefix, and does not match.
    named = [folder / f"{module}.py" for module in re.findall(r'"(\w+)\.\w+"', json.dumps(auto_maps))]
    with explained(f"{folder}: cannot read the model's code"):
        files = {Path(file) for path in named if path.is_file() for file in [path, *get_relative_import_files(path)]}
    return sorted(file.name for file in files)
