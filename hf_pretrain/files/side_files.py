"""Side files: safetensors files that are saved beside a model's weights, such as an extra head or a data position."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from hf_pretrain.errors import InputError
from hf_pretrain.files.writing import atomic_write

FORMAT_VERSION = "1"


def write_side_file(path: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    """Save `tensors` and `metadata`, with the format version."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # safetensors refuses tensors that share memory.
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    save_file(copies, path, metadata={"format": "pt", "format_version": FORMAT_VERSION, **metadata})


def read_side_file(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors, on the CPU, and the metadata that `write_side_file` saved."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format_version") != FORMAT_VERSION:
                raise InputError(f"{path}: was written by another version of hf_pretrain. Resume with that version.")
            return {name: file.get_tensor(name) for name in file.keys()}, metadata  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path}: is missing or damaged. Resume from a complete checkpoint of this run.") from error


@torch.no_grad()
def restore_side_file(path: Path, weights: Mapping[str, Tensor]) -> None:
    """Overwrite `weights` in place from the file, which must hold exactly their names and shapes."""
    saved, _ = read_side_file(path)
    if {key: each.shape for key, each in saved.items()} != {key: each.shape for key, each in weights.items()}:
        raise InputError(f"{path}: is for another model, or for other frozen layers. Set that back to resume.")
    for name, weight in weights.items():
        weight.copy_(saved[name])


def read_metadata(path: Path) -> dict[str, str]:
    """Return the metadata of a safetensors file without reading its tensors."""
    with safe_open(path, "pt") as file:
        return file.metadata()


def strip_side_file(path: Path, kept: dict[str, Tensor], **changed_metadata: str) -> None:
    """Replace a file that is about to be pushed with one that holds only the tensors in `kept`.

    Its metadata gains the key "stripped", so that a run that resumes from it can say what is missing.
    """
    metadata = read_metadata(path) | changed_metadata | {"stripped": "true"}
    with atomic_write(path) as draft:
        save_file(kept, draft, metadata=metadata)
