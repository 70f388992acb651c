"""Learning-rate schedules that transformers lacks."""

import functools

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


def exponential_decay(optimizer: Optimizer, final_ratio: float, warmup_steps: int, total_steps: int) -> LambdaLR:
    """Warm up linearly from the final rate to the peak, then decay back to it by a constant factor per step."""
    return LambdaLR(optimizer, functools.partial(_ratio, final_ratio, warmup_steps, total_steps))


def _ratio(final_ratio: float, warmup_steps: int, total_steps: int, step: int) -> float:
    if step < warmup_steps:
        return final_ratio + (1 - final_ratio) * step / warmup_steps
    return final_ratio ** min(1, (step - warmup_steps) / max(1, total_steps - warmup_steps))
