import json

import pytest
from safetensors.torch import load_file


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hf_pretrain.trainers.callbacks.curves.plot_log", lambda history, path, figures: path.touch())
    for name in "draw_confusion", "draw_roc_curves":
        monkeypatch.setattr(f"hf_pretrain.cells.class_plots.{name}", lambda path, *_: path.touch())
    monkeypatch.setattr("hf_pretrain.runs.run._SAMPLE_TOKENS", 5)


@pytest.fixture
def weights(tmp_path):
    return lambda folder: load_file(tmp_path / folder / "model.safetensors")


@pytest.fixture
def history(tmp_path):
    def read(folder, name):
        state = json.loads((tmp_path / folder / "trainer_state.json").read_text())
        return [entry[name] for entry in state["log_history"] if name in entry]

    return read


@pytest.fixture
def refusal(capsys):
    """Run something that must end as a user's mistake does, and return its one line."""

    def run(function, *arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            function(*arguments)
        assert stop.value.code == 2
        (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
        return line

    return run
