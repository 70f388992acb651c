import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedConfig

from hf_pretrain import CausalLMTrainer, InputError, Rwkv7Config, Rwkv7ForCausalLM, WorldTokenizer
from hf_pretrain.formats import load_pretrained
from hf_pretrain.formats.conversion import convert
from hf_pretrain.formats.rwkv7_pth import original_tensors
from hf_pretrain.formats.rwkv7_states import load_states, save_states, tune_states
from tests.trainers.decoders import assert_same_weights, decoder, documents, separate_loss

SIZES = {"decay_low_rank_dim": 3, "a_low_rank_dim": 4, "v_low_rank_dim": 5, "gate_low_rank_dim": 6}
SIZES |= {"intermediate_size": 40}
IDS = torch.arange(20)[None]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model():
    model = decoder("rwkv7", **SIZES)
    model.save_pretrained("saved")
    return model


@pytest.fixture
def tensors(model):
    return torch.load(convert("saved", Path("model.pth"), "pth"))


def as_fla_writes_it(**changes):
    config = json.loads(Path("saved/config.json").read_text())
    for key in ("format_version", "group_norm_eps", "context_length", "has_start_states"):
        del config[key]
    config |= {"architectures": ["RWKV7ForCausalLM"], "auto_map": {"AutoConfig": "modeling_rwkv7.RWKV7Config"}}
    config |= {"num_heads": 32, "attn": None, "hidden_ratio": 4.0, "max_position_embeddings": 8, "fuse_norm": True}
    Path("saved/config.json").write_text(json.dumps(config | changes))
    return "saved"


@pytest.mark.parametrize("case", ["a", "b", "fla"])
def test_logits_and_gradients_are_the_originals(case, shared):
    folder = shared / "reference" / f"rwkv7-{case}"
    model, expected = load_pretrained(folder)[0], load_file(folder / "expected.safetensors")
    model.config.l2_wrap = False
    output = model(expected["input_ids"], labels=expected["input_ids"])
    assert_close(output.logits, expected["logits"], atol=1e-4, rtol=0)
    if case == "fla":
        return
    output.loss.backward()
    actual = original_tensors({name: weight.grad for name, weight in model.named_parameters()})
    gradients = load_file(folder / "gradients.safetensors")
    assert actual.keys() == gradients.keys()
    for key, gradient in gradients.items():
        assert (actual[key] - gradient).norm() < 1e-4 * gradient.norm(), key

    written, original = torch.load(convert(str(folder), Path("again.pth"), "pth")), torch.load(folder / "model.pth")
    assert all(written[key].shape == tensor.shape for key, tensor in original.items())
    assert all(torch.equal(written[key], original[key]) for key in gradients)


@pytest.mark.parametrize("changes", [{}, {"num_hidden_layers": 1}, {"has_start_states": True}])
def test_a_pth_comes_back_bit_for_bit_with_every_size(changes):
    model = decoder("rwkv7", **SIZES | changes).bfloat16()
    model.save_pretrained("saved")
    tensors = torch.load(convert("saved", Path("model.pth"), "pth"))
    assert tensors["blocks.0.att.v1"].shape == (16, 5) and tensors["blocks.0.att.w0"].shape == (1, 1, 16)
    again = AutoModelForCausalLM.from_pretrained(convert("model.pth", Path("again"), "native"))
    assert_same_weights(again, model, atol=0)
    assert all(getattr(again.config, name) == getattr(model.config, name) for name in [*SIZES, *changes, "head_dim"])


def test_the_world_vocabulary_goes_beside_a_pth_and_is_used_if_it_fits():
    Path("bytes.txt").write_text("".join(f"{byte + 1} {bytes([byte])!r} 1\n" for byte in range(256)))
    for part in decoder("rwkv7", vocab_size=264), WorldTokenizer("bytes.txt"):
        part.save_pretrained("world")
    model, tokenizer = load_pretrained(convert("world", Path("world.pth"), "pth"))
    assert tokenizer.encode("ab") == [98, 99] and model.generation_config.eos_token_id == 0
    decoder("rwkv7").save_pretrained("smaller")
    assert load_pretrained(convert("smaller", Path("smaller.pth"), "pth"))[1] is None


def test_a_pth_may_have_a_wrappers_prefix_and_lack_the_unused_tensors(model, tensors):
    kept = {f"_forward_module.{key}": x for key, x in tensors.items() if not re.match(r"blocks.0.att.v\d", key)}
    torch.save(kept, "model.pth")
    assert_same_weights(load_pretrained("model.pth")[0], model, atol=0)


@pytest.mark.parametrize(
    ("removed", "added", "message"),
    [
        (None, "blocks.0.ffn.s_emb.weight", "checkpoint of RWKV-7a"),
        (None, "blocks.0.qkv.q.weight", "checkpoint of RWKV-7b"),
        (r"att\.(r_k|k_k)", "blocks.0.att.time_maa_x", "checkpoint of RWKV-6"),
        (r"att\.(r_k|k_k)", "blocks.0.ffn.time_mix_r", "checkpoint of RWKV-5"),
        (".", "blocks.0.att.time_state", "only tuned states"),
        (None, "blocks.0.att.extra", "unexpected key blocks.0.att.extra"),
        (None, "blocks.1.att.w2", r"blocks.1.att.w2 with shape \(3, 3\)"),
        (None, "blocks.0.att.r_k", "3 heads of 3 channels"),
        ("blocks.1.ln2.bias", None, "lacks key blocks.1.ln2.bias"),
        ("emb", None, "lacks the matrix emb.weight"),
    ],
)
def test_another_variant_or_a_damaged_pth_is_refused_by_name(removed, added, message, tensors):
    kept = {key: tensor for key, tensor in tensors.items() if not (removed and re.search(removed, key))}
    torch.save(kept | ({added: torch.zeros(3, 3)} if added else {}), "model.pth")
    with pytest.raises(InputError, match=message):
        load_pretrained("model.pth")


