import pickle

import pytest
from accelerate.state import GradientState

from hf_pretrain import InputError
from tests.trainers.base.runs import At, saved_steps, trained, trainer_in
from tests.trainers.decoders import assert_same_weights, documents, logged


def test_a_finished_run_takes_no_extra_step(tmp_path):
    finished = trained(tmp_path, lr_scheduler_type="constant")
    again = trained(tmp_path, resume=True, lr_scheduler_type="constant")
    assert_same_weights(again.model, finished.model, atol=0)
    assert saved_steps(tmp_path) == [2, 4, 6]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": documents([16] * 10, seed=5)}, "data was 10 examples"),
        ({"data": documents([16] * 11)}, "now 11 examples"),
        ({"seed": 1}, "seed was 42, now 1"),
        ({"train_sampling_strategy": "sequential"}, "train_sampling_strategy was random"),
        ({"gradient_accumulation_steps": 2}, "global_batch_size was 2, now 4"),
    ],
)
def test_changes_to_the_order_of_data_need_insisting(change, message, tmp_path, caplog):
    trained(tmp_path)
    with pytest.raises(InputError, match=f"{message}.*allow_changes"):
        trained(tmp_path, resume=tmp_path / "checkpoint-2", **change)
    assert trainer_in(tmp_path, **change).train(tmp_path / "checkpoint-2", allow_changes=True).global_step == 6
    assert message in caplog.text


def test_the_same_global_batch_may_be_split_anew(tmp_path):
    plain = {"dropout": 0, "optim": "sgd"}
    unbroken = trained(tmp_path, **plain)
    split = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    assert_same_weights(trained(tmp_path, resume=tmp_path / "checkpoint-2", **split, **plain).model, unbroken.model)


def test_a_new_rate_and_length_apply(tmp_path, caplog):
    trained(tmp_path)
    resumed = trained(tmp_path, resume=tmp_path / "checkpoint-4", learning_rate=0.002, max_steps=8)
    assert logged(resumed, "learning_rate")[4:] == pytest.approx([0.002 * left / 8 for left in (4, 3, 2, 1)])
    assert "From step 5 on, the new settings apply: learning_rate was 0.01, now 0.002; max_steps was 6" in caplog.text

    caplog.clear()
    again = trained(tmp_path, resume=tmp_path / "checkpoint-6", learning_rate=0.002, max_steps=8)
    assert_same_weights(again.model, resumed.model, atol=0)
    assert "new settings" not in caplog.text


def test_new_betas_and_decay_apply_to_the_moments_so_far(tmp_path, caplog):
    def change(model):
        for group in by_hand.optimizer.param_groups:
            group.update(betas=(0.5, 0.9), weight_decay=group["weight_decay"] and 0.3)

    by_hand = trainer_in(tmp_path, At("on_step_begin", 2, change), weight_decay=0.1)
    by_hand.train()
    resumed = trained(tmp_path, resume=tmp_path / "checkpoint-2", adam_beta1=0.5, adam_beta2=0.9, weight_decay=0.3)
    assert_same_weights(resumed.model, by_hand.model, atol=0)
    assert "adam_beta1 was 0.9, now 0.5" in caplog.text


def test_new_intervals_apply(tmp_path):
    trained(tmp_path, max_steps=2)
    trained(tmp_path, resume=True, save_steps=3)
    assert saved_steps(tmp_path) == [2, 3, 6]


def test_a_rate_lowered_on_the_same_trainer_applies(tmp_path, caplog):
    trainer = trained(tmp_path, lr_scheduler_type="constant")
    trainer.args.learning_rate, trainer.args.adam_beta2 = 0.002, 0.9
    trainer.train(tmp_path / "checkpoint-4")
    assert "learning_rate was 0.01, now 0.002" in caplog.text
    changes = {"lr_scheduler_type": "constant", "learning_rate": 0.002, "adam_beta2": 0.9}
    assert_same_weights(trainer.model, trained(tmp_path, resume=tmp_path / "checkpoint-4", **changes).model, atol=0)

    trainer.args.learning_rate = 0.001
    trainer.train()
    assert logged(trainer, "learning_rate") == [0.001] * 6


def test_a_trainer_can_be_pickled_for_a_search(tmp_path):
    GradientState._reset_state()  # It is shared, and holds weak references to earlier tests' loaders.
    copy = pickle.loads(pickle.dumps(trainer_in(tmp_path)))
    copy.train()
    assert_same_weights(copy.model, trained(tmp_path / "original").model, atol=0)


def test_a_new_seed_on_the_same_trainer_gives_a_new_order(tmp_path):
    trainer = trained(tmp_path, dropout=0, learning_rate=0)
    first, trainer.args.seed = logged(trainer, "loss"), 1
    trainer.train()
    assert logged(trainer, "loss") == logged(trained(tmp_path, dropout=0, learning_rate=0, seed=1), "loss") != first
