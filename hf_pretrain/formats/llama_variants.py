"""The Baichuan and Open-Llama families, and their export as transformers' own `llama` model type."""

import functools
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerBase

from hf_pretrain.errors import notify_once
from hf_pretrain.formats.families import Exporter, ModelFamily, register_family, save_native
from hf_pretrain.formats.sentencepiece_to_json import to_stock_tokenizer
from hf_pretrain.models.baichuan_layers import NormHead
from hf_pretrain.models.configuration_baichuan import BaichuanConfig
from hf_pretrain.models.configuration_decoder import SIZE_FIELDS, DecoderConfig
from hf_pretrain.models.configuration_open_llama import OpenLlamaConfig
from hf_pretrain.models.modeling_baichuan import BaichuanForCausalLM, BaichuanModel
from hf_pretrain.models.modeling_decoder import DecoderForCausalLM
from hf_pretrain.models.modeling_open_llama import OpenLlamaForCausalLM, OpenLlamaModel
from hf_pretrain.models.tokenization_sentencepiece import SentencePieceTokenizer

SHARED_FIELDS = (
    *SIZE_FIELDS,
    *("hidden_act", "initializer_range", "rms_norm_eps", "rope_parameters", "attention_dropout"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "tie_word_embeddings", "dtype"),
)


def why_not_llama(config: DecoderConfig, tokenizer: PreTrainedTokenizerBase | None = None) -> str | None:
    """Return why transformers' `llama` would predict differently, or None if it would not."""
    if not config.is_rotary:
        return "transformers' llama has rotary positions, and this model has ALiBi"
    if isinstance(config, OpenLlamaConfig) and config.use_stable_embedding:
        return "transformers' llama has no LayerNorm after the embedding, and this model has (use_stable_embedding)"
    return None


def write_llama(model: DecoderForCausalLM, tokenizer: PreTrainedTokenizerBase | None, folder: Path) -> None:
    """Save the model as transformers' `llama`, with a `tokenizer.json` that loads without this package."""
    lost = training_options(model.config)
    if lost:
        names = " or ".join(lost)
        notify_once(f"transformers' llama has no {names}. Predictions are the same, but further training differs.")
    config = LlamaConfig(**{name: getattr(model.config, name) for name in SHARED_FIELDS})
    weights = split_projections(model.state_dict())
    if isinstance(model.lm_head, NormHead):
        weights["lm_head.weight"], config.tie_word_embeddings = model.lm_head.effective_weight().detach(), False
    with torch.device("meta"):
        stock = LlamaForCausalLM(config)
    stock.load_state_dict(weights, assign=True)
    stock.tie_weights()
    stock.generation_config = model.generation_config

    if isinstance(tokenizer, SentencePieceTokenizer):
        tokenizer = to_stock_tokenizer(tokenizer)
    save_native(stock, tokenizer, folder)


def training_options(config: DecoderConfig) -> list[str]:
    """List the options in use that `llama` lacks, and that matter only in training."""
    if isinstance(config, BaichuanConfig):
        options = {"NormHead (its rows are stored normalized)": config.norm_head, "z-loss": config.z_loss_weight}
    else:
        options = {"dropout after the MLP": config.hidden_dropout_prob}
    return [name for name, used in options.items() if used]


def split_projections(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Split each `W_pack` (3 * hidden, hidden) into Llama's query, key and value weights, each (hidden, hidden)."""
    split: dict[str, torch.Tensor] = {}
    for name, weight in weights.items():
        if "W_pack" in name:
            parts = zip(("q_proj", "k_proj", "v_proj"), weight.chunk(3), strict=True)
            split |= {name.replace("W_pack", projection): part.clone() for projection, part in parts}
        else:
            split[name] = weight
    return split


def _tensor_parallel_plan(config: DecoderConfig) -> list[dict[str, Any]]:
    """Split the first matmuls of each MLP and attention layer by output column, and the last one by input row."""
    splits = [_split("column", "gate_proj", "up_proj"), _split("row", "down_proj")]
    if config.is_rotary:
        splits += [_split("column", "[qkv]_proj"), _split("column", "W_pack", shape=[3, -1]), _split("row", "o_proj")]
    else:
        notify_once("ALiBi slopes depend on a head's index, so tensor parallelism splits only this model's MLPs.")
    return splits


def _split(partition_type: str, *layers: str, **options: Any) -> dict[str, Any]:
    """Return one of DeepSpeed's layer specs. Each of `layers` is a regular expression for a layer's name."""
    return {"patterns": [rf".*\.{layer}\.weight$" for layer in layers], "partition_type": partition_type, **options}


_llama_variant = functools.partial(
    ModelFamily,
    tokenizer_class=SentencePieceTokenizer,
    exporters={"transformers": Exporter(write_llama, why_not_llama)},
    uses_every_weight=True,
    has_llama_layers=True,
    tensor_parallel_plan=_tensor_parallel_plan,
)
register_family(
    _llama_variant(
        config_class=BaichuanConfig,
        causal_lm_class=BaichuanForCausalLM,
        base_model_class=BaichuanModel,
        tokenizer_aliases=("BaichuanTokenizer", "BaiChuanTokenizer"),
        recipe="pretrain_baichuan",
    )
)
register_family(
    _llama_variant(
        config_class=OpenLlamaConfig,
        causal_lm_class=OpenLlamaForCausalLM,
        base_model_class=OpenLlamaModel,
        # Its folders name LlamaTokenizer, which in transformers 5 only imitates sentencepiece.
        overrides_saved_tokenizer=True,
        tie_flags=("tie_word_embeddings", "shared_input_output_embedding"),
        recipe="pretrain_open_llama",
    )
)
