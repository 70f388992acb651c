"""Models from `from_pretrained`, for which transformers would download kernels on a CUDA device."""

import pytest
from kernels import Mode
from transformers import AutoModelForCausalLM, modeling_utils
from transformers.models.llama import modeling_llama

from hf_pretrain import CausalLMTrainer
from tests.gpu.training import arguments, train
from tests.trainers.decoders import decoder, documents

DATA = {"train_dataset": documents([5, 3, 8]), "max_length": 8}


@pytest.fixture
def load(tmp_path):
    decoder("llama", noise=0.1, hidden_size=32).save_pretrained(tmp_path / "model")
    return lambda: AutoModelForCausalLM.from_pretrained(tmp_path / "model")


@pytest.mark.parametrize("given_as", ["model", "model_init"])
def test_a_model_trains_where_the_hub_cannot_be_reached(given_as, load, tmp_path, caplog):
    def build(args):
        return CausalLMTrainer(args=args, **{given_as: load() if given_as == "model" else load}, **DATA)

    trained = train(build, tmp_path, bf16=True)
    assert trained.steps[0].kernels["flash_backward"]
    # A machine with a card may have the kernels in its cache.
    assert trained.trainer.model.use_kernels != ("from the Hub, which could not be loaded" in caplog.text)


def test_kernels_that_load_are_kept(load, tmp_path, monkeypatch):
    model, modes = load(), []
    monkeypatch.setattr(modeling_utils, "kernelize", lambda model, **options: modes.append(model.kernels_mode))
    CausalLMTrainer(model, arguments(tmp_path), **DATA)
    assert set(modes) == {Mode.TRAINING, Mode.INFERENCE}
    assert model.use_kernels
    assert model.kernels_mode == Mode.INFERENCE


def test_ligers_kernels_are_not_replaced(load, tmp_path, caplog, monkeypatch):
    for name in ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP"):  # Liger replaces these for good.
        monkeypatch.setattr(modeling_llama, name, getattr(modeling_llama, name))
    settings = {"bf16": True, "use_liger_kernel": True, "max_steps": 2, "per_device_train_batch_size": 1}
    step = train(lambda args: CausalLMTrainer(load(), args, **DATA), tmp_path, **settings).steps[-1]
    assert sum(count for name, count in step.kernels.items() if "rms_norm" in name) == 2 * 5
    assert "would replace those of use_liger_kernel" in caplog.text
