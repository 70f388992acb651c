"""Tiny decoders with random weights, and the plainest statement of the loss on documents."""

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

import hf_pretrain  # noqa: F401

VOCAB = 50
LLAMA = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODERS = {
    "rwkv": ("rwkv4", {"hidden_size": 16, "num_hidden_layers": 2}),
    "rwkv-options": (
        "rwkv4",
        {"hidden_size": 16, "num_hidden_layers": 2, "head_qk_dim": 8, "ffn_pre": True, "l2_wrap": True},
    ),
    "rwkv7": ("rwkv7", {"hidden_size": 16, "num_hidden_layers": 2, "head_dim": 8}),
    "llama": ("llama", LLAMA | {"num_key_value_heads": 2}),
    "gpt2": (
        "gpt2",
        {
            "n_embd": 16,
            "n_layer": 2,
            "n_head": 2,
            "n_positions": 32,
            "resid_pdrop": 0,
            "embd_pdrop": 0,
            "attn_pdrop": 0,
        },
    ),
}
GROUPED = LLAMA | {"num_key_value_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_dropout_prob": 0.0}
BAICHUAN2 = {"norm_head": True, "z_loss_weight": 0.01}
# These differ from the ones above only in how a batch goes through them.
MORE_DECODERS = {
    "rwkv-l2-wrap": ("rwkv4", {"hidden_size": 16, "num_hidden_layers": 2, "l2_wrap": True}),
    "qwen2": ("qwen2", GROUPED | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", GROUPED | {"head_dim": 8}),
    "phi": ("phi", LLAMA),
    "baichuan-7b": ("baichuan", LLAMA | {"position_embedding": "rope"}),
    "baichuan-13b": ("baichuan", LLAMA | {"position_embedding": "alibi"}),
    "baichuan2-7b": ("baichuan", LLAMA | BAICHUAN2 | {"position_embedding": "rope"}),
    "baichuan2-13b": ("baichuan", LLAMA | BAICHUAN2 | {"position_embedding": "alibi"}),
    "open-llama": (
        "open-llama",
        LLAMA | NO_DROPOUT | {"use_stable_embedding": True, "shared_input_output_embedding": True},
    ),
    "mistral": ("mistral", GROUPED | {"sliding_window": 6}),
    "mixtral": ("mixtral", GROUPED | {"num_local_experts": 4}),
    "qwen2-moe": (
        "qwen2_moe",
        GROUPED | {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    ),
    "phimoe": ("phimoe", GROUPED | {"num_local_experts": 4}),
    "llama4": ("llama4_text", GROUPED | {"head_dim": 4, "num_local_experts": 2, "intermediate_size_mlp": 8}),
    "bart": ("bart", {"d_model": 16, "decoder_layers": 2, "decoder_ffn_dim": 8, "dropout": 0.0, "pad_token_id": 0}),
    "stablelm": ("stablelm", GROUPED | {"partial_rotary_factor": 0.5}),
    "gemma2": ("gemma2", GROUPED | {"head_dim": 4}),
    "granite": ("granite", GROUPED | {"logits_scaling": 2.0, "attention_multiplier": 0.3}),
    "cohere": ("cohere", GROUPED),
    "gpt-oss": ("gpt_oss", GROUPED | {"head_dim": 4, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "bloom": ("bloom", {"hidden_size": 16, "n_layer": 2, "n_head": 2}),
    "mamba": ("mamba", {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}),
    "hybrid": ("lfm2", GROUPED | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "stock-rwkv": ("rwkv", {"hidden_size": 16, "num_hidden_layers": 2, "rescale_every": 0}),
    "roberta": (
        "roberta",
        LLAMA
        | {"is_decoder": True, "pad_token_id": 0, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    ),
}


def decoder(name, noise=0.2, **changes):
    model_type, settings = (DECODERS | MORE_DECODERS)[name]
    specials = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **{"vocab_size": VOCAB} | specials | settings | changes)
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(noise * torch.randn_like(parameter))
    return model


def documents(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [{"input_ids": rng.integers(1, VOCAB, length).tolist()} for length in lengths]


def separate_loss(model, examples):
    """The model's own loss on each document alone, averaged over all labels."""
    total, count = 0, 0
    for example in examples:
        ids = torch.tensor([example["input_ids"]])
        labels = torch.tensor([example.get("labels", example["input_ids"])])
        if num_labels := int((labels[:, 1:] != -100).sum()):
            total = total + model(ids, labels=labels, use_cache=False).loss * num_labels
            count += num_labels
    return total / count


def separate_nats(model, examples):
    with torch.no_grad():
        rows = [torch.tensor(example["input_ids"]) for example in examples]
        return sum(F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="sum").item() for ids in rows)


def stepped(model, loss, learning_rate=0.1):
    loss.backward()
    for name, weight in model.named_parameters():
        if name.endswith("w_lora.lora.2.bias") and weight.grad is not None:
            weight.grad *= 2  # RWKV-7's w0 has twice the rate.
    torch.optim.SGD(model.parameters(), learning_rate).step()
    return model


def assert_same_weights(actual, expected, atol=2e-6):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=atol, rtol=0)


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]
