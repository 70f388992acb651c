import pytest
from transformers import EarlyStoppingCallback

from tests.trainers.base.runs import saved_steps, trained

# With no learning, the first evaluation stays the best, so a patience of 3 ends the run at step 4.
STALLED = {"learning_rate": 0.0, "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "max_steps": 9}
STALLED |= {"load_best_model_at_end": True}


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    assert trained(folder, EarlyStoppingCallback(3), **STALLED).state.global_step == 4
    return folder


@pytest.mark.parametrize("changes", [{}, {"eval_on_start": True}, {"restore_callback_states_from_checkpoint": True}])
@pytest.mark.parametrize("step", [2, 4])
def test_a_resumed_run_stops_where_the_unbroken_one_did(stopped, step, changes, tmp_path):
    resumed = trained(tmp_path, EarlyStoppingCallback(3), resume=stopped / f"checkpoint-{step}", **STALLED | changes)
    assert resumed.state.global_step == 4
    assert saved_steps(tmp_path) == list(range(step + 1, 5))


def test_more_patience_lets_a_stopped_run_go_on(stopped, tmp_path):
    resumed = trained(tmp_path, EarlyStoppingCallback(5), resume=stopped / "checkpoint-4", **STALLED)
    assert resumed.state.global_step == 6


def test_early_stopping_may_be_added_on_resuming(tmp_path):
    trained(tmp_path, **STALLED | {"max_steps": 2})
    assert trained(tmp_path, EarlyStoppingCallback(2), resume=True, **STALLED).state.global_step == 4
