"""The equalities that every run keeps, through the public interface."""

import pytest
import torch
from datasets import Dataset
from transformers import (
    AutoModelForMaskedLM,
    AutoTokenizer,
    BertForMaskedLM,
    DataCollatorForLanguageModeling,
    Trainer,
)

from hf_pretrain import InputError
from hf_pretrain.data.cells.vocabulary import GeneVocabulary
from tests.trainers.cells.berts import (
    DROPOUT,
    LENGTHS,
    V1,
    V2,
    bert,
    cells,
    epoch_of,
    hide_thirds,
    masked_cells,
    separate_loss,
    train,
    trainer_for,
    unmasked,
)
from tests.trainers.decoders import assert_same_weights, logged, stepped

ORDERS = ["random", "sequential", "group_by_length"]


def stock_collator(**options):
    return DataCollatorForLanguageModeling(GeneVocabulary.load(V1).tokenizer(), mlm_probability=0.4, **options)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_fast_equals_the_stock_trainer(smoothing, arguments, caplog):
    args = arguments(max_steps=30, train_sampling_strategy="sequential", label_smoothing_factor=smoothing)
    stock = Trainer(bert(), args, hide_thirds, cells())
    stock.train()
    fast = train(bert(), args, data_collator=hide_thirds)
    assert "slower" not in caplog.text
    assert logged(fast, "loss") == pytest.approx(logged(stock, "loss"), rel=1e-4)
    assert_same_weights(fast.model, stock.model, atol=1e-5)


@pytest.mark.parametrize("collator", [None, hide_thirds, stock_collator()])
def test_padded_equals_each_cell_alone(collator, arguments):
    trainer = trainer_for(bert(), arguments(max_steps=1, per_device_train_batch_size=12), data_collator=collator)
    loss = separate_loss(expected := bert(), epoch_of(trainer))
    trainer.train()
    assert logged(trainer, "loss") == pytest.approx([loss.item()], rel=1e-5)
    assert_same_weights(trainer.model, stepped(expected, loss))


@pytest.mark.parametrize("order", ORDERS)
def test_accumulated_equals_one_large_batch(order, arguments):
    settings = {"num_train_epochs": 2, "train_sampling_strategy": order}
    large = train(bert(), arguments(per_device_train_batch_size=4, **settings))
    small = train(bert(), arguments(per_device_train_batch_size=1, gradient_accumulation_steps=4, **settings))
    assert any((batch["labels"] == -100).all() for batch in epoch_of(small))
    assert logged(small, "loss") == pytest.approx(logged(large, "loss"), rel=1e-5)
    assert_same_weights(small.model, large.model)


@pytest.mark.parametrize(("collator", "workers", "steps"), [(None, 0, [2, 3, 5]), (stock_collator(), 1, [5])])
def test_resumed_equals_unbroken(collator, workers, steps, arguments):
    args = arguments(
        max_steps=7,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        train_sampling_strategy="group_by_length",
        optim="adamw_torch_fused",
        learning_rate=0.01,
        save_strategy="steps",
        save_steps=1,
        eval_strategy="steps",
        eval_steps=4,
        dataloader_num_workers=workers,
    )
    options = {"eval_dataset": cells([20, 25]), "data_collator": collator}
    unbroken = train(bert(**DROPOUT), args, **options)
    for step in steps:  # An epoch has three.
        resumed = train(bert(**DROPOUT), args, resume=f"{args.output_dir}/checkpoint-{step}", **options)
        assert_same_weights(resumed.model, unbroken.model, atol=0)
        assert resumed.state.num_input_tokens_seen == unbroken.state.num_input_tokens_seen


def test_resuming_trains_on_no_cell_already_seen(arguments):
    collated = []

    def collator(examples):
        collated.extend(example["input_ids"] for example in examples)
        return hide_thirds(examples)

    args = arguments(num_train_epochs=1, per_device_train_batch_size=1, save_strategy="steps", save_steps=7)
    runs = []
    for checkpoint in None, f"{args.output_dir}/checkpoint-7":
        trainer = trainer_for(bert(), args, Dataset.from_list(cells()), data_collator=collator)
        collated.clear()
        trainer.train(checkpoint)
        runs.append(list(collated))
    assert len(runs[0]) == len(LENGTHS)
    assert runs[1] == runs[0][7:]


