"""Reads the config of a decoder that is to be trained from random weights. No code from the files is run."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig

from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.files.writing import read_json_object
from hf_pretrain.formats.config_fields import build_config, is_field, known_names, own_name
from hf_pretrain.formats.reading import explained, is_hub_name

# These describe the saved weights or their code, which a new model does not share.
_ABOUT_THE_FILES = (
    *("_name_or_path", "architectures", "auto_map", "custom_pipelines", "dtype", "quantization_config"),
    *("torch_dtype", "transformers_version"),
)
_WHAT_TO_GIVE = "Give a config's JSON file, a model's folder or a Hub name."


def read_decoder_fields(source: str | Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields, `model_type` among them, in a JSON file, a model's folder, a Hub repository or a mapping.

    Of a model that also reads images or sound, they are the text decoder's.
    """
    name, stored = (source, _read(source)) if isinstance(source, str) else ("model_config", dict(source))
    config = build_config(_config_class(name, stored), _without_file_details(stored), name)
    if not config.is_encoder_decoder and (decoder := config.get_text_config(decoder=True)) is not config:
        notify_once(f"{name}: only its text decoder is built, which is a {decoder.model_type} model.")
        config, stored = decoder, decoder.to_dict()
    if not _is_decoder(config):
        raise InputError(f"{name}: a {config.model_type} model is not a decoder. Give a causal language model.")
    if not isinstance(source, str) or Path(source).expanduser().exists():
        # Published configs keep many fields that nothing reads, so only a very near miss counts in them.
        is_handwritten = "transformers_version" not in stored and not Path(name).expanduser().is_dir()
        _check_spelling(name, stored, config, is_handwritten)
    return _without_file_details(stored)


def _read(name: str) -> dict[str, Any]:
    path = Path(name).expanduser()
    if path.is_dir() and not (path / "config.json").is_file():
        raise InputError(f"{path}: has no config.json. {_WHAT_TO_GIVE}")
    if path.exists():
        return read_json_object(path / "config.json" if path.is_dir() else path)
    if path.suffix == ".json" or not is_hub_name(name):
        raise InputError(f"{path}: no such file or folder. {_WHAT_TO_GIVE}")
    with explained(f"{name}: no such file or folder, and the Hub gave no config"):
        return PreTrainedConfig.get_config_dict(name)[0]


def _config_class(name: str, stored: Mapping[str, Any]) -> type[PreTrainedConfig]:
    model_type = stored.get("model_type")
    if not isinstance(model_type, str):
        raise InputError(f'{name}: does not name its architecture. Add a model_type, such as "llama".')
    if model_type in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[model_type]
    if "auto_map" in stored:
        raise InputError(
            f"{name}: a {model_type} model needs code of its own, which is never run here. Give a model type that "
            "transformers knows."
        )
    suggestion = did_you_mean(model_type.lower(), transformers.CONFIG_MAPPING.keys())
    raise InputError(f"{name}: transformers knows no model type {model_type!r}.{suggestion}")


def _without_file_details(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {field: value for field, value in stored.items() if field not in _ABOUT_THE_FILES}


def _is_decoder(config: PreTrainedConfig) -> bool:
    """Return whether the model is causal. BERT and its like have a causal class, which is so only with `is_decoder`."""
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not (is_encoder or config.is_encoder_decoder)


def _check_spelling(name: str, stored: Mapping[str, Any], config: PreTrainedConfig, is_handwritten: bool) -> None:
    """Refuse a field that is nearly one that was left out, since the model would take its default instead."""
    # The class translates older names, such as rope_theta, and keeps whatever else it is given as an attribute.
    kept = [field for field in _without_file_details(stored) if field in vars(config) and not field.startswith("_")]
    given = {own_name(config, field) for field in stored}
    left_out = [field for field in known_names(config) if own_name(config, field) not in given]
    for field in (field for field in kept if not is_field(type(config), field)):
        fault = f"{name}: {field} is not a field of a {config.model_type} config"
        if meant := difflib.get_close_matches(field, left_out, n=1, cutoff=0.7 if is_handwritten else 0.9):
            raise InputError(f"{fault}. Did you mean {meant[0]}?")
        if is_handwritten:
            notify_once(f"{fault}, so the model ignores it.")
