"""State tuning of RWKV-7: freeze the model, and learn the state from which each layer starts a document.

The states are weights of the model, so `save_pretrained` and `hf-pretrain convert` write the two merged. Alone, they
are a `.pth` of `blocks.N.att.time_state`, (heads, value, key), as RWKV-PEFT writes it.
"""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hf_pretrain.distributed.shards import gathered, shard_like
from hf_pretrain.errors import InputError
from hf_pretrain.files.writing import move_into_place, staging_for
from hf_pretrain.formats.loading import load_tensors
from hf_pretrain.formats.reading import require_shapes
from hf_pretrain.formats.rwkv7_pth import without_wrappers, write_states
from hf_pretrain.models.rwkv7_layers import TimeMix

_CURE = "Give the states that were tuned for this model."


def tune_states(model: Any) -> Any:
    """Freeze every weight but the start states, which begin at zero if the model has none yet. Return the model."""
    states = _add_states(model)
    model.requires_grad_(False)
    for state in states.values():
        state.requires_grad_()
    return model


def save_states(model: Any, path: str | os.PathLike[str]) -> None:
    """Write the start states alone to a `.pth` file. The model must not be sharded."""
    path = Path(path).expanduser()
    if not getattr(model.config, "has_start_states", False):
        raise InputError("This model has no start states to save. Call tune_states or load_states first.")
    with staging_for(path.parent) as staged:
        write_states(model, None, staged / path.name)
        move_into_place(staged, path.parent, replaces=())


@torch.no_grad()
def load_states(model: Any, path: str | os.PathLike[str]) -> Any:
    """Merge the start states from a `.pth`, of states alone or of a whole model, into `model`. Return the model."""
    layers, path = _layers(model), Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"{path}: no such file. {_CURE}")
    tensors = without_wrappers(load_tensors(path, _CURE))
    saved = {key: tensor for key, tensor in tensors.items() if key.endswith(".time_state")}
    needed = {key: torch.empty(*layer.heads, layer.heads[1], device="meta") for key, layer in layers.items()}
    require_shapes(path, saved, needed, _CURE)
    for key, state in _add_states(model).items():
        with gathered([state], keep_changes=True):
            state.copy_(saved[key])
    return model


def _layers(model: nn.Module) -> dict[str, TimeMix]:
    """Return the time-mixes, each under the name of its state in a file."""
    layers = [module for module in model.modules() if isinstance(module, TimeMix)]
    if not layers:
        raise InputError(f"State tuning is for RWKV-7, and this is a {type(model).__name__}.")
    return {f"blocks.{index}.att.time_state": layer for index, layer in enumerate(layers)}


def _add_states(model: Any) -> dict[str, nn.Parameter]:
    """Give each layer a start state of zeros unless it has one, and return them all."""
    states = {}
    for key, layer in _layers(model).items():
        if layer.time_state is None:
            zeros = torch.zeros(*layer.heads, layer.heads[1], dtype=layer.r_k.dtype, device=layer.r_k.device)
            layer.time_state = shard_like(layer.r_k, nn.Parameter(zeros))
        states[key] = layer.time_state
    model.config.has_start_states = True
    return states
