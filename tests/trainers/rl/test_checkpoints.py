"""Resumed equals unbroken, and saved equals trained."""

import inspect
import random

import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Trainer

from hf_pretrain import InputError
from hf_pretrain.files.checkpoints import Manifest
from tests.trainers.decoders import assert_same_weights, logged
from tests.trainers.rl.plain import PROMPTS, count_a, policy, ppo_trainer

KINDS = ["whole", "top", "lora"]
ADAPTIVE = {"target": 0.01, "horizon": 4, "scale_reward": "running"}
IDS = torch.tensor([[1, 2, 3, 4]])


def noisy(outputs):
    return [reward + random.random() for reward in count_a(outputs)]


@pytest.fixture
def make(arguments):
    """Rounds of four steps."""

    def make(kind="whole", model=None, reward=noisy, settings=None, **changes):
        saving = {"max_steps": 7, "save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch"}
        args = arguments(**saving | {"per_device_train_batch_size": 2, "learning_rate": 0.01} | changes)
        adapter = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True) if kind == "lora" else None
        settings = ADAPTIVE | {"num_layers_unfrozen": 1 if kind == "top" else -1} | (settings or {})
        keywords = {"peft_config": adapter, "eval_dataset": PROMPTS}
        return ppo_trainer(model or policy("gpt2"), args, reward, [*PROMPTS, "dd"], keywords, **settings)

    return make


@pytest.mark.parametrize(("kind", "bf16"), [*((kind, False) for kind in KINDS), ("top", True)])
def test_resumed_equals_unbroken(kind, bf16, make, tmp_path, caplog):
    unbroken = make(kind, bf16=bf16)
    unbroken.train()
    assert len(set(logged(unbroken, "kl_coef"))) == 4
    for step in (3, 4):  # Within a round, and between two.
        resumed = make(kind, bf16=bf16, output_dir=tmp_path / "resumed", save_strategy="no")
        resumed.train(tmp_path / f"run/checkpoint-{step}")
        assert_same_weights(resumed.model, unbroken.model, atol=0)
        for name in ("loss", "reward", "kl", "kl_coef", "reward_scale", "empty_outputs", "epoch"):
            assert logged(resumed, name) == logged(unbroken, name), name
    assert "missing keys" not in caplog.text


def test_a_log_that_spans_the_break_is_the_unbroken_runs(make, tmp_path):
    unbroken, resumed = make(logging_steps=7), make(logging_steps=7, save_strategy="no")
    unbroken.train()
    resumed.train(tmp_path / "run/checkpoint-3")
    for name in ("reward", "kl", "kl_coef", "value_loss", "clip_fraction", "logprob_gap_max"):
        assert logged(resumed, name) == logged(unbroken, name), name


@pytest.mark.parametrize("kind", ["whole", "top"])
def test_the_reference_survives_a_resume_from_the_checkpoints_own_weights(kind, make, tmp_path):
    unbroken, checkpoint = make(kind), tmp_path / "run/checkpoint-3"
    unbroken.train()
    resumed = make(kind, AutoModelForCausalLM.from_pretrained(checkpoint), save_strategy="no")
    resumed.train(checkpoint)
    assert_same_weights(resumed.model, unbroken.model, atol=0)


def test_changed_settings_are_named_and_applied(make, tmp_path, caplog):
    make(max_steps=3).train()
    resumed = make(settings={"init_kl_coef": 0.7, "target": None}, max_steps=4, save_strategy="no")
    resumed.train(True)
    assert "init_kl_coef was 0.3, now 0.7" in caplog.text
    assert logged(resumed, "kl_coef")[-1] == 0.7
    with pytest.raises(InputError, match="other frozen layers"):
        make("top").train(True)


def test_ignore_data_skip_keeps_the_kl_coefficient(make):
    first = make(max_steps=3)
    first.train()
    resumed = make(max_steps=4, ignore_data_skip=True)
    resumed.train(True)
    assert logged(resumed, "kl_coef")[-1] == logged(first, "kl_coef")[-1] != 0.3


