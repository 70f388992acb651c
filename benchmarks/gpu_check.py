"""Everything that needs a GPU, offline and in one command: tests/gpu, the Triton checks, and then the benchmarks.

Without a card it runs on the simulated device, at tiny sizes. This process imports no torch, so it outlives any part.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu import bars
from benchmarks.timing import markdown_table
from tests.checkout.sitecustomize import ROOT, use_checkout_in_children
from tests.gpu.simulated import build

PARTS = ["tests", "triton", "benchmarks"]
PASSED, COLLECTED = "passed", "collected, not run"
# The two test sessions run side by side, in this share of the time. The benchmarks get all that is then left.
_SHARE_FOR_TESTS = 0.42
_SECONDS_TO_STOP = 5
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "0",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "2",  # Many processes compile at once, and each would start a worker per core.
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="run only these parts")
    parser.add_argument("--quick", action="store_true", help="tiny benchmarks, even on a card")
    parser.add_argument("--profile", action="store_true", help="also list each benchmark's kernels, on a card")
    parser.add_argument("--collect-only", action="store_true", help="only import the tests, as after `make test`")
    parser.add_argument("--minutes", type=float, help="the time limit: by default 12 on a card, and else 40")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu-check", help="for logs and results")
    return parser.parse_args(argv)


class Part:
    """A Python process whose lines are printed, and written to a log, as they come."""

    def __init__(self, name: str, arguments: Sequence[str | Path], folder: Path) -> None:
        self.name = name
        self._process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        self._copier = threading.Thread(target=self._copy_output, args=[folder / f"{name}.log"], daemon=True)
        self._copier.start()

    def _copy_output(self, log: Path) -> None:
        with log.open("w", encoding="utf-8", buffering=1) as file:
            for line in self._process.stdout or ():
                file.write(line)
                print(f"[{self.name}] {line}", end="", flush=True)

    def finish(self, deadline: float) -> str:
        """Wait for the process, stop it at the deadline, and say how it went."""
        try:
            status = self._process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            self.close()
        return f"failed with status {status}" if status else PASSED

    def close(self) -> None:
        # An interrupt first, on which pytest still reports the failures so far.
        for request in signal.SIGINT, signal.SIGKILL:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                if self._process.poll() is None:
                    os.killpg(self._process.pid, request)
                self._process.wait(_SECONDS_TO_STOP)
        self._copier.join(_SECONDS_TO_STOP)


def has_card() -> bool:
    probe = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    return build.torch_has_gpu_support() and subprocess.run(probe, check=False).returncode == 0


def pytest_arguments(paths: Sequence[str | Path], share_of_cores: float) -> list[str | Path]:
    workers = int(share_of_cores * min(len(os.sched_getaffinity(0)), 16))
    parallel = [f"--numprocesses={workers}"] if workers > 1 and importlib.util.find_spec("xdist") else []
    return ["-m", "pytest", "--verbose", "--tb=short", "-pno:cacheprovider", "--card", *parallel, *paths]


def triton_checks() -> list[Path]:
    wkv = ROOT / "tests" / "ops" / "wkv"
    return [wkv, *sorted(path for path in wkv.parent.rglob("test_*triton*.py") if not path.is_relative_to(wkv))]


def run_parts(options: argparse.Namespace, on_card: bool) -> dict[str, str]:
    """How each part went."""
    seconds = 60 * (options.minutes or (12 if on_card else 40)) - 3 * _SECONDS_TO_STOP
    started, outcomes = time.monotonic(), {}
    sessions = {"tests": pytest_arguments(["tests/gpu"], 0.7), "triton": pytest_arguments(triton_checks(), 0.3)}
    mode = ["--collect-only", "-qqq"] if options.collect_only else []
    share = _SHARE_FOR_TESTS if "benchmarks" in options.only else 1
    with contextlib.ExitStack() as stack:
        parts = [
            stack.enter_context(contextlib.closing(Part(name, [*arguments, *mode], options.output)))
            for name, arguments in sessions.items()
            if name in options.only
        ]
        for part in parts:
            outcome = part.finish(started + share * seconds)
            outcomes[part.name] = COLLECTED if outcome == PASSED and options.collect_only else outcome

    if "benchmarks" in options.only:
        launcher = [] if on_card else ["-m", "tests.gpu.simulated"]
        # They keep their own time, less what their imports take, so that each side that is cut off is reported.
        limit = 0.95 * (started + seconds - time.monotonic())
        flags = [f"--seconds={limit}", f"--output={options.output}", *["--quick"] * options.quick]
        flags += ["--profile"] * (options.profile and on_card)
        part = Part("benchmarks", [*launcher, "-m", "benchmarks.gpu", *flags], options.output)
        outcomes[part.name] = part.finish(started + seconds)
    return outcomes


def summarize(outcomes: dict[str, str], figures: dict[str, float], caveat: str | None) -> tuple[str, bool]:
    """The closing tables, and whether all went well. Where the benchmarks measure, every bar must be met."""
    rows = [bar.row(figures.get(name)) for name, bar in bars.BARS.items()]
    tables = [
        markdown_table(["part", "outcome"], outcomes.items()),
        markdown_table(["", "bar", "figure", "verdict"], rows),
    ]
    bars_hold = caveat is not None or all(row[-1] == bars.MET for row in rows)
    succeeded = bars_hold and set(outcomes.values()) <= {PASSED, COLLECTED}
    return "\n\n".join([*tables, *filter(None, [caveat])]) + "\n", succeeded


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    options.output = options.output.resolve()
    os.environ.update(_ENVIRONMENT | dict(os.environ))
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"].partition(",")[0]
    use_checkout_in_children()
    on_card = has_card()
    if not on_card and (reason := build.why_unavailable()):
        sys.exit(f"Nothing was checked: there is no CUDA card, and {reason}.")

    caveat = None
    if not on_card:
        caveat = "There is no card, so this ran on a simulated device at tiny sizes. Its figures are no measurements."
    elif options.quick:
        caveat = "The benchmarks ran at tiny sizes. Their figures are no measurements."
    elif "benchmarks" not in options.only:
        caveat = "The benchmarks were left out."

    options.output.mkdir(parents=True, exist_ok=True)
    for earlier in (bars.FIGURES_FILE, "summary.md"):
        (options.output / earlier).unlink(missing_ok=True)
    started = time.monotonic()
    outcomes = run_parts(options, on_card)
    summary, succeeded = summarize(outcomes, bars.read_figures(options.output), caveat)
    (options.output / "summary.md").write_text(summary, encoding="utf-8")
    print(f"\n{summary}\nThis took {time.monotonic() - started:.0f} s. The logs and tables are in {options.output}.")
    return 0 if succeeded else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the parts are ended too.
    sys.exit(main())
