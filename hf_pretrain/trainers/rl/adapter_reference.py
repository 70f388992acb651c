"""The reference of a policy with an adapter: the same model, with the adapter as it was at the start."""

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hf_pretrain.distributed.shards import gathered
from hf_pretrain.errors import notify_once
from hf_pretrain.files.side_files import restore_side_file, write_side_file

# These take a new adapter's weights out of the model's own, which alone are then another model.
_MOVING_INITIALIZATIONS = ("pissa", "olora", "corda", "loftq", "lora_ga")


class AdapterReference:
    """Switches a new adapter off, or puts frozen copies in the place of a trained one's modules.

    The copies are no part of the model, so no engine shards or saves them, and every process holds them in full.

    Args:
        model: A peft model that no engine has wrapped yet.
        is_new: Whether the adapter was made for this run.
    """

    def __init__(self, model: Any, is_new: bool) -> None:
        self._switches_off = is_new and not any(map(_changes_base_model, model.peft_config.values()))
        # Even a new adapter needs them, to resume a run that began with a trained one. They wait on the host.
        originals = dict(_modules_that_train(model))
        weights = dict.fromkeys(weight for module in originals.values() for weight in module.parameters())
        values = list(map(_whole_copy, weights))
        if dist.is_initialized() and not self._switches_off:
            dist.broadcast_object_list(values)  # The first process's count, as for the model. Others may have none.
        frozen = {id(weight): nn.Parameter(each, False) for weight, each in zip(weights, values, strict=True)}
        self._copies = copy.deepcopy(originals, frozen)

    @contextlib.contextmanager
    def in_place_of(self, model: Any, device: torch.device) -> Iterator[None]:
        """Make the model the reference for a `with` block."""
        with contextlib.ExitStack() as stack:
            if self._switches_off:
                stack.enter_context(model.disable_adapter())
            else:
                for path, frozen in self._copies.items():
                    original = model.get_submodule(path)
                    weight = next(original.parameters())  # An engine may have cast it, or offloaded it.
                    stack.callback(model.set_submodule, path, original)
                    model.set_submodule(path, frozen.to(device if weight.is_cpu else weight.device, weight.dtype))
            yield

    def save(self, path: Path) -> None:
        """Write the copies, if they are the reference."""
        if not self._switches_off:
            write_side_file(path, self._weights())

    def load(self, path: Path) -> None:
        """Go on with the reference of the run that `save` was called for. No file means an adapter that is off."""
        if path.is_file():
            restore_side_file(path, self._weights())
        elif not self._switches_off:
            notify_once(f"{path.parent} has no copy of the adapter, so the reference is the model without it.")
        self._switches_off = not path.is_file()

    def _weights(self) -> dict[str, nn.Parameter]:
        return {name: weight for path, part in self._copies.items() for name, weight in part.named_parameters(path)}


def _changes_base_model(config: Any) -> bool:
    """Whether an adapter changes the model's own weights, so that switching it off does not bring the model back."""
    moves_weights = str(getattr(config, "init_lora_weights", "")).lower().startswith(_MOVING_INITIALIZATIONS)
    return moves_weights or getattr(config, "bias", "none") != "none"


def _modules_that_train(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the outermost modules that have a trainable weight of their own, with their paths."""
    for name, child in module.named_children():
        if any(weight.requires_grad for weight in child.parameters(recurse=False)):
            yield prefix + name, child
        else:
            yield from _modules_that_train(child, f"{prefix}{name}.")


def _whole_copy(weight: nn.Parameter) -> Tensor:
    with gathered([weight]):
        return torch.empty_like(weight, device="cpu") if weight.is_meta else weight.detach().clone().cpu()
