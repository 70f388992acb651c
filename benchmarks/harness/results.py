"""A folder of results: the page with its tables, the figures behind them, and the chart."""

import dataclasses
import json
import re
import textwrap
from pathlib import Path
from typing import Any

from benchmarks.harness.chart import draw_chart
from benchmarks.harness.report import Report
from benchmarks.harness.settings import ROOT

PAGE, FIGURES, CHART = "performance.md", "performance.json", "speed.svg"
_FORMAT_VERSION = 1
_TABLES = r"(<!-- bench: {} -->\n).*?(<!-- /bench -->)"
_WIDTH = 130


class Results:
    """A folder without a page starts with that of docs/, less its tables."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / PAGE).exists():
            page = (ROOT / "docs" / PAGE).read_text(encoding="utf-8")
            self._write(PAGE, re.sub(_TABLES.format(r"\w+"), r"\1\2", page, flags=re.DOTALL))
        self._figures()  # A file that cannot be read stops the run before it costs anything.

    def has_place_for(self, name: str) -> bool:
        return bool(re.search(_TABLES.format(name), self._read(PAGE), re.DOTALL))

    def add(self, name: str, report: Report, machine: str) -> str:
        """Replace this comparison's results and no others. Returns its part of the page."""
        sides = {
            side: dataclasses.asdict(measured) | {"seconds": [float(f"{lap:.4g}") for lap in measured.seconds]}
            for side, measured in report.measurements.items()
        }
        headline = report.headline and dataclasses.asdict(report.headline)
        comparisons = self._figures() | {name: {"machine": machine, "headline": headline, "sides": sides}}
        self._write(FIGURES, _compact_json({"format_version": _FORMAT_VERSION, "comparisons": comparisons}))

        laps = " or ".join(map(str, sorted({len(measured.seconds) for measured in report.measurements.values()})))
        paragraphs = [*report.paragraphs, f"<sub>{f'Timed turns: {laps}. ' if laps else ''}{machine}.</sub>"]
        text = "\n\n".join(map(_wrapped, paragraphs))
        place = re.compile(_TABLES.format(name), re.DOTALL)
        self._write(PAGE, place.sub(lambda found: f"{found[1]}{text}\n\n{found[2]}", self._read(PAGE)))
        return text

    def draw(self) -> None:
        if charted := {name: figures for name, figures in self._figures().items() if figures["headline"]}:
            draw_chart(charted, self.folder / CHART)

    def _figures(self) -> dict[str, Any]:
        if not (self.folder / FIGURES).exists():
            return {}
        stored = json.loads(self._read(FIGURES))
        if stored.get("format_version") != _FORMAT_VERSION:
            raise SystemExit(f"{self.folder / FIGURES}: is not in format {_FORMAT_VERSION}. Delete it, and run again.")
        return stored["comparisons"]

    def _read(self, name: str) -> str:
        return (self.folder / name).read_text(encoding="utf-8")

    def _write(self, name: str, text: str) -> None:
        unfinished = self.folder / f".{name}.partial"
        unfinished.write_text(text, encoding="utf-8")
        unfinished.replace(self.folder / name)


def _wrapped(paragraph: str) -> str:
    return paragraph if paragraph.startswith("|") else textwrap.fill(paragraph, _WIDTH, break_on_hyphens=False)


def _compact_json(value: Any) -> str:
    """Indented, but with each list on one line."""
    return re.sub(r"\[\n[^\]]*\]", lambda found: json.dumps(json.loads(found[0])), json.dumps(value, indent=1)) + "\n"
