import os

import numpy as np
import pytest
from transformers import TrainingArguments

from hf_pretrain import InputError, training_arguments


@pytest.mark.parametrize(
    ("older", "today"),
    [
        ({"group_by_length": True}, {"train_sampling_strategy": "group_by_length"}),
        ({"save_steps": 27_406_208 / 12 / 8}, {"save_steps": 285_481}),
        ({"load_best_model_at_end": True}, {}),
        ({"evaluation_strategy": "epoch"}, {"eval_strategy": "epoch"}),
        ({"warmup_ratio": 0.1}, {"warmup_steps": 0.1}),
        ({"warmup_ratio": 0.1, "warmup_steps": 7}, {"warmup_steps": 7}),
        ({"overwrite_output_dir": True}, {}),
        ({"no_cuda": True}, {"use_cpu": True}),
        ({"push_to_hub_token": "secret"}, {"hub_token": "secret"}),
    ],
)
def test_each_translation_is_said(older, today, caplog):
    args = training_arguments(output_dir="run", **older)
    assert type(args) is TrainingArguments
    assert args == TrainingArguments("run", **today)
    (notice,) = caplog.messages
    assert notice.startswith(next(iter(older)))
    assert "secret" not in notice


def test_todays_keywords_pass_without_a_word(caplog):
    today = {"eval_strategy": "steps", "eval_steps": 0.25, "save_steps": 0.5, "load_best_model_at_end": True}
    args = training_arguments("run", group_by_length=False, logging_steps=np.int64(3), **today)
    assert args.to_json_string() == TrainingArguments("run", logging_steps=3, **today).to_json_string()
    assert not caplog.messages


def test_a_warmup_ratio_of_one_is_the_whole_run():
    assert training_arguments("run", warmup_ratio=1).get_warmup_steps(1000) == 1000


@pytest.mark.parametrize(
    ("installed", "given", "loggers"), [(True, {}, ["tensorboard"]), (True, {"report_to": "none"}, []), (False, {}, [])]
)
def test_logging_dir_reaches_tensorboard(installed, given, loggers, monkeypatch, caplog):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", "earlier")
    monkeypatch.setattr("hf_pretrain.runs.legacy.training_arguments.is_tensorboard_available", lambda: installed)
    assert training_arguments("run", logging_dir="logs", **given).report_to == loggers
    assert os.environ["TENSORBOARD_LOGGING_DIR"] == "logs"
    assert ("pip install tensorboard" in caplog.text) != installed


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"group_by_lenght": True}, "Did you mean group_by_length"),
        ({"group_by_length": True, "train_sampling_strategy": "sequential"}, "disagree"),
        ({"warmup_ratio": 10}, "from 0 to 1"),
        ({"lr_scheduler_type": "straight"}, "straight"),
    ],
)
def test_mistakes(keywords, message):
    with pytest.raises(InputError, match=message):
        training_arguments("run", **keywords)