@pytest.mark.parametrize("order", ORDERS)
def test_every_cell_is_used_once_an_epoch_with_new_masks(order, arguments):
    examples = cells([*LENGTHS, 0, 30])
    args = arguments(num_train_epochs=2, per_device_train_batch_size=3, train_sampling_strategy=order)
    trainer = train(bert(), args, examples)
    first, second = epoch_of(trainer, 0), epoch_of(trainer, 1)
    stored = [example["input_ids"] for example in examples]
    assert sorted(unmasked(first)) == sorted(unmasked(second)) == sorted(stored)
    assert (unmasked(first) == unmasked(second) == stored) == (order == "sequential")
    assert sorted(masked_cells(first)) != sorted(masked_cells(second))
    assert (first[-1]["labels"][1:] == -100).all()
    assert trainer.state.num_input_tokens_seen == 2 * sum(map(len, stored))
    assert order != "group_by_length" or first[0].lengths[0] == 30


@pytest.mark.parametrize("dictionary", [V1, V2])
def test_saved_equals_trained(dictionary, arguments):
    args = arguments(max_steps=2, save_strategy="steps", save_steps=2)
    medians = {"gene7": 1.5, "gene9": 0.25}
    trainer = train(bert(), args, cells(v2=dictionary is V2), token_dictionary=dictionary, gene_medians=medians)
    trainer.save_model()

    for folder in args.output_dir, f"{args.output_dir}/checkpoint-2":
        loaded, report = AutoModelForMaskedLM.from_pretrained(folder, output_loading_info=True)
        assert type(loaded) is BertForMaskedLM
        assert not any(report.values())
        ids = AutoTokenizer.from_pretrained(folder)("gene7 <mask> gene9", return_tensors="pt").input_ids
        assert ids.tolist() == [[2, 7, 1, 9, 3] if dictionary is V2 else [7, 1, 9]]
        assert torch.equal(loaded(ids).logits, trainer.model.eval()(ids).logits)
        assert GeneVocabulary.from_folder(folder) == GeneVocabulary(dictionary, medians)


@pytest.mark.parametrize(
    ("settings", "options", "notice"),
    [
        ({"train_sampling_strategy": "batch_rebalance"}, {}, "batch_rebalance is ignored"),
        ({"dataloader_drop_last": True}, {}, "leaves out 3 of the 11 rows"),
        ({"save_strategy": "epoch"}, {}, "saved without the medians"),
        ({}, {"data_collator": hide_thirds, "mlm_probability": 0.3}, "mlm_probability is ignored"),
        ({}, {"data_collator": stock_collator(seed=1)}, "has its own seed"),
        ({}, {"dataset": [{"input_ids": [5, 6], "labels": [5, -100]}]}, "labels are ignored"),
        ({}, {"dataset": [{"input_ids": [5, 6], "loss_mask": [1, 0]}]}, "`loss_mask` is ignored"),
    ],
)
def test_what_is_ignored_or_dropped_is_said_once(settings, options, notice, arguments, caplog):
    train(bert(), arguments(num_train_epochs=2, **settings), **options)
    assert caplog.text.count(notice) == 1


def test_a_run_that_gets_what_it_asks_for_has_no_notice(arguments, caplog):
    args = arguments(max_steps=1, train_sampling_strategy="group_by_length")
    train(bert(), args, cells(v2=True), token_dictionary=V2)
    assert not caplog.messages


@pytest.mark.parametrize(("wrong", "right"), [("mlm_probabilty", "mlm_probability"), ("tokenizer", "processing_class")])
def test_a_misspelt_keyword_suggests_the_right_one(wrong, right, arguments):
    with pytest.raises(InputError, match=f"Did you mean {right}"):
        trainer_for(bert(), arguments(), **{wrong: 0.2})
