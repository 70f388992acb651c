"""An optimizer's settings: reading them, and applying new ones to a run that resumes."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

_STEP_COUNTERS = ("last_epoch", "last_batch_iteration")  # torch's and DeepSpeed's.
_GROUP_KEYS = ("initial_lr", "betas", "eps", "weight_decay", "momentum")


class OptimizerSettings:
    """A new optimizer's and scheduler's settings, which loading a checkpoint silently replaces with the old ones."""

    NAMES = ("learning_rate", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay", "momentum")

    def __init__(self, optimizer: Optimizer, scheduler: Any) -> None:
        self._groups = [
            {key: copy.copy(group[key]) for key in ("lr", *_GROUP_KEYS) if key in group}
            for group in optimizer.param_groups
        ]
        self._scheduler_state = copy.deepcopy(scheduler.state_dict())

    @classmethod
    def in_arguments(cls, args: Any) -> dict[str, Any]:
        """Return the values that `TrainingArguments` have for these settings."""
        return {name: getattr(args, name, None) for name in cls.NAMES}

    def loaded_and_wanted(self, optimizer: Optimizer) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the loaded and the new settings of the first parameter group in which they differ."""
        pairs = [(_named(old), _named(new)) for old, new in zip(optimizer.param_groups, self._groups, strict=True)]
        return next((pair for pair in pairs if pair[0] != pair[1]), pairs[0])

    def apply(self, optimizer: Optimizer, scheduler: Any, rate_changed: bool) -> None:
        """Put the new settings into the loaded optimizer, which keeps its moments, and replay the new schedule."""
        follows_a_metric = hasattr(scheduler, "patience")  # As ReduceLROnPlateau does, which cannot be replayed.
        for group, wanted in zip(optimizer.param_groups, self._groups, strict=True):
            rate = group["lr"]
            group.update(wanted)
            if follows_a_metric and not rate_changed:
                group["lr"] = rate
        if follows_a_metric:
            return
        steps = _steps_taken(scheduler.state_dict()) - _steps_taken(self._scheduler_state)
        scheduler.load_state_dict(self._scheduler_state)
        with warnings.catch_warnings(action="ignore"):  # torch objects to a scheduler that steps alone.
            for _ in range(steps):
                getattr(scheduler, "scheduler", scheduler).step()  # accelerate's wrapper would not.


def innermost(optimizer: Any) -> Any:
    """Return the optimizer inside accelerate's and DeepSpeed's wrappers."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def describe_optimizer(optimizer: Any) -> dict[str, Any]:
    """Return an optimizer's class and settings. Where its groups differ in one, the largest value stands for them."""
    inner = innermost(optimizer)
    unscaled = [group for group in getattr(inner, "param_groups", ()) if "lr_factor" not in group]
    groups = [_named({"initial_lr": group.get("lr"), **group}) for group in unscaled]
    settings: dict[str, Any] = {"optimizer": type(inner).__name__}
    for name in OptimizerSettings.NAMES:
        if values := [group[name] for group in groups if isinstance(group.get(name), int | float)]:
            settings[name] = max(values)
    return settings


def _named(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a parameter group's settings under the names that `TrainingArguments` has for them."""
    values = [group.get("initial_lr"), *group.get("betas", (None, None))[:2], *map(group.get, _GROUP_KEYS[2:])]
    return {name: value for name, value in zip(OptimizerSettings.NAMES, values, strict=True) if value is not None}


def _steps_taken(scheduler_state: Mapping[str, Any]) -> int:
    return next((scheduler_state[name] for name in _STEP_COUNTERS if name in scheduler_state), 0)
