"""Folders that hold a LoRA adapter and name its base model."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.formats.merging import copy_of, merge_in_place, why_not_mergeable
from hf_pretrain.formats.reading import explained, is_hub_name, require_fit
from hf_pretrain.formats.saved_adapters import without_spare_copies

CONFIG_NAME, WEIGHTS_NAME = "adapter_config.json", "adapter_model.safetensors"
_EMBEDDINGS = ("lm_head", "embed_tokens", "embed_in", "wte", "word_embeddings")
# What peft puts between a layer's name and its weight: nothing, LoRA's wrapper, or that of trainable tokens.
_WRAPPERS = ("", ".base_layer", ".token_adapter.base_layer")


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


def merge_adapter(model: PreTrainedModel, folder: Path, allow_unmerged: bool = False) -> PreTrainedModel:
    if not any(folder.glob("adapter_model.*")):  # peft would look for it on the Hub.
        raise InputError(f"{folder}: has {CONFIG_NAME} but no {WEIGHTS_NAME}. Save the adapter again.")
    # Layers that the adapter replaces are first filled at random, which should not move the caller's generator.
    with explained(f"{folder}: cannot apply the adapter to {model.name_or_path}"), torch.random.fork_rng(devices=[]):
        tables = model.get_input_embeddings(), model.get_output_embeddings()
        names = [name for name, layer in model.named_modules() if layer in tables]
        if (rows := saved_embedding_rows(folder, names)) not in (None, model.config.get_text_config().vocab_size):
            model.resize_token_embeddings(rows, mean_resizing=False)
            _notify_of_lost_rows(model, folder, names)
        adapted = _attach(model, folder)
        if reason := why_not_mergeable(adapted):
            if allow_unmerged:
                return adapted.eval()
            raise InputError(f"{folder}: {reason}. Load it with peft instead.")
        merged = merge_in_place(adapted)
    # An adapter trained on the result must name this folder as its base.
    merged.name_or_path = merged.config.name_or_path = str(folder.resolve())
    return merged.requires_grad_().eval()


def _notify_of_lost_rows(model: PreTrainedModel, folder: Path, tables: Sequence[str]) -> None:
    """If LoRA targets one of two resized tables, peft saves that one alone."""
    if len({id(model.get_submodule(name).weight) for name in tables}) == 1:
        return
    for name in tables:
        if saved_embedding_rows(folder, [name]) is None:
            notify_once(
                f"{folder}: resizes the vocabulary but lacks {name}, whose new rows are drawn at random. To keep them, "
                "name it in modules_to_save, or call merge_adapter() before saving."
            )


def _attach(model: PreTrainedModel, folder: Path) -> Any:
    from peft import PeftModel

    adapted = PeftModel.from_pretrained(model, folder, torch_device="cpu", strict_adapter_check="ignore")
    # peft's strict check refuses files that peft wrote itself, and only this call returns what it found.
    report = adapted.load_adapter(str(folder), "default", torch_device="cpu", strict_adapter_check="ignore")
    require_fit(
        f"{folder}: cannot apply the adapter to {model.name_or_path}",
        missing=report.missing_keys,
        unexpected=without_spare_copies(report.unexpected_keys, adapted),
        misshapen=(),
        cure=f"Use the {CONFIG_NAME} and the base model that it was trained with.",
    )
    return adapted


def merged_copy(adapted: Any) -> PreTrainedModel | None:
    """Leaves the adapted model as it is. None if merging is impossible, or would change what the model computes."""
    return None if why_not_mergeable(adapted) else merge_in_place(copy_of(adapted))


def saved_embedding_rows(folder: Path, layers: Sequence[str] = _EMBEDDINGS) -> int | None:
    """peft saves the embeddings, whose names end in one of `layers`, with an adapter whose vocabulary was resized."""
    return _saved_rows(folder, *(f".{layer}{wrapper}.weight" for layer in layers for wrapper in _WRAPPERS))


def saved_classes(folder: Path) -> int | None:
    """peft saves a classifier's head with the adapter, but not its config."""
    return _saved_rows(folder, ".classifier.weight", ".score.weight", ".classifier.out_proj.weight")


def _saved_rows(folder: Path, *ends: str) -> int | None:
    for file in (folder / WEIGHTS_NAME, folder / "adapter_model.bin"):
        if file.is_file():
            weights = load_state_dict(file, map_location="meta")
            return next((len(weight) for name, weight in weights.items() if name.endswith(ends)), None)
    return None
