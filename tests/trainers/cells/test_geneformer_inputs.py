"""What the trainer accepts, refuses and reports."""

import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from datasets import Dataset, DatasetDict, load_from_disk
from transformers import AutoModelForMaskedLM, BertForMaskedLM

from hf_pretrain import GeneformerPretrainer, GeneformerTrainer, InputError, training_arguments
from hf_pretrain.data.cells.vocabulary import GeneVocabulary
from tests.trainers.cells.berts import (
    LENGTHS,
    V1,
    V2,
    VOCAB,
    bert,
    cells,
    epoch_of,
    hide_thirds,
    masked_cells,
    separate_loss,
    train,
    trainer_for,
)
from tests.trainers.decoders import logged

SWAPPED = V1 | {"gene7": 8, "gene8": 7}


def saved(folder, dictionary=V1, medians=None):
    Dataset.from_list(cells()).save_to_disk(folder)
    GeneVocabulary.load(dictionary, medians).save(folder)
    return load_from_disk(folder)


def test_the_original_call(tmp_path, caplog):
    lengths_file = tmp_path / "sorted_lengths.pkl"
    lengths_file.write_bytes(pickle.dumps(sorted(LENGTHS)))
    rows = [cell | {"length": len(cell["input_ids"]), "cell_type": "T"} for cell in cells()]
    Dataset.from_list(rows).save_to_disk(tmp_path / "cells.dataset")
    args = training_arguments(
        output_dir=tmp_path / "run",
        do_train=True,
        do_eval=False,
        group_by_length=True,
        length_column_name="length",
        per_device_train_batch_size=2,
        save_steps=11 / 2,
        load_best_model_at_end=True,
        remove_unused_columns=False,
        disable_tqdm=True,
    )
    trainer = GeneformerPretrainer(
        model=bert(),
        args=args,
        train_dataset=load_from_disk(tmp_path / "cells.dataset"),
        example_lengths_file=str(lengths_file),
        token_dictionary={token: np.int16(token_id) for token, token_id in V1.items()},
    )
    assert type(trainer) is GeneformerTrainer
    assert caplog.text.count("is sorted, not in the dataset's order") == 1
    assert epoch_of(trainer)[0].lengths[0] == max(LENGTHS)
    assert trainer.train().global_step == 18


def test_the_vocabulary_and_medians_pass_from_dataset_to_model_to_the_next_run(arguments, tmp_path):
    dataset = saved(tmp_path / "cells", medians={"gene7": 2.0}).shuffle(seed=0).filter(lambda cell: True)
    args = arguments(max_steps=1)
    for dictionary in None, V1:
        train(bert(), args, dataset, token_dictionary=dictionary).save_model()
        assert GeneVocabulary.from_folder(args.output_dir) == GeneVocabulary(V1, {"gene7": 2.0})
    model = AutoModelForMaskedLM.from_pretrained(args.output_dir)
    assert trainer_for(model, args, token_dictionary=None).vocabulary.medians == {"gene7": 2.0}
    with pytest.raises(InputError, match="run: has other gene ids"):
        trainer_for(model, args, token_dictionary=SWAPPED)
    with pytest.raises(InputError, match="cells: was tokenized with other gene ids"):
        trainer_for(bert(), args, dataset, token_dictionary=SWAPPED)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"vocab_size": 49}, {}, "vocab_size is 49, but the token dictionary has 50"),
        ({"vocab_size": 63}, {}, "vocab_size is 63, but the token dictionary has 50"),
        ({"pad_token_id": 5}, {}, "pad_token_id is 5"),
        ({}, {"token_dictionary": None}, "Pass token_dictionary"),
        ({}, {"processing_class": GeneVocabulary.load(SWAPPED).tokenizer()}, "processing_class: has other gene ids"),
        ({}, {"token_dictionary": V2}, "do not start with it"),
        ({}, {"dataset": cells(v2=True)}, "V2's <cls> and <eos>"),
        ({}, {"dataset": Dataset.from_list([*cells(), {"input_ids": [4, VOCAB]}])}, "token id 50 in the training"),
        ({}, {"dataset": [{"input_ids": [4, -3]}]}, "token id -3"),
        ({}, {"dataset": [{"input_ids": [4, 1]}]}, "the dictionary's <mask>"),
        ({}, {"dataset": cells([3, 33, 5])}, "row 1 of the training data has 33 tokens, but the model has 32"),
        ({}, {"eval_dataset": {"blood": cells([40])}}, "row 0 of the evaluation data has 40 tokens"),
        ({}, {"dataset": Dataset.from_dict({"genes": [[4]]})}, "no `input_ids`: it has genes"),
        ({}, {"dataset": Dataset.from_dict({"input_ids": [[4], None]})}, "Row 1 of the dataset"),
        ({}, {"dataset": Dataset.from_dict({"input_ids": [[4, None]]})}, "missing value"),
        ({}, {"dataset": Dataset.from_dict({"input_ids": [[4.5]]})}, "Give a list of token ids"),
        ({}, {"dataset": DatasetDict(train=Dataset.from_list(cells()))}, "has the splits train"),
        ({}, {"dataset": Dataset.from_list(cells()).to_iterable_dataset()}, "Use load_from_disk"),
        ({}, {"dataset": cells([33]), "data_collator": hide_thirds}, "row 0 of the training data has 33 tokens"),
        ({}, {"mlm_probability": 15}, "mlm_probability is 15"),
        ({}, {"mlm": False}, "Use CausalLMTrainer"),
    ],
)
def test_mistakes_are_named_before_training(changes, options, message, arguments):
    with pytest.raises(InputError, match=message):
        trainer_for(bert(**changes), arguments(max_steps=1), **options)


