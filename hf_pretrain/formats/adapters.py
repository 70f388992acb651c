"""Reads folders that hold a peft adapter and name its base model."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.run_files import ADAPTER_FOLDER
from hf_pretrain.files.writing import read_json_object
from hf_pretrain.formats.merging import copy_of, merge_in_place, why_not_mergeable
from hf_pretrain.formats.reading import explained, is_hub_name, require_fit
from hf_pretrain.formats.saved_adapters import without_spare_copies

CONFIG_NAME, WEIGHTS_NAME = "adapter_config.json", "adapter_model.safetensors"
_EMBEDDINGS = ("lm_head", "embed_tokens", "embed_in", "wte", "word_embeddings")
# What peft puts between a layer's name and its weight: nothing, LoRA's wrapper, or that of trainable tokens.
_WRAPPERS = ("", ".base_layer", ".token_adapter.base_layer")


def is_adapter(folder: Path) -> bool:
    """Return whether a folder holds an adapter and no full model. With both, transformers attaches it by itself."""
    has_model = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    return (folder / CONFIG_NAME).is_file() and not has_model


def base_of(folder: Path) -> str:
    """Return the path or Hub name of an adapter's base, which may be another adapter. A cycle of bases is an error."""
    chain = [str(folder.resolve())]
    while is_adapter(Path(chain[-1])):
        base = named_base(Path(chain[-1]))
        if base in chain:
            raise InputError(f"{folder}: its base model leads back to {base}. Correct that {CONFIG_NAME}.")
        chain.append(base)
    return chain[1]


def _stored_base(folder: Path) -> str:
    return str(read_json_object(folder / CONFIG_NAME).get("base_model_name_or_path") or "")


def named_base(folder: Path) -> str:
    """Resolve the base that an adapter's config names: from the working directory, its own folder, or the Hub."""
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
    """Return the name of an adapter's base if it is on the Hub, where others can load it, and otherwise None."""
    name = _stored_base(folder)
    return name if is_on_hub(name) and not (folder / name).exists() else None


def is_on_hub(name: str) -> bool:
    """Return whether the name has the form of a Hub repository id and is no local path. Makes no request."""
    return bool(re.fullmatch(r"([\w.-]+/)?[\w.-]+", name)) and is_hub_name(name) and not Path(name).exists()


def move_aside(folder: Path) -> None:
    """Move an adapter's files into a subfolder. Next to the merged model, a loader would apply it a second time."""
    (folder / ADAPTER_FOLDER).mkdir(exist_ok=True)
    for file in [folder / CONFIG_NAME, *folder.glob("adapter_model.*")]:
        file.replace(folder / ADAPTER_FOLDER / file.name)


def merge_adapter(model: PreTrainedModel, folder: Path, allow_unmerged: bool = False) -> PreTrainedModel:
    """Merge the adapter in `folder` into its base model, first resizing the vocabulary if the adapter did.

    With `allow_unmerged`, an adapter that cannot be merged gives peft's wrapper instead of an error.
    """
    if not any(folder.glob("adapter_model.*")):  # peft would look for it on the Hub.
        raise InputError(f"{folder}: has {CONFIG_NAME} but no {WEIGHTS_NAME}. Save the adapter again.")
    # Layers that the adapter replaces are first filled at random, which should not move the caller's generator.
    with explained(f"{folder}: cannot apply the adapter to {model.name_or_path}"), torch.random.fork_rng(devices=[]):
        tables = model.get_input_embeddings(), model.get_output_embeddings()
        names = [name for name, layer in model.named_modules() if layer in tables]
        rows = saved_embedding_rows(folder, names)
        if rows not in (None, model.config.get_text_config().vocab_size):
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
    """Give a notice for a resized embedding or head that the adapter lacks: peft saves only the one LoRA targets."""
    if len({id(model.get_submodule(name).weight) for name in tables}) == 1:
        return
    for name in tables:
        if saved_embedding_rows(folder, [name]) is None:
            notify_once(
                f"{folder}: resizes the vocabulary but lacks {name}, whose new rows are drawn at random. To keep them, "
                "name it in modules_to_save, or call merge_adapter() before saving."
            )


def _attach(model: PreTrainedModel, folder: Path) -> Any:
    """Wrap the model in the saved adapter, and check that none of its weights is missing or left over."""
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
    """Return a merged copy and leave `adapted` unchanged. Return None if the adapter cannot be merged exactly."""
    return None if why_not_mergeable(adapted) else merge_in_place(copy_of(adapted))


def saved_embedding_rows(folder: Path, layers: Sequence[str] = _EMBEDDINGS) -> int | None:
    """Return the rows of the embedding saved with an adapter, or None. peft saves it if the vocabulary was resized.

    Args:
        layers: The names that the embedding or the output layer may have.
    """
    return _saved_rows(folder, *(f".{layer}{wrapper}.weight" for layer in layers for wrapper in _WRAPPERS))


def saved_classes(folder: Path) -> int | None:
    """Return the number of classes of the head saved with an adapter, or None. peft saves no config that has it."""
    return _saved_rows(folder, ".classifier.weight", ".score.weight", ".classifier.out_proj.weight")


def _saved_rows(folder: Path, *ends: str) -> int | None:
    """Return the length of the first saved tensor whose name ends in one of `ends`, or None."""
    for file in (folder / WEIGHTS_NAME, folder / "adapter_model.bin"):
        if file.is_file():
            weights = load_state_dict(file, map_location="meta")
            return next((len(weight) for name, weight in weights.items() if name.endswith(ends)), None)
    return None
