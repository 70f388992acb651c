import sys
from pathlib import Path

import pytest

from hf_pretrain import InputError
from hf_pretrain.runs.rl.user_functions import load_function

SOURCE = """
from sibling_of_mine import VALUE
calls = []
def reward_fn(): return VALUE
def other(): return calls
class Judge:
    def score(self): return "method"
judge = Judge()
"""


@pytest.fixture(autouse=True)
def a_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("mine.py").write_text(SOURCE)
    Path("sibling_of_mine.py").write_text("VALUE = 7")
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else None).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("name", "result"),
    [("mine:reward_fn", 7), ("mine.py:reward_fn", 7), ("mine.py", 7), ("mine", 7), ("mine:judge.score", "method")],
)
def test_ways_to_name_a_function(name, result):
    assert load_function(name, "reward_fn")() == result


def test_a_file_runs_once_and_hides_no_library_of_its_name():
    Path("json.py").write_text(SOURCE)
    assert load_function("json.py:other", "reward_fn")() is load_function("./json.py:other", "metric_fn")()
    assert hasattr(sys.modules["json"], "loads")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine:rewardfn", "mine has no rewardfn. Did you mean reward_fn"),
        ("mine:calls", r"calls is \[\]. Name a function"),
        ("mien.py:f", "no such file. Did you mean mine.py"),
        ("nowhere.inner:f", "no module nowhere"),
        ("broken.py:f", "broken.py, line 2: importing it raised ModuleNotFoundError"),
        ("garbled:f", "garbled.py, line 1: "),
        ("lambda x: 1", "not a module's name"),
    ],
)
def test_mistakes(name, message):
    Path("broken.py").write_text("\nimport not_installed\n")
    Path("garbled.py").write_text("def f(:\n")
    with pytest.raises(InputError, match=f"--reward_fn {name}: .*{message}"):
        load_function(name, "reward_fn")
