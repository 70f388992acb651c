"""The parts of `make gpu-check` that CI's run of it cannot reach: verdicts, failures, time limits, a bare checkout."""

import json
import os
import pickle
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from benchmarks import gpu_check
from benchmarks.gpu import bars, geneformer, llama, loss, rwkv, wkv7
from benchmarks.gpu.__main__ import Record, run, worst_figures
from benchmarks.gpu.comparison import Comparison, Result, speedup
from benchmarks.harness.settings import Settings
from benchmarks.harness.training import OURS
from benchmarks.harness.turns import Measurement
from hf_pretrain import PackingCollator
from tests.launch import launch

ROOT = Path(__file__).parents[1]
AT_THE_BARS = {name: bar.limit for name, bar in bars.BARS.items()}


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [({"llama_speed": 1.09}, "missed"), ({"llama_memory": 1.01}, "missed"), ({"wkv_speed": None}, "not measured")],
)
def test_on_a_card_every_bar_must_be_met(changes, verdict):
    assert gpu_check.summarize({"benchmarks": "passed"}, AT_THE_BARS, None)[1]
    summary, succeeded = gpu_check.summarize({"benchmarks": "passed"}, AT_THE_BARS | changes, None)
    assert not succeeded
    assert (summary.count(f"| {verdict} "), summary.count("| met ")) == (1, len(bars.BARS) - 1)


def test_without_measurements_only_the_parts_can_fail():
    assert gpu_check.summarize({"tests": "passed"}, {}, "No card.")[1]
    assert not gpu_check.summarize({"tests": "ran out of time", "benchmarks": "passed"}, {}, "No card.")[1]


def test_llama_is_held_against_the_fastest_stock_set_up():
    def result(tokens_per_second, peak_bytes):
        return Result(Measurement([1.0], peak_bytes), tokens_per_second, 0.5)

    results = {OURS: result(120, 30), llama.STOCK_LIGER: result(80, 20), llama.STOCK_COMPILED: result(100, 40)}
    assert llama.figures(results) == {"llama_speed": 1.2, "llama_memory": 0.75, "llama_mfu": 0.5}
    del results[llama.STOCK_COMPILED]
    assert llama.figures(results) == {"llama_speed": None, "llama_memory": None, "llama_mfu": 0.5}


def test_a_bar_with_several_cases_takes_the_worst_and_needs_them_all():
    assert worst_figures({"complete": [1.3, 0.9], "incomplete": [1.3, None]}) == {"complete": 0.9}


def test_llamas_documents_fill_their_rows():
    sizes = llama.Sizes()
    documents = llama.documents(sizes)
    rows = PackingCollator(4096, 0)(documents)["input_ids"]
    assert rows.numel() == sum(len(document["input_ids"]) for document in documents)


@pytest.mark.parametrize("module", [llama, geneformer, rwkv, wkv7, loss], ids=lambda module: module.__name__)
def test_the_real_sides_can_be_sent_to_new_processes(module, tmp_path):
    """One that overflowed a pipe's buffer would hold up the next process until its own had imported torch."""
    for comparison in module.comparisons(Settings(tmp_path, bf16=True, device="cuda")):
        assert comparison.rehearsals.keys() <= comparison.sides.keys()
        assert len(pickle.dumps([comparison.sides, comparison.rehearsals])) < 2**15


def test_a_part_is_logged_as_it_runs_and_stopped_at_its_deadline(tmp_path):
    failing = gpu_check.Part("failing", ["-c", "raise SystemExit(3)"], tmp_path)
    hanging = gpu_check.Part("hanging", ["-uc", "import time; print('begun'); time.sleep(600)"], tmp_path)
    assert failing.finish(time.monotonic() + 60) == "failed with status 3"
    log, deadline = tmp_path / "hanging.log", time.monotonic() + 60
    while not (log.exists() and log.read_text()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert log.read_text() == "begun\n"
    assert hanging.finish(time.monotonic()) == "ran out of time"


def test_the_presets_are_found_in_a_checkout_that_is_not_installed(tmp_path):
    """`-S` leaves out site-packages, and with them this environment's installation."""
    (tmp_path / "hf_pretrain.py").write_text("__path__ = []")
    code = "import sitecustomize, importlib.resources as r; print(r.files('hf_pretrain.recipes'), end='')"
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests" / "checkout")}
    found = subprocess.run([sys.executable, "-Sc", code], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert found.stdout == str(ROOT.resolve() / "recipes"), found.stderr


def steady(seconds, clock):
    clock.start()
    while True:
        clock.lap(seconds)


def raising(clock):
    raise ValueError("no such kernel")


def crashing(clock):
    os._exit(7)


def run_with_broken_sides(folder):
    sides = {"raises": raising, "crashes": crashing, OURS: partial(steady, 0.5), "peer": partial(steady, 2.0)}
    sides["fails to rehearse"] = partial(steady, 1.0)
    comparison = Comparison(
        title="Toy",
        about="",
        sides=sides,
        tokens=100,
        flops=989e12 / 8,
        figures=lambda results: {"wkv_speed": speedup(results, "peer"), "rwkv_mfu": results[OURS].mfu},
        rehearsals={"fails to rehearse": raising},
    )
    record = Record(folder, is_measurement=True)
    with (
        mock.patch("torch.cuda.get_device_name", return_value="H100"),
        mock.patch("torch.backends.cuda.is_built", return_value=False),
        mock.patch("torch.cuda.synchronize"),
        mock.patch("torch.cuda.reset_peak_memory_stats"),
    ):
        run([comparison], record, laps=2, seconds=400)
    return record.failed


def test_a_side_that_fails_costs_only_its_own_figure(tmp_path):
    assert launch(run_with_broken_sides, tmp_path, processes=1) == [True]
    assert bars.read_figures(tmp_path) == {"wkv_speed": 4.0, "rwkv_mfu": 0.25}
    entries = map(json.loads, (tmp_path / "laps.jsonl").read_text().splitlines())
    assert {entry["side"]: entry.get("failure") or entry["seconds"] for entry in entries} == {
        "raises": "ValueError: no such kernel",
        "crashes": "ended early, with status 7",
        OURS: [0.5, 0.5],
        "peer": [2.0, 2.0],
        "fails to rehearse": "ValueError: no such kernel",
    }
