"""Overrides the fields of any transformers config, so that the fields which are derived from them follow."""

import copy
import dataclasses
import inspect
import itertools
import re
from collections.abc import Mapping
from typing import Any

import transformers
from transformers import PreTrainedConfig

from hf_pretrain.errors import InputError, counted, did_you_mean

Fields = dict[str, Any]

# Other names for the usual sizes, which the configs' `attribute_map` does not give.
_SYNONYMS = {
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size", "dff"),
    "num_key_value_heads": ("num_kv_heads",),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "max_position_embeddings": ("max_seq_len",),
}
# Lists that have as many entries as there are layers only by chance.
_NOT_BY_LAYER = re.compile(r"_(ids?|idxs|indices|only_layers)$")


def build_config(config_class: type[PreTrainedConfig], fields: Mapping[str, Any], name: str) -> PreTrainedConfig:
    """Build a config. Whatever the class refuses becomes an `InputError` that starts with `name`."""
    try:
        return config_class(**copy.deepcopy({key: value for key, value in fields.items() if key != "model_type"}))
    except Exception as error:  # Each class checks and derives its fields in its own way.
        raise InputError(f"{name}: makes no model ({' '.join(str(error.__cause__ or error).split())}).") from error


def _declared(config_class: type[PreTrainedConfig]) -> set[str]:
    """Return the names that a config class declares, with their aliases."""
    declared = [field.name for field in dataclasses.fields(config_class)]
    return {*declared, *inspect.signature(config_class).parameters, *config_class.attribute_map} - {"kwargs"}


def known_names(config: PreTrainedConfig) -> list[str]:
    """Return the names to suggest for a misspelt field."""
    return sorted({*_declared(type(config)), *_rope_keys(vars(config))} - _declared(PreTrainedConfig))


def is_field(config_class: type[PreTrainedConfig], name: str) -> bool:
    """Return whether the config declares a field, or its model looks for it, as many do for `head_dim`."""
    if name in _declared(config_class):
        return True
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    return f'config, "{name}"' in inspect.getsource(inspect.getmodule(model_class) or model_class)


def own_name(config: PreTrainedConfig, name: str) -> str:
    """Return what a config calls a field: `hidden_size` is GPT-2's `n_embd`, and `rope_theta` a dotted path."""
    if name in _rope_keys(vars(config)) and name not in vars(config):
        return f"rope_parameters.{name}"
    names = _declared(type(config))
    name = next((synonym for synonym in (name, *_SYNONYMS.get(name, ())) if synonym in names), name)
    return config.attribute_map.get(name, name)


def value_of(config: PreTrainedConfig, name: str) -> Any:
    """Return a field's value by its usual name, or None if the config has no such field."""
    name = own_name(config, name)
    # A field that some layers override refuses `getattr`.
    return vars(config)[name] if name in vars(config) else getattr(config, name, None)


def with_overrides(config: PreTrainedConfig, overrides: Mapping[str, Any]) -> PreTrainedConfig:
    """Return a copy of a config with other values. A name with dots reaches into a field that is a mapping."""
    changes = {own_name(config, name): value for name, value in overrides.items()}
    stored = config.to_dict()
    fields = {name: value for name, value in stored.items() if not _is_derived(config, stored, name)}
    for name, value in (_heads_to_match(config, changes) | changes).items():
        field, *path = name.split(".")
        if field == "model_type":
            raise InputError("model_type cannot be overridden. Give another --model_config.")
        if field not in stored and not is_field(type(config), field):
            suggestion = did_you_mean(field, known_names(config))
            raise InputError(f"{field} is not a field of a {config.model_type} config.{suggestion}")
        fields[field] = _replaced(fields.get(field, stored.get(field)), path, value, field)
    fields |= _layer_lists_to_match(config, fields, changes)
    changed = build_config(type(config), fields, "The config with its overrides")
    _check_sizes(changed)
    return changed


def _rope_keys(stored: Fields) -> list[str]:
    return list(stored.get("rope_parameters") or ())


