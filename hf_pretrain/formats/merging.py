"""Merges peft's adapters into a model's weights, so that the plain model computes what the adapted one did.

peft's `merge_and_unload` is not enough: it changes a tied weight for all the layers that share it, cannot gather
sharded weights, and does not exist for `model.add_adapter`.
"""

import copy
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_pretrain.distributed.shards import gathered, shard_like
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.formats.families import family_of
from hf_pretrain.formats.saved_adapters import is_peft_wrapper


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
def merge_in_place(adapted: Any, gather: Any = None) -> PreTrainedModel:
    """Merge the active adapters, and return the model without any. Tied layers that end up different are untied.

    If the weights are sharded, every process must call this.

    Args:
        adapted: A model from `get_peft_model`, or one on which `add_adapter` was called.
    """
    reason = why_not_mergeable(adapted)
    if reason:
        raise InputError(f"The adapter cannot be merged: it {reason}. Save it as it is, and load it with peft.")
    model = adapted.get_base_model() if is_peft_wrapper(adapted) else adapted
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
            with gathered(layer.parameters(), keep_changes=True):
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
