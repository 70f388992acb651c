"""Baichuan and Open-Llama as stock Llama, and under a LoRA adapter."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, LlamaForCausalLM

from hf_pretrain import BaichuanConfig, InputError, OpenLlamaConfig
from hf_pretrain.formats import load_pretrained
from hf_pretrain.formats.conversion import convert
from hf_pretrain.formats.sentencepiece_training import train_sentencepiece

IDS = torch.arange(24).view(2, 12)
TOKENIZER_TEXT = " the  cat </s> 中"


@pytest.fixture
def save(tmp_path):
    def saved(config_class=BaichuanConfig, **options):
        torch.manual_seed(0)
        sizes = {"vocab_size": 280, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2}
        model = AutoModelForCausalLM.from_config(config_class(**sizes, num_attention_heads=2, **options))
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.3 if parameter.ndim == 2 else 1)
        model.save_pretrained(tmp_path / "base")
        train_sentencepiece(["the cat sat"], 280).save_pretrained(tmp_path / "base")
        return str(tmp_path / "base")

    return saved


@pytest.mark.parametrize(
    ("config_class", "options", "notice"),
    [
        (BaichuanConfig, {"rope_theta": 50.0}, None),
        (BaichuanConfig, {"norm_head": True, "z_loss_weight": 0.1}, "NormHead"),
        (BaichuanConfig, {"norm_head": True, "tie_word_embeddings": True}, "NormHead"),
        (OpenLlamaConfig, {"use_stable_embedding": False}, "dropout"),
    ],
)
def test_stock_llama_predicts_the_same(save, tmp_path, caplog, config_class, options, notice):
    source = save(config_class, **options)
    model, tokenizer = load_pretrained(source)
    stock, stock_tokenizer = load_pretrained(convert(source, tmp_path / "stock", "transformers"))
    assert type(stock) is LlamaForCausalLM and not list(tmp_path.glob("stock/*.py"))
    assert_close(stock(IDS).logits, model(IDS).logits)
    assert stock_tokenizer.encode(TOKENIZER_TEXT) == tokenizer.encode(TOKENIZER_TEXT)
    assert f"llama has no {notice}" in caplog.text if notice else "llama has no" not in caplog.text
    assert "other ids" not in caplog.text


@pytest.mark.parametrize(
    ("config_class", "options", "reason"),
    [(BaichuanConfig, {"position_embedding": "alibi"}, "ALiBi"), (OpenLlamaConfig, {}, "use_stable_embedding")],
)
def test_what_llama_cannot_hold_is_refused(save, tmp_path, config_class, options, reason):
    with pytest.raises(InputError, match=reason):
        convert(save(config_class, **options), tmp_path / "stock", "transformers")
    assert not (tmp_path / "stock").exists()


def adapt(model, folder, targets=("W_pack",), **saving):
    adapted = get_peft_model(model, LoraConfig(target_modules=list(targets), init_lora_weights=False))
    adapted.save_pretrained(folder, **{"save_embedding_layers": False} | saving)
    return adapted(IDS).logits


def test_adapters_are_merged_into_their_base(save, tmp_path):
    model, _ = load_pretrained(save())
    for name in ("first", "second"):
        expected = adapt(model, tmp_path / name)
        model, tokenizer = load_pretrained(tmp_path / name)
        assert_close(model(IDS).logits, expected, atol=1e-4, rtol=0)
        assert tokenizer is not None and not model.training
        assert all("lora" not in name and weight.requires_grad for name, weight in model.named_parameters())


def test_an_adapter_with_a_grown_vocabulary(save, tmp_path):
    model, _ = load_pretrained(save(norm_head=True))
    model.resize_token_embeddings(290, mean_resizing=False)
    expected = adapt(model, tmp_path / "adapter", save_embedding_layers=True)
    assert_close(load_pretrained(tmp_path / "adapter")[0](IDS).logits, expected, atol=1e-4, rtol=0)


def test_an_adapter_on_a_norm_head_is_not_merged(save, tmp_path):
    adapt(load_pretrained(save(norm_head=True))[0], tmp_path / "adapter", ["lm_head"])
    with pytest.raises(InputError, match="adapts a NormHead"):
        load_pretrained(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "./moved"}, "does not exist"),
        ({"base_model_name_or_path": "../adapter"}, "leads back"),
        ({"target_modules": ["o_proj"]}, "cannot apply the adapter"),
        ({"r": 3}, "cannot apply the adapter"),
    ],
)
def test_an_adapter_that_does_not_fit(save, tmp_path, changes, message):
    adapt(load_pretrained(save())[0], tmp_path / "adapter")
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        load_pretrained(path.parent)
