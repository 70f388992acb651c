import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_pretrain import BaichuanConfig, OpenLlamaConfig

SIZES = {"vocab_size": 19, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 3}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_dropout_prob": 0.0}
VARIANTS = {
    "baichuan": (BaichuanConfig, {}),
    "baichuan2_alibi": (BaichuanConfig, {"position_embedding": "alibi", "norm_head": True, "z_loss_weight": 0.1}),
    "open_llama": (OpenLlamaConfig, NO_DROPOUT),
}


@pytest.fixture
def make_model():
    """Small models with every weight random, and large enough for attention to matter."""

    def make(variant, attention="sdpa", **options):
        torch.manual_seed(0)
        config_class, defaults = VARIANTS[variant]
        config = config_class(**SIZES | defaults | options, eos_token_id=None)
        model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.2 if parameter.ndim == 2 else 1)
        return model.eval()

    return make


@pytest.fixture(params=VARIANTS)
def variant(request):
    return request.param


@pytest.fixture
def model(variant, make_model):
    return make_model(variant)
