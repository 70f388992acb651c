"""Times hf_pretrain against its peers, and writes the tables of docs/performance.md and the README's chart."""

import argparse
import importlib
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.comparisons import NAMES, TRAINERS
from benchmarks.harness.profiling import profile_lap
from benchmarks.harness.results import PAGE, Results
from benchmarks.harness.settings import ROOT, Settings
from benchmarks.timing import describe_machine

# With several GPUs in sight the stock Trainer would use them all. TRL reports each trainer's construction to the Hub.
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
_QUIET = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, allow_abbrev=False)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all of: {', '.join(NAMES)}")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that everything runs")
    parser.add_argument("--bf16", action="store_true", help="mixed precision on all sides")
    parser.add_argument("--output", type=Path, help="by default docs, or build/quick, or build/bf16")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--profile", action="store_true", help="only print where our step spends its time")
    instead.add_argument("--redraw", action="store_true", help="only draw the chart again from the saved figures")
    options = parser.parse_args(argv)
    known = TRAINERS if options.profile else NAMES
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(known)}")
    options.names = options.names or known
    options.output = options.output or ROOT / (
        "build/quick" if options.quick else "build/bf16" if options.bf16 else "docs"
    )
    return options


def run(name: str, options: argparse.Namespace, results: Results | None) -> str:
    comparison = importlib.import_module(f"benchmarks.comparisons.{name}")
    with tempfile.TemporaryDirectory() as scratch:
        settings = Settings(Path(scratch), options.quick, options.bf16, "cuda" if torch.cuda.is_available() else "cpu")
        if results is None:
            return profile_lap(next(iter(comparison.sides(settings).values())), settings.device)
        if not results.has_place_for(name):
            raise ValueError(f"{results.folder / PAGE} lacks the lines <!-- bench: {name} --> and <!-- /bench -->")
        report = comparison.compare(settings)
    text = results.add(name, report, describe_machine(["torch", "transformers", *report.packages]))
    if report.headline:
        results.draw()
    return text


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    if options.redraw:
        Results(options.output).draw()
        return 0
    results, failed = None if options.profile else Results(options.output), []
    print(describe_machine(["torch", "transformers"]))
    for name in options.names:
        print(f"\n## {name}\n", flush=True)
        started = time.monotonic()
        try:
            print(f"{run(name, options, results)}\n\n{name} took {time.monotonic() - started:.0f} s.", flush=True)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        print(f"\nFailed, and left as they were: {' '.join(failed)}", file=sys.stderr)
    if results and len(failed) < len(options.names):
        print(f"\nThe tables are in {results.folder / PAGE}.")
    return 1 if failed else 0


if __name__ == "__main__":
    os.environ.update(_ENVIRONMENT | _QUIET | dict(os.environ))
    sys.exit(main())
