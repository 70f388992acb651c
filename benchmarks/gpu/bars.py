"""The bars that the GPU path is held to, and their verdicts. Like `gpu_check`, this imports no torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

MET, MISSED, NOT_MEASURED = "met", "missed", "not measured"
FIGURES_FILE = "bars.json"
LLAMA, GENEFORMER, RWKV = "Llama 1.1B", "Geneformer V2-104M", "RWKV-4 L24-D1024"


@dataclass(frozen=True)
class Bar:
    title: str
    limit: float
    is_ceiling: bool = False
    format: str = "{:.2f}x"

    def row(self, figure: float | None) -> list[str]:
        """The title, the limit, the figure and the verdict."""
        limit = f"at {'most' if self.is_ceiling else 'least'} {self.format.format(self.limit)}"
        if figure is None:
            return [self.title, limit, "", NOT_MEASURED]
        is_met = figure <= self.limit if self.is_ceiling else figure >= self.limit
        return [self.title, limit, self.format.format(figure), MET if is_met else MISSED]


BARS = {
    "llama_speed": Bar(f"{LLAMA}: speed against the best stock set-up", 1.1),
    "llama_memory": Bar(f"{LLAMA}: peak memory against that set-up's", 1.0, is_ceiling=True),
    "llama_mfu": Bar(f"{LLAMA}: MFU", 0.45, format="{:.1%}"),
    "geneformer_speed": Bar(f"{GENEFORMER}: speed against the best stock set-up", 1.5),
    "rwkv_mfu": Bar(f"{RWKV}: MFU", 0.35, format="{:.1%}"),
    "wkv_speed": Bar("WKV: speed against fla's kernel", 1.0),
    "loss_speed": Bar("Fused loss: speed against full logits, at its worst size", 1.0),
    "grpo_speed": Bar("GRPO, 0.5B: speed against TRL 1.20", 2.5),
}


def write_figures(folder: Path, figures: Mapping[str, float]) -> None:
    unfinished = folder / f".{FIGURES_FILE}.partial"
    unfinished.write_text(json.dumps(figures, indent=1) + "\n", encoding="utf-8")
    unfinished.replace(folder / FIGURES_FILE)


def read_figures(folder: Path) -> dict[str, float]:
    path = folder / FIGURES_FILE
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
