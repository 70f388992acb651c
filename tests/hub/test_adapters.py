import json

import pytest
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from hf_pretrain.cli import main
from hf_pretrain.formats import load_pretrained
from tests.hub.runs import NAME, assert_same_logits, follow_the_card, tokenizer, trainer_for
from tests.trainers.decoders import decoder


def with_lora(model, task="CAUSAL_LM"):
    lora = LoraConfig(task_type=task, target_modules=["q_proj", "v_proj"], r=2, init_lora_weights=False)
    return get_peft_model(model, lora)


@pytest.fixture
def base(tmp_path):
    model = decoder("open-llama", vocab_size=len(tokenizer()))
    model.save_pretrained(tmp_path / "base")
    return model


def test_an_adapter_for_a_hub_model_is_published_alone(hub, base, tmp_path):
    main(["push", "base", "ada/base"])
    trainer = trainer_for(tmp_path / "run", with_lora(AutoModelForCausalLM.from_pretrained("ada/base")), max_steps=1)
    trainer.train()
    assert_same_logits(follow_the_card(hub), trainer.model)
    trainer.save_model()
    trainer.push_to_hub(license="mit")

    card = hub.files(NAME)["README.md"].decode()
    assert all(part in card for part in ("library_name: peft", "base_model: ada/base", "license: mit", "remote_code"))
    assert "model.safetensors" not in hub.files(NAME)
    loaded = follow_the_card(hub)
    assert isinstance(loaded, PeftModel)
    assert_same_logits(loaded, trainer.model)
    assert_same_logits(load_pretrained(NAME)[0], trainer.model, atol=1e-5)

    trainer.merge_adapter()
    trainer.push_to_hub()
    assert "adapter_config.json" not in hub.files(NAME)
    assert_same_logits(follow_the_card(hub), trainer.model)
    assert_same_logits(AutoModelForCausalLM.from_pretrained("run"), trainer.model)


@pytest.mark.parametrize("is_saved", [True, False])
def test_an_adapter_for_any_other_model_is_merged(hub, base, tmp_path, is_saved):
    model = with_lora(AutoModelForCausalLM.from_pretrained(tmp_path / "base") if is_saved else base)
    trainer = trainer_for(tmp_path / "run", model, max_steps=1)
    trainer.train()
    assert "adapter_model.safetensors" in hub.files(NAME)
    trainer.push_to_hub()

    assert "adapter_config.json" not in hub.files(NAME)
    assert json.loads(hub.files(NAME)["adapter/adapter_config.json"])["base_model_name_or_path"] is None
    assert_same_logits(follow_the_card(hub), trainer.model, atol=1e-5)
    assert any("lora_A" in name for name in trainer.model.state_dict())


def test_a_folder_from_peft_itself_gets_a_card_that_works(hub, base, caplog):
    base.name_or_path = "ada/base"
    model = with_lora(base)
    model.save_pretrained("adapter")
    main(["push", "adapter", NAME])
    assert "the Hub has no such model" in caplog.text

    main(["push", "base", "ada/base"])
    main(["push", "adapter", NAME])
    assert b"trust_remote_code=True" in hub.files(NAME)["README.md"]
    assert_same_logits(follow_the_card(hub), model)


def test_the_snippet_gives_the_base_the_adapters_vocabulary_and_classes(hub):
    decoder("llama", pad_token_id=0).save_pretrained("base")
    main(["push", "base", "ada/base"])
    grown = AutoModelForCausalLM.from_pretrained("ada/base")
    grown.resize_token_embeddings(60)
    classifier = AutoModelForSequenceClassification.from_pretrained("ada/base", num_labels=5)
    for name, model in [("grown", with_lora(grown)), ("classifier", with_lora(classifier, "SEQ_CLS"))]:
        model.save_pretrained(name, save_embedding_layers=name == "grown")
        main(["push", name, name])
        assert_same_logits(follow_the_card(hub, f"ada/{name}"), model)
