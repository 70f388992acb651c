"""Builds any causal-LM type of transformers at a tiny size, by replacing the sizes that its config declares."""

import copy
import dataclasses
import functools
import re

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

VOCAB, WIDTH, LAYERS, HEADS, HEAD_SIZE, CONTEXT = 96, 32, 2, 4, 8, 64
# As in a real model, windows and budgets begin to act beyond the trainer's probe, but within a document.
WINDOW = 10

# The first pattern that matches a field's whole name gives its value, if the field's default is a number.
SIZES = {
    r".*vocab_size(_per_layer_input|_base)?|encoder_hash_byte_group_vocab": VOCAB,
    r"hidden_size(_global)?|d_model|n_embd|emb(ed|edding)?_dim|(.*put_)?embedding_size|word_embed_proj_dim": WIDTH,
    r"adapter_(in_dim|input_size|out_dim)|.*_channels_out|output_channels|mlp_dim|nemo_conv_channels": WIDTH,
    r".*(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size)|d_inner|dff|dim_ff|feed_forward_size": 16,
    r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|num_blocks|depth|num_layers_per_stack": LAYERS,
    r"(swa_)?num_key_value_heads|linear_num_key_heads|kv_n_heads": HEADS // 2,
    r".*attention_heads|(.*_)?(n|num)_(value_|mamba_)?heads?": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim": HEAD_SIZE // 2,
    r".*head_dim|d_head|dim_head|kv_channels|attention_head_size": HEAD_SIZE,
    r".*(_rank|_lowrank|d_state|state_size)|hidden_size_per_layer_input|router_hidden_size": 8,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k": 2,
    r"n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers|n_shared_experts": 1,
    r"n_(in|out)put_layers|rescale_every|index_topk_blocks": 1,
    r"max_(position_embeddings|seq_len|target_positions)|n_positions|n_ctx|context_length": CONTEXT,
    r"sliding_window(_size)?|(attention_|keep_)?window_size|attention_chunk_size|local_attention": WINDOW,
    r"index_(topk|block_size)|indexer_budget|floor_scale|log_scaling_n_floor|rel_extent": WINDOW,
    r"index(er)?_compress(ion|_ratio)": 2,
    r"(mamba_)?chunk_size": 8,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
    r".*(dropout|pdrop|layerdrop|jitter).*": 0,
    r"pad_token_id": 0,
    r"(bos|decoder_start)_token_id": 1,
    r"eos_token_id": 2,
    r".*_token_(id|index)": VOCAB - 1,
}
# These get a size even if their default is None, which many models cannot be built with.
REQUIRED = r"head_dim|num_key_value_heads|n_(routed|shared)_experts|num_experts_per_tok|pad_token_id"
# What a user would set to train these as decoders, and router losses that are large enough to show.
SETTINGS = {"is_decoder": True, "causal": True, "router_aux_loss_coef": 0.5, "aux_loss_coef": 0.5}
LAYER_LISTS = ("layer_types", "mlp_layer_types", "layers_block_type", "block_types", "indexer_types")

_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_CONV_HYBRID = {"layer_types": ["conv", "full_attention"]}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_compress_ratio": 2}
_ASSISTANT = {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}}
_SWA_SIZES = {"num_attention_heads": HEADS, "num_key_value_heads": HEADS, "q_lora_rank": 8, "kv_lora_rank": 8}
_SWA_SIZES |= {"qk_nope_head_dim": 4, "head_dim": HEAD_SIZE, "v_head_dim": HEAD_SIZE}
# Where sizes constrain each other, or two layers would otherwise lack a kind of layer that the real model has.
OVERRIDES = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [1, 1, 2]}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "full_attention"]},
    "dots3_note_text": {f"swa_{name}": size for name, size in _SWA_SIZES.items()} | {"sliding_window": WINDOW},
    "falcon_h1": {"mamba_d_ssm": WIDTH},
    "flint": {"mlp_only_layers": [0]},
    "gemma4_assistant": _ASSISTANT,
    "gemma4_text": {"global_head_dim": 16},
    "gemma4_unified_text": {"global_head_dim": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2, "index_pool_size": 16}
    | {"index_num_local_tokens": 4, "index_num_sink_tokens": 2, "mlp_only_layers": [0]},
    "lfm2": _CONV_HYBRID,
    "lfm2_moe": _CONV_HYBRID,
    "mamba2": {"expand": 1},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"], "index_n_heads": HEADS // 2},
    "moshi": {"sliding_window": CONTEXT},  # As in the real one. Only its cache has the window.
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": WINDOW},
    "reformer": {"axial_pos_embds_dim": [16, 16], "axial_pos_shape": [4, 8], "attn_layers": ["local", "local"]},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},  # Its cache rounds the size of its keys up to 64.
    "xmod": {"default_language": "en_XX"},
    "youtu": {"pad_token_id": None},  # As by default. Its from_pretrained zeroes that embedding.
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "linear_attention", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(config_class, overrides):
    fields = {field.name: field.default for field in dataclasses.fields(config_class)}
    full_size = _defaults_of(config_class)
    settings = {}
    for name, default in fields.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
        if size is not None and type(default) in (int, float):
            settings[name] = type(default)(size)
        elif re.fullmatch(REQUIRED, name):
            settings[name] = size
        elif name in SETTINGS:
            settings[name] = SETTINGS[name]
        elif name in LAYER_LISTS and full_size.get(name):
            kinds = list(dict.fromkeys(full_size[name]))
            settings[name] = [kinds[0], kinds[-1]]
    if "kv_lora_rank" in fields:  # Latent attention has no grouped heads, and its head_dim is the rotary part.
        settings["num_key_value_heads"] = HEADS
        if "head_dim" in settings:
            settings["head_dim"] = HEAD_SIZE // 2

    settings |= copy.deepcopy(overrides)
    for name in config_class.sub_configs:
        if (part := full_size.get(name)) is not None:
            settings[name] = tiny_config(type(part), OVERRIDES.get(part.model_type, {}) | overrides.get(name, {}))
    return config_class(**settings)


def _defaults_of(config_class):
    try:
        return vars(config_class())
    except StrictDataclassError:  # Its own defaults fail its validation.
        return {"text_config": CONFIG_MAPPING[config_class.sub_configs_defaults["text_config"].model_type]()}


def tiny_model(model_type, noise=0.1, seed=0, **changes):
    """A model with `noise` on every weight, since a new block is often the identity.

    Args:
        changes: Settings of the text model. Those that it does not have are left out.
    """
    config = copy.deepcopy(_checked_config(model_type))
    for name, value in changes.items():
        if hasattr(config.get_text_config(), name):
            setattr(config.get_text_config(), name, value)
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(noise * torch.randn_like(parameter))
    return model


@functools.cache
def _checked_config(model_type):
    """Counts the parameters without allocating them, as a size that no pattern knows could fill the memory."""
    config = tiny_config(CONFIG_MAPPING[model_type], OVERRIDES.get(model_type, {}))
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > 3_000_000:
        raise ValueError(f"The config did not shrink: it has {size:,} parameters.")
    return config
