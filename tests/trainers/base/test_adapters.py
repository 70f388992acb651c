"""Merged equals trained, by every route, and every kind of adapter resumes."""

import functools

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, TrainableTokensConfig, get_peft_model
from transformers import AutoModelForCausalLM, TrainerCallback

from hf_pretrain import InputError
from hf_pretrain.formats import load_pretrained
from hf_pretrain.formats.conversion import convert
from hf_pretrain.formats.merging import merge_in_place, merged_copy
from tests.launch import launch
from tests.trainers.base.stored_models import stored_model
from tests.trainers.base.test_restoring import SECOND_IS_BEST, new_trainer
from tests.trainers.decoders import VOCAB, assert_same_weights
from tests.trainers.rl.plain import PROMPTS, policy, ppo_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = torch.arange(1, VOCAB)[None]
TIED = {"tie_word_embeddings": True}
BOTH_ENDS = ["embed_tokens", "lm_head"]


def lora(*targets, **options):
    return functools.partial(LoraConfig, target_modules=list(targets or ["q_proj"]), r=2, **options)


# The model's type and settings, the adapter, and the number of tokens that are added to the vocabulary.
CASES = {
    "saved ends": ("llama", {}, lora(modules_to_save=BOTH_ENDS), 0),
    "saved ends, tied": ("llama", TIED, lora(modules_to_save=BOTH_ENDS), 0),
    "saved ends, kept tied": ("llama", TIED, lora(modules_to_save=BOTH_ENDS, ensure_weight_tying=True), 0),
    "saved embedding, tied and resized": ("llama", TIED, lora(modules_to_save=["embed_tokens"]), 3),
    "tied head": ("open-llama", {}, lora("lm_head"), 0),
    "tied embedding": ("llama", TIED, lora("embed_tokens"), 0),
    "both ends, kept tied": ("llama", TIED, lora(*BOTH_ENDS, ensure_weight_tying=True), 0),
    "both ends, resized": ("llama", {}, lora(*BOTH_ENDS), 3),
    "tokens, tied": ("llama", TIED, lora(trainable_token_indices=[1, 7, 20]), 0),
    "tokens, resized": ("llama", {}, lora(trainable_token_indices=[7, VOCAB + 1]), 3),
    "tokens, tied and resized": ("llama", TIED, lora(trainable_token_indices=[7, VOCAB + 1]), 3),
    "tokens alone, tied and resized": (
        "llama",
        TIED,
        functools.partial(TrainableTokensConfig, token_indices=[7, VOCAB]),
        3,
    ),
    "renamed head, resized": ("gpt_neox", {}, lora("query_key_value", bias="all"), 3),
    "experts": ("mixtral", {}, lora(target_parameters=["experts.gate_up_proj", "experts.down_proj"]), 0),
    "dora": ("llama", TIED, lora(use_dora=True), 0),
    "ia3": ("llama", {}, IA3Config, 0),
}


def wrap(model, config):
    return get_peft_model(model, config)


def inject(model, config):
    model.add_adapter(config)
    return model


def builder(folder, case, attach=wrap):
    model_type, settings, config, added = CASES[case]
    if not (folder / "base").exists():
        stored_model(model_type, **settings).save_pretrained(folder / "base")

    def build():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(folder / "base")
        if added:
            model.resize_token_embeddings(VOCAB + added, mean_resizing=False)
        return attach(model, config())

    return build


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def plainly_loaded(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()) and not hasattr(model, "peft_config")
    return model


ALSO_INJECTED = ["saved ends, kept tied", "saved embedding, tied and resized", "both ends, kept tied", "tokens, tied"]
ALSO_INJECTED += ["tokens, tied and resized"]


@pytest.mark.parametrize(("case", "attach"), [*((c, wrap) for c in CASES), *((c, inject) for c in ALSO_INJECTED)])
def test_an_adapter_resumes_and_merges_by_every_route(case, attach, tmp_path):
    build = builder(tmp_path, case, attach)
    unbroken = new_trainer(tmp_path / "unbroken", build, max_steps=2, learning_rate=0.1)
    unbroken.train()
    trained = logits(unbroken.model)
    assert (trained - logits(build())).abs().max() > 0.01

    trainer = new_trainer(tmp_path / "run", build, max_steps=2, learning_rate=0.1)
    trainer.train(str(tmp_path / "unbroken/checkpoint-1"))
    assert_same_weights(trainer.model, unbroken.model, atol=0)

    trainer.save_model(tmp_path / "adapter")
    merged = {"copy": merged_copy(trainer.model), "folder": load_pretrained(tmp_path / "adapter")[0]}
    merged["converted"] = plainly_loaded(convert(str(tmp_path / "adapter"), tmp_path / "converted", "native"))
    trainer.merge_adapter()
    trainer.save_model()
    merged |= {"in memory": trainer.model, "saved": plainly_loaded(tmp_path / "run")}
    torch.testing.assert_close(
        {route: logits(model) for route, model in merged.items()}, dict.fromkeys(merged, trained), atol=2e-5, rtol=0
    )
    if case in ("dora", "tokens, tied", "saved ends, kept tied"):
        assert merged["saved"].lm_head.weight is merged["saved"].get_input_embeddings().weight


