"""The SVD start, and the evaluation by label that shows what it gives."""

import copy
import math

import numpy as np
import pytest
import torch
from datasets import Dataset
from scipy import sparse
from transformers import BertForMaskedLM

from hf_pretrain import GeneformerTrainer, InputError
from hf_pretrain.cells import embed_cells
from hf_pretrain.cells.label_scores import label_accuracies
from hf_pretrain.trainers.cells import svd_start
from tests.trainers.cells.berts import V1, VOCAB, bert, cells, trainer_for
from tests.trainers.cells.test_contrast import new_bert
from tests.trainers.decoders import assert_same_weights


def typed_cells(count, seed=0):
    """Three types. Each cell has 6 of its type's 10 markers, among 10 of 18 genes that all types share."""
    rng = np.random.default_rng(seed)
    types = rng.integers(3, size=count)
    genes = [[*rng.permutation(10)[:6] + 2 + 10 * kind, *rng.permutation(18)[:10] + 32] for kind in types]
    return Dataset.from_dict({"input_ids": [rng.permutation(cell) for cell in genes], "type": list(map(str, types))})


def test_the_gene_embeddings_are_the_weighted_singular_vectors(arguments):
    dataset, model = typed_cells(60), new_bert()
    random = model.get_input_embeddings().weight.detach().clone()
    trainer = trainer_for(model, arguments(), dataset, svd_start=True)

    matrix = np.zeros((60, VOCAB))
    np.put_along_axis(matrix, np.array(dataset["input_ids"]), 16**-0.5, 1)
    _, singular, right = np.linalg.svd(matrix - matrix.mean(0))
    expected = right[:8].T * (1 - singular[8] ** 2 / singular[:8] ** 2)
    found = (model.get_input_embeddings().weight.detach() - random / 2).numpy()
    np.testing.assert_allclose(abs(found), abs(expected) * 0.1 / expected.std(), atol=1e-4)
    metrics = trainer.evaluate(dataset)
    assert metrics["eval_loss"] == pytest.approx(metrics["eval_unigram_loss"], abs=0.1)

    started = copy.deepcopy(model)
    assert trainer_for(model, arguments(), dataset, svd_start=True).card_settings()["svd_start"]
    assert_same_weights(model, started, atol=0)


def test_loaded_or_trained_weights_are_kept(arguments, tmp_path, caplog):
    new_bert().save_pretrained(tmp_path / "saved")
    for model in BertForMaskedLM.from_pretrained(tmp_path / "saved"), bert():
        before = copy.deepcopy(model)
        assert "svd_start" not in trainer_for(model, arguments(), svd_start=True).card_settings()
        assert_same_weights(model, before, atol=0)
    assert "this one is loaded or trained" in caplog.text


def test_each_model_of_a_search_gets_the_start(arguments):
    args, options = arguments(max_steps=1, learning_rate=0), {"token_dictionary": V1, "svd_start": True}
    trainer = GeneformerTrainer(args=args, model_init=lambda: new_bert(), train_dataset=cells(), **options)
    trainer.train()
    assert_same_weights(trainer.model, trainer_for(new_bert(), args, svd_start=True).model, atol=0)


@pytest.mark.parametrize(("limit", "value"), [("_MAX_CELLS", 20), ("_MAX_TOKENS", 20 * 16)])
def test_the_sample_is_bounded(limit, value, arguments, monkeypatch, caplog):
    monkeypatch.setattr(svd_start, limit, value)
    trainer_for(new_bert(), arguments(), typed_cells(60), svd_start=True)
    assert "an SVD of 20 cells" in caplog.text


@pytest.mark.parametrize(
    "dataset", [cells([5]), cells([5]) * 9, cells([5, 6, 7]), cells([5, 6, 7]) * 9, cells([1] * 4)]
)
def test_few_or_equal_cells_give_finite_weights(dataset, arguments):
    model = trainer_for(new_bert(), arguments(), dataset, svd_start=True).model
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_evaluation_scores_the_embeddings_of_held_out_cells_beside_pca(arguments, caplog):
    train, held_out = typed_cells(60), typed_cells(21, seed=1)
    options = {"eval_dataset": held_out, "label": "type"}
    started = trainer_for(new_bert(), arguments(), train, svd_start=True, **options).evaluate()
    assert started["eval_neighbour_accuracy"] == started["eval_token_pca_neighbour_accuracy"] == 1
    assert "which genes are among each cell's tokens" in caplog.text

    def noise(dataset, rows):
        return sparse.csr_array(np.random.default_rng(len(rows)).random((len(rows), 9)))

    trainer = trainer_for(bert(), arguments(), train, log_counts=noise, **options)
    metrics = trainer.evaluate()
    parts = [embed_cells(trainer.model, part, trainer.vocabulary).embeddings for part in (held_out, train)]
    expected = label_accuracies(
        np.concatenate(parts), np.array([*held_out["type"], *train["type"]]), np.arange(81) < 21
    )
    assert {name: metrics[f"eval_{name}"] for name in expected} == expected
    assert metrics["eval_pca_probe_accuracy"] < 0.7
    assert len(trainer.predict(cells()).label_ids) == len(cells())


@pytest.mark.parametrize(
    ("label", "held_out", "message"),
    [
        ("tpye", typed_cells(40), "no attribute tpye.*type"),
        ("type", typed_cells(9), "9 labelled cells"),
        ("type", cells(), "needs a datasets.Dataset"),
    ],
)
def test_a_label_that_cannot_be_scored_is_refused_before_training(label, held_out, message, arguments):
    with pytest.raises(InputError, match=message):
        trainer_for(bert(), arguments(), eval_dataset=held_out, label=label)


def test_accuracies_are_those_of_unseen_cells():
    rng = np.random.default_rng(0)
    labels = np.array([*rng.choice(["a", "b"], 99), "alone"])
    assert max(label_accuracies(rng.normal(size=(100, 80)), labels).values()) < 0.7
    assert set(label_accuracies(torch.eye(2)[(labels == "a") * 1].numpy(), labels).values()) == {0.99}
    assert all(map(math.isnan, label_accuracies(np.full((100, 2), np.nan), labels).values()))
