"""The config, initial values, resizing, saving and loading."""

import copy
import math

import pytest
import torch
from huggingface_hub.errors import StrictDataclassError
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM

from hf_pretrain import Rwkv4Config, Rwkv4ForCausalLM, Rwkv4Model


def fresh(seed=0, dtype=torch.float32, **options):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "hidden_size": 8, "num_hidden_layers": 3, "head_qk_dim": 18}
    return AutoModelForCausalLM.from_config(Rwkv4Config(**sizes | options), dtype=dtype)


def assert_orthogonal(weight, gain):
    assert_close(torch.linalg.svdvals(weight) / gain, torch.ones(min(weight.shape)))


@pytest.mark.parametrize(("layers", "layer", "depth"), [(1, 0, 0), (3, 0, 0), (3, 1, 0.5), (3, 2, 1)])
def test_initial_vectors(layers, layer, depth):
    block, remaining = fresh(num_hidden_layers=layers).rwkv.blocks[layer], 1 - layer / layers
    formulas = {
        "attention.time_decay": lambda c: -5 + 8 * (c / 7) ** (0.7 + 1.3 * depth),
        "attention.time_first": lambda c: math.log(0.3) + (0, 0.5, -0.5)[c % 3],
        "attention.time_mix_key": lambda c: (c / 8) ** remaining,
        "attention.time_mix_value": lambda c: (c / 8) ** remaining + 0.3 * depth,
        "attention.time_mix_receptance": lambda c: (c / 8) ** (remaining / 2),
        "feed_forward.time_mix_key": lambda c: (c / 8) ** remaining,
        "feed_forward.time_mix_receptance": lambda c: (c / 8) ** remaining,
    }
    for name, formula in formulas.items():
        assert_close(block.get_parameter(name).flatten(), torch.tensor([formula(c) for c in range(8)]))


@pytest.mark.parametrize("vocab_size", [8, 32], ids=["like_attention_value", "like_feed_forward_key"])
def test_initial_matrices_go_by_name_and_not_by_shape(vocab_size):
    model = fresh(vocab_size=vocab_size, ffn_pre=True)
    gains = {"attention.value": 1, "feed_forward.key": 2, "ffn_pre.key": 2, "head_k": 0.1 * math.sqrt(18 / 8)}
    gains |= {"head": 0.5 * math.sqrt(vocab_size / 8), "rwkv.embeddings": 1e-4 * math.sqrt(vocab_size)}
    for name, weight in model.named_parameters():
        if gain := gains.get(".".join(name.split(".")[-3:-1])):
            assert_orthogonal(weight, gain)
        elif weight.ndim == 2:
            assert not weight.any(), name
    assert_close(model.rwkv.blocks[0].ffn_pre.time_mix_key.flatten(), torch.arange(8) / 8)


def test_initialisation_follows_the_seed_and_is_cast_afterwards():
    assert_close(fresh().state_dict(), fresh().state_dict(), rtol=0, atol=0)
    assert not torch.equal(fresh(seed=1).head.weight, fresh().head.weight)
    half, full = (fresh(dtype=dtype).rwkv.blocks[1].attention for dtype in (torch.bfloat16, torch.float32))
    assert torch.equal(half.time_decay, full.time_decay.bfloat16())
    assert_close(torch.linalg.svdvals(half.value.weight.float()), torch.ones(8), atol=0.01, rtol=0)


def test_loaded_and_meta_models_are_not_initialised(make_model, tmp_path, monkeypatch):
    make_model().save_pretrained(tmp_path)
    monkeypatch.delattr(torch.linalg, "qr")
    Rwkv4ForCausalLM.from_pretrained(tmp_path)
    with torch.device("meta"):
        assert Rwkv4ForCausalLM(Rwkv4Config(vocab_size=205)).num_parameters() == 20_692_992


def test_head_qk_can_be_added_to_a_saved_model(make_model, ids, tmp_path):
    model = make_model()
    model.save_pretrained(tmp_path)
    extended = Rwkv4ForCausalLM.from_pretrained(tmp_path, head_qk_dim=4)
    assert_orthogonal(extended.head_k.weight, 0.1)
    assert_close(extended(ids).logits, model(ids).logits)


@pytest.mark.parametrize("mean_resizing", [True, False])
def test_resizing(model, ids, mean_resizing, tmp_path):
    before = model(ids).logits
    model.resize_token_embeddings(64, mean_resizing=mean_resizing)
    model.save_pretrained(tmp_path)
    model = Rwkv4ForCausalLM.from_pretrained(tmp_path)
    assert_close(model(ids).logits[..., :19], before)
    assert model(ids + 40, labels=ids + 40).loss.isfinite()
    if not mean_resizing:
        assert model.rwkv.embeddings.weight[19:].std().item() == pytest.approx(1e-4, rel=0.1)
        assert model.head.weight[19:].std().item() == pytest.approx(0.5 / math.sqrt(16), rel=0.1)


@pytest.mark.parametrize("options", [{}, {"ffn_pre": True, "head_qk_dim": 6}, {"tie_word_embeddings": True}])
def test_saved_after_evaluation_equals_trained(make_model, ids, options, tmp_path):
    model = make_model(num_hidden_layers=8, **options)
    weights = copy.deepcopy(model.state_dict())
    logits = model(ids).logits
    model.save_pretrained(tmp_path)
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_close(loaded.state_dict(), weights, rtol=0, atol=0)
    assert_close(loaded(ids).logits, logits)
    assert '"format_version": 1' in (tmp_path / "config.json").read_text()

    trunk = AutoModel.from_pretrained(tmp_path)
    assert isinstance(trunk, Rwkv4Model)
    assert_close(trunk.state_dict(), model.rwkv.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "value"),
    [("hidden_size", 0), ("num_hidden_layers", -1), ("head_qk_dim", -1), ("context_length", 1.5), ("ffn_pre", "no")],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises((ValueError, StrictDataclassError), match=name):
        Rwkv4Config(**{name: value})
