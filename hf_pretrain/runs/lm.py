"""The options of a recipe that trains any decoder, and the new model that they describe."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.hf_argparser import HfArg

from hf_pretrain.errors import InputError, check_range, notify_once
from hf_pretrain.files.limits import parse_json
from hf_pretrain.formats.config_fields import build_config, own_name, value_of, with_overrides
from hf_pretrain.formats.decoder_config import read_decoder_fields
from hf_pretrain.formats.loading import tokenizer_beside
from hf_pretrain.runs.arguments import Names
from hf_pretrain.runs.flags import inherited_context
from hf_pretrain.runs.starting_point import new_model
from hf_pretrain.runs.text import DecoderOptions

__all__ = ["LMOptions", "NewDecoder", "new_decoder"]

_SIZES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "num_experts", "num_experts_per_tok", "moe_intermediate_size"),
)
_ROLES = ("bos_token_id", "eos_token_id", "pad_token_id")


def _size(meaning: str) -> Any:
    return HfArg(default=None, help=f"{meaning} By default, that of --model_config.")


@dataclass
class LMOptions(DecoderOptions):
    """The options of a recipe that trains any decoder. A size that is None is left as `model_config` has it."""

    model_config: dict | str | None = HfArg(default=None, help="A new model's config: JSON file, folder or Hub name.")
    config_overrides: list[str] | None = HfArg(default=None, help="FIELD=VALUE for any fields of --model_config.")
    vocab_size: int | None = _size("Vocabulary size of a newly trained tokenizer.")  # type: ignore[assignment]
    hidden_size: int | None = _size("Hidden size.")  # type: ignore[assignment]
    intermediate_size: int | None = _size("MLP width.")  # type: ignore[assignment]
    num_hidden_layers: int | None = _size("Number of layers.")  # type: ignore[assignment]
    num_attention_heads: int | None = _size("Number of attention heads.")  # type: ignore[assignment]
    num_key_value_heads: int | None = _size("Number of key-value heads.")
    head_dim: int | None = _size("Width of an attention head.")
    num_experts: int | None = _size("Number of experts in a layer.")
    num_experts_per_tok: int | None = _size("Number of experts that a token goes through.")
    moe_intermediate_size: int | None = _size("Width of an expert.")
    zero_output_projections: bool = HfArg(default=False, help="Start a new model's output projections at zero.")

    architecture = _SIZES
    positive = (*DecoderOptions.positive, *_SIZES)
    inputs = (*DecoderOptions.inputs, "model_config")
    help_groups: ClassVar[Mapping[str, Names]] = {"Model": ("model_config", "config_overrides")}


class NewDecoder:
    """The decoder that `model_config` and its overrides describe, before it has a tokenizer or weights.

    The constructor checks all it can, so that a mistake shows before any data is read.
    """

    def __init__(self, options: LMOptions) -> None:
        if not options.model_config:
            raise InputError("There is no model to train. Give --model_config or --model_name_or_path.")
        self._inherited_context = inherited_context(options.flags)
        self._source = options.model_config
        self._given = read_decoder_fields(options.model_config)
        config = build_config(CONFIG_MAPPING[self._given["model_type"]], self._given, "model_config")
        self._overrides = {own_name(config, name): value for name, value in _overrides_in(options).items()}
        self._config = with_overrides(config, _router_loss(config, self._overrides) | self._overrides)
        self.vocab_size: int = options.vocab_size or value_of(self._config, "vocab_size")
        """The size of a tokenizer that has to be trained."""
        self.outline = _outline(self._config)
        """The model on the meta device, with the config's own vocabulary."""
        width = self._overrides.get("intermediate_size") if hasattr(config, "moe_intermediate_size") else None
        if width and not any(width in weight.shape for weight in self.outline.parameters()):
            notify_once("intermediate_size is ignored: every MLP is a mixture. Give --moe_intermediate_size.")

    @property
    def identity(self) -> dict[str, Any]:
        """The fields that were given. transformers' defaults are left out, so that a run outlives an upgrade."""
        return {own_name(self._config, name): value for name, value in self._given.items()} | self._overrides

    def own_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """Load the tokenizer in the config's folder or Hub repository, if it has one."""
        if not isinstance(self._source, str):
            return None
        path = Path(self._source).expanduser()
        if path.is_file():
            return tokenizer_beside(str(path.parent)) if path.name == "config.json" else None
        return tokenizer_beside(str(path) if path.is_dir() else self._source)

    def build(self, tokenizer: PreTrainedTokenizerBase, max_length: int) -> PreTrainedModel:
        """Return the model with random fp32 weights, for this tokenizer and for rows of `max_length` tokens."""
        max_length = max(max_length, self._inherited_context)
        fitted = {"vocab_size": max(tokenizer.get_vocab().values()) + 1}
        fitted |= {role: getattr(tokenizer, role) for role in _ROLES if hasattr(self._config, role)}
        if (padded := self._overrides.get(own_name(self._config, "vocab_size"), 0)) > fitted["vocab_size"]:
            fitted["vocab_size"] = padded
        given = {name: value_of(self._config, name) for name in fitted if own_name(self._config, name) in self.identity}
        if "vocab_size" in given:
            given["vocab_size"] = self.vocab_size
        if changes := [f"{name} {fitted[name]}, not {was}" for name, was in given.items() if was != fitted[name]]:
            notify_once(f"The model follows the tokenizer: {'; '.join(changes)}.")

        if (positions := value_of(self._config, "max_position_embeddings") or 0) > 0:
            if own_name(self._config, "max_position_embeddings") not in self.identity:
                fitted["max_position_embeddings"] = max_length
            elif positions < max_length:
                notify_once(f"The model reads {max_length:,} tokens, as a row has, and not its config's {positions:,}.")
                fitted["max_position_embeddings"] = max_length

        # The padding's embedding starts at zero and gets no gradient, which must not happen to that of BOS or EOS.
        pad = tokenizer.pad_token_id
        shares_pad = "pad_token_id" in fitted and pad in (tokenizer.bos_token_id, tokenizer.eos_token_id)
        config = with_overrides(self._config, fitted | {"pad_token_id": None} if shares_pad else fitted)
        model = new_model(config, dtype=torch.float32, trust_remote_code=False)
        if shares_pad:
            model.config.pad_token_id = model.generation_config.pad_token_id = pad
        return model


