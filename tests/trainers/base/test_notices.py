import os

import pytest
from transformers import default_data_collator

from hf_pretrain import InputError, TrainingDiverged
from hf_pretrain.errors import exit_on_input_error, notify_once
from hf_pretrain.trainers.callbacks import notices
from tests.launch import outcomes_of
from tests.trainers.base.runs import At, trained, trainer_in

SHORT = {"max_steps": 2, "save_strategy": "no"}


def test_divergence_is_one_line_and_still_an_input_error(capsys):
    assert issubclass(TrainingDiverged, InputError)
    with pytest.raises(SystemExit, match="2"), exit_on_input_error():
        raise TrainingDiverged("The loss is nan at step 4.")
    assert capsys.readouterr().err == "error: The loss is nan at step 4.\n"


def test_each_trainer_is_told_once(tmp_path, caplog):
    notify_once("Before.")
    tell = At("on_step_end", 1, lambda model: [notify_once("Before."), notify_once("During.")])
    first, second = (trainer_in(tmp_path / name, tell, **SHORT) for name in "ab")
    counts = []
    for trainer in first, second, first:
        trainer.train()
        counts.append((caplog.messages.count("Before."), caplog.messages.count("During.")))
    assert counts == [(1, 1), (2, 2), (2, 2)]


def noisy_collator(examples):
    notify_once("From a worker.")
    return default_data_collator([example | {"labels": example["input_ids"]} for example in examples])


def test_loader_workers_report_through_the_trainer(tmp_path, caplog):
    trainer = trainer_in(tmp_path, dataloader_num_workers=2, **SHORT)
    type(trainer)(trainer.model, trainer.args, noisy_collator, trainer.train_dataset).train()
    assert caplog.messages.count("From a worker.") == 1


def train_with_notices(folder):
    def tell(when):
        return lambda model: [notify_once(f"All, {when}."), os.environ["RANK"] == "1" and notify_once(f"One, {when}.")]

    gather, comparisons = notices.gather_object, []
    notices.gather_object = lambda held: comparisons.append(held) or gather(held)
    trained(folder, At("on_step_begin", 0, tell("early")), At("on_step_begin", 3, tell("late")), save_strategy="no")
    return len(comparisons)


def test_a_notice_of_another_process_is_shown_and_a_common_one_is_not_repeated(tmp_path):
    outcomes = outcomes_of(train_with_notices, tmp_path)
    output = "".join(outcome.output for outcome in outcomes)
    assert [outcome.result for outcome in outcomes] == [2, 2], output  # After the first of six steps, and at the end.
    for when in "early", "late":
        assert output.count(f"All, {when}.") == output.count(f"Process 1: One, {when}.") == 1
