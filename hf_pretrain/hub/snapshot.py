"""Which files may leave the machine. A file is published because it is named here, never because it lies nearby."""

import json
import math
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers.dynamic_module_utils import get_relative_import_files

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.formats.reading import explained

CARD_NAME, CURVES_NAME = "README.md", "training_curves.png"

_WEIGHTS = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors|(pytorch|adapter)_model(-\d+-of-\d+)?\.bin"
    r"|(model\.safetensors|pytorch_model\.bin)\.index\.json"
)
MODEL_FILES = re.compile(
    rf"(adapter/)?({_WEIGHTS.pattern}|adapter_config\.json)|(generation_)?config\.json|ppo_value_head\.safetensors"
)
TOKENIZER_PARTS = re.compile(
    r"(tokenizer|(pre)?processor)_config\.json|tokenizer\.(json|model)|vocab\.(json|txt)|merges\.txt|\w+\.tiktoken"
    r"|(spiece|sentencepiece\.bpe)\.model|(added_tokens|special_tokens_map|gene_medians)\.json"
    r"|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
)
_REPORTS = re.compile(
    rf"{CARD_NAME}|{CURVES_NAME}|(run|trainer_state|eval_results)\.json|(LICENSE|NOTICE)(\.md|\.txt)?"
)
_TRAINING_STATE = re.compile(
    r"(checkpoint|trainer_state)\.json|(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth|stream_\d+\.safetensors"
    r"|ppo_(reference|rollouts_\d+)\.safetensors|(outside_adapter|training_weights)\.safetensors"
    r"|latest|global_step\d+/\w+_states\.pt"  # DeepSpeed
    r"|(optimizer|pytorch_model_fsdp)\.bin|(optimizer|pytorch_model_fsdp)_\d+/(\.metadata|\w+\.distcp)"  # FSDP
)
_NEVER_MISSED = re.compile(r"[._].*|checkpoint-\d+|global_step\d+|training_args\.bin|zero_to_fp32\.py")
_LARGE_SUFFIXES = (".safetensors", ".bin", ".pt", ".distcp")


def model_files(folder: Path) -> list[str]:
    """The model, its tokenizer and their code, as paths from `folder`."""
    return [*_matching(folder, MODEL_FILES), *_matching(folder, TOKENIZER_PARTS), *_code_files(folder)]


def report_files(folder: Path) -> list[str]:
    return _matching(folder, _REPORTS)


def checkpoint_files(folder: Path) -> list[str]:
    return [*model_files(folder), *_matching(folder, _TRAINING_STATE)]


def notify_of_other_files(folder: Path) -> None:
    """Name what stays behind, though its owner may expect it to be pushed."""
    known = {name.partition("/")[0] for name in [*checkpoint_files(folder), *report_files(folder)]}
    names = sorted(path.name for path in folder.iterdir())
    if others := [name for name in names if not (name in known or _NEVER_MISSED.fullmatch(name))]:
        listed = ", ".join(others[:5]) + (f" and {len(others) - 5:,} more" if len(others) > 5 else "")
        notify_once(f"Not pushed, as no part of the model: {listed}. `hf upload` pushes any file.")


def count_weights(folder: Path) -> int:
    """From the files' headers, which are whole however the model was sharded in training."""
    total = 0
    for name in _matching(folder, _WEIGHTS):
        if name.endswith(".safetensors"):
            with safe_open(folder / name, "pt") as file:
                total += sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
    return total


def _matching(folder: Path, pattern: re.Pattern[str]) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in [*folder.glob("*"), *folder.glob("*/*")] if path.is_file())
    return sorted(filter(pattern.fullmatch, names))


def _code_files(folder: Path) -> list[str]:
    """The modules that an `auto_map` names, and those that they import."""
    maps = [read_settings(folder / name).get("auto_map") for name in ("config.json", "tokenizer_config.json")]
    named = [folder / f"{module}.py" for module in re.findall(r'"(\w+)\.\w+"', json.dumps(maps))]
    with explained(f"{folder}: cannot read the model's code"):
        files = {Path(file) for path in named if path.is_file() for file in [path, *get_relative_import_files(path)]}
    return sorted(file.name for file in files)


def read_settings(path: Path) -> dict[str, Any]:
    """Nothing, if there is no such file."""
    with explained(f"{path}: cannot be read"):
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def require_model(folder: Path) -> None:
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder. Give a saved model's folder.")
    weights = [folder / name for name in _matching(folder, _WEIGHTS)]
    if not weights:
        inside = sorted(folder.glob("*/*config.json"), key=lambda path: path.stat().st_mtime)
        cure = f"Give one of the models inside, such as {inside[-1].parent}." if inside else "Give a model's folder."
        raise InputError(f"{folder}: holds no weights in transformers' format. {cure}")
    if not (read_settings(folder / "config.json") or read_settings(folder / "adapter_config.json")):
        raise InputError(f"{folder}: has no config.json, so nobody could load it. Save the model again.")
    for file in weights:
        with explained(f"{file}: is not whole"):
            if file.suffix == ".safetensors":
                safe_open(file, "pt")
            elif file.suffix == ".json":
                for shard in set(read_settings(file)["weight_map"].values()):
                    (folder / shard).stat()


def snapshot(folder: Path, names: Iterable[str], destination: Path, *, link: bool) -> None:
    """Put the files where deleting `folder` does not touch them.

    Args:
        link: Make hard links to the large files, which takes no time or room. Only for files that nobody will open
            for writing. Whoever changes a snapshot must replace a file, and never write into it.
    """
    for name in names:
        source, target = (folder / name).resolve(), destination / name
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        if not (link and target.suffix in _LARGE_SUFFIXES and _linked(source, target)):
            shutil.copyfile(source, target)


def _linked(source: Path, target: Path) -> bool:
    try:
        os.link(source, target)
    except OSError:  # Another file system, or one without hard links.
        return False
    return True
