import json
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, GPT2Config, LlamaConfig

from hf_pretrain import InputError
from hf_pretrain.formats.byte_bpe import train_byte_bpe
from hf_pretrain.runs.lm import LMOptions, NewDecoder
from hf_pretrain.runs.presets import lineage, presets_of

SMALL = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {"model_type": "llama", **SMALL}
PARAMETERS = {
    "lm-tiny": 525_056,
    "lm-125m": 125_856_512,
    "lm-360m": 366_014_976,
    "lm-1b": 1_044_470_784,
    "lm-8b": 8_019_817_472,
    "lm-moe-tiny": 1_411_840,
    "lm-moe-3b": 2_944_201_216,
}


@pytest.fixture(scope="module")
def tokenizer():
    return train_byte_bpe(["a river"], 263)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def new(model_config, *overrides, **sizes):
    return NewDecoder(LMOptions(model_config=model_config, config_overrides=list(overrides), **sizes))


def saved(model_type, **fields):
    """A config with all of its derived fields written out, as a published one has."""
    return AutoConfig.for_model(model_type, **fields).to_dict()


@pytest.mark.parametrize("preset", presets_of("pretrain_lm"))
def test_a_preset_has_the_size_in_its_name(preset, caplog):
    model = new([*lineage(preset)][-1].own["model_config"].value).outline
    assert model.num_parameters() == PARAMETERS[preset]
    assert model.config.num_key_value_heads < model.config.num_attention_heads
    assert hasattr(model.model.layers[0].self_attn, "q_norm")
    assert getattr(model.config, "output_router_logits", False) == ("moe" in preset)
    assert not caplog.text


@pytest.mark.parametrize(
    ("model_type", "fields", "sizes", "expected"),
    [
        ("gpt2", {}, SMALL, {"n_embd": 32, "n_inner": 16, "n_layer": 2, "n_head": 4}),
        ("opt", {}, SMALL, {"ffn_dim": 16, "word_embed_proj_dim": 32}),
        ("gpt_neo", {}, {"num_hidden_layers": 3}, {"attention_layers": ["global", "local", "global"]}),
        ("llama", {}, SMALL, {"head_dim": 8, "num_key_value_heads": 4}),
        ("llama", {"num_key_value_heads": 8}, SMALL | {"num_attention_heads": 8}, {"num_key_value_heads": 2}),
        ("llama", {"num_key_value_heads": 1}, {"num_attention_heads": 64}, {"num_key_value_heads": 1}),
        ("qwen2", {}, SMALL | {"head_dim": 16}, {"head_dim": 16}),
        ("qwen3", {}, SMALL, {"head_dim": 8, "layer_types": ["full_attention"] * 2}),
        ("qwen3", {"hidden_size": 1024}, SMALL, {"head_dim": 128}),
        ("gemma3_text", {}, {"num_hidden_layers": 6}, {"layer_types": ["sliding_attention"] * 5 + ["full_attention"]}),
        ("gemma2", SMALL | {"layer_types": ["full_attention", "sliding_attention"]}, {"num_hidden_layers": 3},
         {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}),
        ("gemma3", {}, SMALL, {"model_type": "gemma3_text", "hidden_size": 32}),
        ("mixtral", {}, SMALL | {"num_experts": 3}, {"num_local_experts": 3, "output_router_logits": True}),
        ("qwen3_moe", {"mlp_only_layers": [0, 1]} | SMALL, {"num_hidden_layers": 3}, {"mlp_only_layers": [0, 1]}),
    ],
)  # fmt: skip
def test_other_fields_follow_the_sizes(model_type, fields, sizes, expected):
    config = new(saved(model_type, **fields), **sizes).outline.config
    assert {name: getattr(config, name) for name in expected} == expected


def test_any_field_can_be_overridden():
    overrides = "rope_theta=1e6", "hidden_act=gelu", "tie_word_embeddings=True", "hidden_size=64"
    config = new(LLAMA | {"rope_theta": 5e5}, *overrides).outline.config
    assert (config.rope_parameters["rope_theta"], config.hidden_act, config.head_dim) == (1e6, "gelu", 16)
    assert config.tie_word_embeddings
    mixture = saved("mixtral", num_hidden_layers=1)
    assert not new(mixture, "output_router_logits=false").outline.config.output_router_logits


