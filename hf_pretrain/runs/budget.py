"""A run's length in tokens: `--max_tokens`, and the steps that it takes."""

import argparse
import bisect
import math
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple, Self

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.hf_argparser import HfArg
from transformers.trainer import TRAINER_STATE_NAME

from hf_pretrain.data.rows import Rows
from hf_pretrain.distributed.launching import global_batch_size
from hf_pretrain.errors import InputError, counted, notify_once
from hf_pretrain.files.writing import read_json
from hf_pretrain.runs.arguments import RecipeOptions
from hf_pretrain.trainers.base import BaseTrainer

_COUNT = re.compile(r"([0-9]+(?:_[0-9]+)*(?:\.[0-9]+)?(?:e\+?[0-9]{1,2})?)([kmbt]?)")
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


class TokenCount(int):
    """A whole number above 0, which may be written as 4k, 500M, 10B, 1.5T, 2e9 or 10_000."""

    def __new__(cls, written: str | int) -> Self:
        match = _COUNT.fullmatch(str(written).strip().lower())
        count = Decimal(match[1]) * _MULTIPLES[match[2]] if match else Decimal(0)
        if not 0 < count < 2**63 or count % 1:
            raise argparse.ArgumentTypeError(f"{written!r} is not a count of tokens, such as 10000, 500M, 10B or 2e9.")
        return super().__new__(cls, count)


@dataclass
class BudgetOptions(RecipeOptions):
    """The options of a recipe whose length may be given in tokens. `Run` works out the steps."""

    max_tokens: TokenCount | None = HfArg(
        default=None, kw_only=True, help="Tokens to train on, such as 500M or 10B, in place of --max_steps or epochs."
    )


class Progress(NamedTuple):
    """A point in a run."""

    step: int = 0
    tokens: int = 0

    @classmethod
    def at(cls, checkpoint: Path) -> Self:
        state = read_json(checkpoint / TRAINER_STATE_NAME)
        return cls(state["global_step"], state["num_input_tokens_seen"])


def budget_of(options: RecipeOptions, args: TrainingArguments) -> int | None:
    """Return `--max_tokens`, or None if the run's length is given in another way."""
    if not isinstance(options, BudgetOptions) or options.max_tokens is None:
        return None
    for name in sorted(options.chosen & {"max_steps", "num_train_epochs"}):
        if getattr(args, name) > 0:
            raise InputError(f"max_tokens and {name} both set the run's length. Give one of them.")
    if args.include_num_input_tokens_seen != "no":
        raise InputError("max_tokens counts real tokens by itself. Leave out include_num_input_tokens_seen.")
    if args.auto_find_batch_size:
        raise InputError("max_tokens needs a known batch size. Leave out auto_find_batch_size.")
    return int(options.max_tokens)


