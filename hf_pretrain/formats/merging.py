"""Merges peft's adapters into a model's weights, so that the plain model computes what the adapted one did.

peft's `merge_and_unload` is not enough: it changes a tied weight for all the layers that share it, cannot gather
sharded weights, and does not exist for `model.add_adapter`.
"""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_pretrain.distributed.shards import editing_whole, gathered, shard_like
from hf_pretrain.distributed.wrappers import without_peft_wrapper
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.formats.adapters import CONFIG_NAME, WEIGHTS_NAME, saved_embedding_rows, without_spare_copies
from hf_pretrain.formats.families import family_of
from hf_pretrain.formats.reading import explained, require_fit


def why_not_mergeable(adapted: Any) -> str | None:
    """Return why no plain model can compute what `adapted` does, or None if one can."""
    for config in adapted.peft_config.values():
        if config.is_prompt_learning or config.is_adaption_prompt:
            return "adds virtual tokens, which no weight can hold"
        if getattr(config, "alora_invocation_tokens", None):
            return "acts only after its invocation tokens"
    for layer in _tuner_layers(adapted):
        base = layer.get_base_layer()
        # Such a layer transforms its weight before using it, and would transform a merged update too.
        if hasattr(base, "effective_weight") and hasattr(layer, "lora_A"):
            return f"adapts a {type(base).__name__}, which merging would change"
        if any(getattr(layer, "lora_bias", {}).values()) and getattr(base, "bias", None) is None:
            return "adds a bias to a layer that has none"
    return None


@torch.no_grad()
def merge_in_place(adapted: Any) -> PreTrainedModel:
    """Merge the active adapters, and return the model without any. Tied layers that end up different are untied.

    If the weights are sharded, every process must call this.

    Args:
        adapted: A model from `get_peft_model`, or one on which `add_adapter` was called.
    """
    reason = why_not_mergeable(adapted)
    if reason:
        raise InputError(f"The adapter cannot be merged: it {reason}. Save it as it is, and load it with peft.")
    model = without_peft_wrapper(adapted)
    changing = {id(weight) for layer in _tuner_layers(model) for weight in layer.get_base_layer().parameters()}
    _unshare(model, changing)
    try:
        _replace_adapted_layers(model)
    except NotImplementedError as error:
        raise InputError(f"peft cannot merge this kind of adapter ({error}). Load it with peft instead.") from error
    vars(model).pop("peft_config", None)
    model._hf_peft_config_loaded = False
    _settle_ties(model)
    return model


def copy_of(adapted: Any) -> Any:
    """Return a deep copy. It shares the `kwargs` that peft keeps on each layer, whose tensors cannot be copied."""
    keywords = [layer.kwargs for layer in _tuner_layers(adapted) if hasattr(layer, "kwargs")]
    return copy.deepcopy(adapted, {id(each): each for each in keywords})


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


def merged_copy(adapted: Any) -> PreTrainedModel | None:
    """Return a merged copy and leave `adapted` unchanged. Return None if the adapter cannot be merged exactly."""
    return None if why_not_mergeable(adapted) else merge_in_place(copy_of(adapted))


def _tuner_layers(model: nn.Module) -> list[Any]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    return [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)]


def _replace_adapted_layers(parent: nn.Module) -> None:
    """Replace every adapted layer below `parent` with its merged base layer."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    layer: Any
    for name, layer in list(parent.named_children()):
        if isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper):
            with editing_whole(layer, layer.parameters()):
                setattr(parent, name, _merged_layer(layer))
        _replace_adapted_layers(getattr(parent, name))


def _merged_layer(layer: Any) -> nn.Module:
    """Merge one layer's adapter, and return the plain layer."""
    if hasattr(layer, "unload_and_optionally_merge_module"):  # Such as `modules_to_save` and trainable tokens.
        return layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    layer.merge()
    return layer.get_base_layer()


def _unshare(model: nn.Module, chosen: set[int]) -> None:
    """Give each layer its own copy of the shared weights whose id is in `chosen`."""
    seen: set[int] = set()
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if id(weight) in chosen and id(weight) in seen:
                with gathered([weight]):
                    own = nn.Parameter(weight.detach().clone(), weight.requires_grad)
                setattr(module, name, shard_like(weight, own))
            seen.add(id(weight))


def _settle_ties(model: PreTrainedModel) -> None:
    """Tie the config's tied layers again if they are still equal. Otherwise make the config say they are untied."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    still_equal = all(_are_equal(model, names) for names in ties.items())
    kept = {id(model.get_parameter_or_buffer(name)) for name in ties.values()} if still_equal else set()
    _unshare(model, set(map(id, model.parameters())) - kept)  # `layer_replication` shares weights too.
    if still_equal:
        model.tie_weights()
        return
    notify_once("The adapter has changed tied layers differently, so the merged model has tie_word_embeddings=False.")
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            for flag in family_of(part).tie_flags:
                if hasattr(part.config, flag):
                    setattr(part.config, flag, False)
            part.all_tied_weights_keys = {}
    model._keys_to_ignore_on_save = set(model._keys_to_ignore_on_save or ()) - ties.keys()


def _are_equal(model: PreTrainedModel, names: tuple[str, str]) -> bool:
    first, second = map(model.get_parameter_or_buffer, names)
    if first is second:
        return True
    with gathered([first, second]):
        return torch.equal(first, second.to(first.device))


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
