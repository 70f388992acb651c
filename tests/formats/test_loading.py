import json

import pytest
import torch
from torch.testing import assert_close
from transformers import GPT2Config, GPT2LMHeadModel, RwkvConfig, RwkvForCausalLM, T5Config

from hf_pretrain import CharTokenizer, InputError, Rwkv4ForCausalLM
from hf_pretrain.formats import load_pretrained

IDS = torch.arange(12).view(2, 6)


def test_a_native_folder(save_native):
    model, tokenizer = load_pretrained(save_native())
    assert isinstance(model, Rwkv4ForCausalLM) and isinstance(tokenizer, CharTokenizer)
    assert not model.training


@pytest.mark.parametrize("tied", [False, True])
def test_a_stock_rwkv_folder_becomes_ours(tmp_path, tied):
    config = RwkvConfig(vocab_size=12, hidden_size=8, num_hidden_layers=8, tie_word_embeddings=tied)
    stock = RwkvForCausalLM(config)
    stock.save_pretrained(tmp_path)
    model, tokenizer = load_pretrained(tmp_path)
    assert isinstance(model, Rwkv4ForCausalLM) and tokenizer is None
    assert_close(model(IDS).logits, stock(IDS).logits)


def test_any_other_decoder_in_any_precision(tmp_path):
    config = GPT2Config(vocab_size=12, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).bfloat16().save_pretrained(tmp_path)
    model, tokenizer = load_pretrained(tmp_path)
    assert isinstance(model, GPT2LMHeadModel) and tokenizer is None
    assert model.dtype == torch.float32
    assert load_pretrained(tmp_path, dtype=None)[0].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("./nativ", "no such file or folder.*Did you mean native"),
        ("trained-3.pth", "no such file or folder"),
        ("native/typo", "no such file or folder"),
        (".", "no config.json.*such as native"),
        ("native/model.safetensors", "Give its folder"),
        ("nobody/nothing", "no such folder, and the Hub gave no model"),
    ],
)
def test_wrong_paths(save_native, monkeypatch, path, message):
    monkeypatch.chdir(save_native().parent)
    with pytest.raises(InputError, match=message):
        load_pretrained(path)


@pytest.mark.parametrize(
    ("file", "part"),
    [("config.json", "config.json"), ("model.safetensors", "weights"), ("tokenizer.json", "tokenizer")],
)
def test_truncated_files(save_native, file, part):
    path = save_native() / file
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match=f"native: cannot read (the )?{part}"):
        load_pretrained(path.parent)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"head_qk_dim": 4}, "lacks key head_k.weight and 1 more"),
        ({"num_hidden_layers": 1}, "unexpected key rwkv.blocks.1"),
        ({"vocab_size": 99}, r"head.weight with shape \(\d+, 16\), not \(99, 16\)"),
        ({"format_version": 2}, "Upgrade hf_pretrain"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"model_type": "unheard-of"}, "unheard-of"),
        ({"model_type": "unheard-of", "auto_map": {"AutoConfig": "code.Config"}}, "code of its own"),
    ],
)
def test_a_config_that_does_not_fit(save_native, changes, message, caplog, monkeypatch):
    monkeypatch.setattr("transformers.utils.logging._default_handler.emit", caplog.handler.emit)
    path = save_native() / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        load_pretrained(path.parent)
    assert not caplog.text


def test_a_model_that_is_not_a_decoder(tmp_path):
    T5Config().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="Give a causal language model"):
        load_pretrained(tmp_path)
