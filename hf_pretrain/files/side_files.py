"""Files of tensors that are saved beside a model's own."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from hf_pretrain.errors import InputError

FORMAT_VERSION = "1"


def write_side_file(path: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    apart = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    save_file(apart, path, metadata={"format": "pt", "format_version": FORMAT_VERSION, **metadata})


def read_side_file(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format_version") != FORMAT_VERSION:
                raise InputError(f"{path}: was written by another version of hf_pretrain. Resume with that version.")
            return {name: file.get_tensor(name) for name in file.keys()}, metadata  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path}: is missing or damaged. Resume from a whole checkpoint of this run.") from error


@torch.no_grad()
def restore_side_file(path: Path, weights: Mapping[str, Tensor]) -> None:
    """Overwrite `weights` in place. The file must hold exactly those."""
    saved, _ = read_side_file(path)
    if {key: each.shape for key, each in saved.items()} != {key: each.shape for key, each in weights.items()}:
        raise InputError(f"{path}: is for another model, or for other frozen layers. Set that back to resume.")
    for name, weight in weights.items():
        weight.copy_(saved[name])
