import copy

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    BertConfig,
    GPT2Config,
    RobertaConfig,
    XLNetConfig,
)

from hf_pretrain import CharTokenizer, InputError, classifier_reward
from hf_pretrain.trainers.rl.prompts import Prompt
from hf_pretrain.trainers.rl.scoring import Rewards
from hf_pretrain.trainers.rl.user_functions import Sample

TOKENIZER = CharTokenizer.from_text("abcdef ")
SAMPLES = ["fed a bad cab", "a", "face", "bead bed", "cafe"]
SENTIMENT = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}}


def configured(family=BertConfig, **settings):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 32}
    pad = None if family is GPT2Config else TOKENIZER.pad_token_id
    tokens = {"vocab_size": len(TOKENIZER), "pad_token_id": pad, "bos_token_id": None, "eos_token_id": None}
    return family(**sizes, **tokens, intermediate_size=16, initializer_range=0.5, **settings)


def classifier(family=BertConfig, **settings):
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(configured(family, **settings))


@torch.no_grad()
def logits_alone(model, samples=SAMPLES):
    return torch.cat([model.eval()(TOKENIZER.encode(sample, return_tensors="pt")).logits for sample in samples])


@pytest.mark.parametrize("family", [BertConfig, RobertaConfig, GPT2Config])
def test_batched_equals_alone_from_a_saved_folder(family, tmp_path):
    model = classifier(family, **SENTIMENT)
    model.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    scores = classifier_reward(tmp_path, batch_size=3)(samples=SAMPLES, prompts=None, tokenizer="the policy's")
    assert scores == pytest.approx(logits_alone(model).softmax(-1)[:, 1].tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "options", "expected"),
    [
        (SENTIMENT, {"label": "negative"}, lambda logits: logits.softmax(-1)[:, 0]),
        (SENTIMENT, {"label": "0", "logits": True}, lambda logits: logits[:, 0]),
        ({"num_labels": 1}, {}, lambda logits: logits[:, 0]),
        ({"num_labels": 3, "problem_type": "multi_label_classification"}, {"label": 2}, lambda x: x[:, 2].sigmoid()),
        ({"id2label": {0: "1", 1: "2"}}, {"label": "1"}, lambda logits: logits.softmax(-1)[:, 0]),
    ],
)
def test_what_is_rewarded(settings, options, expected):
    model = classifier(**settings)
    scores = classifier_reward(model, tokenizer=TOKENIZER, **options)(SAMPLES)
    assert scores == pytest.approx(expected(logits_alone(model)).tolist(), abs=1e-5)


@pytest.mark.parametrize(("family", "longest"), [(BertConfig, 32), (RobertaConfig, 31 - TOKENIZER.pad_token_id)])
def test_a_long_sample_is_scored_by_its_end_and_an_empty_one_at_all(family, longest, caplog):
    model, sample = classifier(family, num_labels=1), "a" * 40 + "fed a cab"
    long, empty = classifier_reward(model, tokenizer=TOKENIZER)([sample, ""])
    assert long == pytest.approx(logits_alone(model, [sample[-longest:]]).item(), abs=1e-5)
    assert abs(empty) < 100
    assert f"reads {longest} tokens" in caplog.text
    assert TOKENIZER.truncation_side == "right"


@pytest.mark.parametrize(("park", "moves"), [(True, ["cpu:1", "cpu"] * 2), (False, ["cpu:1"] * 2)])
def test_a_parked_model_goes_back_after_each_use(park, moves):
    model, asked = classifier(**SENTIMENT), []
    model.to = asked.append
    reward = classifier_reward(model, tokenizer=TOKENIZER, device="cpu:1", park=park)
    assert reward(SAMPLES) == reward(SAMPLES)
    assert asked == moves


def test_mistakes(tmp_path):
    with pytest.raises(InputError, match=r"choose the label .* LABEL_0, LABEL_1"):
        classifier_reward(classifier(), tokenizer=TOKENIZER)
    with pytest.raises(InputError, match=r"has no label positiv\. .* Did you mean positive"):
        classifier_reward(classifier(**SENTIMENT), tokenizer=TOKENIZER, label="positiv")
    with pytest.raises(InputError, match="no such folder"):
        classifier_reward(tmp_path / "missing")
    classifier(**SENTIMENT).save_pretrained(tmp_path / "bare")
    with pytest.raises(InputError, match="has no tokenizer"):
        classifier_reward(tmp_path / "bare")
    AutoModelForCausalLM.from_config(configured(GPT2Config)).save_pretrained(tmp_path / "policy")
    with pytest.raises(InputError, match=r"score\.weight, so its scores would be random"):
        classifier_reward(tmp_path / "policy")


@pytest.mark.parametrize("family", [GPT2Config, XLNetConfig])
def test_a_sample_is_scored_at_the_token_at_which_it_would_be_alone(family):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16, "initializer_range": 0.5, "num_labels": 1}
    config = configured(family, num_labels=1) if family is GPT2Config else family(vocab_size=32, **sizes)
    model, tokenizer = AutoModelForSequenceClassification.from_config(config), copy.deepcopy(TOKENIZER)
    tokenizer.split_special_tokens, pad = False, config.pad_token_id
    samples = ["a" * index + token for index, token in enumerate(tokenizer.get_vocab())]  # Every token ends one.
    alone = [model.eval()(tokenizer.encode(sample, return_tensors="pt")).logits.item() for sample in samples]
    assert classifier_reward(model, tokenizer=tokenizer)(samples) == pytest.approx(alone, abs=1e-4)
    assert config.pad_token_id == pad


def test_a_classifier_among_the_rewards_reads_a_chat_by_its_own_template(tmp_path):
    model, tokenizer = classifier(GPT2Config, num_labels=1), copy.deepcopy(TOKENIZER)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} {% endfor %}{{ 'f' if add_generation_prompt }}"
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "judge")
    prompts = [Prompt(0, [0], {}, False, 0, given) for given in ("bad", [{"role": "user", "content": "bad"}])]
    samples = [Sample(prompt, "", "cab", TOKENIZER.encode("cab"), True) for prompt in prompts]
    rewards = Rewards([str(tmp_path / "judge"), model], "", TOKENIZER, processing_classes=[None, tokenizer])
    assert rewards.names == ["judge", "GPT2ForSequenceClassification"]
    expected = 2 * logits_alone(model, ["badcab", "bad cab "])[:, 0]
    assert [score.total for score in rewards(samples)] == pytest.approx(expected.tolist(), abs=1e-5)
