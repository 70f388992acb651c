"""Things that Trainer's users do, and that packing must not change."""

import json

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from transformers import DataCollatorForLanguageModeling, DataCollatorForSeq2Seq

from hf_pretrain import CausalLMTrainer, GeneformerTrainer, PackingCollator
from hf_pretrain.data.rows import fingerprint
from hf_pretrain.files.checksums import checksum
from tests.cell_models import bert
from tests.data.cells.count_files import EXPECTED, VOCABULARY
from tests.launch import launch, launched_arguments
from tests.sweeps import covering
from tests.trainers.cells import test_classifier
from tests.trainers.decoders import assert_same_weights, decoder, documents, separate_nats
from tests.trainers.test_columns import data_for, word_tokenizer

# predict

EXAMPLES = [*documents([5, 0, 19, 1, 8, 0]), {"input_ids": [4, 5, 6, 7, 8], "seq_lengths": [2, 3]}]
PIECES = [[5], [], [8, 8, 3], [1], [8], [], [2, 3]]


def assert_one_row_for_each(examples, pieces, output):
    model = decoder("llama")
    assert len(output.predictions) == len(output.label_ids) == len(examples)
    for example, lengths, logits, labels in zip(examples, pieces, output.predictions, output.label_ids, strict=True):
        start = 0
        for ids in torch.tensor(example["input_ids"]).split(lengths) if lengths else ():
            stop = start + len(ids)
            np.testing.assert_allclose(logits[start:stop], model(ids[None]).logits[0].detach(), atol=1e-5)
            assert labels[start + 1 : stop].tolist() == ids[1:].tolist()
            start = stop
        assert (labels[start:] == -100).all()


@pytest.mark.parametrize("route", ["list", "arrow", "stream"])
def test_predict_gives_a_row_for_each_example(route, arguments, tmp_path):
    seen = []
    args = arguments(per_device_eval_batch_size=3, include_for_metrics=["inputs"])
    trainer = CausalLMTrainer(decoder("llama"), args, max_length=8, compute_metrics=lambda all: seen.append(all) or {})
    dataset, _ = data_for(route, [{"seq_lengths": None} | example for example in EXAMPLES], tmp_path)
    output = trainer.predict(dataset)
    assert_one_row_for_each(EXAMPLES, PIECES, output)
    assert [row[row != -100].tolist() for row in seen[0].inputs] == [example["input_ids"] for example in EXAMPLES]
    assert output.metrics["test_loss"] == pytest.approx(trainer.evaluate(dataset)["eval_loss"], rel=1e-5)


def test_predict_keeps_examples_apart_even_without_isolation(arguments):
    examples = documents([3, 2, 10])
    output = CausalLMTrainer(decoder("llama"), arguments(), max_length=8, isolate_documents=False).predict(examples)
    assert_one_row_for_each(examples, [[3], [2], [8, 2]], output)
    assert (output.predictions[0, 3:] == -100).all()


def test_predict_needs_no_labels(arguments):
    output = CausalLMTrainer(decoder("llama"), arguments(), max_length=8).predict(documents([1, 0]))
    assert_one_row_for_each(documents([1, 0]), [[1], []], output)
    assert np.isnan(output.metrics["test_loss"])


def predict_on_each_process(folder):
    def predict(examples, collator):
        args = launched_arguments(folder, use_cpu=True, per_device_eval_batch_size=3)
        return CausalLMTrainer(decoder("llama"), args, collator).predict(examples)

    collators = [data_for(route, [], folder)[1] for route in ("right padding", "flattening")]
    return predict(EXAMPLES, PackingCollator(8)), *(predict(documents(range(2, 10)), each) for each in collators)


def test_predict_on_two_processes(tmp_path):
    for packed, *collated in launch(predict_on_each_process, tmp_path):
        assert_one_row_for_each(EXAMPLES, PIECES, packed)
        for output in collated:
            assert_one_row_for_each(documents(range(2, 10)), [[length] for length in range(2, 10)], output)


