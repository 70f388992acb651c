"""What the Geneformer recipe does for one dataset: its start, its losses and its scores."""

import json
import shutil
from pathlib import Path

import anndata
import pytest

from hf_pretrain.recipes import pretrain_geneformer
from hf_pretrain.runs import parse_arguments
from hf_pretrain.runs.presets import presets_of
from tests.cli.test_embed_cells import typed_counts
from tests.recipes.test_cell_recipes import pretrain


def logs(folder):
    history = json.loads(Path(folder, "trainer_state.json").read_text())["log_history"]
    return {name: value for entry in history for name, value in entry.items()}


@pytest.mark.parametrize("preset", presets_of("pretrain_geneformer"))
def test_only_the_default_preset_departs_from_the_published_method(preset):
    options, _ = parse_arguments(
        pretrain_geneformer.Options, recipe="x", default_config="geneformer-tiny", argv=["--config", preset]
    )
    assert options.svd_start == bool(options.contrastive_weight) == (preset == "geneformer-tiny")


def test_a_model_is_scored_beside_pca_of_the_counts_and_continued_without_a_new_start(caplog, capsys):
    pretrain(f"--data {typed_counts()} --label type --max_length 4", "new")
    assert "start from an SVD of 41 cells" in caplog.text and "contrastive_loss" in logs("new")
    assert logs("new")["eval_pca_neighbour_accuracy"] == logs("new")["eval_pca_probe_accuracy"] == 1

    caplog.clear()
    pretrain("--config geneformer-continue --model_name_or_path new --data typed.h5ad --max_steps 1", "continued")
    assert "SVD" not in caplog.text and "svd_start" not in caplog.text and "contrastive_loss" not in logs("continued")
    assert "chosen for continuing a saved model" in caplog.text
    with pytest.raises(SystemExit):
        pretrain("--config geneformer-continue --data typed.h5ad", "forgotten")
    assert "Name it in --model_name_or_path" in capsys.readouterr().err


def test_a_label_can_be_added_on_resuming_but_the_cells_cannot_change(capsys):
    pretrain(f"--data {typed_counts()} --max_steps 2")
    anndata.read_h5ad("typed.h5ad")[::-1].copy().write_h5ad("reversed.h5ad")

    def refusal():
        with pytest.raises(SystemExit):
            pretrain("--data reversed.h5ad --label type --max_steps 6")
        return capsys.readouterr().err

    assert "repeat or skip data" in refusal()
    pretrain("--data typed.h5ad --label type")
    assert logs("run")["step"] == 4 and "eval_probe_accuracy" in logs("run")
    assert "data with type was" in refusal()


def test_a_run_whose_record_predates_the_contrastive_loss_never_gets_it():
    flags = f"--data {typed_counts()} --logging_steps 1 --eval_strategy no"
    pretrain(f"{flags} --svd_start false --contrastive_weight 0 --max_steps 2")
    record = json.loads(Path("run/run.json").read_text())
    del record["settings"]["svd_start"], record["settings"]["contrastive_weight"]
    Path("run/run.json").write_text(json.dumps(record))
    for steps in 4, 6:  # The second time, the record is a new one.
        pretrain(f"{flags} --max_steps {steps}")
        assert logs("run")["step"] == steps and "contrastive_loss" not in logs("run")


@pytest.mark.parametrize("weight", [0, 1])
def test_a_checkpoint_without_its_record_gets_the_contrastive_loss_only_if_it_had_it(weight):
    flags = f"--data {typed_counts()} --logging_steps 1 --eval_strategy no"
    pretrain(f"{flags} --contrastive_weight {weight}")
    shutil.copytree("run/checkpoint-2", "copies/checkpoint-2")
    for flag in "resume_from_checkpoint", "cooldown_from":
        pretrain(f"{flags} --{flag} copies/checkpoint-2", flag)
        last = json.loads(Path(flag, "trainer_state.json").read_text())["log_history"][-2]
        assert "loss" in last and ("contrastive_loss" in last) == weight