def test_a_width_that_no_layer_has_is_said_to_be_ignored(caplog):
    mixture = {"model_type": "qwen3_moe", **SMALL}
    new(mixture | {"mlp_only_layers": [0]}, intermediate_size=24)
    assert "is ignored" not in caplog.text
    new(mixture, intermediate_size=24)
    assert "intermediate_size is ignored" in caplog.text


def test_a_published_config_gives_plain_fp32_weights_for_the_tokenizer(tokenizer, caplog):
    fields = LlamaConfig(**SMALL, dtype="bfloat16", max_position_embeddings=16).to_dict()
    Path("mine.json").write_text(json.dumps(fields | {"quantization_config": {"bits": 4}, "_name_or_path": "/a/b"}))
    model = new("mine.json").build(tokenizer, 32)
    config = model.config
    assert (model.dtype, config.name_or_path, hasattr(config, "quantization_config")) == (torch.float32, "", False)
    assert (config.vocab_size, config.eos_token_id, config.max_position_embeddings) == (263, 0, 32)
    assert "follows the tokenizer: vocab_size 263, not 32000; eos_token_id 0, not 2" in caplog.text
    assert "reads 32 tokens, as a row has, and not its config's 16" in caplog.text
    assert new("mine.json").build(tokenizer, 8).config.max_position_embeddings == 16
    assert new(LLAMA, "vocab_size=320").build(tokenizer, 8).lm_head.out_features == 320


def test_a_pad_token_that_is_also_eos_keeps_its_embedding():
    tokenizer = train_byte_bpe(["a river"], 263)
    tokenizer.pad_token = tokenizer.eos_token
    embedding = new(LLAMA).build(tokenizer, 8).get_input_embeddings()
    embedding(torch.tensor(tokenizer.eos_token_id)).sum().backward()
    assert embedding.weight.grad.any()


def test_a_folder_brings_its_tokenizer(tokenizer):
    GPT2Config(n_layer=1).save_pretrained("model")
    assert new("model").own_tokenizer() is None
    tokenizer.save_pretrained("model")
    assert len(new("model").own_tokenizer()) == len(new("model/config.json").own_tokenizer()) == 263


@pytest.mark.parametrize(
    ("fields", "overrides", "message"),
    [
        (LLAMA, "hiden_size=8", "hiden_size is not a field of a llama config. Did you mean hidden_size?"),
        (LLAMA, "rope_tetha=8", "Did you mean rope_theta?"),
        (LLAMA, "rope_parameters.rope_teta=8", "rope_parameters has no field rope_teta. Did you mean rope_theta?"),
        (LLAMA, "hidden_size", "must be FIELD=VALUE"),
        (LLAMA, "num_hidden_layers=0", "num_hidden_layers must be a whole number above 0"),
        (LLAMA, "rms_norm_eps=small", "rms_norm_eps"),
        (LLAMA, "hidden_act=sulu", "sulu"),
        (LLAMA, "model_type=qwen3", "cannot be overridden"),
        (LLAMA, "num_attention_heads=3", "hidden_size 32 is not a multiple of num_attention_heads 3"),
        (LLAMA, "num_key_value_heads=3", "not a multiple of num_key_value_heads 3"),
        (LLAMA, "hidden_size=12", "even"),
        (LLAMA | {"model_type": "mixtral", "num_key_value_heads": 2}, "num_experts=1", "only 1 expert"),
        ({"model_type": "gpt2"}, "head_dim=8", "head_dim is not a field of a gpt2 config"),
        ({"model_type": "llama", "num_layers": 2}, "", "Did you mean num_hidden_layers?"),
        ({"model_type": "lama"}, "", "Did you mean llama?"),
        (SMALL, "", "Add a model_type"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}, "", "needs code of its own"),
        ({"model_type": "bert"}, "", "not a decoder"),
        ({"model_type": "bart"}, "", "not a decoder"),
        ({"model_type": "vit"}, "", "not a decoder"),
    ],
)
def test_mistakes(fields, overrides, message):
    Path("mine.json").write_text(json.dumps(fields))
    with pytest.raises(InputError, match=re.escape(message)):
        new("mine.json", *overrides.split())


def test_a_config_that_is_not_there():
    for name, message in ("lost.json", "no such file"), (".", "has no config.json"):
        with pytest.raises(InputError, match=message):
            new(name)
