import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hf_pretrain import InputError
from hf_pretrain.formats.saved_weights import restore_weights
from tests.trainers.base.stored_models import STORED, stored_model
from tests.trainers.decoders import assert_same_weights


def as_bin(model, folder):
    model.save_pretrained(folder)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


SAVERS = {
    "one file": lambda model, folder: model.save_pretrained(folder),
    "shards": lambda model, folder: model.save_pretrained(folder, max_shard_size="3KB"),
    "bin": as_bin,
    "names in memory": lambda model, folder: model.save_pretrained(folder, save_original_format=False),
    "state dict": lambda model, folder: torch.save(model.state_dict(), folder / "pytorch_model.bin"),
}


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("model_type", STORED)
def test_every_tensor_is_restored_in_place(model_type, saver, tmp_path):
    saved, model = stored_model(model_type), stored_model(model_type, seed=1)
    SAVERS[saver](saved, tmp_path)
    addresses = [weight.data_ptr() for weight in model.parameters()]
    restore_weights(model, tmp_path)
    assert_same_weights(model, saved, atol=0)
    assert [weight.data_ptr() for weight in model.parameters()] == addresses


def test_a_model_loaded_with_a_key_mapping_reads_what_it_saves(tmp_path):
    saved = stored_model("llama")
    saved.save_pretrained(tmp_path / "start")
    file = tmp_path / "start/model.safetensors"
    save_file({name.replace("mlp", "ffn"): value for name, value in load_file(file).items()}, file)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "start", key_mapping={"ffn": "mlp"})
    model.save_pretrained(tmp_path / "again")
    for weight in model.state_dict().values():
        weight.zero_()
    restore_weights(model, tmp_path / "again")
    assert_same_weights(model, saved, atol=0)


@pytest.mark.parametrize(
    ("saved", "built", "message"),
    [
        ({}, {"num_hidden_layers": 2}, "lacks key model.layers.1"),
        ({"num_hidden_layers": 2}, {}, "has the unexpected key model.layers.1"),
        ({}, {"num_local_experts": 4}, r"experts.down_proj with shape \(12, 16, 16\), not \(4, 16, 16\)"),
        ({"tie_word_embeddings": True}, {}, "lacks key lm_head.weight"),
    ],
)
def test_another_model_is_refused_and_left_unchanged(saved, built, message, tmp_path):
    stored_model("mixtral", **saved).save_pretrained(tmp_path)
    model = stored_model("mixtral", seed=1, **built)
    with pytest.raises(InputError, match=message):
        restore_weights(model, tmp_path)
    assert_same_weights(model, stored_model("mixtral", seed=1, **built), atol=0)


def test_two_different_weights_do_not_go_into_one_tied_weight(tmp_path):
    stored_model("llama").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="which are tied"):
        restore_weights(stored_model("llama", tie_word_embeddings=True), tmp_path)


def test_half_an_expert_is_an_error(tmp_path):
    stored_model("mixtral").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.0.block_sparse_moe.experts.3.w1.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="cannot be put together"):
        restore_weights(stored_model("mixtral"), tmp_path)
