"""Copies the adapters in a checkpoint into a model that has them, from `get_peft_model` or `model.add_adapter`."""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from hf_pretrain.errors import InputError
from hf_pretrain.formats.reading import explained, require_fit
from hf_pretrain.formats.saved_weights import OTHER_MODEL, not_restored

PEFT_PREFIX = "base_model.model."


def has_adapter(model: Any) -> bool:
    """Return whether the model has a peft adapter, which `save_pretrained` writes instead of the full model."""
    return is_peft_wrapper(model) or getattr(model, "_hf_peft_config_loaded", False)


def is_peft_wrapper(model: Any) -> bool:
    """Return whether the model came from `get_peft_model`, as opposed to `model.add_adapter`."""
    return hasattr(model, "active_peft_config")


def trained_outside_adapters(model: Any) -> dict[str, Tensor]:
    """Return the weights that train but are in no adapter's file, such as norms that the user has unfrozen."""
    from peft import get_peft_model_state_dict

    weights = model.state_dict(keep_vars=True)
    saved: set[int] = set()
    for name in _subfolders(model):
        if not model.peft_config[name].is_prompt_learning:  # Its file holds the prompt encoder's output.
            saved.update(map(id, get_peft_model_state_dict(model, weights, name, save_embedding_layers=False).values()))
    return {
        name: weight for name, weight in model.named_parameters() if weight.requires_grad and id(weight) not in saved
    }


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
