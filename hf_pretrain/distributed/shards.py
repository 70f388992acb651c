"""Weights that may be sharded over processes. Each function also takes a plain weight.

ZeRO-3 shards a model while it is built or loaded, before any trainer exists, so these need no `Engine`.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from accelerate.utils import patch_environment
from torch import Tensor, nn
from transformers.integrations import deepspeed as deepspeed_integration


def is_sharded(weight: Tensor) -> bool:
    """Whether the weight's data is absent until it is gathered."""
    return hasattr(weight, "ds_id")


def full_shape(weight: Tensor) -> torch.Size:
    return torch.Size(getattr(weight, "ds_shape", weight.shape))


def local_shard(weight: Tensor) -> Tensor:
    """The part of a weight that this process holds, under ZeRO-3 or as a DTensor."""
    return getattr(weight, "ds_tensor", getattr(weight, "_local_tensor", weight))


def full_scalar(value: Any) -> Tensor:
    """Return a number, or a tensor with one element, as a plain fp32 scalar. A norm over shards is a DTensor."""
    scalar: Any = torch.as_tensor(value).detach().float().reshape(())
    return scalar.full_tensor() if hasattr(scalar, "full_tensor") else scalar


def gathered(weights: Iterable[Tensor], *, keep_changes: bool = False) -> contextlib.AbstractContextManager[Any]:
    """Gather the weights for the length of a `with` block. Every process must call this.

    Args:
        keep_changes: Write the first process's values back into the shards afterwards.
    """
    sharded = list(filter(is_sharded, weights))
    if not sharded:
        return contextlib.nullcontext()
    from deepspeed.runtime.zero import GatheredParameters

    return GatheredParameters(sharded, modifier_rank=0 if keep_changes else None)


def shard_like(weight: Any, copy: nn.Parameter) -> nn.Parameter:
    """Shard `copy` in place if `weight` is sharded, and return it."""
    if is_sharded(weight):
        weight.convert_to_zero_parameters(param_list=[copy])
    return copy


def loads_in_shards() -> bool:
    """Whether transformers will shard the next model as it builds or loads it."""
    return deepspeed_integration.is_deepspeed_zero3_enabled()


@contextlib.contextmanager
def unsharded() -> Iterator[None]:
    """Build or load a model in full on every process, whatever the engine does to the one that trains."""
    reference = deepspeed_integration._hf_deepspeed_config_weak_ref  # Its public getter gives only the dictionary.
    deepspeed_config = reference and reference()
    deepspeed_integration.unset_hf_deepspeed_config()
    try:
        with patch_environment(fsdp_cpu_ram_efficient_loading="false"):
            yield
    finally:
        if deepspeed_config is not None:
            deepspeed_integration.set_hf_deepspeed_config(deepspeed_config)
