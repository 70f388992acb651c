"""The RWKV-4 family, and its conversion to and from transformers' own `rwkv` model type.

The stock model's weights have our names, so only the config and the tokenizer change. `rwkv4_pth` has the original's
checkpoint format.
"""

import json
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, TokenizersBackend

from hf_pretrain.errors import notify_once
from hf_pretrain.formats import rwkv4_pth
from hf_pretrain.formats.families import Exporter, ModelFamily, PthReader, StockReader, register_family, save_native
from hf_pretrain.models.configuration_rwkv4 import SIZE_FIELDS, Rwkv4Config
from hf_pretrain.models.modeling_rwkv4 import Rwkv4ForCausalLM, Rwkv4Model
from hf_pretrain.models.tokenization_char import SPECIAL_TOKENS, CharTokenizer

SHARED_FIELDS = (*SIZE_FIELDS, "pad_token_id", "bos_token_id", "eos_token_id", "tie_word_embeddings", "dtype")
STOCK_FINAL_EPSILON = 1e-5  # Its last LayerNorm ignores the config.
_PILE_TOKENS, _CHARACTERS = 50277, 256  # Typical vocabularies of large and of small models.


def config_from_stock(stock: PreTrainedConfig) -> Rwkv4Config:
    """Convert transformers' `RwkvConfig` to ours."""
    if stock.layer_norm_epsilon != STOCK_FINAL_EPSILON:
        notify_once("layer_norm_epsilon will apply to the last LayerNorm too, where transformers' rwkv ignores it.")
    return Rwkv4Config(**{name: getattr(stock, name, None) for name in SHARED_FIELDS})


def _adopt_tokenizer(model: Rwkv4ForCausalLM, tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Convert a stock folder's tokenizer, and restore the model's `stand_ins`, which the stock config cannot hold."""
    tokenizer = tokenizer_from_stock(tokenizer)
    if isinstance(tokenizer, CharTokenizer) and len(tokenizer) > model.config.vocab_size:
        model.config.stand_ins = rwkv4_pth.stand_ins_for(tokenizer)
    return tokenizer


def tokenizer_from_stock(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Return a `CharTokenizer` if this is one that was saved under a stock class name, and otherwise `tokenizer`."""
    if type(tokenizer) is not TokenizersBackend:
        return tokenizer
    try:
        tokens = tokenizer.convert_ids_to_tokens(list(range(tokenizer.vocab_size - len(SPECIAL_TOKENS))))
        candidate = CharTokenizer.from_characters(tokens)
    except ValueError:
        return tokenizer
    ours, theirs = (json.loads(each.backend_tokenizer.to_str()) for each in (candidate, tokenizer))
    return candidate if ours == theirs else tokenizer


def why_not_stock(config: Rwkv4Config, tokenizer: PreTrainedTokenizerBase | None = None) -> str | None:
    """Return why transformers' `rwkv` would predict differently or fail to load, or None if it would not."""
    options = [name for name, used in [("ffnPre", config.ffn_pre), ("headQK", config.head_qk_dim)] if used]
    if options:
        return f"transformers' rwkv has no {' or '.join(options)}, and the model would predict differently without"
    if config.layer_norm_epsilon != STOCK_FINAL_EPSILON:
        return f"transformers' rwkv ignores layer_norm_epsilon={config.layer_norm_epsilon} in its last LayerNorm"
    if config.num_hidden_layers == 1:
        return "transformers' rwkv divides by zero when it loads a model of one layer"
    return None


def write_stock(model: Rwkv4ForCausalLM, tokenizer: PreTrainedTokenizerBase | None, folder: Path) -> None:
    """Save the model as transformers' `rwkv`, with a tokenizer that loads without this package."""
    from transformers import RwkvConfig, RwkvForCausalLM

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

    if isinstance(tokenizer, CharTokenizer):
        tokenizer = TokenizersBackend(
            tokenizer_object=tokenizer.backend_tokenizer,
            split_special_tokens=True,
            clean_up_tokenization_spaces=False,
            **tokenizer.special_tokens_map,
        )
    save_native(stock, tokenizer, folder)


register_family(
    ModelFamily(
        config_class=Rwkv4Config,
        causal_lm_class=Rwkv4ForCausalLM,
        base_model_class=Rwkv4Model,
        tokenizer_class=CharTokenizer,
        pth_reader=PthReader(rwkv4_pth.is_rwkv4, rwkv4_pth.read_rwkv4, rwkv4_pth.CURE),
        stock_reader=StockReader("rwkv", config_from_stock, _adopt_tokenizer),
        exporters={
            "transformers": Exporter(write_stock, why_not_stock),
            "pth": Exporter(rwkv4_pth.write_pth, rwkv4_pth.why_not_pth),
        },
        uses_every_weight=True,
        recipe="pretrain_rwkv",
        guess_vocab_size=lambda settings: _PILE_TOKENS if settings["hidden_size"] > 512 else _CHARACTERS,
        activation_factor=1.25,
    )
)
