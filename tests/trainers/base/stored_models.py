"""Tiny decoders that differ in how `save_pretrained` stores them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.trainers.decoders import VOCAB

SIZES = {"vocab_size": VOCAB, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
# Over ten experts, so that an alphabetical order would be wrong. Square matrices keep their shape if transposed.
EXPERTS = {"num_key_value_heads": 2, "num_experts_per_tok": 2}
ROUTED = EXPERTS | {"n_routed_experts": 12, "moe_intermediate_size": 8, "n_group": 1, "topk_group": 1}
STORED = {
    "gpt_neox": {},  # The head is renamed.
    "mixtral": EXPERTS | {"num_local_experts": 12},  # Experts are renamed and split.
    "qwen3_moe": EXPERTS | {"num_experts": 12, "moe_intermediate_size": 8, "tie_word_embeddings": True},
    "phimoe": EXPERTS | {"num_local_experts": 12},
    "granitemoe": EXPERTS | {"num_local_experts": 12},
    "glm4_moe": ROUTED | {"first_k_dense_replace": 0, "head_dim": 8},  # Its router has a saved buffer.
    "gpt_oss": EXPERTS | {"num_local_experts": 12, "head_dim": 8},
    "gpt2": {},  # Tied.
    "mamba": {"state_size": 4},
    "open-llama": {},
}


def stored_model(model_type, seed=0, **changes):
    """Every parameter and saved buffer depends on the seed."""
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **SIZES | STORED.get(model_type, {}) | changes)
    model = AutoModelForCausalLM.from_config(config)
    for tensor in model.state_dict().values():
        tensor.add_(0.2 * torch.randn_like(tensor))
    return model
