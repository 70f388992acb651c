"""Loss masks, packed rows and special tokens, on every route from a dataset to a batch."""

import json
import os

import numpy as np
import pytest
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import DataCollatorForLanguageModeling, DataCollatorWithFlattening, TokenizersBackend

from hf_pretrain import CausalLMTrainer, InputError, PackingCollator
from hf_pretrain.data.rows import LOSS_MASKS
from hf_pretrain.data.text import Corpus, LengthFilter
from hf_pretrain.data.text.tokenizing import Encoder
from tests.launch import launch, launched_arguments
from tests.trainers.decoders import VOCAB, assert_same_weights, decoder, separate_loss, stepped

PACKING_ROUTES = ["list", "arrow", "stream", "corpus", "cached corpus", "corpus stream"]
COLLATORS = ["right padding", "left padding", "flattening"]
IDS = [[5, 6, 7, 8, 9, 2, 10, 11, 2], [12, 13, 14, 2]]
APART = [{"input_ids": ids} for ids in (IDS[0][:2], IDS[0][2:6], IDS[0][6:], IDS[1])]
BOUNDARIES = {
    "position_ids": [[0, 1, 0, 1, 2, 3, 0, 1, 2], [0, 1, 2, 3]],
    "seq_lengths": [[2, 4, 3], [4]],
    "attention_mask": [[1, 1, 2, 2, 2, 2, 3, 3, 3], [1, 1, 1, 1]],
}


