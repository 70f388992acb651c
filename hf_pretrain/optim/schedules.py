"""Learning-rate schedules that transformers lacks, or cannot fit to a run's length."""

import functools
import math
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import SchedulerType, TrainingArguments

from hf_pretrain.errors import InputError

DecayType = Literal["exponential", "cosine"]

_DEFAULT_DECAY_SHARE = 0.2
_FIRST_WARMUP_SHARE = 0.01


def scheduler_kwargs(args: TrainingArguments, total_steps: int) -> Any:
    """Return `lr_scheduler_kwargs`, with the decay of `warmup_stable_decay` in steps.

    A `num_decay_steps` below 1 is a share of the run, and so is the default. Such a decay is linear unless
    `decay_type` says otherwise, and never begins before the warm-up ends.
    """
    if args.lr_scheduler_type != SchedulerType.WARMUP_STABLE_DECAY:
        return args.lr_scheduler_kwargs
    given = dict(args.lr_scheduler_kwargs or {})
    decay = given.get("num_decay_steps", _DEFAULT_DECAY_SHARE)
    if not isinstance(decay, int | float) or not decay >= 0:
        raise InputError(f"num_decay_steps is {decay!r}, but must be a number of steps, or a share below 1.")
    if not 0 < decay < 1:
        return given
    room = total_steps - args.get_warmup_steps(total_steps) - (given.get("num_stable_steps") or 0)
    steps = max(0, min(max(1, round(decay * total_steps)), room))
    return {"decay_type": "linear"} | given | {"num_decay_steps": steps}


def exponential_decay(optimizer: Optimizer, final_ratio: float, warmup_steps: int, total_steps: int) -> LambdaLR:
    """Warm up linearly from the final rate to the peak, then decay back to it by a constant factor per step."""
    return LambdaLR(optimizer, functools.partial(_ratio, final_ratio, warmup_steps, total_steps))


def _ratio(final_ratio: float, warmup_steps: int, total_steps: int, step: int) -> float:
    if step < warmup_steps:
        return final_ratio + (1 - final_ratio) * step / warmup_steps
    return final_ratio ** min(1, (step - warmup_steps) / max(1, total_steps - warmup_steps))


def cosine_decay(optimizer: Optimizer, final_ratio: float, warmup_steps: int, total_steps: int) -> LambdaLR:
    """Warm up linearly from a hundredth of the peak, then follow half a cosine down to the final rate."""
    return LambdaLR(optimizer, functools.partial(_cosine_ratio, final_ratio, warmup_steps, total_steps))


def _cosine_ratio(final_ratio: float, warmup_steps: int, total_steps: int, step: int) -> float:
    if step < warmup_steps:
        return _FIRST_WARMUP_SHARE + (1 - _FIRST_WARMUP_SHARE) * step / warmup_steps
    progress = min(1, (step - warmup_steps) / max(1, total_steps - warmup_steps))
    return final_ratio + (1 - final_ratio) * (1 + math.cos(math.pi * progress)) / 2


DECAYS = {"exponential": exponential_decay, "cosine": cosine_decay}
