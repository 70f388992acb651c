"""Times hf_pretrain against its peers on a GPU, in bf16. `make gpu-check` runs this after the tests."""

import argparse
import contextlib
import importlib
import json
import signal
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.gpu.bars import write_figures
from benchmarks.gpu.comparison import LAPS, Comparison, Result
from benchmarks.harness.alone import Contestant, SideFailedError
from benchmarks.harness.report import mebibytes, spread
from benchmarks.harness.settings import ROOT, Settings
from benchmarks.timing import describe_machine, markdown_table
from hf_pretrain.trainers.callbacks.throughput import peak_flops

NAMES = ["llama", "geneformer", "rwkv", "loss", "grpo", "sampling", "wkv7", "perturbation"]
NO_MEASUREMENT = "These figures come from tiny sizes or a simulated device. They are no measurements."
# Shares of the time limit: for all sides to import and rehearse together, and the most that one side may then take.
_TO_PREPARE, _FOR_ONE_SIDE = 0.5, 0.15


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__, allow_abbrev=False)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all of: {', '.join(NAMES)}")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that everything runs")
    parser.add_argument("--profile", action="store_true", help="also list each side's kernels, in profiles.md")
    parser.add_argument("--seconds", type=float, default=1200, help="the time limit")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu-check")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.names if name not in NAMES]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(NAMES)}")
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    return options


class Record:
    """Prints each result, and writes it to the folder, as soon as it is known."""

    def __init__(self, folder: Path, is_measurement: bool) -> None:
        self.folder, self.is_measurement, self.failed = folder, is_measurement, False
        self._figures: dict[str, list[float | None]] = defaultdict(list)
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("benchmarks.md", "laps.jsonl", "profiles.md"):
            (folder / name).write_text("")
        write_figures(folder, {})
        self._say(describe_machine(["torch", "triton", "transformers", "liger-kernel", "fla-core"]))

    def add_side(self, comparison: Comparison, side: str, outcome: Result | SideFailedError) -> None:
        entry: dict[str, object] = {"comparison": comparison.title, "side": side, "measured": self.is_measurement}
        if isinstance(outcome, SideFailedError):
            self.failed = True
            entry["failure"] = news = str(outcome)
        else:
            if kernels := outcome.measurement.notes.pop("profile", None):
                self._append("profiles.md", f"## {comparison.title}, {side}\n\n{kernels}\n\n")
            entry |= asdict(outcome.measurement)
            news = f"{outcome.tokens_per_second:,.0f} tokens/s" if self.is_measurement else "ran"
        print(f"{comparison.title}, {side}: {news}", flush=True)
        self._append("laps.jsonl", json.dumps(entry) + "\n")

    def add_table(self, comparison: Comparison, outcomes: Mapping[str, Result | SideFailedError]) -> None:
        header = ["", "a lap", "tokens/s", "MFU", "peak memory", "last loss"]
        table = markdown_table(header, [[side, *_cells(outcome)] for side, outcome in outcomes.items()])
        caveat = "" if self.is_measurement else f" **{NO_MEASUREMENT}**"
        self._say(f"## {comparison.title}\n\n{comparison.about}{caveat}\n\n{table}")
        results = {side: outcome for side, outcome in outcomes.items() if isinstance(outcome, Result)}
        for name, figure in comparison.figures(results).items():
            self._figures[name].append(figure)
        if self.is_measurement:
            write_figures(self.folder, worst_figures(self._figures))

    def _say(self, text: str) -> None:
        print(f"\n{text}\n", flush=True)
        self._append("benchmarks.md", f"{text}\n\n")

    def _append(self, name: str, text: str) -> None:
        with (self.folder / name).open("a", encoding="utf-8") as file:
            file.write(text)


def worst_figures(figures: Mapping[str, Sequence[float | None]]) -> dict[str, float]:
    """A bar with several cases is held to its slowest, and has no figure unless all were measured."""
    return {name: min(filter(None, cases)) for name, cases in figures.items() if all(cases)}


def _cells(outcome: Result | SideFailedError) -> list[str]:
    if isinstance(outcome, SideFailedError):
        return [f"failed: {outcome}"[:100], "", "", "", ""]
    measurement = outcome.measurement
    mfu = "" if outcome.mfu is None else f"{outcome.mfu:.1%}"
    loss = f"{measurement.notes['loss']:.4f}" if "loss" in measurement.notes else ""
    return [spread(measurement), f"{outcome.tokens_per_second:,.0f}", mfu, mebibytes(measurement.peak_bytes), loss]


def run(comparisons: Sequence[Comparison], record: Record, laps: int, seconds: float, profiled: bool = False) -> None:
    started = time.monotonic()
    peak = peak_flops(torch.device("cuda"))
    with contextlib.ExitStack() as stack:
        contestants = {}
        for comparison in comparisons:
            for name, side in comparison.sides.items():
                contestant = Contestant(side, comparison.rehearsals.get(name), laps, profiled)
                contestants[comparison.title, name] = stack.enter_context(contextlib.closing(contestant))

        failures = {}
        for key, contestant in contestants.items():
            try:
                contestant.wait_until_ready(started + _TO_PREPARE * seconds)
            except SideFailedError as error:
                failures[key] = error
                contestant.close()
        print(f"Importing and compiling took {time.monotonic() - started:.0f} s.", flush=True)

        for comparison in comparisons:
            outcomes: dict[str, Result | SideFailedError] = {}
            for name in comparison.sides:
                key = comparison.title, name
                deadline = min(time.monotonic() + _FOR_ONE_SIDE * seconds, started + seconds)
                try:
                    outcomes[name] = failures.get(key) or comparison.result(contestants[key].measure(deadline), peak)
                except SideFailedError as error:
                    outcomes[name] = error
                contestants[key].close()
                record.add_side(comparison, name, outcomes[name])
            record.add_table(comparison, outcomes)


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    quick = options.quick or not torch.backends.cuda.is_built()
    record = Record(options.output, is_measurement=not quick)
    with tempfile.TemporaryDirectory() as scratch:
        settings = Settings(Path(scratch), quick, bf16=True, device="cuda")
        modules = [importlib.import_module(f"benchmarks.gpu.{name}") for name in options.names or NAMES]
        comparisons = [comparison for module in modules for comparison in module.comparisons(settings)]
        run(comparisons, record, 1 if quick else LAPS, options.seconds, options.profile)
    return int(record.failed)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the sides' processes are ended too.
    sys.exit(main())
