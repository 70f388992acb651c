import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, BertForSequenceClassification

from hf_pretrain.data.cells.tokenized import TokenizedCells
from hf_pretrain.data.cells.vocabulary import GeneVocabulary
from hf_pretrain.recipes import classify_cells, pretrain_geneformer
from hf_pretrain.runs import parse_arguments
from hf_pretrain.runs.cells import CellOptions, cell_model, label_cells, read_cells
from hf_pretrain.runs.legacy.side_effects import hold_out_cells, load_cells
from hf_pretrain.trainers.callbacks import curves
from tests.cell_models import V2, saved_bert
from tests.data.cells.count_files import COUNTS, EXPECTED, MEDIANS, VOCABULARY, h5ad, mtx, tokenize
from tests.launch import launch

SHORT = "--max_steps 4 --save_steps 2 --eval_steps 4 --per_device_train_batch_size 4 --disable_tqdm true"
SMALL = "--hidden_size 8 --intermediate_size 8 --held_out 0.3 --mlm_probability 0.5"
OBS = {"cell_type": (["T", "B", "NK"] * 8)[:23], "donor": np.arange(23) // 6}


def pretrain(flags, folder="run"):
    pretrain_geneformer.main(f"{SHORT} {SMALL} --output_dir {folder} {flags}".split())


def classify(flags, folder="run"):
    classify_cells.main(f"{SHORT} --output_dir {folder} {flags}".split())


def parsed(*flags):
    return parse_arguments(CellOptions, recipe="x", default_config="geneformer-tiny", argv=flags)


def numbered(count, **attributes):
    """Cells whose one token is their row number."""
    dataset = Dataset.from_dict({"input_ids": [[row] for row in range(count)], **attributes})
    return TokenizedCells(dataset, VOCABULARY, digest=str(attributes))


def rows_of(dataset):
    return [row for (row,) in dataset["input_ids"]]


@pytest.mark.parametrize(
    ("preset", "vocab_size", "parameters", "dropout"),
    [
        ("v1-10m", 25_426, 10_288_722, 0.02),
        ("v1-12l", 25_426, 39_591_250, 0.02),
        ("v2-104m", 20_275, 104_386_867, 0.1),
        ("v2-316m", 20_275, 316_354_867, 0.1),
    ],
)
def test_presets_have_the_published_sizes(preset, vocab_size, parameters, dropout):
    options, _ = parsed("--config", f"geneformer-{preset}")
    vocabulary = GeneVocabulary({"<pad>": 0, **{str(token): token for token in range(1, vocab_size)}})
    with torch.device("meta"):
        model = cell_model(AutoModelForMaskedLM, options, vocabulary)
    config = model.config
    assert model.num_parameters() == parameters and config.hidden_size == 64 * config.num_attention_heads
    assert (config.hidden_act, config.attention_probs_dropout_prob, config.initializer_range) == ("relu", dropout, 0.02)
    assert options.cls_and_eos == preset.startswith("v2")


def test_without_data_a_classifier_learns_simulated_cells_and_says_so(caplog, capsys):
    classify("--max_steps 120 --eval_steps 120 --save_steps 120 --per_device_train_batch_size 16 --max_length 24")
    assert "the cells are simulated" in caplog.text and "random weights" in caplog.text
    scores = json.loads(Path("run/eval_results.json").read_text())
    assert scores["eval_accuracy"] > 0.6 and f"macro F1 {scores['eval_macro_f1']:.3f}" in capsys.readouterr().out


def test_counts_and_their_tokenized_dataset_give_the_same_model(weights, history, caplog):
    tokenize(h5ad(), "tokens", vocabulary=None, cls_and_eos=True)
    before = set(Path("tokens").iterdir())
    pretrain("--data cells.h5ad --max_length 7 --cls_and_eos", "a")
    pretrain("--data tokens --max_length 7", "b")
    torch.testing.assert_close(weights("a"), weights("b"), rtol=0, atol=0)
    assert history("a", "eval_loss") == history("b", "eval_loss") != [] and "6 of 23 cells are held out" in caplog.text
    assert GeneVocabulary.from_folder("a") == GeneVocabulary.from_folder("b") == GeneVocabulary.from_folder("tokens")
    assert not any(AutoModelForMaskedLM.from_pretrained("a", output_loading_info=True)[1].values())
    assert set(Path("tokens").iterdir()) == before


@pytest.mark.parametrize("recipe", [pretrain, classify])
def test_the_same_command_resumes_and_then_is_finished(recipe, weights, capsys, caplog, refusal):
    flags = f"--data {h5ad(obs=OBS)} --dropout 0.1"
    recipe(flags, "whole")
    shutil.copytree("whole/checkpoint-2", "run/checkpoint-2")
    Path("run/run.json").write_text(json.dumps(json.loads(Path("whole/run.json").read_text()) | {"finished": False}))
    recipe(flags)
    assert "Resuming from run/checkpoint-2" in caplog.text
    torch.testing.assert_close(weights("run"), weights("whole"), rtol=0, atol=0)
    recipe(flags)
    assert "is finished" in capsys.readouterr().out
    h5ad(COUNTS[::-1].copy(), obs=OBS)
    assert "data was" in refusal(recipe, flags)


def test_counts_are_tokenized_once_until_one_of_their_files_changes():
    options, _ = parsed("--data", str(mtx(Path("sample"))))
    first, second = (load_cells(options)[0].dataset for _ in range(2))
    Path("sample/barcodes.tsv").write_text("".join(f"new{row}\n" for row in range(23)))
    assert first.cache_files == second.cache_files and load_cells(options)[0].dataset["cell_name"][0] == "new0"


def test_a_classifier_starts_from_the_saved_model_and_keeps_its_genes(weights):
    saved_bert()
    classify(f"--model_name_or_path model --data {h5ad(obs=OBS)} --freeze_layers 2")
    before, after = weights("model"), weights("run")
    changed = {name for name in before.keys() & after.keys() if not torch.equal(before[name], after[name])}
    assert changed and all(name.startswith("bert.encoder.layer.2.") for name in changed)
    model, report = AutoModelForSequenceClassification.from_pretrained("run", output_loading_info=True)
    assert model.config.id2label == {0: "B", 1: "NK", 2: "T"} and not any(report.values())
    assert GeneVocabulary.from_folder("run") == VOCABULARY

    classify("--model_name_or_path run --data cells.h5ad --label donor", "donors")
    assert AutoModelForSequenceClassification.from_pretrained("donors").config.label2id == {f"{n}": n for n in range(4)}


def test_eval_data_is_ranked_by_the_medians_of_the_training_data():
    other = h5ad(COUNTS * np.arange(1, 13), path="other.h5ad")
    cells, others = load_cells(parsed("--data", h5ad(), "--eval_data", other)[0])
    assert others.dataset["input_ids"][:] == tokenize(other, vocabulary=cells.vocabulary)[0]["input_ids"]


def test_only_the_released_loader_writes_the_saved_models_length_into_the_options():
    saved_bert(max_position_embeddings=7)
    options, _ = parsed("--model_name_or_path", "model", "--data", h5ad())
    cells, _ = read_cells(options)
    assert max(cells.dataset["length"]) == 7 and options.max_length == 256
    assert load_cells(options)[0].digest == cells.digest and options.max_length == 7


def test_held_out_cells_are_not_trained_on_whatever_the_seed():
    train, held_out = hold_out_cells(numbered(100), None, 0.1, parsed()[1])
    assert len(held_out) == 10 and sorted(rows_of(train) + rows_of(held_out)) == list(range(100))
    assert rows_of(hold_out_cells(numbered(100), None, 0.1, parsed("--seed", "7")[1])[1]) == rows_of(held_out)
    args = parsed()[1]
    assert hold_out_cells(numbered(9), None, 0.1, args)[1] is None and args.eval_strategy == "no"


def test_each_class_gives_its_share_and_unlabelled_cells_are_counted(caplog):
    kinds = ["10"] * 20 + ["2", " 2"] * 5 + ["rare", None, "", "nan"]
    train, held_out, classes = label_cells(numbered(34, kind=kinds), None, 0.2, "kind")
    assert classes == ["2", "10", "rare"] and np.bincount(held_out["labels"]).tolist() == [2, 4]
    assert sorted(rows_of(train) + rows_of(held_out)) == list(range(31)) and "3 of 34 cells have no kind" in caplog.text
    assert [classes[number] for number in train["labels"]] == [kinds[row].strip() for row in rows_of(train)]


def test_whole_donors_are_held_out():
    cells = numbered(50, kind=["T", "B"] * 25, donor=np.arange(50) // 5)
    train, held_out, _ = label_cells(cells, None, 0.2, "kind", "donor")
    assert len(held_out) == 10 and len(train) == 40
    assert not {row // 5 for row in rows_of(train)} & {row // 5 for row in rows_of(held_out)}


def test_eval_data_takes_the_class_numbers_of_the_training_data(caplog):
    _, held_out, _ = label_cells(numbered(2, kind=["T", "B"]), numbered(3, kind=["NK", "T", None]), 0.2, "kind")
    assert held_out.to_dict() == {"input_ids": [[1]], "labels": [1]} and "2 cells of --eval_data" in caplog.text


def test_mistakes_are_refused_before_anything_is_written(refusal):
    saved_bert()
    tokenize(h5ad(obs=OBS | {"score": np.linspace(0, 1, 23), "tissue": "blood"}), "v2", V2, attributes=["cell_type"])
    Dataset.from_dict({"input_ids": EXPECTED}).save_to_disk("plain")
    Path("medians.json").write_text(json.dumps(MEDIANS))
    for recipe, flags, expected in [
        (pretrain, "--data plain", "Give its --token_dictionary"),
        (pretrain, "--data cells.h5ad --gene_medians medians.json", "needs the --token_dictionary"),
        (pretrain, "--data v2 --held_out 5", "share below 1"),
        (pretrain, "--data v2 --num_attention_heads 3", "multiple of num_attention_heads"),
        (pretrain, "--data v2 --model_name_or_path model", "another vocabulary"),
        (classify, "--model_name_or_path model", "Give --data"),
        (classify, "--data cells.h5ad --label celltype", "Did you mean cell_type?"),
        (classify, "--data v2 --label celltype", "Did you mean cell_type?"),
        (classify, "--data cells.h5ad --label score", "measurements"),
        (classify, "--data cells.h5ad --label tissue", "1 distinct"),
        (classify, "--data cells.h5ad --split_by tissue", "fewer than two"),
        (classify, "--data v2 --held_out 0", "no cell to score"),
        (classify, "--data v2 --freeze_layers 3", "has 2 layers"),
    ]:
        assert expected in refusal(recipe, flags), flags
    assert not list(Path().glob("run/*"))


def both_recipes(folder, flags):
    """In `folder`, continue the pretraining of a saved model, and then fine-tune it."""
    curves.plot_log = lambda history, path, figures: None  # As the fixture does, which a launched process lacks.
    flags += f" --data {folder}/cells.h5ad --learning_rate 1e-2 --adam_epsilon 1e-3 --save_strategy no"
    pretrain(f"{flags} --model_name_or_path {folder}/model", f"{folder}/pretrained")
    classify(f"{flags} --model_name_or_path {folder}/classifier", f"{folder}/classified")
    classify(f"{flags} --model_name_or_path {folder}/classified --label donor --max_steps 1", f"{folder}/new_head")


def test_two_processes_under_zero3_equal_one(tmp_path, weights, history, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])  # The launched processes import this file from here.
    for folder in tmp_path / "one", tmp_path / "two":
        saved_bert(folder / "model")
        saved_bert(folder / "classifier", BertForSequenceClassification, id2label={0: "B", 1: "NK", 2: "T"})
        h5ad(obs=OBS, path=folder / "cells.h5ad")
    launch(both_recipes, tmp_path / "two", "--per_device_train_batch_size 2 --deepspeed zero3")
    both_recipes(tmp_path / "one", "")
    for name in "pretrained", "classified":
        one, two = weights(f"one/{name}"), weights(f"two/{name}")
        torch.testing.assert_close(two, one, rtol=1e-4, atol=1e-5)
        assert history(f"two/{name}", "eval_loss") == pytest.approx(history(f"one/{name}", "eval_loss"), rel=1e-4)
    new_head = weights("two/new_head")["classifier.weight"]
    assert new_head.shape == (4, 8) and 0.3 < new_head.std() < 0.7
    assert history("two/classified", "eval_macro_f1") == history("one/classified", "eval_macro_f1")