def new_decoder(options: LMOptions) -> NewDecoder | None:
    """Return the decoder to train from random weights, or None if the options name a saved model."""
    if options.model_name_or_path is None:
        return NewDecoder(options)
    for name in ("model_config", "config_overrides", "zero_output_projections"):
        if name in options.chosen and getattr(options, name):
            notify_once(f"{name} is ignored: the saved model keeps its own config and weights.")
    return None


def _overrides_in(options: LMOptions) -> dict[str, Any]:
    """Return the values of `config_overrides`, each read as JSON or else as text, and of the size options."""
    overrides = {}
    for assignment in options.config_overrides or ():
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not (name and equals):
            raise InputError(f"config_overrides: {assignment} must be FIELD=VALUE, such as rope_theta=1e6.")
        try:
            overrides[name] = parse_json({"True": "true", "False": "false", "None": "null"}.get(text, text), name)
        except json.JSONDecodeError:
            overrides[name] = text
        if name in (*_SIZES, "vocab_size", "max_position_embeddings"):
            check_range(name, overrides[name], int, above=0)
    return overrides | {name: getattr(options, name) for name in _SIZES if getattr(options, name) is not None}


def _router_loss(config: PreTrainedConfig, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the override that balances a mixture's experts. Published configs turn that off, for inference."""
    has_weight = bool(getattr(config, "router_aux_loss_coef", None))
    if not has_weight or getattr(config, "output_router_logits", True) or "output_router_logits" in overrides:
        return {}
    notify_once("The router loss is turned on. To leave it off, give --config_overrides output_router_logits=false.")
    return {"output_router_logits": True}


def _outline(config: PreTrainedConfig) -> PreTrainedModel:
    try:
        with torch.device("meta"):  # Not through `from_config`, which under ZeRO-3 would deal out shards.
            return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](copy.deepcopy(config))
    except Exception as error:  # Model classes check few of their fields, and fail on the rest in any way.
        raise InputError(f"The {config.model_type} config makes no model ({type(error).__name__}: {error}).") from error
