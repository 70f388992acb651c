import pytest
from transformers import TrainingArguments


@pytest.fixture
def arguments(tmp_path):
    """Quiet settings under which one step of plain SGD leaves the gradient in the weights."""

    def make(**changes):
        settings = {
            "output_dir": tmp_path / "run",
            "use_cpu": True,
            "optim": "sgd",
            "learning_rate": 0.1,
            "lr_scheduler_type": "constant",
            "max_grad_norm": 0,
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        return TrainingArguments(**settings | changes)

    return make


@pytest.fixture(autouse=True)
def no_drawing(request, monkeypatch):
    """A picture takes longer than these tests' whole runs."""
    if "curves" not in request.node.name:
        monkeypatch.setattr("hf_pretrain.trainers.curves.draw_curves", lambda history, path: None)
