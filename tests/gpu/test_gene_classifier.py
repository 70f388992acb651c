"""Classifying genes on a CUDA device."""

import pandas as pd
import pytest
from transformers import BertForTokenClassification

from hf_pretrain import GeneClassifierTrainer
from tests.gpu.observer import observe
from tests.gpu.test_geneformer import BATCH, BF16, COMPILED, FP16, LAYERS, model_of, own_waits
from tests.gpu.training import NEGLIGIBLE_DROPOUT, arguments, assert_update_matches_cpu
from tests.trainers.cells.berts import V1, cells
from tests.trainers.cells.test_gene_classifier import HELD_OUT, TRAIN


def build(args):
    model = model_of(BertForTokenClassification, NEGLIGIBLE_DROPOUT, lora=False, num_labels=3)
    genes = {"train_genes": TRAIN, "eval_genes": HELD_OUT}
    return GeneClassifierTrainer(model, args, train_dataset=cells(), token_dictionary=V1, **genes)


@pytest.mark.parametrize("settings", [FP16, BF16 | COMPILED], ids=["fp16", "bf16-compiled"])
def test_the_update_is_the_cpus_in_one_flash_call_a_layer(settings, tmp_path):
    _, second = assert_update_matches_cpu(build, tmp_path, max_steps=2, **BATCH, **settings).steps
    assert second.kernels["flash_forward"] == second.kernels["flash_backward"] == LAYERS
    assert not second.graph_breaks + second.recompiles
    assert not own_waits(second)


def test_scores_and_means_are_the_cpus_and_read_nothing_for_each_batch(tmp_path):
    def score(batch_size, **settings):
        trainer = build(arguments(tmp_path, per_device_eval_batch_size=batch_size, **settings))
        with observe() as seen:
            metrics, means = trainer.evaluate(cells()), trainer.predict_genes(cells())
        return [metrics["eval_loss"], metrics["eval_accuracy"]], means, own_waits(seen)

    expected, expected_means, _ = score(2, use_cpu=True)
    (scores, means, in_pairs), (*_, at_once) = score(2), score(len(cells()))
    assert scores == pytest.approx(expected, rel=1e-4)
    pd.testing.assert_frame_equal(means, expected_means, atol=1e-4)
    assert in_pairs == at_once