def _replaced(mapping: Any, path: list[str], value: Any, name: str) -> Any:
    """Return a copy of the nested mapping called `name`, with `value` at the end of a path of keys."""
    if not path:
        return value
    key, *rest = path
    if not isinstance(mapping, dict) or key not in mapping:
        suggestion = did_you_mean(key, map(str, mapping)) if isinstance(mapping, dict) else ""
        raise InputError(f"{name} has no field {key}.{suggestion or ' To add one, give the whole of it as JSON.'}")
    return mapping | {key: _replaced(mapping[key], rest, value, f"{name}.{key}")}


def _is_derived(config: PreTrainedConfig, stored: Fields, name: str) -> bool:
    """Return whether the class works out a field's present value by itself, when the field is left out."""
    if stored[name] is None or getattr(type(config), name, None) is not None or name.startswith("_"):
        return False
    others = {field: value for field, value in stored.items() if field != name}
    try:
        return build_config(type(config), others, name).to_dict().get(name) == stored[name]
    except InputError:
        return False


def _heads_to_match(config: PreTrainedConfig, changes: Fields) -> Fields:
    """Return the key-value heads that keep their share of the heads, and the `head_dim` that still fills the width."""
    width, heads, shared, head_dim = (
        value_of(config, name) for name in ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    )
    new_width = changes.get(own_name(config, "hidden_size"), width)
    new_heads = changes.get(own_name(config, "num_attention_heads"), heads)
    if not _are_counts(width, heads, new_width, new_heads):
        return {}
    matching = {}
    if isinstance(shared, int) and new_heads != heads:
        most = 1 if shared == 1 < heads else max(1, new_heads * shared // heads)
        matching["num_key_value_heads"] = next(count for count in range(most, 0, -1) if new_heads % count == 0)
    if head_dim == width / heads and own_name(config, "head_dim") not in changes:
        if new_width % new_heads:
            raise InputError(f"hidden_size {new_width} is not a multiple of num_attention_heads {new_heads}.")
        matching["head_dim"] = new_width // new_heads
    matching = {own_name(config, name): value for name, value in matching.items()}
    return {name: value for name, value in matching.items() if name in vars(config)}


def _layer_lists_to_match(config: PreTrainedConfig, fields: Fields, changes: Fields) -> Fields:
    """Cut or repeat each list that has an entry for every layer, such as `layer_types`, to a new number of layers."""
    layers = value_of(config, "num_hidden_layers")
    wanted = changes.get(own_name(config, "num_hidden_layers"), layers)
    if not _are_counts(layers, wanted) or wanted == layers:
        return {}
    lists: Fields = {}
    for name, entries in fields.items():
        if isinstance(entries, list | tuple) and len(entries) == layers and not _NOT_BY_LAYER.search(name):
            lists[name] = list(itertools.islice(itertools.cycle(entries), wanted))
    if exceptions := {int(layer): own for layer, own in (fields.get("per_layer_config") or {}).items()}:
        lists["per_layer_config"] = {i: exceptions[i % layers] for i in range(wanted) if i % layers in exceptions}
    if hasattr(config, "attention_types"):  # GPT-Neo spells its list as patterns and their repeats.
        lists["attention_types"] = [[list(itertools.islice(itertools.cycle(config.attention_layers), wanted)), 1]]
    return {name: entries for name, entries in lists.items() if name not in changes}


def _check_sizes(config: PreTrainedConfig) -> None:
    """Refuse sizes from which transformers builds a model that fails only in its first step."""
    width, heads, shared, head_dim = (
        value_of(config, name) for name in ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    )
    experts, active = value_of(config, "num_experts"), value_of(config, "num_experts_per_tok")
    if _are_counts(heads, shared) and heads % shared:
        raise InputError(f"num_attention_heads {heads} is not a multiple of num_key_value_heads {shared}.")
    if _are_counts(width, heads) and _rope_keys(vars(config)) and (head_dim or width // heads) % 2:
        raise InputError(f"Rotary positions need an even head_dim, not {head_dim or width // heads}.")
    if _are_counts(experts, active) and active > experts:
        raise InputError(f"num_experts_per_tok is {active}, but a layer has only {counted(experts, 'expert')}.")


def _are_counts(*sizes: Any) -> bool:
    return all(isinstance(size, int) and size > 0 for size in sizes)
