import email.utils
import os
import threading
import time
from pathlib import Path

import pytest
from huggingface_hub import close_session, get_session, set_client_factory
from huggingface_hub.utils import _http

from hf_pretrain import InputError
from hf_pretrain.hub.push import push_folder
from hf_pretrain.hub.repository import Repository
from tests.hub.runs import NAME, trainer_for
from tests.mock_hub import Refusal
from tests.trainers.decoders import decoder


@pytest.fixture
def push():
    decoder("llama").save_pretrained("saved")
    Path("saved/README.md").write_text("A model.")
    return lambda: push_folder(Path("saved"), Repository(NAME), "Push")


def times_of(hub, route):
    times = []
    hub.before[route] = lambda: times.append(time.monotonic())
    return times


@pytest.mark.parametrize(
    ("route", "headers"),
    [
        ("commit", lambda: {"Retry-After": "1"}),
        ("create", lambda: {"Retry-After": email.utils.formatdate(time.time() + 2.5, usegmt=True)}),
        ("commit", lambda: {"RateLimit": '"api";r=0;t=1'}),
    ],
    ids=["seconds", "date", "rate limit"],
)
def test_a_push_waits_as_long_as_the_hub_asks(route, headers, hub, push):
    hub.failures[route], hub.failure_headers, times = [429], headers(), times_of(hub, route)
    push()
    assert times[1] - times[0] >= 1
    assert len(hub.commits(NAME)) == 1


def test_neither_a_new_save_nor_the_end_of_the_run_cuts_that_wait_short(hub, tmp_path):
    hub.failures["commit"], hub.failure_headers, times = [503], {"Retry-After": "2"}, times_of(hub, "commit")
    trainer_for(tmp_path).train()
    assert times[1] - times[0] >= 2
    assert hub.commits(NAME)[-1].message.endswith("step 3")


def test_a_very_long_wait_is_left_to_the_user(hub, push):
    hub.failures["commit"], hub.failure_headers = [429], {"Retry-After": "3600"}
    with pytest.raises(InputError, match=r"next 60 minutes.*hf-pretrain push"):
        push()
    assert hub.calls["commit"] == 1


def test_a_forbidden_upload_is_reported_and_not_retried(hub, push):
    hub.failures["put"] = [403] * 9
    with pytest.raises(InputError, match=r"model\.safetensors.*403 Planned failure.*token that may write"):
        push()
    assert hub.calls["put"] == 1


def test_nor_is_it_retried_in_the_background(hub, tmp_path, caplog, monkeypatch):
    hub.failures["put"] = [403] * 99
    trainer = trainer_for(tmp_path, max_steps=1)
    finish = trainer._finish_current_push

    def finish_after_the_first_try():
        deadline = time.monotonic() + 60
        while "403 Planned failure" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)
        finish()

    monkeypatch.setattr(trainer, "_finish_current_push", finish_after_the_first_try)
    trainer.train()
    assert "403 Planned failure" in caplog.text
    assert hub.calls["batch"] == 1


def test_the_time_limit_outlives_the_client_and_keeps_the_users_factory(hub, push, monkeypatch):
    def own_client():
        client = _http.default_client_factory()
        client.headers["X-Mine"] = "yes"
        return client

    def hang():
        released.wait(5)
        raise Refusal(400, "Too late")

    def replace_the_client(repository):
        close_session()  # As the library does after a connection error.
        return set()

    released, hub.before["commit"] = threading.Event(), hang
    monkeypatch.setattr(Repository, "_files", replace_the_client)
    monkeypatch.setattr("hf_pretrain.hub.repository._SECONDS_OF_SILENCE", {"connecting": 5, "pushing": 0.3})
    set_client_factory(own_client)
    try:
        with pytest.raises(InputError, match="timed out"):
            push()
        request = get_session().get(hub.url).request
        assert request.headers["X-Mine"] == "yes"
        assert not any(request.extensions["timeout"].values())
    finally:
        released.set()
        set_client_factory(_http.default_client_factory)


@pytest.mark.parametrize("action", ["train", "push"])
def test_snapshots_of_dead_processes_are_removed_and_those_of_live_ones_stay(action, push):
    owners = ["old", f"{os.getpid()}-a", "999999999-a", f"{os.getppid()}-a"]
    snapshots = [Path("saved", f".pushing-model-{owner}") for owner in owners]
    for snapshot in snapshots:
        snapshot.mkdir()
    push() if action == "push" else trainer_for("saved", push_to_hub=False, max_steps=1).train()
    assert [snapshot.exists() for snapshot in snapshots] == [False, False, False, True]
    snapshots[-1].rmdir()
