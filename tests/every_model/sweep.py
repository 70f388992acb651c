"""Runs the checks on model types, each in a forked process, so that a crash or a hang costs only that type."""

import contextlib
import io
import logging
import multiprocessing
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from unittest.mock import patch

from hf_pretrain import InputError, TrainingDiverged
from tests.every_model.checks import CHECKS
from tests.every_model.tiny import tiny_model


@dataclass
class Result:
    """What became of one type. Each dictionary is by the name of the check."""

    model_type: str
    not_built: str | None = None
    notices: dict = field(default_factory=dict)
    refused: dict = field(default_factory=dict)
    different: dict = field(default_factory=dict)
    crashed: dict = field(default_factory=dict)


def check_type(model_type, checks=tuple(CHECKS)):
    result = Result(model_type)
    try:
        tiny_model(model_type)
    except Exception as error:
        result.not_built = f"{type(error).__name__}: {' '.join(str(error).split())}"
        return result
    for name in checks:
        with tempfile.TemporaryDirectory() as folder, _quietly() as result.notices[name]:
            try:
                CHECKS[name](model_type, Path(folder))
            except TrainingDiverged as error:
                result.different[name] = str(error)
            except InputError as error:
                result.refused[name] = str(error)
            except Exception as error:
                last_file = traceback.extract_tb(error.__traceback__)[-1].filename
                if isinstance(error, AssertionError) and Path(last_file).parent == Path(__file__).parent:
                    result.different[name] = str(error)
                else:
                    result.crashed[name] = traceback.format_exc()
    return result


@contextlib.contextmanager
def _quietly():
    """Yield a list that collects the notices. No curves are drawn, which would take longer than the checks."""
    notices = []
    with (
        patch.object(logging.getLogger("hf_pretrain"), "warning", notices.append),
        patch("hf_pretrain.trainers.callbacks.curves.plot_log"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        yield notices


def sweep(model_types, checks, jobs, timeout):
    """Yield each type's result as it finishes."""
    context = multiprocessing.get_context("fork")
    waiting, running = list(model_types), {}
    while waiting or running:
        while waiting and len(running) < jobs:
            model_type = waiting.pop(0)
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_check_and_send, args=(model_type, checks, sender))
            process.start()
            sender.close()
            running[receiver] = model_type, process, time.monotonic() + timeout

        ready = wait(list(running), timeout=1)
        for receiver, (model_type, process, deadline) in list(running.items()):
            if receiver in ready or time.monotonic() > deadline:
                del running[receiver]
                yield _collect(model_type, process, receiver)


def _check_and_send(model_type, checks, sender):
    sender.send(check_type(model_type, checks))


def _collect(model_type, process, receiver):
    try:
        if not receiver.poll():
            return Result(model_type, crashed={"process": "It ran out of time."})
        return receiver.recv()
    except EOFError:
        process.join()
        return Result(model_type, crashed={"process": f"It ended with status {process.exitcode}."})
    finally:
        process.kill()
        process.join()
        receiver.close()
