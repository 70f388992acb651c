"""A progress bar that carries the loss and the speed or, when stderr is no terminal, a plain line for each log."""

import sys
import time
from typing import Any

from tqdm.auto import tqdm
from transformers import ProgressCallback, TrainerControl, TrainerState, TrainingArguments

from hf_pretrain.errors import reporting
from hf_pretrain.trainers.callbacks.figures import DEFAULT_FIGURES, Figures

_DETAILS = ("_runtime", "_per_second", "_preparation_time", "/std")
_BOOKKEEPING = {"epoch", "num_input_tokens_seen", "total_flos"}


class ProgressBar(ProgressCallback):
    """Shows a training log's main figures on the bar, and prints an evaluation's on a line above it."""

    def __init__(self, figures: Figures = DEFAULT_FIGURES) -> None:
        super().__init__()
        self._formats = figures.progress_bar
        self._began = 0, time.monotonic()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.current_step = state.global_step
        self._began = state.global_step, time.monotonic()
        if state.is_world_process_zero:
            self.training_bar = tqdm(
                total=state.max_steps, initial=state.global_step, unit="step", dynamic_ncols=True, disable=None
            )

    @reporting("The progress bar")
    def on_step_end(self, args: TrainingArguments, state: TrainerState, *others: Any, **kwargs: Any) -> None:
        if self.training_bar is not None:
            self.training_bar.total = state.max_steps  # A stream with a budget of tokens corrects it as it goes.
        super().on_step_end(args, state, *others, **kwargs)

    @reporting("The progress bar")
    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        if sys.stderr.isatty():  # A second bar moves the cursor, which litters a log file.
            super().on_prediction_step(*args, **kwargs)

    @reporting("The progress bar")
    def on_log(
        self, args: TrainingArguments, state: TrainerState, *others: Any, logs: dict[str, Any], **_: Any
    ) -> None:
        if not state.is_world_process_zero or self.training_bar is None or "train_runtime" in logs:
            return
        if "loss" in logs:
            figures = [form.format(logs[name]) for name, form in self._formats.items() if name in logs]
            if self.training_bar.disable:
                print(self._line(state, logs, figures), file=sys.stderr, flush=True)
            else:
                self.training_bar.set_postfix_str(", ".join(figures))
            return
        results = [
            f"{name} {value:.4g}"
            for name, value in logs.items()
            if isinstance(value, int | float) and name not in _BOOKKEEPING and not name.endswith(_DETAILS)
        ]
        self.training_bar.write(f"step {state.global_step}: {', '.join(results)}")
        sys.stdout.flush()  # A file would otherwise get it long after the lines on stderr.

    def _line(self, state: TrainerState, logs: dict[str, Any], figures: list[str]) -> str:
        first_step, began = self._began
        seconds_per_step = (time.monotonic() - began) / max(1, state.global_step - first_step)
        left = tqdm.format_interval(seconds_per_step * (state.max_steps - state.global_step))
        rate = [] if logs.get("learning_rate") is None else [f"rate {logs['learning_rate']:.3g}"]
        parts = [f"{state.num_input_tokens_seen:,} tokens", *figures, *rate, f"{left} left"]
        return f"step {state.global_step}/{state.max_steps}: {', '.join(parts)}"

    on_train_end = reporting("The progress bar")(ProgressCallback.on_train_end)

    @reporting("The progress bar")
    def close(self) -> None:
        """End the bar's line, so that an error starts on its own."""
        if self.training_bar is not None:
            self.training_bar.close()
