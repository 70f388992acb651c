import math

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import DataCollatorForLanguageModeling

from hf_pretrain import CausalLMTrainer, CharTokenizer, InputError
from hf_pretrain.data.text import ConsecutiveWindows, TokenSequence
from hf_pretrain.data.text.documents import Documents
from tests.trainers.decoders import (
    VOCAB,
    assert_same_weights,
    decoder,
    documents,
    separate_loss,
    separate_nats,
    stepped,
)


@pytest.mark.parametrize("name", ["rwkv-options", "llama"])
def test_evaluation_is_a_mean_over_tokens_not_batches(name, arguments):
    examples, model = documents([16, 2, 15, 16, 3]), decoder(name)
    trainer = CausalLMTrainer(model=model, args=arguments(per_device_eval_batch_size=3), max_length=16)
    metrics = trainer.evaluate(examples)
    loss = separate_nats(model, examples) / (52 - 5)
    assert metrics["eval_loss"] == pytest.approx(loss, rel=1e-5)
    assert metrics["eval_perplexity"] == pytest.approx(math.exp(loss), rel=1e-5)
    assert "eval_bits_per_byte" not in metrics


def test_bits_per_byte_counts_bytes_not_characters(arguments):
    text = "aé中😀" * 5
    tokenizer, model = CharTokenizer.from_text(text), decoder("rwkv")
    ids = tokenizer.encode(text)
    trainer = CausalLMTrainer(model=model, args=arguments(), processing_class=tokenizer)
    metrics = trainer.evaluate(ConsecutiveWindows(TokenSequence(Documents([{"input_ids": ids}])), 8))
    nats = separate_nats(model, [{"input_ids": ids[start : start + 9]} for start in (0, 8, 16)])
    assert metrics["eval_loss"] == pytest.approx(nats / 19, rel=1e-5)
    assert metrics["eval_bits_per_byte"] == pytest.approx(nats / math.log(2) / 49, rel=1e-5)


@pytest.mark.parametrize("name", ["rwkv", "llama", "gpt2"])
def test_a_window_trains_on_every_position(name, arguments):
    (example,) = documents([17])
    windows = ConsecutiveWindows(TokenSequence(Documents([example])), 16)
    trainer = CausalLMTrainer(model=decoder(name), args=arguments(max_steps=1), train_dataset=windows)
    trainer.train()
    expected = decoder(name)
    assert_same_weights(trainer.model, stepped(expected, separate_loss(expected, [example])))


@pytest.mark.parametrize("wrap", [list, Dataset.from_list])
def test_text_gets_one_eos(wrap, arguments):
    tokenizer = CharTokenizer.from_text("abc")
    trainer = CausalLMTrainer(
        model=decoder("rwkv"),
        args=arguments(per_device_train_batch_size=1),
        train_dataset=wrap([{"text": "cab", "source": "x"}]),
        processing_class=tokenizer,
        max_length=5,
    )
    (batch,) = trainer.get_train_dataloader()
    assert batch["input_ids"].tolist() == [[2, 0, 1, tokenizer.eos_token_id, tokenizer.pad_token_id]]
    assert batch["labels"].tolist() == [[-100, 0, 1, tokenizer.eos_token_id, -100]]


def test_a_users_collator_is_honoured(arguments, caplog):
    tokenizer = CharTokenizer.from_text("abcdef")
    examples = [{"input_ids": tokenizer.encode(text), "text": text} for text in ("abcdef", "fa", "cede")]
    trainer = CausalLMTrainer(
        decoder("llama"),
        arguments(max_steps=1, per_device_train_batch_size=2, gradient_accumulation_steps=2),
        DataCollatorForLanguageModeling(tokenizer, mlm=False),
        examples,
    )
    trainer.train()
    expected = decoder("llama")
    assert_same_weights(trainer.model, stepped(expected, separate_loss(expected, examples)))
    assert trainer.state.num_input_tokens_seen == 12
    assert "not packed" in caplog.text


@pytest.mark.parametrize("how", ["label_smoothing_factor", "compute_loss_func"])
def test_a_changed_loss_is_honoured(how, arguments):
    def smoothed(outputs, labels, num_items_in_batch):
        logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        return F.cross_entropy(logits, targets, label_smoothing=0.2, reduction="sum") / num_items_in_batch

    examples = documents([12, 9])
    settings, options = ({how: 0.2}, {}) if how == "label_smoothing_factor" else ({}, {how: smoothed})
    args = arguments(max_steps=1, per_device_train_batch_size=1, gradient_accumulation_steps=2, **settings)
    trainer = CausalLMTrainer(model=decoder("rwkv"), args=args, train_dataset=examples, max_length=16, **options)
    trainer.train()
    expected, rows = decoder("rwkv"), [torch.tensor([example["input_ids"]]) for example in examples]
    assert_same_weights(trainer.model, stepped(expected, sum(smoothed(expected(ids), ids, 19) for ids in rows)))


@pytest.mark.parametrize("name", ["rwkv", "llama"])
def test_lora_with_checkpointing_equals_separate_documents(name, arguments):
    def adapted():
        targets = ["value"] if name == "rwkv" else ["q_proj", "v_proj"]
        return get_peft_model(decoder(name), LoraConfig(target_modules=targets, r=2, init_lora_weights=False))

    examples = documents([9, 5, 12, 3])
    args = arguments(max_steps=1, activation_checkpointing=True)
    trainer = CausalLMTrainer(model=adapted(), args=args, train_dataset=examples, max_length=16)
    trainer.train()
    expected = adapted()
    assert_same_weights(trainer.model, stepped(expected, separate_loss(expected, examples)))


def test_metrics_and_predictions_see_no_filler_rows(arguments):
    def count_rows(prediction):
        return {"rows": len(prediction.predictions)}

    trainer = CausalLMTrainer(model=decoder("llama"), args=arguments(), max_length=16, compute_metrics=count_rows)
    assert trainer.evaluate(documents([16] * 3))["eval_rows"] == 3
    assert trainer.predict(documents([16] * 3)).predictions.shape == (3, 16, VOCAB)


@pytest.mark.parametrize(
    ("dataset", "max_length", "message"),
    [
        ([{"input_ids": [1, VOCAB]}], 16, f"token id {VOCAB}, but the model has {VOCAB}"),
        ([{"input_ids": [1, 2], "labels": [1]}], 16, "lists of one length"),
        ([{"text": "no tokenizer"}], 16, "processing_class"),
        ([{"tokens": [1, 2]}], 16, r"has only \['tokens'\]"),
        ([], 16, "holds no tokens"),
        (documents([5]), 33, "learns 32 positions"),
    ],
)
def test_bad_data_is_named(dataset, max_length, message, arguments):
    trainer = CausalLMTrainer(model=decoder("gpt2"), args=arguments(), train_dataset=dataset, max_length=max_length)
    with pytest.raises(InputError, match=message):
        trainer.train()
