"""Tokens per second and model FLOPs utilisation, over the time spent in training steps."""

import re
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback

# The makers' dense 16-bit peaks, in TFLOPS. The first name that matches counts.
_PEAK_TFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "G?H200": 989,
    "H100 NVL": 835,
    "H[18]00 PCIe": 756,
    "H[18]00": 989,
    "A[18]00": 312,
    "L40S": 362,
    "L4": 121,
    "A10": 125,
    "V100": 125,
    "T4": 65,
    "MI300X": 1307,
}


def peak_flops(device: torch.device) -> float | None:
    if device.type != "cuda":
        return None
    name = torch.cuda.get_device_name(device)
    return next((peak * 1e12 for card, peak in _PEAK_TFLOPS.items() if re.search(rf"\b{card}\b", name)), None)


class FlopCounter:
    """The matrix products of a forward and backward pass. Recomputation and padding are not useful work."""

    def __init__(self, model: nn.Module, causal: bool) -> None:
        lookups = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
        products = {module.weight for module in model.modules() if isinstance(module, nn.Linear)}
        matrices = [weight for weight in model.parameters() if weight not in lookups - products]
        # ZeRO-3 empties its parameters and records their true size. A frozen one needs no gradient of its own.
        self._per_token = sum((6 if w.requires_grad else 4) * getattr(w, "ds_numel", w.numel()) for w in matrices)
        config = getattr(model, "config", None)
        self._per_pair = 0
        if config is not None and (heads := getattr(config, "num_attention_heads", None)):
            width = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
            self._per_pair = (6 if causal else 12) * config.num_hidden_layers * width

    def __call__(self, lengths: Sequence[int]) -> int:
        return sum(self._per_token * length + self._per_pair * length**2 for length in lengths)


class Throughput(TrainerCallback):
    """Adds up the steps since the last report. Evaluation and saving fall outside the steps, and are not counted."""

    def __init__(self, peak_flops: float | None) -> None:
        self._peak_flops = peak_flops
        self._clear()

    def _clear(self) -> None:
        self._seconds = self._tokens = self._slots = self._flops = 0.0

    def start_step(self) -> None:
        self._started = time.perf_counter()

    def add(self, tokens: int, slots: int, flops: float) -> None:
        self._tokens += tokens
        self._slots += slots
        self._flops += flops

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._clear()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._seconds += time.perf_counter() - self._started

    def report(self) -> dict[str, float]:
        if not self._seconds:
            return {}
        metrics = {"tokens_per_second": self._tokens / self._seconds, "fill": self._tokens / self._slots}
        if self._peak_flops:
            metrics["mfu"] = self._flops / self._seconds / self._peak_flops
        self._clear()
        return metrics
