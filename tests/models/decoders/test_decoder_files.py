"""Original folders, saved folders and configs."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from hf_pretrain import BaichuanConfig, OpenLlamaConfig
from hf_pretrain.formats import load_pretrained

ORIGINAL_KEYS = {
    "model_type": "baichuan",
    "architectures": ["BaiChuanForCausalLM"],
    "auto_map": {"AutoConfig": "gone.BaiChuanConfig", "AutoModelForCausalLM": "gone.BaiChuanForCausalLM"},
    "tokenizer_class": "BaichuanTokenizer",
    "gradient_checkpointing": [False],
    "torch_dtype": "float32",
}


def load_cleanly(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize(
    "case",
    ["baichuan-7b", "baichuan-13b", "baichuan2-7b", "baichuan2-13b", "open-llama-plain", "open-llama-stable-shared"],
)
def test_the_original_codes_logits(shared, case):
    folder = shared / "reference" / case
    expected = load_file(folder / "expected.safetensors")
    for model in (load_cleanly(folder), load_pretrained(folder)[0]):
        assert_close(model(expected["input_ids"]).logits, expected["logits"], atol=1e-4, rtol=0)


def test_saved_equals_trained(model, ids, tmp_path):
    model.save_pretrained(tmp_path)
    assert torch.equal(load_cleanly(tmp_path)(ids).logits, model(ids).logits)
    assert torch.equal(AutoModel.from_pretrained(tmp_path)(ids)[0], model.model(ids)[0])
    assert ("lm_head.weight" in load_file(tmp_path / "model.safetensors")) == (model.config.model_type == "baichuan")


def test_an_original_folder_is_known_by_its_vocabulary_and_saved_explicitly(make_model, ids, tmp_path):
    sizes = {"vocab_size": 125696, "hidden_size": 6, "intermediate_size": 4, "num_hidden_layers": 1}
    model = make_model("baichuan2_alibi", **sizes)
    old_buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(1)}
    torch.save(model.state_dict() | old_buffer, tmp_path / "pytorch_model.bin")
    original = ORIGINAL_KEYS | sizes | {"num_attention_heads": 3, "model_max_length": 99}
    (tmp_path / "config.json").write_text(json.dumps(original))

    loaded = load_cleanly(tmp_path)
    assert torch.equal(loaded(ids).logits, model(ids).logits)
    assert not loaded.model.gradient_checkpointing
    loaded.save_pretrained(tmp_path / "again")
    saved = json.loads((tmp_path / "again/config.json").read_text())
    explicit = {"position_embedding": "alibi", "norm_head": True, "z_loss_weight": 0, "max_position_embeddings": 99}
    assert saved.items() >= explicit.items() and saved["format_version"] == 1
    assert "tokenizer_class" not in saved and "gone" not in str(saved["auto_map"])


@pytest.mark.parametrize(
    ("keys", "positions", "norm_head"),
    [
        ({"hidden_size": 4096, "model_max_length": 8}, "rope", False),
        ({"hidden_size": 5120, "max_position_embeddings": 8}, "alibi", False),
        ({"hidden_size": 64, "model_max_length": 8}, "alibi", False),
        ({"hidden_size": 64, "model_max_length": 8, "max_position_embeddings": 8}, "rope", False),
        ({"hidden_size": 64, "_name_or_path": "Baichuan2-13B"}, "rope", False),
        ({"vocab_size": 125696}, "rope", True),
        ({"vocab_size": 125700}, "rope", True),
        ({"vocab_size": 125695}, "rope", False),
        ({"z_loss_weight": 0}, "rope", True),
        ({"hidden_size": 5120, "position_embedding": "rope"}, "rope", False),
    ],
)
def test_the_variant_is_guessed_aloud(tmp_path, caplog, keys, positions, norm_head):
    (tmp_path / "config.json").write_text(json.dumps(ORIGINAL_KEYS | keys))
    for config in (AutoConfig.from_pretrained(tmp_path), BaichuanConfig.from_json_file(tmp_path / "config.json")):
        assert (config.position_embedding, config.norm_head) == (positions, norm_head)
    assert caplog.text.count(f"norm_head={norm_head}, since") == 1


def test_explicit_keys_are_never_second_guessed(tmp_path, caplog):
    BaichuanConfig(vocab_size=125696, hidden_size=5120, num_attention_heads=40).save_pretrained(tmp_path)
    saved = AutoConfig.from_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(ORIGINAL_KEYS | {"vocab_size": 125696, "hidden_size": 5120}))
    for config in (saved, AutoConfig.from_pretrained(tmp_path, position_embedding="rope", norm_head=False)):
        assert (config.position_embedding, config.norm_head) == ("rope", False)
    assert not caplog.text


@pytest.mark.parametrize(
    ("config_class", "options", "message"),
    [
        (BaichuanConfig, {"position_embedding": "learnt"}, "'rope' or 'alibi'"),
        (BaichuanConfig, {"z_loss_weight": -1.0}, "z_loss_weight"),
        (BaichuanConfig, {"hidden_size": 100}, "multiple of num_attention_heads"),
        (BaichuanConfig, {"hidden_size": 96}, "even"),
        (BaichuanConfig, {"num_key_value_heads": 4}, "num_key_value_heads is 32"),
        (OpenLlamaConfig, {"num_attention_heads": 0}, "must be positive"),
        (OpenLlamaConfig, {"pad_token_id": 100000}, "below vocab_size"),
        (OpenLlamaConfig, {"hidden_dropout_prob": 1}, "below 1"),
        (OpenLlamaConfig, {"format_version": 2}, "Upgrade hf_pretrain"),
    ],
)
def test_impossible_configs(config_class, options, message):
    with pytest.raises(ValueError, match=message):
        config_class(**options)