def predict_in_parallel(folder):
    args = launched_arguments(folder, use_cpu=True, per_device_eval_batch_size=3, deepspeed="tensor_parallel")
    return CausalLMTrainer(decoder("llama"), args, max_length=8).predict(EXAMPLES)


def test_predict_under_tensor_parallelism(tmp_path):
    assert_one_row_for_each(EXAMPLES, PIECES, launch(predict_in_parallel, tmp_path)[0])


def predict_cells(folder):
    args = launched_arguments(folder, use_cpu=True, per_device_eval_batch_size=5)
    classifier = test_classifier.trainer_for(args)
    masked = GeneformerTrainer(bert(), args, token_dictionary=VOCABULARY)
    return [trainer.predict(classifier.eval_dataset) for trainer in (classifier, masked)]


def test_the_cell_trainers_predict_by_cell_on_two_processes(tmp_path):
    classes, genes = launch(predict_cells, tmp_path)[1]
    expected = test_classifier.one_by_one(test_classifier.classifier()).detach()
    np.testing.assert_allclose(classes.predictions, expected, atol=1e-5)
    assert classes.label_ids.tolist() == test_classifier.LABELS.tolist()
    assert (genes.label_ids != -100).any()
    for cell, labels in zip(EXPECTED, genes.label_ids, strict=True):
        assert all(labels[at] == cell[at] for at in np.flatnonzero(labels != -100))


# NEFTune


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"max_length": 32}),
        ("llama", {"max_length": 256}),
        ("llama", {"max_length": 256, "isolate_documents": False}),
        ("llama", {"data_collator": DataCollatorForLanguageModeling(word_tokenizer(), mlm=False)}),
        ("lora", {"max_length": 64}),
        ("mamba", {"max_length": 64}),  # Its documents are unpacked.
        ("rwkv", {"max_length": 64}),
    ],
)
def test_each_document_gets_the_noise_that_it_would_get_alone(name, options, arguments):
    model = decoder("llama" if name == "lora" else name)
    embeddings, lengths = model.get_input_embeddings(), {10: 5, 11: 7, 12: 20}  # Each document repeats one id.
    if name == "lora":
        model = get_peft_model(model, LoraConfig(r=2, task_type="CAUSAL_LM"))
    examples = [{"input_ids": [token] * length} for token, length in lengths.items()]
    trainer = CausalLMTrainer(model, arguments(max_steps=1, neftune_noise_alpha=5), train_dataset=examples, **options)
    largest, compute_loss = {}, trainer.compute_loss

    def measure(module, inputs, output):
        noise = (output - module.weight[inputs[0]]).detach().abs()
        largest.update({token: noise[inputs[0] == token].max().item() for token in lengths if token in inputs[0]})

    def measured_loss(*args, **kwargs):
        with embeddings.register_forward_hook(measure):
            return compute_loss(*args, **kwargs)

    trainer.compute_loss = measured_loss
    trainer.train()
    for token, length in lengths.items():
        assert 0.9 < largest[token] / (5 / (length * 16) ** 0.5) < 1.0001
    assert not embeddings._forward_hooks


# Notices


@pytest.mark.parametrize(
    ("pad", "ids", "collate", "told"),
    [
        ("</s>", [5, 6, 2], DataCollatorForLanguageModeling, True),
        ("<pad>", [5, 6, 2], DataCollatorForLanguageModeling, False),
        ("</s>", [5, 6, 7], DataCollatorForLanguageModeling, False),
        ("</s>", [5, 6, 2], DataCollatorForSeq2Seq, False),
    ],
)
def test_a_collator_that_removes_the_eos_labels_is_named(pad, ids, collate, told, arguments, caplog):
    rows, tokenizer = [{"input_ids": ids}, {"input_ids": [8, *ids]}], word_tokenizer(pad_token=pad)
    if collate is DataCollatorForSeq2Seq:
        rows, collator = [row | {"labels": row["input_ids"]} for row in rows], collate(tokenizer)
    else:
        collator = collate(tokenizer, mlm=False)
    next(iter(CausalLMTrainer(decoder("llama"), arguments(), collator, rows).get_train_dataloader()))
    assert ("removes the labels of EOS" in caplog.text) == told


