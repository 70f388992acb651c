"""Weights and optimizer state in `torch.distributed.checkpoint`'s format, which loads on any number of processes.

The folders and names are accelerate's, so its `merge-weights` reads these checkpoints, and its own load here. torch
unpickles a checkpoint's metadata and every item that is no tensor. Here neither can run code.
"""

import io
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta, TensorStorageMetadata
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.optim import Optimizer
from transformers.trainer import OPTIMIZER_NAME, OPTIMIZER_NAME_BIN

from hf_pretrain.errors import InputError

WEIGHTS_FOLDER, OPTIMIZER_FOLDER = "pytorch_model_fsdp_0", "optimizer_0"
_OTHER_MODEL = "Build the model as it was when this was saved."
_METADATA_TYPES = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
}


def sharded_state(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """Return what a checkpoint holds, by folder, without a copy. Weights are known by name."""
    names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
    groups = [group | {"params": [names[weight] for weight in group["params"]]} for group in optimizer.param_groups]
    state = {names[weight]: values for weight, values in optimizer.state.items()}
    return {
        WEIGHTS_FOLDER: {"model": {name: tensor.detach() for name, tensor in saved_tensors(model).items()}},
        OPTIMIZER_FOLDER: {"optimizer": {"state": state, "param_groups": groups}},
    }


def write_sharded(state: Mapping[str, Any], checkpoint: Path, group: dist.ProcessGroup | None = None) -> None:
    """Write `sharded_state`'s result. Every process must call this, and each writes its own shards."""
    for folder, contents in state.items():
        dcp.save(contents, storage_writer=_Writer(checkpoint / folder), process_group=group)


def saved_tensors(model: Any) -> dict[str, Tensor]:
    """Return the weights and buffers that resuming needs, each under one name. An adapter's frozen base is left out."""
    adapters = [f".{name}." for name in getattr(model, "peft_config", ())]
    found: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        if not (adapters and is_frozen) or any(adapter in f"{name}." for adapter in adapters):
            found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


def load_weights(model: nn.Module, checkpoint: Path) -> None:
    """Overwrite the model's weights, sharded or not. Each process reads only what it holds."""
    folder = checkpoint / WEIGHTS_FOLDER
    saved = _Reader(folder).read_metadata().state_dict_metadata
    wanted = {}
    for name, tensor in saved_tensors(model).items():
        # accelerate saves an adapter's weights without the adapter's name.
        key = f"model.{name}" if f"model.{name}" in saved else f"model.{name.replace('.default', '')}"
        entry = saved.get(key)
        if not isinstance(entry, TensorStorageMetadata) or entry.size != tensor.shape:
            raise InputError(f"{checkpoint}: has no {name} of shape {tuple(tensor.shape)}. {_OTHER_MODEL}")
        wanted[key] = tensor.detach()
    if left_over := saved.keys() - wanted.keys() - {f"model.{name}" for name in model.state_dict()}:
        raise InputError(f"{checkpoint}: has {min(left_over)[len('model.') :]}, which the model lacks. {_OTHER_MODEL}")
    _read(wanted, folder)


def has_fsdp_optimizer(checkpoint: Path) -> bool:
    """Whether the optimizer's state is in shards, or in the file into which accelerate gathers them."""
    return (checkpoint / OPTIMIZER_FOLDER).is_dir() or (checkpoint / OPTIMIZER_NAME_BIN).is_file()


def load_optimizer(model: nn.Module, optimizer: Optimizer, checkpoint: Path) -> None:
    """Load the optimizer's state, from shards or from the one file that a run without sharding writes."""
    if (checkpoint / OPTIMIZER_FOLDER).is_dir():
        saved = _read_sharded_optimizer(checkpoint / OPTIMIZER_FOLDER, dict(model.named_parameters()))
    else:
        name = OPTIMIZER_NAME_BIN if (checkpoint / OPTIMIZER_NAME_BIN).is_file() else OPTIMIZER_NAME
        saved = torch.load(checkpoint / name, map_location="cpu", weights_only=True, mmap=True)
    keys, weights = (
        [group["params"] for group in groups] for groups in (saved["param_groups"], optimizer.param_groups)
    )
    if list(map(len, keys)) != list(map(len, weights)):
        raise InputError(f"{checkpoint}: its optimizer trained other weights than this one does. {_OTHER_MODEL}")
    for group_keys, group_weights in zip(keys, weights, strict=True):
        for key, weight in zip(group_keys, group_weights, strict=True):
            if state := saved["state"].get(key):
                saved["state"][key] = {name: _placed_like(weight, value) for name, value in state.items()}
    optimizer.load_state_dict(saved)


def _read_sharded_optimizer(folder: Path, weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the optimizer's state dict. The metadata says what is in it, which a new optimizer does not know yet."""
    metadata = _Reader(folder).read_metadata()
    paths, items = metadata.planner_data, dict[str, Any]()
    for key, entry in metadata.state_dict_metadata.items():
        items[key] = None
        if isinstance(entry, TensorStorageMetadata):
            weight, dtype = weights.get(paths[key][2]), entry.properties.dtype
            if weight is not None and weight.shape == entry.size:
                items[key] = torch.empty_like(weight, dtype=dtype)
            else:
                items[key] = torch.empty(entry.size, dtype=dtype)
    _read(items, folder)
    parts: dict[str, dict[Any, Any]] = {"state": {}, "param_groups": {}}
    for key, value in items.items():
        _, part, owner, name = paths[key]
        parts[part].setdefault(owner, {})[name] = value
    return {"state": parts["state"], "param_groups": [group for _, group in sorted(parts["param_groups"].items())]}


def _placed_like(weight: Tensor, value: Any) -> Any:
    """Return a piece of a weight's optimizer state, sharded as the weight is if it has that shape."""
    if type(value) is not Tensor or not isinstance(weight, DTensor):
        return value
    if not value.ndim:
        return value.clone()  # A step count, which must not keep the file mapped.
    placements = weight.placements if value.shape == weight.shape else [Replicate()] * weight.device_mesh.ndim
    return distribute_tensor(value, weight.device_mesh, placements, src_data_rank=None).to(weight.device, copy=True)


def _read(items: dict[str, Any], folder: Path) -> None:
    """Fill the tensors among `items`, and replace the other values."""
    planner = _Planner(flatten_state_dict=False)
    try:
        with warnings.catch_warnings(action="ignore"):  # torch remarks on loading without collectives.
            dcp.load(items, storage_reader=_Reader(folder), planner=planner, no_dist=True)
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        if isinstance(cause, KeyboardInterrupt | MemoryError | torch.OutOfMemoryError):
            raise cause from None
        raise _unreadable(folder, cause) from error
    items.update(planner.state_dict)


def _unreadable(place: Path, cause: BaseException) -> InputError:
    return InputError(f"{place}: is damaged ({type(cause).__name__}). Resume from another checkpoint.")


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> StorageMeta:
        return StorageMeta()  # torch would record the folder's path, and a checkpoint may be published.


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        path = Path(self.path, ".metadata")
        try:
            with path.open("rb") as file:
                metadata = _MetadataUnpickler(file).load()
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except Exception as error:  # Unpickling a damaged file can raise nearly anything.
            raise _unreadable(path, error) from error
        if not isinstance(metadata, Metadata):
            raise InputError(f"{path}: is not the metadata of a sharded checkpoint.")
        return metadata


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_TYPES.get(module, ()):
            raise InputError(f"would run {module}.{name}, which is no part of a checkpoint, so it is not loaded.")
        return super().find_class(module, name)


class _Planner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        self.state_dict[read_item.dest_index.fqn] = torch.load(value, weights_only=True)
