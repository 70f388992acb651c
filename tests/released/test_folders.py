"""What release 0.1.0 stored opens whole, and a run that it began ends where the release would have ended it."""

import json
import shutil
import tarfile
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from hf_pretrain import cli
from hf_pretrain.data.cells.tokenized import open_tokenized
from hf_pretrain.data.text import blocks
from hf_pretrain.formats import load_pretrained
from tests.released import programs
from tests.released.interface import ROOT

# A share of the way that the weights go in a run's second half. With every vector instruction set turned off, the
# error is under 1e-6.
TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).with_name("folders.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules")))
        yield folder


@pytest.fixture(autouse=True)
def in_a_copy(unpacked, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(unpacked, tmp_path / "work"))


@pytest.fixture
def released(unpacked):
    return json.loads((unpacked / "results.json").read_text())


def assert_gives_the_released_logits(model, run):
    torch.testing.assert_close(model(programs.INPUT_IDS).logits, load_file("logits.safetensors")[run])


@pytest.mark.parametrize("run", [*programs.DECODERS, "geneformer"])
def test_a_model_opens_whole(run):
    auto_class = AutoModelForCausalLM if run in programs.DECODERS else AutoModelForMaskedLM
    model, report = auto_class.from_pretrained(f"finished/{run}", output_loading_info=True)
    assert not any(report.values())
    assert_gives_the_released_logits(model, run)


@pytest.mark.parametrize("run", programs.DECODERS)
def test_a_model_trains_as_it_did(run, released):
    model = load_pretrained(f"finished/{run}")[0]
    step, before = programs.training_step(model), released["steps"][run]
    assert step["loss"] == pytest.approx(before["loss"], rel=1e-5)
    assert set(step["kernels"]) >= set(before["kernels"])


@pytest.mark.parametrize("run", programs.DECODERS)
def test_saved_code_runs_and_reaches_the_fast_kernels(run, released):
    model = programs.remote_model(run)
    assert type(model).__module__.startswith("transformers_modules.")
    assert_gives_the_released_logits(model, run)

    step, before = programs.training_step(model), released["steps"][run]
    assert step["loss"] == pytest.approx(before["loss"], rel=1e-5)
    assert set(step["kernels"]) >= set(before["kernels"]) > set()


@pytest.mark.parametrize("folder", programs.TOKENIZERS)
def test_a_tokenizer_gives_the_same_tokens(folder, released):
    ids, text = released["tokens"][folder]
    classes = [AutoTokenizer]
    if folder == "pieces":  # Characters need no code of their own.
        classes.append(get_class_from_dynamic_module("tokenization_sentencepiece.SentencePieceTokenizer", folder))
    for tokenizer in (each.from_pretrained(folder) for each in classes):
        assert tokenizer(programs.TEXT)["input_ids"] == ids
        assert tokenizer.decode(ids) == text


def test_tokenized_cells_open_and_new_ones_match_them(released):
    assert open_tokenized(Path("cells"), None).dataset.to_dict() == released["cells"]
    cli.main(["tokenize-cells", "counts.h5ad", "--vocabulary", "cells", "--attributes", "cell_type", "--output", "new"])
    assert open_tokenized(Path("new"), None).dataset.to_dict() == released["cells"]


def test_new_embeddings_match_the_stored_ones():
    cli.main([*programs.EMBED_CELLS, "new.h5ad"])
    old, new = anndata.read_h5ad("embeddings.h5ad"), anndata.read_h5ad("new.h5ad")
    np.testing.assert_allclose(new.X, old.X, atol=1e-5)
    np.testing.assert_allclose(new.obsm["probabilities"], old.obsm["probabilities"], atol=1e-5)
    pd.testing.assert_frame_equal(new.obs[old.obs.columns], old.obs, atol=1e-5)


def test_the_token_cache_is_used(released, monkeypatch):
    monkeypatch.setenv("HF_PRETRAIN_CACHE", "token-cache")
    stored = set(Path("token-cache").rglob("*.arrow"))
    assert programs.cached_tokens(*map(AutoTokenizer.from_pretrained, programs.TOKENIZERS)) == released["cached"]
    assert set(Path("token-cache").rglob("*.arrow")) == stored


def weights_in(folder):
    """All of them as one vector, PPO's value head included."""
    files = [*Path(folder).glob("model.safetensors"), *Path(folder).glob("*head*.safetensors")]
    return torch.cat([tensor.flatten() for file in files for _, tensor in sorted(load_file(file).items())])


def error_after_resuming(recipes, run, *flags):
    halfway, wanted = weights_in(f"stopped/{run}/checkpoint-{programs.HALFWAY}"), weights_in(f"finished/{run}")
    programs.run_recipe(recipes, run, f"stopped/{run}", *flags)
    return float((weights_in(f"stopped/{run}") - wanted).norm() / (wanted - halfway).norm())


@pytest.mark.parametrize("recipes", [ROOT / "recipes", "released-recipes"], ids=["today's", "the release's"])
@pytest.mark.parametrize("run", programs.RUNS)
def test_a_stopped_run_ends_on_the_released_weights(run, recipes, caplog):
    assert error_after_resuming(recipes, run) < TOLERANCE
    assert f"Resuming from stopped/{run}/checkpoint-{programs.HALFWAY}" in caplog.text


@pytest.mark.parametrize("run", programs.RUNS)
@pytest.mark.parametrize("change", ["--data_seed 1 --allow_changes", "--adam_beta1 0.85"])
def test_another_order_or_setting_would_not(run, change):
    assert error_after_resuming(ROOT / "recipes", run, *change.split()) > 10 * TOLERANCE


def test_an_input_in_the_output_folder_stays_usable():
    """Its name is one that a push would take, but that this run does not write."""
    tokenizer = shutil.copy("pieces/tokenizer.model", "stopped/baichuan/spiece.model")
    flags = ["--tokenizer_path", tokenizer]
    assert error_after_resuming(ROOT / "recipes", "baichuan", *flags) < TOLERANCE
    programs.run_recipe(ROOT / "recipes", "baichuan", "stopped/baichuan", *flags, "--overwrite_output_dir")
    assert Path(tokenizer).is_file()


def test_a_run_starts_beside_files_that_it_does_not_write():
    Path("run").mkdir()
    Path("run/vocab.txt").write_text("mine")
    programs.run_recipe(ROOT / "recipes", "baichuan", "run")
    assert Path("run/vocab.txt").read_text() == "mine"


def test_a_stream_is_shuffled_in_blocks_of_the_released_size():
    """They decide its order, and the runs above have smaller ones."""
    assert (blocks._ROWS_IN_A_BLOCK, blocks._FEWEST_TOKENS_IN_A_BLOCK) == (256, 1 << 19)


@pytest.mark.parametrize("run", programs.RUNS)
def test_a_finished_run_stays_finished(run, capsys):
    programs.run_recipe(ROOT / "recipes", run, f"finished/{run}")
    assert "is finished" in capsys.readouterr().out
