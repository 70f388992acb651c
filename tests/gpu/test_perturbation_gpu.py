"""Perturbing cells and embedding genes on a CUDA device."""

import copy

import pandas as pd
import pytest
import torch

from hf_pretrain.cells import embed_genes, perturb_cells, state_embeddings
from hf_pretrain.cli import main
from hf_pretrain.data.cells.vocabulary import GeneVocabulary
from tests.cells.plain_perturbation import GENES, Study
from tests.gpu.observer import observe


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_results_are_the_cpus(version):
    study = Study(version)
    cells = study.cells.select([0, 1])

    def results(model):
        arguments = model, cells, study.dictionary
        states = state_embeddings(*arguments, "state")
        screen = perturb_cells(*arguments, gene_cosines=True, tokens_per_batch=56)  # Four copies share their attention.
        joint = perturb_cells(*arguments, perturbation="overexpress", genes=GENES[20:22], states=states, control=True)
        return pd.DataFrame(list(screen.pop("gene_cosines"))), screen, joint, embed_genes(*arguments)

    for found, expected in zip(results(copy.deepcopy(study.model).to("cuda")), results(study.model), strict=True):
        pd.testing.assert_frame_equal(found, expected, atol=2e-5, rtol=0)


def test_the_host_waits_for_each_cell_and_not_for_each_batch():
    study = Study("v1")
    model, cells = study.model.to("cuda"), study.cells.select([1])
    with observe() as seen:
        perturb_cells(model, cells, study.dictionary, tokens_per_batch=56)
    assert seen.waits.total() <= 2, seen.waits
    assert seen.sdpa
    assert not seen.cudnn_shapes


@pytest.mark.parametrize(
    ("flags", "dtype", "tolerance"), [([], torch.float32, 1e-5), (["--dtype", "bfloat16"], torch.bfloat16, 3e-2)]
)
def test_the_command_runs_in_fp32_unless_told_otherwise(tmp_path, monkeypatch, flags, dtype, tolerance):
    monkeypatch.chdir(tmp_path)
    study = Study("v2")
    cells = study.cells.select([0])
    study.model.save_pretrained("model")
    GeneVocabulary.load(study.dictionary).save("model")
    cells.save_to_disk("cells")
    with observe() as seen:
        main(["perturb-cells", "model", "cells", "--output", "out", *flags])
    assert {call.dtype for call in seen.sdpa} == {dtype}
    expected = perturb_cells(study.model, cells, study.dictionary)["cosine"]
    assert pd.read_csv("out/cells.csv")["cosine"].tolist() == pytest.approx(expected.tolist(), abs=tolerance)
