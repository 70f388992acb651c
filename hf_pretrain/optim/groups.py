"""Gives some of a model's weights a multiple of the learning rate, in any optimizer."""

from collections import defaultdict
from collections.abc import Callable

from torch import nn
from torch.optim import Optimizer


def scale_rates(optimizer: Optimizer, model: nn.Module, factor_of: Callable[[str], float]) -> None:
    """Move each weight whose name has a factor other than 1 into a new group, which records it as `lr_factor`.

    Call it before the optimizer has a scheduler.
    """
    factors = {weight: factor_of(name) for name, weight in model.named_parameters()}
    for group in list(optimizer.param_groups):
        by_factor = defaultdict(list)
        for weight in group["params"]:
            by_factor[factors.get(weight, 1)].append(weight)
        group["params"] = by_factor.pop(1, [])
        for factor, weights in by_factor.items():
            optimizer.add_param_group(group | {"params": weights, "lr": group["lr"] * factor, "lr_factor": factor})