def test_a_saved_config_has_what_llama_cpps_converter_reads(model):
    config = json.loads(Path("saved/config.json").read_text())
    expected = SIZES | {"hidden_size": 16, "num_hidden_layers": 2, "head_dim": 8, "norm_eps": 1e-5}
    assert config.items() >= (expected | {"model_type": "rwkv7", "architectures": ["Rwkv7ForCausalLM"]}).items()


def test_flas_folder_keeps_flas_epsilon_which_no_pth_can_hold(model):
    loaded = AutoModelForCausalLM.from_pretrained(as_fla_writes_it())
    assert_same_weights(loaded, model, atol=0)
    assert (loaded.config.group_norm_eps, loaded.config.context_length) == (8e-5, 8)
    assert not hasattr(loaded.config, "max_position_embeddings")
    assert AutoConfig.from_pretrained(convert("saved", Path("ours"), "native")).group_norm_eps == 8e-5
    with pytest.raises(InputError, match="fixes group_norm_eps"):
        convert("saved", Path("model.pth"), "pth")


def test_flas_defaults_fill_its_configs_gaps():
    config = Rwkv7Config.from_dict({"vocab_size": 65536, "hidden_size": 20, "head_dim": None, "num_heads": 2})
    assert (config.head_dim, config.intermediate_size, config.v_low_rank_dim, config.eos_token_id) == (10, 96, 16, 0)


@pytest.mark.parametrize(
    "change",
    [{"hidden_act": "gelu"}, {"attn": {"layers": [0]}}, {"value_dim": [16, 32]}, {"tie_word_embeddings": True}],
)
def test_flas_other_architectures_are_refused(change, model):
    with pytest.raises(InputError, match=f"{next(iter(change))}=.* makes another architecture"):
        load_pretrained(as_fla_writes_it(**change))


def test_flas_older_stacked_mixes_load_and_are_saved_apart(model):
    weights = load_file("saved/model.safetensors")
    for prefix in ("model.layers.0.attn", "model.layers.1.attn"):
        weights[f"{prefix}.x_x"] = torch.cat([weights.pop(f"{prefix}.x_{name}")[0] for name in "rwkvag"])
    weights["model.layers.0.attn.v_lora.lora.2.bias"] = torch.zeros(16)
    save_file(weights, "saved/model.safetensors")
    assert_same_weights(AutoModel.from_pretrained("saved"), model.model, atol=0)
    saved_again = load_file(convert("saved", Path("again"), "native") / "model.safetensors")
    assert_close(saved_again, dict(model.state_dict()), atol=0, rtol=0)


def test_flas_registration_leaves_our_classes_in_charge_and_a_users_does_not(model, monkeypatch):
    monkeypatch.setitem(CONFIG_MAPPING._extra_content, "rwkv7", Rwkv7Config)
    for module, is_taken in [("fla.models.rwkv7.configuration_rwkv7", False), ("mine", True)]:
        other = type("RWKV7Config", (PreTrainedConfig,), {"model_type": "rwkv7", "__module__": module})
        AutoConfig.register("rwkv7", other, exist_ok=True)
        assert type(AutoConfig.from_pretrained("saved")) is (other if is_taken else Rwkv7Config)


def test_tuned_states_alone_train_and_are_saved_loaded_and_merged(model, arguments):
    examples, before = documents([5, 9, 7, 3]), model(IDS).logits
    assert_close(tune_states(model)(IDS).logits, before)
    loss = separate_loss(model, examples)
    args = arguments(max_steps=2, learning_rate=0.1, activation_checkpointing=True)
    trainer = CausalLMTrainer(model, args, train_dataset=examples, max_length=16)
    trainer.train()
    assert separate_loss(model, examples) < loss
    trainer.save_model("merged")

    save_states(model, "states/tuned.pth")
    states = torch.load("states/tuned.pth")
    assert {key: state.shape for key, state in states.items()} == {
        f"blocks.{i}.att.time_state": (2, 8, 8) for i in "01"
    }
    assert_close(torch.load(convert("merged", Path("alone.pth"), "states")), states, atol=0, rtol=0)
    assert all(state.any() for state in states.values())
    assert_same_weights(load_states(load_pretrained("saved")[0], "states/tuned.pth"), model, atol=0)
    assert_same_weights(Rwkv7ForCausalLM.from_pretrained("merged"), model, atol=0)


def test_a_saved_state_is_indexed_as_the_cache_is(model):
    cache = model(IDS, use_cache=True).cache
    torch.save({f"blocks.{i}.att.time_state": block[2][0] for i, block in enumerate(cache.blocks)}, "states.pth")
    cache.blocks = [(None, None, block[2]) for block in cache.blocks]
    expected = model(IDS, cache=cache).logits
    assert_close(load_states(model, "states.pth")(IDS).logits, expected)


def test_states_that_do_not_fit_are_refused_and_change_nothing(model):
    save_states(tune_states(decoder("rwkv7", head_dim=4)), "other.pth")
    for action, message in [
        (lambda: load_states(model, "other.pth"), r"shape \(4, 4, 4\), not \(2, 8, 8\)"),
        (lambda: load_states(model, "absent.pth"), "no such file"),
        (lambda: save_states(model, "none.pth"), "no start states"),
        (lambda: convert("saved", Path("none.pth"), "states"), "no tuned states"),
        (lambda: tune_states(decoder("rwkv")), "is for RWKV-7"),
    ]:
        with pytest.raises(InputError, match=message):
            action()
    assert_same_weights(model, load_pretrained("saved")[0], atol=0)
