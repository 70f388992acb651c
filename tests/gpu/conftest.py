import os
from unittest import mock

import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    """No graphs from earlier tests, nor the variables through which `TrainingArguments` instructs accelerate."""
    monkeypatch.setattr("hf_pretrain.trainers.curves.draw_curves", lambda history, path: None)
    with mock.patch.dict(os.environ):
        yield
    torch.compiler.reset()
