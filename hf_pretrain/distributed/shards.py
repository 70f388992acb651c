"""Weights that may be sharded over processes. Each function also takes a plain weight.

ZeRO-3 shards a model while it is built or loaded, before any trainer exists, so these need no `Engine`. FSDP cuts a
weight along its first dimension, as `torch.chunk` does, so the last processes may get fewer rows, or none.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate.utils import patch_environment
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers.integrations import deepspeed as deepspeed_integration

SHARD_DIMENSION = "shards"
"""The last dimension of `FSDPEngine`'s mesh. The name tells its weights from those of tensor parallelism."""

_keeping_whole = ContextVar("keeping_whole", default=False)


def is_sharded(weight: Tensor) -> bool:
    """Whether the weight's data is absent until it is gathered."""
    return hasattr(weight, "ds_id") or is_row_sharded(weight)


def is_row_sharded(weight: Tensor) -> bool:
    """Whether FSDP has sharded the weight."""
    return isinstance(weight, DTensor) and SHARD_DIMENSION in (weight.device_mesh.mesh_dim_names or ())


def is_plain_when_called(weight: Tensor) -> bool:
    """Whether the weight is an ordinary tensor inside its layer's forward pass, and not quantized or split."""
    return type(weight.data) is Tensor or is_row_sharded(weight)


def has_sharded_layers(model: nn.Module) -> bool:
    """Whether FSDP has sharded the model, even if its weights are gathered at the moment."""
    return isinstance(model, FSDPModule)


def own_rows(whole: Tensor, mesh: DeviceMesh) -> Tensor:
    """Return a view of the rows that FSDP gives this process."""
    count = math.ceil(len(whole) / mesh.shape[-1])
    return whole[mesh.get_local_rank(SHARD_DIMENSION) * count :][:count]


def to_owners(shards: Tensor, rows: int, mesh: DeviceMesh) -> Tensor:
    """Deal out sharded matrices of `rows` rows, each to one process: (count, own rows, n) -> (owned, rows, n).

    `from_owners` undoes it. Every process must call both.
    """
    size = mesh.shape[-1]
    share, height = math.ceil(len(shards) / size), math.ceil(rows / size)
    padded = F.pad(shards.to(mesh.device_type), (0, 0, 0, height - shards.shape[1], 0, share * size - len(shards)))
    parts = _exchanged(padded.unflatten(0, (size, share)), mesh)
    owned = len(shards[mesh.get_local_rank(SHARD_DIMENSION) * share :][:share])
    return parts.transpose(0, 1).flatten(1, 2)[:owned, :rows]


def from_owners(matrices: Tensor, count: int, mesh: DeviceMesh) -> Tensor:
    """Shard the `count` matrices that the processes own: (owned, rows, n) -> (count, own rows, n)."""
    size, rows = mesh.shape[-1], matrices.shape[1]
    share, height = math.ceil(count / size), math.ceil(rows / size)
    padded = F.pad(matrices, (0, 0, 0, height * size - rows, 0, share - len(matrices)))
    parts = _exchanged(padded.unflatten(1, (size, height)).transpose(0, 1), mesh)
    return parts.flatten(0, 1)[:count, : len(own_rows(torch.empty(rows, device="meta"), mesh))]


def _exchanged(parts: Tensor, mesh: DeviceMesh) -> Tensor:
    """Send `parts[i]` to the group's process i, and return what each has sent here."""
    parts = parts.contiguous()
    received = torch.empty_like(parts)
    dist.all_to_all_single(received, parts, group=mesh.get_group(SHARD_DIMENSION))
    return received


def whole_tensor(tensor: Tensor) -> Tensor:
    """Gather a DTensor, on its mesh's device even if it is offloaded. Every process must call this."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    on_device: Any = tensor.detach().to(tensor.device_mesh.device_type)
    return on_device.full_tensor()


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
    """Let torch's operations see the whole weights, as they always do a DTensor. Every process must call this.

    Args:
        keep_changes: Write the first process's values back into the shards afterwards.
    """
    sharded = [weight for weight in weights if is_sharded(weight) and not is_row_sharded(weight)]
    if not sharded:
        return contextlib.nullcontext()
    from deepspeed.runtime.zero import GatheredParameters

    return GatheredParameters(sharded, modifier_rank=0 if keep_changes else None)


@contextlib.contextmanager
def editing_whole(module: nn.Module, weights: Iterable[Tensor]) -> Iterator[None]:
    """Give the module plain, whole tensors for these of its weights, and write them back into the shards afterwards.

    Every process must make the same changes.
    """
    weights = list(weights)
    wholes = {each: nn.Parameter(whole_tensor(each), each.requires_grad) for each in filter(is_row_sharded, weights)}
    places: list[tuple[Any, str, Any]] = [
        (part._parameters, name, weight)
        for part in module.modules()
        for name, weight in part._parameters.items()
        if weight in wholes
    ]
    for parameters, name, weight in places:
        parameters[name] = wholes[weight]
    try:
        with gathered(weights, keep_changes=True):
            yield
    finally:
        for parameters, name, weight in places:
            local_shard(weight).detach().copy_(own_rows(parameters[name].detach(), weight.device_mesh))
            parameters[name] = weight


def shard_like(weight: Any, copy: nn.Parameter) -> nn.Parameter:
    """Return `copy`, sharded if `weight` is. A copy of a DTensor is one already."""
    if hasattr(weight, "shard_alike"):  # A `PendingWeight`.
        return nn.Parameter(weight.shard_alike(copy.detach()), copy.requires_grad)
    if is_sharded(weight) and not is_row_sharded(weight):
        weight.convert_to_zero_parameters(param_list=[copy])
    return copy


def loads_in_shards() -> bool:
    """Whether transformers will shard the next model as it builds or loads it."""
    return deepspeed_integration.is_deepspeed_zero3_enabled()


def keeps_models_whole() -> bool:
    """Whether this is inside `unsharded`."""
    return _keeping_whole.get()


@contextlib.contextmanager
def unsharded() -> Iterator[None]:
    """Build or load a model in full on every process, whatever the engine does to the one that trains."""
    reference = deepspeed_integration._hf_deepspeed_config_weak_ref  # Its public getter gives only the dictionary.
    deepspeed_config = reference and reference()
    deepspeed_integration.unset_hf_deepspeed_config()
    before = _keeping_whole.set(True)
    try:
        with patch_environment(fsdp_cpu_ram_efficient_loading="false"):
            yield
    finally:
        _keeping_whole.reset(before)
        if deepspeed_config is not None:
            deepspeed_integration.set_hf_deepspeed_config(deepspeed_config)
