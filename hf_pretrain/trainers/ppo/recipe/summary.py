"""The lines that end a run of the PPO recipe: what it learnt, and how fast."""

import statistics
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

History = list[dict[str, float]]

_PHASES = ("generate", "score", "reference", "update")


class Summary(TrainerCallback):
    """Prints before the final save, which for a large model takes long."""

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.is_world_process_zero:
            for line in *describe_speed(state.log_history), *describe_reward(state.log_history):
                tqdm.write(line)


def describe_reward(history: History) -> list[str]:
    if not (evaluations := [entry for entry in history if "eval_reward" in entry]):
        return []
    first, last = evaluations[0], evaluations[-1]
    start = "before training" if first["step"] == 0 else f"at step {first['step']}"
    before = "" if first["step"] == last["step"] else f"{first['eval_reward']:.3f} {start}, "
    return [f"Reward: {before}{last['eval_reward']:.3f} at step {last['step']}, with a KL of {last['eval_kl']:.2f}"]


def describe_speed(history: History) -> list[str]:
    """Medians over the logs in which a phase ran, less the first, which includes warming up."""
    rates = {}
    for phase in _PHASES:
        if not (logged := [entry[f"{phase}_samples_per_second"] for entry in history if entry.get(f"{phase}_seconds")]):
            return []
        rates[phase] = statistics.median(logged[1:] or logged)
    rates["in all"] = 1 / sum(1 / rate for rate in rates.values())
    return [f"Samples per second: {', '.join(f'{phase} {rate:,.2f}' for phase, rate in rates.items())}"]
