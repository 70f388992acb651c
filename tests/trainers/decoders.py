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


def decoder(name, **changes):
    model_type, settings = DECODERS[name]
    specials = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **{"vocab_size": VOCAB} | specials | settings | changes)
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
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
    torch.optim.SGD(model.parameters(), learning_rate).step()
    return model


def assert_same_weights(actual, expected, atol=2e-6):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=atol, rtol=0)


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]
