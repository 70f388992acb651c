import gc
import logging
import os
from pathlib import Path

from tests.mock_hub import TOKEN, MockHub

HUB = MockHub()
UNDRAWN = {"data", "distributed", "fastpaths", "formats", "models", "optim", "released", "runs", "trainers"}

# Set before the libraries read them: tests never use the network, and parallel workers do not fight for cores.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ |= {"HF_ENDPOINT": HUB.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from huggingface_hub import constants as hub_constants
from transformers import TrainingArguments
from transformers.utils import logging as transformers_logging

from hf_pretrain.errors import notify_once
from tests.overheads import remember_package_metadata

remember_package_metadata()


def pytest_collection_finish():
    """Every `train()` runs a full garbage collection, which would otherwise walk all that the libraries import."""
    gc.freeze()
    # pytest gives a handler to each logger that does not propagate, and torch then serializes every traced graph.
    logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Nor should it walk what earlier files imported and cached."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(scope="session")
def shared():
    """The folder of reference checkpoints and real data, which is not part of the repository."""
    folder = Path(os.environ.get("HF_PRETRAIN_SHARED", Path(__file__).parents[2] / "shared"))
    if not folder.is_dir():
        pytest.skip("no reference data: set HF_PRETRAIN_SHARED")
    return folder


@pytest.fixture(autouse=True)
def fresh_notices():
    notify_once.cache_clear()
    transformers_logging.warning_once.cache_clear()


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HF_PRETRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """An empty Hub on loopback, which is the only place that the client can reach."""
    assert HUB.url == hub_constants.ENDPOINT
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")  # peft reads the variable itself.
    monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path_factory.mktemp("downloads")))
    monkeypatch.setattr("hf_pretrain.hub.push._SECONDS_BEFORE_RETRIES", (0, 0))
    with HUB.serving():
        yield HUB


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
    folder = request.path.relative_to(Path(__file__).parent).parts[0]
    if folder in UNDRAWN and "curves" not in request.node.name:
        monkeypatch.setattr("hf_pretrain.trainers.callbacks.curves.plot_log", lambda history, path, figures: None)
