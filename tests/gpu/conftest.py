import os
from unittest import mock

import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    """No graphs from earlier tests, nor what `TrainingArguments` leaves behind: variables for accelerate, and TF32."""
    monkeypatch.setattr("hf_pretrain.trainers.callbacks.curves.plot_log", lambda history, path, figures: None)
    with mock.patch.dict(os.environ):
        yield
    torch.compiler.reset()
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "none"
