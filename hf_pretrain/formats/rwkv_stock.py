"""transformers' own `rwkv` model type. Its weights have our names, so only the config and the tokenizer change."""

import json
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase, RwkvConfig, TokenizersBackend

from hf_pretrain.errors import notify_once
from hf_pretrain.models.configuration_rwkv4 import SIZE_FIELDS, Rwkv4Config
from hf_pretrain.models.modeling_rwkv4 import Rwkv4ForCausalLM
from hf_pretrain.models.tokenization_char import SPECIAL_TOKENS, CharTokenizer

SHARED_FIELDS = (*SIZE_FIELDS, "pad_token_id", "bos_token_id", "eos_token_id", "tie_word_embeddings", "dtype")
STOCK_FINAL_EPSILON = 1e-5  # Its last LayerNorm ignores the config.


def config_from_stock(stock: RwkvConfig) -> Rwkv4Config:
    if stock.layer_norm_epsilon != STOCK_FINAL_EPSILON:
        notify_once("layer_norm_epsilon will apply to the last LayerNorm too, where transformers' rwkv ignores it.")
    return Rwkv4Config(**{name: getattr(stock, name, None) for name in SHARED_FIELDS})


def tokenizer_from_stock(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Recognise a `CharTokenizer` that was saved under a stock class name."""
    if type(tokenizer) is not TokenizersBackend:
        return tokenizer
    try:
        tokens = tokenizer.convert_ids_to_tokens(list(range(tokenizer.vocab_size - len(SPECIAL_TOKENS))))
        candidate = CharTokenizer.from_characters(tokens)
    except ValueError:
        return tokenizer
    ours, theirs = (json.loads(each.backend_tokenizer.to_str()) for each in (candidate, tokenizer))
    return candidate if ours == theirs else tokenizer


def why_not_stock(config: Rwkv4Config) -> str | None:
    options = [name for name, used in [("ffnPre", config.ffn_pre), ("headQK", config.head_qk_dim)] if used]
    if options:
        return f"transformers' rwkv has no {' or '.join(options)}, and the model would predict differently without"
    if config.layer_norm_epsilon != STOCK_FINAL_EPSILON:
        return f"transformers' rwkv ignores layer_norm_epsilon={config.layer_norm_epsilon} in its last LayerNorm"
    if config.num_hidden_layers == 1:
        return "transformers' rwkv divides by zero when it loads a model of one layer"
    return None


def write_stock(model: Rwkv4ForCausalLM, tokenizer: PreTrainedTokenizerBase | None, folder: Path) -> None:
    from transformers import RwkvForCausalLM

    if model.config.l2_wrap:
        notify_once("transformers' rwkv has no L2Wrap. Predictions are the same, but further training goes without it.")
    if tokenizer is not None and len(tokenizer) > model.config.vocab_size:
        notify_once("This model has no rows for its tokenizer's last tokens, so transformers' rwkv cannot read those.")
    # Rescaling would shift the logits of deep models, and corrupt their weights if saved after an evaluation.
    config = RwkvConfig(rescale_every=0, **{name: getattr(model.config, name) for name in SHARED_FIELDS})
    with torch.device("meta"):
        stock = RwkvForCausalLM(config)
    stock.load_state_dict(model.state_dict(), assign=True)
    stock.tie_weights()
    stock.generation_config = model.generation_config
    stock.save_pretrained(folder)

    if isinstance(tokenizer, CharTokenizer):
        tokenizer = TokenizersBackend(
            tokenizer_object=tokenizer.backend_tokenizer,
            split_special_tokens=True,
            clean_up_tokenization_spaces=False,
            **tokenizer.special_tokens_map,
        )
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
