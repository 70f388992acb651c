"""Building or loading a model for FSDP, with no process holding more than its own shards and one whole weight.

Each process runs the model's ordinary constructor or `from_pretrained`. Every weight that a module registers becomes a
`PendingWeight`, which keeps only the process's own rows, and is whole only for the length of one operation. Random
numbers are drawn as in a single process, so a seed gives the same model on any number. A model that is initialized in
shards, after the meta device, would be another one for each number.
"""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import patch_environment
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import TrainingArguments

from hf_pretrain.distributed.fsdp_settings import fsdp_settings
from hf_pretrain.distributed.shards import keeps_models_whole, own_rows
from hf_pretrain.ops.cpu_runtime import release_freed_memory

aten = torch.ops.aten
_OVERWRITING = (aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_)  # They need nothing gathered.
_BYTES_WORTH_RELEASING = 2**20

_recipe_mesh: DeviceMesh | None = None


def note_recipe_arguments(args: TrainingArguments) -> None:
    """Make `args` the default of `built_in_shards`."""
    global _recipe_mesh
    _recipe_mesh = _mesh_of(args)


@contextlib.contextmanager
def built_in_shards(args: TrainingArguments | None = None) -> Iterator[None]:
    """Under FSDP, shard the weights of a model that is built or loaded inside. Otherwise do nothing.

    Every process must run the same code, from the same seed, on that model until a trainer has started with it.

    Args:
        args: By default, those that `parse_arguments` returned.
    """
    mesh = _recipe_mesh if args is None else _mesh_of(args)
    if mesh is None or keeps_models_whole():
        yield
        return

    def shard(module: nn.Module, name: str, weight: nn.Parameter) -> None:
        if type(weight) is nn.Parameter and weight.is_cpu and weight.ndim:
            if weight.nbytes >= _BYTES_WORTH_RELEASING:  # Or the heap would keep the room of every whole weight.
                release_freed_memory()
            pending = nn.Parameter(PendingWeight.of(weight.detach(), mesh), weight.requires_grad)
            vars(pending).update(vars(weight))
            torch.utils.swap_tensors(weight, pending)  # In place, since the constructor may use it again.

    # transformers would read all tensors ahead in threads, or read them on one process of each machine alone.
    with (
        register_module_parameter_registration_hook(shard),
        patch_environment(hf_deactivate_async_load="1", fsdp_cpu_ram_efficient_loading="false"),
    ):
        yield
    release_freed_memory()


def _mesh_of(args: TrainingArguments) -> DeviceMesh | None:
    settings = fsdp_settings(args)
    return None if settings is None else settings.mesh


@dataclass(eq=False)
class _Rows:
    """This process's rows of one weight, in host memory. The weight and all its views share them."""

    mesh: DeviceMesh
    outline: Tensor
    """The whole weight, on the meta device."""
    values: Tensor

    def gather(self) -> Tensor:
        placements = [*[Replicate()] * (self.mesh.ndim - 1), Shard(0)]
        shape, stride = self.outline.shape, self.outline.stride()
        return DTensor.from_local(self.values, self.mesh, placements, shape=shape, stride=stride).full_tensor().cpu()


class PendingWeight(Tensor):
    """A weight, or a view of one, that acts as a whole CPU tensor and is stored in shards."""

    rows: _Rows

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, rows: _Rows, view: Tensor) -> "PendingWeight":
        weight: Any = Tensor._make_wrapper_subclass(
            cls, view.shape, view.stride(), view.storage_offset(), dtype=view.dtype, device=torch.device("cpu")
        )
        weight.rows = rows
        return weight

    @classmethod
    def of(cls, whole: Tensor, mesh: DeviceMesh) -> "PendingWeight":
        outline = torch.empty(whole.shape, dtype=whole.dtype, device="meta")
        values = own_rows(whole, mesh).clone(memory_format=torch.contiguous_format)
        return cls(_Rows(mesh, outline, values), outline)

    def shard_alike(self, whole: Tensor) -> "PendingWeight":
        return self.of(whole, self.rows.mesh)

    def padded(self, mesh: DeviceMesh, device: torch.device) -> Tensor:
        """Return a plain tensor of the whole shape, in which only this process's rows on `mesh` are sure to be set."""
        if mesh != self.rows.mesh or not self._is_whole():
            return self.detach().clone().to(device)
        whole = torch.empty(self.shape, dtype=self.dtype, device=device)
        own_rows(whole, mesh).copy_(self.rows.values)
        return whole

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        pending = value if isinstance(value, PendingWeight) else self.shard_alike(value.detach())
        torch._C.TensorBase.data.__set__(self, pending)  # type: ignore[attr-defined]
        self.rows = pending.rows

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        rows = _Rows(self.rows.mesh, self.rows.outline, self.rows.values.clone())
        twin = PendingWeight(rows, self).requires_grad_(self.requires_grad)
        vars(twin).update(copy.copy(vars(self)), rows=rows)
        return twin

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"PendingWeight(shape={tuple(self.shape)}, dtype={self.dtype})"

    def _is_whole(self) -> bool:
        return self.shape == self.rows.outline.shape and self.is_contiguous() and not self.storage_offset()

    def _view_of(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0] if args else None, kwargs or {}
        if func.is_view and isinstance(first, cls):
            views = func(first._view_of(first.rows.outline), *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda view: cls(first.rows, view), views)

        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        wholes: dict[_Rows, Tensor] = {}
        if func.overloadpacket in _OVERWRITING and operands[-1] is first and first._is_whole():
            wholes[first.rows] = torch.empty(first.shape, dtype=first.dtype)
        for operand in operands:
            if operand.rows not in wholes:
                wholes[operand.rows] = operand.rows.gather()
        plain = tree_map_only(cls, lambda operand: operand._view_of(wholes[operand.rows]), (args, kwargs))
        result = func(*plain[0], **plain[1])
        if func._schema.is_mutable:
            for rows, whole in wholes.items():
                rows.values.copy_(own_rows(whole, rows.mesh))
        return first if args and result is plain[0][0] else result
