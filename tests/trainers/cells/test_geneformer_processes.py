"""Two real processes against one."""

import pytest
from transformers import BertForMaskedLM

from hf_pretrain import InputError
from tests.launch import launch, launched_arguments
from tests.ops.onednn import HAS_ONEDNN, force_onednn
from tests.trainers.cells.berts import bert, cells, epoch_of, masked_cells, trainer_for
from tests.trainers.decoders import assert_same_weights, logged

SETTINGS = {
    "num_train_epochs": 2,
    "train_sampling_strategy": "group_by_length",
    "per_device_eval_batch_size": 2,
    "use_cpu": True,
    "optim": "sgd",
    "learning_rate": 0.1,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "logging_steps": 1,
    "save_steps": 5,
}
# One gene to a cell leaves some batches, and so some processes, without a label.
CELLS = cells([9, 1, 24, 1, 1, 17, 1, 12, 1, 21, 1, 1, 30])


def run(folder, settings, resume=None):
    args = launched_arguments(folder, **SETTINGS | settings)
    trainer = trainer_for(bert(), args, CELLS)
    batches = epoch_of(trainer, 1)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("hf_pretrain.trainers.callbacks.curves.plot_log", lambda history, path, figures: None)
        if HAS_ONEDNN and args.world_size > 1:  # As for a model of real size, whose weights that path must find.
            force_onednn(monkeypatch)
        trainer.train(resume)
    metrics = trainer.evaluate(CELLS)
    trainer.save_model()
    return {
        "cells": masked_cells(batches),
        "has_empty_batch": any((batch["labels"] == -100).all() for batch in batches),
        "losses": logged(trainer, "loss"),
        "metrics": [metrics[f"eval_{name}"] for name in ("loss", "unigram_loss", "masked_accuracy")],
        "predicted": len(trainer.predict(CELLS).label_ids),
    }


def assert_same_model(folder, other):
    model = BertForMaskedLM.from_pretrained(folder)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert_same_weights(model, BertForMaskedLM.from_pretrained(other), atol=5e-6)


@pytest.mark.parametrize(
    "settings",
    [{}, {"deepspeed": "zero2"}, {"deepspeed": "zero3", "activation_checkpointing": True}],
    ids=lambda settings: "-".join(map(str, settings.values())) or "ddp",
)
def test_two_processes_equal_one(settings, tmp_path):
    if settings:
        pytest.importorskip("deepspeed")
    alone = run(tmp_path / "one", {"per_device_train_batch_size": 4})
    split = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    results = launch(run, tmp_path / "two", split | settings)

    assert any(result["has_empty_batch"] for result in results)
    assert [result["cells"] for result in results] == [alone["cells"][0::2], alone["cells"][1::2]]
    for result in results:
        assert result["losses"] == pytest.approx(alone["losses"], rel=1e-5)
        assert result["metrics"] == pytest.approx(alone["metrics"], rel=1e-5)
        assert result["predicted"] == len(CELLS)
    assert_same_model(tmp_path / "two", tmp_path / "one")
    if not settings:
        run(tmp_path / "resumed", {"per_device_train_batch_size": 4}, str(tmp_path / "two" / "checkpoint-5"))
        assert_same_model(tmp_path / "resumed", tmp_path / "one")


def complaint(folder):
    with pytest.raises(InputError) as caught:
        trainer_for(bert(), launched_arguments(folder), example_lengths_file=folder / "absent.pkl")
    return str(caught.value)


def test_a_missing_lengths_file_stops_every_process(tmp_path):
    assert all("absent.pkl: cannot be read" in message for message in launch(complaint, tmp_path))
