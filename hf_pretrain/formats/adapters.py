"""Folders that hold a LoRA adapter and name its base model."""

import copy
import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedModel

from hf_pretrain.errors import InputError
from hf_pretrain.formats.reading import explained, is_hub_name
from hf_pretrain.models.baichuan_layers import NormHead

CONFIG_NAME, WEIGHTS_NAME = "adapter_config.json", "adapter_model.safetensors"


def is_adapter(folder: Path) -> bool:
    """With a whole model in the same folder, transformers attaches the adapter itself."""
    has_model = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    return (folder / CONFIG_NAME).is_file() and not has_model


def base_of(folder: Path) -> str:
    """The base may be an adapter too, as long as the chain ends."""
    chain = [str(folder.resolve())]
    while is_adapter(Path(chain[-1])):
        if (base := named_base(Path(chain[-1]))) in chain:
            raise InputError(f"{folder}: its base model leads back to {base}. Correct that {CONFIG_NAME}.")
        chain.append(base)
    return chain[1]


def _stored_base(folder: Path) -> str:
    with explained(f"{folder}: cannot read {CONFIG_NAME}"):
        return str(json.loads((folder / CONFIG_NAME).read_bytes()).get("base_model_name_or_path") or "")


def named_base(folder: Path) -> str:
    name = _stored_base(folder)
    cure = f"Set base_model_name_or_path in its {CONFIG_NAME} to the base model's folder."
    if not name:
        raise InputError(f"{folder}: holds an adapter that names no base model. {cure}")
    for place in (Path(name).expanduser(), folder / name):
        if place.exists():
            return str(place.resolve())
    if not is_hub_name(name):
        raise InputError(f"{folder}: holds an adapter for {name}, which does not exist. {cure}")
    return name


def hub_base_of(folder: Path) -> str | None:
    """The base model's name, if it is one that others can load."""
    name = _stored_base(folder)
    return name if is_on_hub(name) and not (folder / name).exists() else None


def is_on_hub(name: str) -> bool:
    """By its looks alone."""
    return bool(re.fullmatch(r"([\w.-]+/)?[\w.-]+", name)) and is_hub_name(name) and not Path(name).exists()


def move_aside(folder: Path) -> None:
    """Into `adapter/`. Beside the model that it was merged into, a loader would apply it a second time."""
    (folder / "adapter").mkdir(exist_ok=True)
    for file in [folder / CONFIG_NAME, *folder.glob("adapter_model.*")]:
        file.replace(folder / "adapter" / file.name)


def merge_adapter(model: PreTrainedModel, folder: Path) -> PreTrainedModel:
    from peft import PeftModel

    if not any(folder.glob("adapter_model.*")):  # peft would look for it on the Hub.
        raise InputError(f"{folder}: has {CONFIG_NAME} but no {WEIGHTS_NAME}. Save the adapter again.")
    head = model.get_output_embeddings()
    # Layers that the adapter replaces are first filled at random, which should not move the caller's generator.
    with explained(f"{folder}: cannot apply the adapter to {model.name_or_path}"), torch.random.fork_rng(devices=[]):
        if (rows := saved_embedding_rows(folder)) not in (None, model.config.vocab_size):
            model.resize_token_embeddings(rows, mean_resizing=False)
        adapted = PeftModel.from_pretrained(model, folder, torch_device="cpu", strict_adapter_check="error")
        if isinstance(head, NormHead) and hasattr(model.get_output_embeddings(), "lora_A"):
            raise InputError(f"{folder}: adapts a NormHead, which merging would change. Load it with peft instead.")
        merged = adapted.merge_and_unload()
    # An adapter trained on the result must name this folder as its base.
    merged.name_or_path = merged.config.name_or_path = str(folder.resolve())
    return merged.requires_grad_().eval()


def merged_copy(adapted: Any) -> PreTrainedModel | None:
    """Leaves the peft model as it is. None if merging is impossible, or would change what the model computes."""
    head = adapted.get_output_embeddings()
    if adapted.active_peft_config.is_prompt_learning or isinstance(getattr(head, "base_layer", None), NormHead):
        return None
    return copy.deepcopy(adapted).merge_and_unload()


def saved_embedding_rows(folder: Path) -> int | None:
    """peft saves the embeddings with an adapter whose vocabulary was resized."""
    return _saved_rows(folder, "lm_head.weight")


def saved_classes(folder: Path) -> int | None:
    """peft saves a classifier's head with the adapter, but not its config."""
    return _saved_rows(folder, ".classifier.weight", ".score.weight", ".classifier.out_proj.weight")


def _saved_rows(folder: Path, *ends: str) -> int | None:
    if not (folder / WEIGHTS_NAME).is_file():
        return None
    with safe_open(folder / WEIGHTS_NAME, "pt") as weights:
        names = (name for name in weights.keys() if name.endswith(ends))  # noqa: SIM118
        return next((weights.get_slice(name).get_shape()[0] for name in names), None)