class Budget(NamedTuple):
    """`tokens` real tokens, counted from `start`."""

    tokens: int
    start: Progress = Progress()

    def plan(self, trainer: BaseTrainer, now: Progress, first_data_step: int) -> tuple[int, "TokenClock | None"]:
        """Return the run's `max_steps` and, for a stream, the callback that corrects it as the run goes.

        Args:
            now: Where the run resumes.
            first_data_step: The step at which the run began to read this data.
        """
        args, loader = trainer.args, trainer.get_train_dataloader()
        rows_per_step = global_batch_size(args)
        budget = counted(self.tokens, "token takes", "tokens take")
        rows = getattr(loader, "dataset", None)
        if not isinstance(rows, Rows):
            full_step = rows_per_step * loader.collator.max_length
            # Trainer takes a checkpoint of a one-step run for the start of an epoch, and would not load the stream.
            steps = max(2, math.ceil(self.tokens / full_step))
            notify_once(f"{budget} about {steps:,} steps, and more if rows are far from full.")
            return self.start.step + steps, TokenClock(self, steps, loader)

        rows_per_epoch = min(len(rows), len(loader) * rows_per_step // args.gradient_accumulation_steps)
        left = self.start.tokens + self.tokens - now.tokens
        end = now.step + steps_for(left, rows, rows_per_epoch, rows_per_step, now.step - first_data_step)
        size = len(rows.tokens) if hasattr(rows, "tokens") else rows.token_counter(0)(len(rows))
        epochs = counted(float(f"{self.tokens / size:.3g}"), "epoch")
        notify_once(f"{budget} {counted(end - self.start.step, 'step')}, or {epochs} of the data's {size:,} tokens.")
        return end, None


def steps_for(tokens: int, rows: Rows, rows_per_epoch: int, rows_per_step: int, steps_done: int) -> int:
    """Count the fewest steps that hold `tokens` real tokens, after the first `steps_done`."""
    steps_per_epoch = -(-rows_per_epoch // rows_per_step)
    epoch, skipped = divmod(steps_done, steps_per_epoch)
    steps = 0
    while tokens > 0:
        count = rows.token_counter(epoch)
        before, whole = count(skipped * rows_per_step), count(rows_per_epoch)
        if whole - before >= tokens:
            last_row = _first_reaching(count, before + tokens, rows_per_epoch, whole)
            return steps + -(-last_row // rows_per_step) - skipped
        # Of epochs that hold the same tokens, only the last one's order matters.
        are_alike = rows.epochs_hold_same_tokens and rows_per_epoch == len(rows) and not skipped
        epochs = (tokens - 1) // whole if are_alike else 1
        steps, tokens = steps + epochs * steps_per_epoch - skipped, tokens - epochs * (whole - before)
        epoch, skipped = epoch + epochs, 0
    return steps


def _first_reaching(count: Callable[[int], int], tokens: int, num_rows: int, whole: int) -> int:
    """Return the fewest rows that hold `tokens`, of `num_rows` that hold `whole`.

    Rows are about equally full, and counting far from the last place is slow, so the search widens from a guess.
    """
    low = high = tokens * num_rows // whole
    width = 1
    while count(low) >= tokens or count(high) < tokens:
        low, high, width = max(0, low - width), min(num_rows, high + width), 4 * width
    return bisect.bisect_left(range(num_rows + 1), tokens, low, high, key=count)


class TokenClock(TrainerCallback):
    """Runs a stream's schedule by the tokens seen, and ends the run at the step that reaches the budget.

    How full a stream's rows are is not known in advance, so the schedule is made for `steps` full steps, and stretched.
    """

    def __init__(self, budget: Budget, steps: int, stream: Any) -> None:
        self._budget, self._steps, self._stream = budget, steps, stream

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._estimate_end(state, state.global_step)
        scheduler = getattr(kwargs["lr_scheduler"], "scheduler", kwargs["lr_scheduler"])  # Inside DeepSpeed's wrapper.
        if not hasattr(scheduler, "lr_lambdas"):
            notify_once("This scheduler counts steps, so it may end a little before the stream reaches max_tokens.")
            return
        scheduler.lr_lambdas = [self._by_tokens(factor, state) for factor in scheduler.lr_lambdas]
        scheduler.last_epoch -= 1  # Take the last step again, to set the next one's rate by tokens too.
        with warnings.catch_warnings(action="ignore"):  # torch objects to a scheduler that steps alone.
            scheduler.step()

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._estimate_end(state, state.global_step + 1)  # This step's tokens are counted already.

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if epochs := self._stream.epoch:
            notify_once(f"The stream is shorter than max_tokens: the run ended in its epoch {epochs + 1:,}.")

    def _share_seen(self, state: TrainerState) -> float:
        return min(1, (state.num_input_tokens_seen - self._budget.start.tokens) / self._budget.tokens)

    def _by_tokens(self, factor: Any, state: TrainerState) -> Any:
        return lambda _: factor(self._budget.start.step + self._steps * self._share_seen(state))

    def _estimate_end(self, state: TrainerState, step: int) -> None:
        if share := self._share_seen(state):
            done = step - self._budget.start.step
            state.max_steps = step + math.ceil(done * (1 - share) / share)
