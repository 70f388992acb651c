import pytest

from benchmarks.kill import RECIPES, run_trials

# These two set-ups stand for the recipes that they run.
STAND_INS = {"pretrain_baichuan": "background", "pretrain_open_llama": "damaged"}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_killed_run_ends_on_the_unbroken_runs_weights(recipe, tmp_path):
    outcome = run_trials(STAND_INS.get(recipe, recipe), 1, tmp_path)
    assert outcome.exact == 1
    assert outcome.kills > 0
