"""Baichuan and Open-Llama as transformers' own `llama` model type, where that predicts the same."""

from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerBase

from hf_pretrain.errors import notify_once
from hf_pretrain.formats.sentencepiece_stock import to_stock_tokenizer
from hf_pretrain.models.baichuan_layers import NormHead
from hf_pretrain.models.configuration_baichuan import BaichuanConfig
from hf_pretrain.models.configuration_decoder import SIZE_FIELDS, DecoderConfig
from hf_pretrain.models.configuration_open_llama import OpenLlamaConfig
from hf_pretrain.models.modeling_decoder import DecoderForCausalLM
from hf_pretrain.models.tokenization_sentencepiece import SentencePieceTokenizer

SHARED_FIELDS = (
    *SIZE_FIELDS,
    *("hidden_act", "initializer_range", "rms_norm_eps", "rope_parameters", "attention_dropout"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "tie_word_embeddings", "dtype"),
)


def why_not_llama(config: DecoderConfig) -> str | None:
    if not config.is_rotary:
        return "transformers' llama has rotary positions, and this model has ALiBi"
    if isinstance(config, OpenLlamaConfig) and config.use_stable_embedding:
        return "transformers' llama has no LayerNorm after the embedding, and this model has (use_stable_embedding)"
    return None


def write_llama(model: DecoderForCausalLM, tokenizer: PreTrainedTokenizerBase | None, folder: Path) -> None:
    if lost := training_options(model.config):
        notify_once(
            f"transformers' llama has no {' or '.join(lost)}. Predictions are the same, but further training differs."
        )
    config = LlamaConfig(**{name: getattr(model.config, name) for name in SHARED_FIELDS})
    weights = split_projections(model.state_dict())
    if isinstance(model.lm_head, NormHead):
        weights["lm_head.weight"], config.tie_word_embeddings = model.lm_head.effective_weight().detach(), False
    with torch.device("meta"):
        stock = LlamaForCausalLM(config)
    stock.load_state_dict(weights, assign=True)
    stock.tie_weights()
    stock.generation_config = model.generation_config
    stock.save_pretrained(folder)

    if isinstance(tokenizer, SentencePieceTokenizer):
        tokenizer = to_stock_tokenizer(tokenizer)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def training_options(config: DecoderConfig) -> list[str]:
    if isinstance(config, BaichuanConfig):
        options = {"NormHead (its rows are stored normalised)": config.norm_head, "z-loss": config.z_loss_weight}
    else:
        options = {"dropout after the MLP": config.hidden_dropout_prob}
    return [name for name, used in options.items() if used]


def split_projections(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    split: dict[str, torch.Tensor] = {}
    for name, weight in weights.items():
        if "W_pack" in name:
            parts = zip(("q_proj", "k_proj", "v_proj"), weight.chunk(3), strict=True)
            split |= {name.replace("W_pack", projection): part.clone() for projection, part in parts}
        else:
            split[name] = weight
    return split
