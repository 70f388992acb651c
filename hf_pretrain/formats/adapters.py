"""Inspects and restores peft's adapters: first in saved folders, then in models. `merging` merges them."""

import contextlib
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.modeling_utils import load_state_dict

from hf_pretrain.distributed.shards import is_row_sharded, local_shard
from hf_pretrain.distributed.wrappers import PEFT_PREFIX, is_peft_wrapper
from hf_pretrain.errors import InputError
from hf_pretrain.files.run_files import ADAPTER_FOLDER
from hf_pretrain.files.writing import read_json_object
from hf_pretrain.formats.reading import explained, is_hub_name, require_fit
from hf_pretrain.formats.saved_weights import OTHER_MODEL, not_restored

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


def has_adapter(model: Any) -> bool:
    """Return whether the model has a peft adapter, which `save_pretrained` writes instead of the full model."""
    return is_peft_wrapper(model) or getattr(model, "_hf_peft_config_loaded", False)


def trained_outside_adapters(model: Any) -> dict[str, Tensor]:
    """Return the weights that train but are in no adapter's file, such as norms that the user has unfrozen."""
    from peft import get_peft_model_state_dict

    # Given FSDP's weights, peft would gather them, and wait for processes that never call this.
    weights = {
        name: local_shard(weight) if is_row_sharded(weight) else weight
        for name, weight in model.state_dict(keep_vars=True).items()
    }
    saved: set[int] = set()
    for name in _subfolders(model):
        if not model.peft_config[name].is_prompt_learning:  # Its file holds the prompt encoder's output.
            saved.update(map(id, get_peft_model_state_dict(model, weights, name, save_embedding_layers=False).values()))
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return {name: weight for name, weight in trained.items() if id(weights.get(name, weight)) not in saved}


def restore_adapters(model: Any, folder: Path, optional: Collection[str] = ()) -> None:
    """Overwrite the model's adapters in place with those saved in `folder`.

    Args:
        optional: Names of trained weights that the adapters' files need not hold.

    Raises:
        InputError: A trained weight is missing, or a saved one does not fit.
    """
    from peft import load_peft_weights, set_peft_model_state_dict

    weights = model.state_dict(keep_vars=True)
    restored: set[str] = set()
    unexpected: list[str] = []
    for name, subfolder in _subfolders(model).items():
        place = folder / subfolder
        if not any(place.glob("adapter_model.*")):  # peft would look for it on the Hub.
            raise InputError(f"{place}: holds no adapter, but the model has one named {name}. {OTHER_MODEL}")
        with explained(f"{place}: its adapter does not fit the model's"):
            saved = load_peft_weights(str(place), device="cpu")
            if not is_peft_wrapper(model):
                saved = {key.removeprefix(PEFT_PREFIX): value for key, value in saved.items()}
            report = set_peft_model_state_dict(model, saved, name)
        restored |= weights.keys() - set(report.missing_keys)
        if model.peft_config[name].is_prompt_learning:  # peft loads this table by itself, and does not report it.
            restored.add(f"prompt_encoder.{name}.embedding.weight")
        else:
            unexpected += without_spare_copies(report.unexpected_keys, model)
    missing = [name for name in not_restored(weights, [*restored, *optional]) if weights[name].requires_grad]
    require_fit(folder, missing=missing, unexpected=unexpected, misshapen=(), cure=OTHER_MODEL)


def without_spare_copies(keys: Iterable[str], model: Any) -> list[str]:
    """Drop the keys of the duplicates that peft saves with a resized vocabulary and never loads.

    These are an embedding in `modules_to_save`, and the trainable tokens of a head that is tied to the embedding.
    """
    tied_tokens = {
        f"{name}.trainable_tokens_delta"
        for name, layer in model.named_modules()
        if getattr(layer, "tied_adapter", None)
    }
    return [key for key in keys if ".modules_to_save." not in key and key not in tied_tokens]


@contextlib.contextmanager
def saving_every_name(model: Any) -> Iterator[None]:
    """Have `save_pretrained` write a tensor that the adapter shares under each of its names, as peft's wrapper does.

    After `model.add_adapter`, transformers would raise, or leave out a name without which peft cannot load the file.
    """
    if is_peft_wrapper(model) or not has_adapter(model):
        yield
        return
    shared = model.get_adapter_state_dict

    def separate(*args: Any, **kwargs: Any) -> dict[str, Tensor]:
        return {name: value.to("cpu", copy=True).contiguous() for name, value in shared(*args, **kwargs).items()}

    model.get_adapter_state_dict = separate
    try:
        yield
    finally:
        del model.get_adapter_state_dict


def _subfolders(model: Any) -> dict[str, str]:
    """Map each adapter that `save_pretrained` saves to the subfolder that it goes in."""
    if is_peft_wrapper(model):
        return {name: "" if name == "default" else name for name in model.peft_config}
    return {model.active_adapters()[0]: ""}
