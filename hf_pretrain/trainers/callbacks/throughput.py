"""Tokens per second and model FLOPs utilisation, over the time spent in training steps."""

import re
import time
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_pretrain.ops.devices import wait_for_device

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
    """Return a known card's peak FLOPs per second in 16 bits, or None."""
    if device.type != "cuda":
        return None
    name = torch.cuda.get_device_name(device)
    return next((peak * 1e12 for card, peak in _PEAK_TFLOPS.items() if re.search(rf"\b{card}\b", name)), None)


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
        """Count a step's real tokens, its positions including padding, and its useful FLOPs."""
        self._tokens += tokens
        self._slots += slots
        self._flops += flops

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._clear()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._seconds += time.perf_counter() - self._started
        self.on_epoch_end(args, state, control)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Before a log, evaluation or save, wait for the device and count the wait. Otherwise the next step has it."""
        if args.device.type != "cpu" and (control.should_log or control.should_evaluate or control.should_save):
            waiting_since = time.perf_counter()
            wait_for_device(args.device)
            if self._tokens:
                self._seconds += time.perf_counter() - waiting_since

    def report(self) -> dict[str, float]:
        """Return the figures since the last report, and start again."""
        if not self._seconds:
            return {}
        metrics = {"tokens_per_second": self._tokens / self._seconds, "fill": self._tokens / self._slots}
        if self._peak_flops and self._flops:
            metrics["mfu"] = self._flops / self._seconds / self._peak_flops
        self._clear()
        return metrics