@pytest.mark.parametrize("route", ["list", "left padding"])
@pytest.mark.parametrize(("ids", "told"), [([1, 1, 5, 2], True), ([1, 5, 1, 1, 2], False)])
def test_ids_with_two_bos_are_kept_and_named(route, ids, told, arguments, tmp_path, caplog):
    rows, collator = data_for(route, [{"input_ids": [1, 5, 6, 7, 8, 2]}, {"input_ids": ids}], tmp_path)
    tokenizer, model = word_tokenizer(pad_token="<s>"), decoder("llama")
    trainer = CausalLMTrainer(model, arguments(), collator or PackingCollator(16, 1), processing_class=tokenizer)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(separate_nats(model, rows) / (4 + len(ids)), rel=1e-5)
    assert ("two BOS" in caplog.text) == told


@pytest.mark.parametrize(("collator", "told"), [(PackingCollator(8), False), (PackingCollator(4), True), (list, True)])
def test_max_length_beside_a_collator_is_named(collator, told, arguments, caplog):
    CausalLMTrainer(decoder("llama"), arguments(), collator, max_length=8)
    assert ("max_length=8 is ignored" in caplog.text) == told


# Runs that began before masks, boundaries and a repeated BOS were heeded

TEXTS = [{"text": "<s> " + " ".join(f"w{token + 2}" for token in range(1, 2 + n % 7))} for n in range(24)]
MARKED = [row | {"seq_lengths": [2, 4], "loss_mask": [0, 0, 0, 1, 1, 1]} for row in documents([6] * 16)]


def forget_the_data(path):
    """Such a run's stream did not record which data it was reading."""
    with safe_open(path, "numpy") as file:
        position = json.loads(file.metadata()["position"])
    del position["identity"]
    save_file(load_file(path), path, {"position": json.dumps(position)})


@pytest.mark.parametrize(("route", "rows"), covering(["arrow", "stream", "corpus stream", "corpus"], [TEXTS, MARKED]))
def test_such_a_run_goes_on_as_it_began(route, rows, arguments, tmp_path, caplog):
    """It saw what these rows without their marks give today, and its checkpoints name no version."""

    def trainer(dataset, folder):
        args = arguments(output_dir=tmp_path / folder, max_steps=4, per_device_train_batch_size=8, **saving)
        return CausalLMTrainer(decoder("llama"), args, None, dataset, None, tokenizer, max_length=8)

    tokenizer, saving = word_tokenizer(), {"save_strategy": "steps", "save_steps": 1}
    ids = [row.get("input_ids") or [*tokenizer.encode(row["text"]), 2] for row in rows]
    unbroken = trainer(data_for(route, [{"input_ids": each} for each in ids], tmp_path)[0], "run")
    unbroken.train()

    dataset = data_for(route, rows, tmp_path)[0]
    manifest = tmp_path / "run/checkpoint-1/checkpoint.json"
    stored = json.loads(manifest.read_text())
    assert stored["settings"].pop("reading_version") == 2
    if route != "corpus":  # Only that digest is of the tokens as they are read.
        stored["settings"]["data"] = fingerprint(dataset)
    for path in manifest.parent.glob("stream_*.safetensors"):
        forget_the_data(path)
        stored["files"][path.name], stored["checksums"][path.name] = path.stat().st_size, checksum(path)
    manifest.write_text(json.dumps(stored))

    for checkpoint, folder in (manifest.parent, "once"), (tmp_path / "once/checkpoint-2", "twice"):
        resumed = trainer(dataset, folder)
        resumed.train(str(checkpoint))
        assert_same_weights(resumed.model, unbroken.model, atol=0)
    assert "goes on as it began" in caplog.text or "two BOS" in caplog.text
