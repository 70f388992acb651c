"""The equalities that every run keeps, through the public interface."""

from collections import Counter

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_pretrain import CausalLMTrainer, CharTokenizer
from hf_pretrain.data.text import RandomWindows, TokenSequence
from hf_pretrain.data.text.documents import Documents
from tests.trainers.decoders import (
    DECODERS,
    assert_same_weights,
    decoder,
    documents,
    logged,
    separate_loss,
    stepped,
)

LENGTHS = [9, 2, 16, 5, 1, 7, 3, 12, 4, 6, 15, 2]


def train(model, args, dataset, resume=None, **options):
    trainer = CausalLMTrainer(model=model, args=args, train_dataset=dataset, max_length=16, **options)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def windows(rows_per_epoch=10):
    return RandomWindows(TokenSequence(Documents(documents([120, 80]))), 16, rows_per_epoch, seed=3)


def test_training_on_the_fast_kernel_equals_the_plain_one(arguments, monkeypatch):
    from hf_pretrain.models import rwkv4_layers
    from hf_pretrain.models.plain_wkv import plain_wkv

    args = arguments(max_steps=30, per_device_train_batch_size=2, learning_rate=0.02)
    fast = train(decoder("rwkv"), args, documents(LENGTHS))
    assert rwkv4_layers.wkv is not plain_wkv
    monkeypatch.setattr(rwkv4_layers, "wkv", plain_wkv)
    plain = train(decoder("rwkv"), args, documents(LENGTHS))
    assert logged(fast, "loss") == pytest.approx(logged(plain, "loss"), rel=1e-5)
    assert_same_weights(fast.model, plain.model, atol=1e-5)


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_equals_separate(name, use_cache, arguments):
    examples = documents(LENGTHS)
    examples[2]["labels"] = [-100] * 11 + examples[2]["input_ids"][11:]
    trainer = train(decoder(name), arguments(max_steps=1, use_cache=use_cache), examples)

    expected = decoder(name)
    loss = separate_loss(expected, examples)
    assert logged(trainer, "loss") == pytest.approx([loss.item()], rel=1e-5)
    assert_same_weights(trainer.model, stepped(expected, loss))


@pytest.mark.parametrize("name", ["rwkv", "llama"])
def test_without_isolation_a_row_is_one_text(name, arguments):
    args = arguments(max_steps=1, train_sampling_strategy="sequential")
    first, second = documents([8, 5])
    trainer = train(decoder(name), args, [first, second], isolate_documents=False)
    expected = decoder(name)
    joined = {"input_ids": first["input_ids"] + second["input_ids"]}
    assert_same_weights(trainer.model, stepped(expected, separate_loss(expected, [joined])))


