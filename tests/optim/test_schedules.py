import pytest
from transformers import TrainingArguments

from hf_pretrain import InputError
from hf_pretrain.optim.schedules import scheduler_kwargs


def fitted(given, total=100, warmup=0.1):
    schedule = {"lr_scheduler_type": "warmup_stable_decay", "lr_scheduler_kwargs": given, "warmup_steps": warmup}
    return scheduler_kwargs(TrainingArguments("unused", use_cpu=True, **schedule), total)


def test_a_share_of_decay_becomes_steps():
    assert fitted(None) == {"num_decay_steps": 20, "decay_type": "linear"}
    assert fitted({"num_decay_steps": 0.7, "decay_type": "1-sqrt"}) == {"num_decay_steps": 70, "decay_type": "1-sqrt"}
    assert fitted({"num_decay_steps": 0.95})["num_decay_steps"] == 90
    assert fitted({"num_decay_steps": 0.01}, total=5)["num_decay_steps"] == 1


def test_a_decay_in_steps_is_left_to_transformers():
    assert fitted({"num_decay_steps": 30}) == {"num_decay_steps": 30}


@pytest.mark.parametrize("decay", [-1, "half", None, float("nan")])
def test_a_bad_decay_is_refused(decay):
    with pytest.raises(InputError, match="num_decay_steps"):
        fitted({"num_decay_steps": decay})
