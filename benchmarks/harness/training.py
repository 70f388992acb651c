"""A Trainer as one side of a comparison."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from transformers import PrinterCallback, Trainer, TrainerCallback

from benchmarks.harness.settings import Settings
from benchmarks.harness.turns import MOST_LAPS, WARM_UP_LAPS, Clock

OURS, STOCK = "hf_pretrain", "stock Trainer"


@dataclass(frozen=True)
class Training:
    """A lap runs from the end of one step to the end of the next, so loading, the optimizer and logging all count."""

    build: Callable[[dict[str, Any]], Trainer]
    """Makes the trainer from keywords for `TrainingArguments`."""
    settings: Settings
    steps_per_lap: int = 1
    is_compiled: bool = False

    def __call__(self, clock: Clock) -> None:
        keywords = {
            "output_dir": str(self.settings.scratch / "run"),
            "use_cpu": self.settings.device == "cpu",
            "bf16": self.settings.bf16,
            "max_steps": (MOST_LAPS + WARM_UP_LAPS[self.settings.device]) * self.steps_per_lap,
            "logging_steps": self.steps_per_lap,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        if self.is_compiled:
            keywords |= {"torch_compile": True, "torch_compile_backend": "eager" if self.settings.quick else "inductor"}
        trainer = self.build(keywords)
        assert (trainer.accelerator.mixed_precision == "bf16") == self.settings.bf16
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(_Laps(clock, self.steps_per_lap))
        clock.start()
        trainer.train()


def plain_and_compiled(setups: Mapping[str, Training]) -> dict[str, Training]:
    """Return these set-ups, and each again with `torch_compile`."""
    return {**setups, **{f"{name}, compiled": replace(side, is_compiled=True) for name, side in setups.items()}}


class _Laps(TrainerCallback):
    def __init__(self, clock: Clock, steps_per_lap: int) -> None:
        self._clock, self._steps_per_lap = clock, steps_per_lap

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % self._steps_per_lap == 0:
            self._clock.lap()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            self._clock.notes["loss"] = logs["loss"]