def test_another_format_version_is_refused(make, tmp_path):
    make(max_steps=1).train()
    path = tmp_path / "run/checkpoint-1/ppo_value_head.safetensors"
    save_file(load_file(path), path, {"format": "pt", "format_version": "2"})
    Manifest.read(path.parent).seal(path.parent)
    with pytest.raises(InputError, match="another version"):
        make().train(True)


@pytest.mark.parametrize("kind", KINDS)
def test_the_saved_folder_is_a_plain_model(kind, make, tmp_path):
    ppo = make(kind, max_steps=2, save_strategy="no")
    ppo.train()
    ppo.save_model(tmp_path / "saved")
    ppo.model.save_pretrained(tmp_path / "by hand")
    for folder in (tmp_path / "saved", tmp_path / "by hand"):
        if kind == "lora":
            loaded = PeftModel.from_pretrained(policy("gpt2"), folder)
            assert all("lora_" in key for key in load_file(folder / "adapter_model.safetensors"))
        else:
            loaded, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
            assert not any(report.values())
        assert torch.equal(loaded(IDS).logits, ppo.model(IDS).logits)
        assert not torch.equal(loaded(IDS).logits, policy("gpt2").eval()(IDS).logits)
    assert [path.name for path in (tmp_path / "saved").glob("ppo_*")] == ["ppo_value_head.safetensors"]
    saved = load_file(tmp_path / "saved/ppo_value_head.safetensors")
    torch.testing.assert_close(saved, dict(ppo.model.ppo_value_head.state_dict()))


@pytest.mark.parametrize("kind", ["whole", "lora"])
def test_the_best_model_has_the_highest_reward_and_its_own_value_head(kind, make, tmp_path):
    evaluations = iter([0.0, 5.0, 1.0])

    def reward(outputs):
        return [next(evaluations)] * 4 if len(outputs) == 4 else count_a(outputs)

    best = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    ppo = make(kind, reward=reward, settings={"chunk_size": 2}, **best)
    ppo.train()
    assert ppo.state.best_model_checkpoint.endswith("checkpoint-2")
    stopped = make(kind, reward=count_a, settings={"chunk_size": 2}, max_steps=2, save_strategy="no")
    stopped.train()
    assert_same_weights(ppo.model, stopped.model, atol=0)


def test_a_failing_reward_leaves_the_last_checkpoint_good(make, tmp_path):
    rounds = iter([count_a, lambda outputs: [float("nan")] * len(outputs)])
    with pytest.raises(InputError, match="gave nan for the sample of prompt"):
        make(reward=lambda outputs: next(rounds)(outputs), save_total_limit=1).train()
    resumed, unbroken = make(reward=count_a), make(reward=count_a, output_dir=tmp_path / "other", save_strategy="no")
    resumed.train(True)
    unbroken.train()
    assert_same_weights(resumed.model, unbroken.model, atol=0)


def test_transformers_own_rwkv_is_saved_with_its_true_weights(make, tmp_path):
    model = policy("stock-rwkv", rescale_every=1)
    expected = model.eval()(IDS).logits
    ppo = make(model=model, max_steps=1, learning_rate=1e-9, save_strategy="no")
    ppo.train()
    ppo.save_model(tmp_path / "saved")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(loaded(IDS).logits, expected, atol=1e-3, rtol=0)


def test_trainers_private_names_still_mean_what_the_side_files_rely_on():
    def in_order(method, *parts):
        places = [inspect.getsource(method).index(part) for part in parts]
        return places == sorted(places)

    assert in_order(Trainer._run_epoch, "self.get_resumed_dataloader(", "self.get_batch_samples(", "if rng_to_sync:")
    assert in_order(Trainer._save_checkpoint, "if not self.args.save_only_model", "self._save_optimizer_and_scheduler(")
    assert in_order(Trainer.train, "not self.is_deepspeed_enabled", "self._load_from_checkpoint(")
    assert in_order(Trainer._finalize_training, "load_best_model_at_end", "self._load_best_model()")
    assert list(inspect.signature(Trainer._save).parameters) == ["self", "output_dir", "state_dict"]
    assert list(inspect.signature(Trainer._issue_warnings_after_load).parameters) == ["self", "load_result"]
