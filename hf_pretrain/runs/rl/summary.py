"""Prints a run's speed and its change in reward."""

import math
import re
import statistics
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerState, TrainingArguments

from hf_pretrain.trainers.rl.metrics import PHASES

History = list[dict[str, float]]


class Summary(TrainerCallback):
    """Prints the run's speed and its change in reward, before the final save, which can take long."""

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            for line in *describe_speed(state.log_history), *describe_reward(state.log_history):
                tqdm.write(line)


def describe_reward(history: History) -> list[str]:
    """Return a line with the first and the last evaluation's reward, and one for each of several functions."""
    evaluations = [entry for entry in history if "eval_reward" in entry]
    if not evaluations:
        return []
    first, last = evaluations[0], evaluations[-1]

    def change(key: str) -> str:
        start = "before training" if first["step"] == 0 else f"at step {first['step']}"
        before = f"{first[key]:.3f} {start}, " if key in first and first["step"] != last["step"] else ""
        return f"{before}{last[key]:.3f} at step {last['step']}"

    kl = f", with a KL of {last['eval_kl']:.2f}" if _has(last, "eval_kl") else ""
    parts = [found for key in last if (found := re.fullmatch("eval_rewards/(.*)/mean", key))]
    lines = [f"  {part[1]}: {change(part[0])}" for part in parts] if len(parts) > 1 else []
    return [f"Reward: {change('eval_reward')}{kl}", *lines]


def describe_speed(history: History) -> list[str]:
    """Return a line with each phase's median speed. The first log is left out, since it includes warming up."""
    rates, has_reference = {}, any(_has(entry, "kl") for entry in history)
    for phase in PHASES:
        logged = [entry[f"{phase}_samples_per_second"] for entry in history if entry.get(f"{phase}_seconds")]
        if not logged:
            return []
        rates[phase] = statistics.median(logged[1:] or logged)
    rates["in all"] = 1 / sum(1 / rate for rate in rates.values())
    if not has_reference:
        del rates["reference"]
    return [f"Samples per second: {', '.join(f'{phase} {rate:,.2f}' for phase, rate in rates.items())}"]


def _has(entry: dict[str, float], name: str) -> bool:
    """Whether a log has measured this figure. Without a reference, PPO logs its KL as NaN."""
    return not math.isnan(entry.get(name, math.nan))
