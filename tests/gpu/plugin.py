"""The pytest plugin that gives `tests/gpu` a CUDA device, and keeps every other test off it.

A session that names only paths in `tests/gpu` runs on the card, or else on the simulated device. Any other session sees
no device, and runs the files of `tests/gpu` in a few child sessions. It loads before any conftest imports torch.
"""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkout.sitecustomize import use_checkout_in_children
from tests.gpu import simulated
from tests.gpu.simulated import build

FOLDER = Path(__file__).parent.resolve()
_MAX_SESSIONS = 2  # Each spends about 10 seconds on imports. Several let xdist's workers share the files.
_IN_PROCESS = pytest.StashKey[bool]()


def pytest_addoption(parser):
    parser.addoption("--card", action="store_true", help="Let the tests outside tests/gpu see the machine's GPUs.")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config):
    options = early_config.known_args_namespace
    paths = [Path(argument.partition("::")[0]).resolve() for argument in options.file_or_dir]
    in_process = bool(paths) and all(path.is_relative_to(FOLDER) for path in paths)
    early_config.stash[_IN_PROCESS] = in_process
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if in_process:
        use_checkout_in_children()
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # For deterministic matmuls.
        # Trainer would spread a model over several cards with DataParallel.
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        if not build.why_unavailable():
            simulated.activate()
    elif not options.card:
        # Remembered in the environment, which xdist's workers inherit.
        os.environ.setdefault("HF_PRETRAIN_TEST_CARDS", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_report_header(config):
    if config.stash[_IN_PROCESS]:
        import torch

        return f"device: {torch.cuda.get_device_name() if torch.cuda.is_available() else 'none'}"
    return None


def pytest_pycollect_makemodule(module_path, parent):
    if not module_path.resolve().is_relative_to(FOLDER):
        return None
    if not parent.config.stash[_IN_PROCESS]:
        return FileForOwnProcess.from_parent(parent, path=module_path)
    import torch

    return None if torch.cuda.is_available() else FileWithoutDevice.from_parent(parent, path=module_path)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Merge the selected files of `tests/gpu` into at most `_MAX_SESSIONS` items."""
    files = [item for item in items if isinstance(item, OwnProcess)]
    size = max(math.ceil(len(files) / _MAX_SESSIONS), 1)
    for start in range(0, len(files), size):
        first, *others = files[start : start + size]
        first.other_paths = [item.path for item in others]
        for item in others:
            items.remove(item)


class FileWithoutDevice(pytest.File):
    def collect(self):
        pytest.skip(f"no CUDA card, and {build.why_unavailable()}")


class FileForOwnProcess(pytest.File):
    def collect(self):
        yield OwnProcess.from_parent(self, name="in_its_own_process")


class OwnProcess(pytest.Item):
    """All the tests of a file and of `other_paths`, as one item. Its failure is the report of their session."""

    other_paths = ()

    def runtest(self):
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "-pno:cacheprovider",
            self.path,
            *self.other_paths,
        ]
        cards = os.environ.get("HF_PRETRAIN_TEST_CARDS", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": cards}
        session = subprocess.run(command, cwd=self.config.rootpath, env=environment, capture_output=True, text=True)
        if session.returncode == pytest.ExitCode.NO_TESTS_COLLECTED and "SKIPPED" in session.stdout:
            pytest.skip(session.stdout.partition("SKIPPED")[2].splitlines()[0].partition(": ")[2])
        if session.returncode:
            pytest.fail(session.stdout + session.stderr, pytrace=False)

    def reportinfo(self):
        return self.path, 0, self.nodeid