@pytest.mark.parametrize("name", ["rwkv-options", "llama"])
@pytest.mark.parametrize("data", ["documents", "windows"])
def test_accumulated_equals_one_large_batch(name, data, arguments):
    dataset = windows() if data == "windows" else documents(LENGTHS)
    if data == "documents":
        dataset[2]["labels"] = [-100] * 16  # A whole row, so that one small batch has no label at all.
    runs = [
        train(
            decoder(name),
            arguments(num_train_epochs=2, per_device_train_batch_size=size, gradient_accumulation_steps=4 // size),
            dataset,
        )
        for size in (4, 1)
    ]
    assert logged(runs[1], "loss") == pytest.approx(logged(runs[0], "loss"), rel=1e-5)
    assert_same_weights(runs[1].model, runs[0].model)


@pytest.mark.parametrize(
    ("name", "dropout", "data", "workers"),
    [("rwkv-options", {}, "windows", 0), ("gpt2", {"resid_pdrop": 0.2}, "documents", 0), ("rwkv", {}, "documents", 2)],
)
def test_resumed_equals_unbroken(name, dropout, data, workers, arguments):
    dataset = windows(6) if data == "windows" else documents(LENGTHS)
    args = arguments(
        max_steps=7,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        optim="adamw_torch_fused",
        learning_rate=0.01,
        warmup_steps=2,
        save_strategy="steps",
        save_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        dataloader_num_workers=workers,
    )
    options = {"eval_dataset": documents([5, 6]), "final_learning_rate": 1e-3}
    unbroken = train(decoder(name, **dropout), args, dataset, **options)
    for step in [2, 3, 4, 7]:  # Mid-epoch, at an epoch's end, in the second epoch, and finished.
        resumed = train(decoder(name, **dropout), args, dataset, f"{args.output_dir}/checkpoint-{step}", **options)
        assert_same_weights(resumed.model, unbroken.model, atol=0)
        assert resumed.state.global_step == 7
        assert resumed.state.num_input_tokens_seen == unbroken.state.num_input_tokens_seen


def test_resuming_reads_no_row_already_seen(arguments, monkeypatch):
    dataset = Dataset.from_list(documents([16] * 10))
    args = arguments(num_train_epochs=1, per_device_train_batch_size=1, save_strategy="steps", save_steps=7)
    read, original = [], Documents.read
    monkeypatch.setattr(Documents, "read", lambda self, at, *spans: read.extend(at) or original(self, at, *spans))
    train(decoder("rwkv"), args, dataset)
    unbroken, read[:] = list(read), []
    train(decoder("rwkv"), args, dataset, f"{args.output_dir}/checkpoint-7")
    assert read == unbroken[7:]


def test_every_token_is_used_once_an_epoch_in_a_new_order(arguments):
    lengths = [*LENGTHS, 40, 0, 33]
    ids = np.arange(1, sum(lengths) + 1)
    examples = [{"input_ids": part} for part in np.split(ids, np.cumsum(lengths)[:-1])]
    model, seen = decoder("rwkv", vocab_size=len(ids) + 1), []
    model.rwkv.embeddings.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].flatten().tolist()))
    trainer = CausalLMTrainer(
        model=model,
        args=arguments(num_train_epochs=2, per_device_train_batch_size=4),
        train_dataset=examples,
        max_length=16,
    )
    trainer.train()

    real = [token for token in seen if token][-2 * len(ids) :]
    first, second = real[: len(ids)], real[len(ids) :]
    assert Counter(first) == Counter(second) == Counter(ids.tolist())
    assert first != second
    assert trainer.state.num_input_tokens_seen == 2 * len(ids)


@pytest.mark.parametrize("name", DECODERS)
def test_saved_equals_trained(name, arguments):
    texts = [{"text": "to be, or not"}, {"text": "that is"}]
    tokenizer = CharTokenizer.from_text(text["text"] for text in texts)
    args = arguments(max_steps=2, eval_strategy="steps")
    trainer = train(decoder(name), args, texts, eval_dataset=texts, processing_class=tokenizer)
    trainer.save_model()

    loaded, report = AutoModelForCausalLM.from_pretrained(args.output_dir, output_loading_info=True)
    assert not any(report.values())
    ids = AutoTokenizer.from_pretrained(args.output_dir)("to be", return_tensors="pt").input_ids
    assert ids.tolist() == [tokenizer.encode("to be")]
    assert torch.equal(loaded(ids).logits, trainer.model.eval()(ids).logits)


@pytest.mark.parametrize(
    ("settings", "options", "notice"),
    [
        ({"train_sampling_strategy": "group_by_length"}, {}, "group_by_length is ignored"),
        ({"dataloader_in_order": False}, {}, "dataloader_in_order=False is ignored"),
        ({"dataloader_drop_last": True, "per_device_train_batch_size": 4}, {}, "leaves out 2 of the 6 rows"),
        ({"lr_scheduler_type": "cosine"}, {"final_learning_rate": 0.01}, "lr_scheduler_type is ignored"),
    ],
)
def test_what_is_ignored_or_dropped_is_said_once(settings, options, notice, arguments, caplog):
    train(decoder("rwkv"), arguments(num_train_epochs=2, **settings), documents(LENGTHS), **options)
    assert caplog.text.count(notice) == 1