def test_an_id_that_the_sample_missed_is_named_at_its_batch(arguments, monkeypatch):
    monkeypatch.setattr("hf_pretrain.data.cells.checks._MOST_TOKENS_READ", 1)
    trainer = trainer_for(bert(), arguments(), [*cells([9]), {"input_ids": [4, 77]}])
    with pytest.raises(InputError, match="token id 77 in a batch"):
        trainer.train()


def test_a_rounded_up_model_and_a_collator_that_cuts_are_accepted(arguments, caplog):
    def cutting(examples):
        return hide_thirds([{"input_ids": example["input_ids"][:32]} for example in examples])

    trainer = train(bert(vocab_size=64), arguments(max_steps=1), cells([40]), data_collator=cutting)
    assert trainer.state.num_input_tokens_seen == 32
    assert "taken to be rounding" in caplog.text


def test_a_collator_without_labels_is_named_before_the_first_step(arguments):
    trainer = trainer_for(bert(), arguments(), data_collator=lambda examples: {"input_ids": torch.ones(1, 1)})
    with pytest.raises(InputError, match="no tensor of `labels`"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("assigned_later", [False, True])
def test_a_collator_sees_each_cell_once(assigned_later, arguments):
    seen = []

    def recording(examples):
        seen.extend(example["input_ids"] for example in examples)
        return hide_thirds(examples)

    trainer = trainer_for(bert(), arguments(), data_collator=None if assigned_later else recording)
    trainer.data_collator = recording
    epoch_of(trainer)
    assert sorted(seen) == sorted(cell["input_ids"] for cell in cells())


def test_the_trainers_own_collator_masks_anew_at_each_call(arguments):
    collator = trainer_for(bert(), arguments()).data_collator
    first, second = collator(cells()), collator(cells())
    assert first["attention_mask"].sum(1).tolist() == LENGTHS
    assert not torch.equal(first["labels"], second["labels"])


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_a_row_may_be_the_ids_alone(kind, arguments):
    bare = trainer_for(bert(), arguments(), [kind(cell["input_ids"]) for cell in cells()])
    assert masked_cells(epoch_of(bare)) == masked_cells(epoch_of(trainer_for(bert(), arguments())))


def test_a_labs_own_special_tokens_are_neither_masked_nor_put_in(arguments):
    dictionary = {"<pad>": 0, "<mask>": 1, "<blood>": 2, "<unk>": 3} | dict(list(V1.items())[4:])
    dataset = [{"input_ids": [2, *cell["input_ids"]]} for cell in cells([30] * 40)]
    trainer = trainer_for(bert(), arguments(), dataset, token_dictionary=dictionary, mlm_probability=1)
    for inputs, labels in masked_cells(epoch_of(trainer)):
        assert (inputs[0], labels[0]) == (2, -100)
        assert not {2, 3} & set(inputs[1:])


def test_cells_with_no_masked_gene_are_predicted_but_not_scored(arguments, caplog):
    output = trainer_for(bert(), arguments(), data_collator=hide_thirds).predict(cells([1, 1]))
    assert output.predictions.shape == (2, 1, VOCAB)
    assert np.isnan([output.metrics["test_loss"], output.metrics["test_masked_accuracy"]]).all()
    assert "metrics are NaN" in caplog.text


@pytest.mark.parametrize("return_dict", [True, False])
def test_evaluation_reports_a_subclasss_own_loss(return_dict, arguments):
    class Penalized(BertForMaskedLM):
        def forward(self, input_ids, attention_mask, labels):
            outputs = super().forward(input_ids, attention_mask, labels=labels, return_dict=True)
            outputs.loss = outputs.loss + 1
            return outputs if return_dict else outputs.to_tuple()

    held_out = cells([30] * 200)
    plain, own = (trainer_for(model, arguments()).evaluate(held_out) for model in (bert(), bert(Penalized)))
    assert own["eval_loss"] == pytest.approx(plain["eval_loss"] + 1)
    assert own["eval_masked_accuracy"] == plain["eval_masked_accuracy"] > 0


def test_evaluation_has_the_same_masks_whatever_the_seed_or_batch_size(arguments):
    trainers = [trainer_for(bert(), arguments(seed=size, per_device_eval_batch_size=size)) for size in (2, 5)]
    first, again, other = (masked_cells(trainers[which].get_eval_dataloader(cells())) for which in (0, 0, 1))
    assert first == again == other


@pytest.mark.parametrize("keep_logits", [False, True])
def test_evaluation_metrics(keep_logits, arguments):
    held_out = cells([30] * 9 + LENGTHS, seed=1)
    count_rows = (lambda prediction: {"rows": len(prediction.predictions)}) if keep_logits else None
    trainer = trainer_for(bert(), arguments(), mlm_probability=0.5, compute_metrics=count_rows)
    metrics = trainer.evaluate(held_out)

    batches, model = list(trainer.get_eval_dataloader(held_out)), bert().eval()
    labels = torch.cat([batch["labels"].flatten() for batch in batches])
    guesses = torch.cat([model(**batch).logits.argmax(-1).flatten() for batch in batches])
    counts = Counter(gene for cell in cells() for gene in cell["input_ids"])
    shares = [(counts[gene] + 0.5) / (sum(LENGTHS) + 0.5 * VOCAB) for gene in labels.tolist() if gene != -100]
    assert metrics["eval_loss"] == pytest.approx(separate_loss(model, batches).item(), rel=1e-5)
    assert metrics["eval_unigram_loss"] == pytest.approx(-np.log(shares).mean())
    assert 0 < metrics["eval_masked_accuracy"] == pytest.approx((guesses == labels).sum().item() / len(shares))
    assert metrics.get("eval_rows") == (len(held_out) if keep_logits else None)


def test_the_best_model_has_the_highest_accuracy(arguments):
    args = arguments(metric_for_best_model="masked_accuracy", eval_strategy="steps", max_steps=1)
    assert len(logged(train(bert(), args, eval_dataset=cells()), "eval_masked_accuracy")) == 1
    assert args.greater_is_better


def test_flops_count_the_output_layer_only_at_labels(arguments):
    trainers = [trainer_for(bert(), arguments(), mlm_probability=share) for share in (1, 0.15)]
    full, some = (epoch_of(trainer)[0] for trainer in trainers)
    spared = int((full["labels"] != some["labels"]).sum())
    assert trainers[0].floating_point_ops(full) - trainers[0].floating_point_ops(some) == spared * 6 * VOCAB * 16 > 0


def test_real_cells_with_each_published_dictionary(shared, arguments):
    folder = shared / "data" / "cells"
    dataset = load_from_disk(folder / "pbmc_facs_2048.dataset")
    model = bert(vocab_size=25_426, max_position_embeddings=2048)
    trainer = trainer_for(model, arguments(), dataset, token_dictionary=folder / "token_dictionary.pkl")
    metrics = trainer.evaluate(dataset.select(range(0, len(dataset), 100), keep_in_memory=True))
    assert metrics["eval_unigram_loss"] == pytest.approx(8.37, abs=0.1)
    with pytest.raises(InputError, match="vocab_size is 25,426, but the token dictionary has 20,275"):
        trainer_for(model, arguments(), dataset, token_dictionary=folder / "token_dictionary_v2.pkl")
