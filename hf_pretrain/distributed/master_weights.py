"""The weights that an optimizer updates. Under DeepSpeed they are fp32 copies of the model's, in shards."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hf_pretrain.errors import notify_once


@contextlib.contextmanager
def master_weights(optimizer: Optimizer, engine: Any) -> Iterator[list[Tensor]]:
    """Yields this process's part of the weights that `optimizer` updates. The model has any changes afterwards.

    Every process must call this.

    Args:
        optimizer: The optimizer itself, inside any wrappers.
        engine: DeepSpeed's engine, or None.
    """
    wrapper: Any = getattr(engine, "optimizer", None)
    is_zero3 = hasattr(wrapper, "fp32_partitioned_groups_flat")
    if is_zero3:  # Between steps, it leaves the optimizer's groups empty.
        wrapper._clear_fp32_optimizer_param_groups()
        wrapper._set_fp32_optimizer_param_groups()
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    yield [getattr(weight, "_local_tensor", weight).detach() for weight in weights]

    if is_zero3:
        wrapper._clear_fp32_optimizer_param_groups()
        engine.empty_partition_cache()
        for index in range(len(wrapper.fp16_groups)):
            wrapper._reassign_or_swap_out_partitioned_parameters(index)
    elif hasattr(wrapper, "update_lp_params"):  # Stages 1 and 2.
        wrapper.update_lp_params()
    elif hasattr(wrapper, "fp32_groups"):  # Half precision without ZeRO.
        for weight, master in zip((w for group in wrapper.fp16_groups for w in group), weights, strict=True):
            weight.detach().copy_(master)


def step_each_group_once(optimizer: Optimizer, engine: Any) -> None:
    """Hide the empty groups from `optimizer.step`, which would count a step for them too.

    ZeRO-3 calls it once for each part of the weights, with all other groups empty.
    """
    if not hasattr(engine.optimizer, "fp32_partitioned_groups_flat"):
        return
    if len(engine.optimizer.fp16_groups) > len(optimizer.param_groups):
        notify_once("ZeRO-3 steps a group in parts, and this optimizer counts each as a step. Raise sub_group_size.")
    hidden = []

    def hide(*_: Any) -> None:
        hidden.append(optimizer.param_groups)
        optimizer.param_groups = [group for group in optimizer.param_groups if group["params"]]

    def show(*_: Any) -> None:
        optimizer.param_groups = hidden.pop()

    optimizer.register_step_pre_hook(hide)
    optimizer.register_step_post_hook(show)