@pytest.mark.parametrize("attach", [wrap, inject])
def test_the_best_adapter_comes_back_with_what_trained_beside_it(attach, tmp_path, caplog):
    def build():
        model = builder(tmp_path, "saved ends", attach)()
        model.model.get_decoder().norm.requires_grad_()
        return model

    best = new_trainer(tmp_path / "best", build, **SECOND_IS_BEST)
    best.train()
    second = new_trainer(tmp_path / "second", build)
    second.add_callback(StopAfterTwoSteps())
    second.train()
    assert_same_weights(best.model, second.model, atol=0)

    (tmp_path / "second/checkpoint-1/checkpoint.json").unlink()
    (tmp_path / "second/checkpoint-1/outside_adapter.safetensors").unlink()
    with pytest.raises(InputError, match=r"lacks key .*norm.weight"):
        new_trainer(tmp_path / "resumed", build).train(str(tmp_path / "second/checkpoint-1"))


class StopAfterTwoSteps(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = state.global_step == 2


def test_another_adapter_is_refused(tmp_path):
    new_trainer(tmp_path, lambda: wrap(stored_model("llama"), lora("q_proj")()), max_steps=1).train()
    with pytest.raises(InputError, match=r"lacks key .*k_proj.lora_A.*unexpected key .*q_proj"):
        new_trainer(tmp_path, lambda: wrap(stored_model("llama"), lora("k_proj")())).train(True)
    with pytest.raises(InputError, match="holds no full model"):
        new_trainer(tmp_path, lambda: stored_model("llama")).train(True)


def test_virtual_tokens_are_not_merged_away(tmp_path):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(InputError, match="adds virtual tokens"):
        merge_in_place(wrap(stored_model("llama"), config))


def test_a_bias_with_no_place_in_the_model_is_refused_before_anything_is_merged(tmp_path):
    stored_model("llama", attention_bias=True).save_pretrained(tmp_path / "base")
    config = lora("q_proj", "up_proj", lora_bias=True, init_lora_weights=False)()
    adapted = wrap(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config)
    adapted.save_pretrained(tmp_path / "adapter")
    with pytest.raises(InputError, match="adds a bias"):
        merge_in_place(adapted)
    assert hasattr(adapted.get_base_model().model.layers[0].self_attn.q_proj, "lora_A")
    torch.testing.assert_close(logits(load_pretrained(tmp_path / "adapter", allow_unmerged=True)[0]), logits(adapted))


@pytest.mark.parametrize(("tied", "saved"), [(False, None), (True, None), (False, ["lm_head"])])
def test_new_rows_that_peft_did_not_save_get_a_notice(tied, saved, tmp_path, caplog):
    stored_model("llama", tie_word_embeddings=tied).save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    adapted = wrap(model, lora("embed_tokens", modules_to_save=saved)())
    adapted.save_pretrained(tmp_path / "adapter")
    is_lost = not torch.allclose(logits(load_pretrained(tmp_path / "adapter")[0]), logits(adapted), atol=2e-5)
    assert is_lost == ("lacks lm_head" in caplog.text) == (not tied and not saved)


def test_a_merged_model_trains_on_once_it_is_unfrozen(tmp_path):
    trainer = new_trainer(tmp_path, builder(tmp_path, "dora"), max_steps=1, learning_rate=0.1, save_strategy="no")
    trainer.train()
    trainer.merge_adapter()
    with pytest.raises(InputError, match="Every weight is frozen"):
        trainer.train()
    merged = logits(trainer.model.requires_grad_())
    trainer.train()
    assert (logits(trainer.model) - merged).abs().max() > 0.01


def test_ppo_says_that_merging_has_taken_its_reference(arguments):
    trainer = ppo_trainer(policy(), arguments(), trainer={"peft_config": lora()()})
    trainer.merge_adapter()
    with pytest.raises(InputError, match="Evaluate before merge_adapter"):
        trainer.evaluate(PROMPTS)
    assert ppo_trainer(trainer.model.requires_grad_(), arguments()).evaluate(PROMPTS)["eval_kl"] == pytest.approx(
        0, abs=1e-6
    )


def under_zero3(folder, case, attach):
    build = builder(folder, case, attach)
    trainer = new_trainer(folder / "run", build, "zero3", max_steps=1, learning_rate=0.1, save_strategy="no")
    trainer.train()
    trained = trainer.evaluate()["eval_loss"]
    trainer.save_model(folder / "adapter")
    trainer.merge_adapter()
    trainer.save_model()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trained, rel=1e-5)
    return trained


@pytest.mark.parametrize(("case", "attach"), [("saved embedding, tied and resized", wrap), ("tied head", inject)])
def test_merged_equals_trained_under_zero3(case, attach, tmp_path):
    pytest.importorskip("deepspeed")
    builder(tmp_path, case)
    trained, _ = launch(under_zero3, tmp_path, case, attach, timeout=100)
    merged = plainly_loaded(tmp_path / "run")
    assert new_trainer(tmp_path / "check", lambda: merged).evaluate()["eval_loss"] == pytest.approx(trained, rel=1e-5)
    torch.testing.assert_close(logits(load_pretrained(tmp_path / "adapter")[0]), logits(merged), atol=2e-5, rtol=0)