def word_tokenizer(**options):
    """Reads w5 as 5, and adds a BOS."""
    vocabulary = {"<pad>": 0, "<s>": 1, "</s>": 2} | {f"w{number}": number for number in range(3, VOCAB)}
    backend = Tokenizer(models.WordLevel(vocabulary, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    specials = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return TokenizersBackend(tokenizer_object=backend, **specials | options)


def corpus_of(rows, folder):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Corpus(folder / "rows.jsonl")


def data_for(route, rows, folder):
    """The dataset and the collator."""
    tokenizer = word_tokenizer(padding_side="left" if route == "left padding" else "right")
    if route in COLLATORS:
        padding = DataCollatorForLanguageModeling(tokenizer, mlm=False)
        return rows, DataCollatorWithFlattening() if route == "flattening" else padding
    if "corpus" in route:
        corpus = corpus_of(rows, folder)
        if route == "cached corpus":
            corpus.tokenize(tokenizer, workers=1)
        return corpus.stream(tokenizer) if route == "corpus stream" else corpus.tokenize(tokenizer, workers=1), None
    table = Dataset.from_list(rows)
    return {"list": rows, "arrow": table, "stream": table.to_iterable_dataset()}[route], None


@pytest.fixture
def trainer_for(arguments, tmp_path):
    def make(route, rows, model="llama", **options):
        dataset, collator = data_for(route, rows, tmp_path)
        options = options if collator else {"max_length": 6} | options
        model = decoder(model)
        return CausalLMTrainer(model, arguments(max_steps=1), collator, dataset, None, word_tokenizer(), **options)

    return make


def assert_trains_and_evaluates_on(expected, trainer, name="llama"):
    model = decoder(name)
    loss = separate_loss(model, expected)
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
    trainer.train()
    assert_same_weights(trainer.model, stepped(model, loss))


@pytest.mark.parametrize(
    ("route", "column"), [(route, LOSS_MASKS[n % 3]) for n, route in enumerate(PACKING_ROUTES + COLLATORS)]
)
def test_a_loss_mask_decides_the_labels(route, column, trainer_for):
    rows = [{"input_ids": [5, 6, 7, 8, 2], column: [0, 0, 1, 0, 1]}, {"input_ids": [9, 10, 2], column: [0, 1, 1]}]
    expected = [rows[0] | {"labels": [-100, -100, 7, -100, 2]}, rows[1]]
    assert_trains_and_evaluates_on(expected, trainer_for(route, rows))


@pytest.mark.parametrize(
    ("route", "column"),
    [
        *((route, column) for route in ("arrow", "stream", "corpus", "flattening") for column in BOUNDARIES),
        *[("list", "position_ids"), ("corpus stream", "seq_lengths"), ("left padding", "seq_lengths")],
        *[("right padding", "seq_lengths"), ("right padding", "attention_mask")],
    ],
)
def test_a_packed_row_keeps_its_boundaries_even_if_it_is_longer_than_a_row(route, column, trainer_for):
    rows = [{"input_ids": ids, column: marks} for ids, marks in zip(IDS, BOUNDARIES[column], strict=True)]
    assert_trains_and_evaluates_on(APART, trainer_for(route, rows))


def test_without_isolation_a_packed_row_is_one_text(trainer_for):
    rows = [{"input_ids": IDS[0], "seq_lengths": [2, 4, 3]}]
    assert_trains_and_evaluates_on(rows, trainer_for("list", rows, max_length=9, isolate_documents=False))


def train_on_rows_of_which_one_is_packed(folder):
    rows = [
        {"input_ids": ids, "attention_mask": mask} for ids, mask in zip(IDS, BOUNDARIES["attention_mask"], strict=True)
    ]
    settings = {"use_cpu": True, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "save_strategy": "no"}
    args = launched_arguments(folder, max_steps=1, per_device_train_batch_size=1, **settings)
    trainer = CausalLMTrainer(decoder("llama"), args, data_for("right padding", rows, folder)[1], rows)
    trainer.train()
    return trainer.model


def test_processes_agree_when_only_one_has_a_packed_row(tmp_path):
    model = decoder("llama")
    trained = launch(train_on_rows_of_which_one_is_packed, tmp_path)[0]
    assert_same_weights(trained, stepped(model, separate_loss(model, APART)))


@pytest.mark.parametrize("lengths", [[3, 2], [4, 3]], ids=["real tokens", "with padding"])
def test_the_collator_alone_joins_masks_labels_padding_and_boundaries(lengths):
    row = {
        "input_ids": [0, 5, 6, 7, 8, 9, 0],
        "labels": [0, 5, 6, -100, 8, 9, 0],
        "attention_mask": [0, 1, 1, 1, 1, 1, 0],
        "completion_mask": torch.tensor([1, 1, 1, 1, 1, 1, 1]),
        "assistant_masks": np.array([1, 1, 0, 1, 1, 1, 1], dtype=bool),
        "loss_mask": None,
        "seq_lengths": lengths,
    }
    batch = PackingCollator(max_length=5)([row])
    assert batch["input_ids"].tolist() == [[5, 6, 7, 8, 9]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1]]
    assert batch["labels"].tolist() == [[-100, -100, -100, -100, 9]]


@pytest.mark.parametrize("route", ["list", "arrow", "corpus"])
@pytest.mark.parametrize(
    ("column", "message"),
    [({"loss_mask": [1, 1]}, "3 ids, but `loss_mask`"), ({"seq_lengths": [2, 2]}, "add up to 4")],
)
def test_marks_that_do_not_fit_are_refused_before_training(route, column, message, trainer_for):
    with pytest.raises(InputError, match=message):
        trainer_for(route, [{"input_ids": [5, 6, 7]} | column]).get_train_dataloader()


@pytest.mark.parametrize("text", [False, True], ids=["ids", "text"])
@pytest.mark.parametrize("route", [*PACKING_ROUTES, "right padding"])
def test_other_columns_are_named_if_they_could_change_the_loss(route, text, trainer_for, caplog):
    row = {"text": "w5 w6", "loss_mask": [0, 1]} if text and route not in COLLATORS else {"input_ids": [5, 6, 2]}
    row |= {"weight": 0.5, "cu_seqlens": [0, 3], "url": "a", "id": 3, "tags": ["a"], "token_type_ids": [0, 0, 0]}
    next(iter(trainer_for(route, [row]).get_train_dataloader()))
    named = {message.split("`")[1] for message in caplog.messages if message.startswith("The column")}
    assert named == {"weight", "cu_seqlens"} | row.keys() & {"loss_mask"}


def test_a_cached_corpus_repeats_its_notices(tmp_path, caplog, monkeypatch):
    corpus = corpus_of([{"input_ids": [5, 6], "loss_mask": [0.5, 1]}], tmp_path)
    corpus.tokenize(word_tokenizer(), workers=1)
    caplog.clear()
    monkeypatch.setattr("hf_pretrain.errors._log.seen", set())
    corpus.tokenize(word_tokenizer(), workers=1)
    assert "`loss_mask` has values besides 0 and 1" in caplog.text


def test_a_mask_that_a_collator_makes_impossible_to_place_is_named(arguments, caplog):
    def reverse(examples):
        ids = torch.tensor([example["input_ids"][::-1] for example in examples])
        return {"input_ids": ids, "labels": ids}

    rows = [{"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}]
    CausalLMTrainer(decoder("llama"), arguments(), reverse).evaluate(rows)
    assert "only it can apply `completion_mask`" in caplog.text


@pytest.mark.parametrize("route", PACKING_ROUTES)
def test_text_starts_with_one_bos(route, trainer_for):
    rows = [{"text": text} for text in ("<s> w5 w6 </s>", "<s> <s> w7", "w8 <s> w9")]
    expected = [{"input_ids": ids} for ids in ([1, 5, 6, 2], [1, 7, 2], [1, 8, 1, 9, 2])]
    assert_trains_and_evaluates_on(expected, trainer_for(route, rows))


# Entries of the token cache from before masks, boundaries and a repeated BOS were handled.


def write_legacy_entry(corpus, tokenizer):
    return corpus._tokenize_sources(Encoder(tokenizer, LengthFilter(), legacy=True), workers=1)[0]


@pytest.mark.parametrize(
    ("row", "before", "now"),
    [
        ({"text": "<s> w5"}, [[1, 1, 5, 2]], [[1, 5, 2]]),
        ({"input_ids": [5, 6], "loss_mask": [0, 1]}, [[5, 6]], [[-100, 6]]),
        ({"input_ids": [5, 6], "seq_lengths": [1, 1]}, [[5, 6]], [[5], [6]]),
    ],
)
def test_a_legacy_entry_serves_only_the_run_that_began_with_it(row, before, now, tmp_path):
    def labels(documents):
        pieces = documents.read(range(len(documents)), [0] * len(documents), documents.lengths)
        return [piece.labels.tolist() for piece in pieces[1:]]

    corpus, tokenizer = corpus_of([{"text": "w3"}, row], tmp_path), word_tokenizer()
    digest = write_legacy_entry(corpus, tokenizer).digest
    documents = corpus.tokenize(tokenizer, workers=1)
    assert labels(documents) == labels(documents.as_recorded("another")) == now
    assert labels(documents.as_recorded(digest)) == before


@pytest.mark.parametrize("writable", [True, False])
def test_a_legacy_entry_that_is_still_right_is_not_tokenized_again(writable, tmp_path, monkeypatch):
    corpus, tokenizer = corpus_of([{"text": "w3 <s>"}, {"input_ids": [5, 6]}], tmp_path), word_tokenizer()
    digest = write_legacy_entry(corpus, tokenizer).digest
    monkeypatch.setattr(Encoder, "__call__", None)
    monkeypatch.setattr(os, "access", lambda *_: writable)
    assert corpus.tokenize(tokenizer).digest == digest
