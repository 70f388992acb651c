"""Builds the frozen reference model for the KL penalty, and shares the policy's frozen lower layers with it.

The frozen lower layers are the trunk. Sampling records the trunk's output, and later passes of the policy and the
reference replay it. This works for any architecture: the layers are the largest `nn.ModuleList`, and the embeddings
are whatever runs before them.
"""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_pretrain.distributed.shards import full_shape, gathered, shard_like
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.fastpaths.patching import swapped

_FROZEN_HERE = "_frozen_lower_layer"  # Marks the weights that `freeze_lower_layers` froze, for `thaw`.


@dataclass(frozen=True)
class Trunk:
    """Locates the frozen lower layers. It holds no modules, so it serves both the policy and the reference."""

    stack: str  # The path of the model's list of layers, such as "model.layers".
    depth: int  # How many of them are frozen.
    tuple_length: int | None  # The length of the tuple that a layer returns, or None if it returns a tensor.

    def layers(self, model: nn.Module) -> list[nn.Module]:
        return list(model.get_submodule(self.stack).children())[: self.depth]

    @contextlib.contextmanager
    def recording(self, model: nn.Module, outputs: list[Tensor]) -> Iterator[None]:
        """Append the trunk's output (batch, length, hidden) to `outputs` in each forward pass of the block."""

        def record(module: nn.Module, inputs: Any, output: Any) -> None:
            outputs.append((output if isinstance(output, Tensor) else output[0]).clone())

        with self.layers(model)[-1].register_forward_hook(record):
            yield

    @contextlib.contextmanager
    def replaying(self, model: nn.Module, hidden: Tensor) -> Iterator[None]:
        """Skip the trunk's layers in the block, and use `hidden` (batch, length, hidden) as their output."""

        def replay(*args: Any, **kwargs: Any) -> Any:
            return hidden if self.tuple_length is None else (hidden, *[None] * (self.tuple_length - 1))

        with contextlib.ExitStack() as stack:
            for layer in self.layers(model):
                stack.enter_context(swapped(layer, "forward", replay))
            yield


def freeze_lower_layers(model: PreTrainedModel, unfrozen: int) -> Trunk | None:
    """Freeze the embeddings and all but the top `unfrozen` layers. Returns None if no layer is frozen.

    The final norm still trains, and so does the output layer unless it is tied to the embeddings.
    """
    name, stack = _find_stack(model)
    if unfrozen > len(stack):
        notify_once(f"num_layers_unfrozen is {unfrozen}, and the model has {len(stack)}. Only embeddings are frozen.")
    depth = max(len(stack) - unfrozen, 0)
    below, output = _run_to_first_layer(model, stack)
    for weight in (*below, *stack[:depth].parameters()):
        if weight.requires_grad:
            setattr(weight.requires_grad_(False), _FROZEN_HERE, True)
    return Trunk(name, depth, None if isinstance(output, Tensor) else len(output)) if depth else None


def thaw(model: nn.Module) -> None:
    """Undo `freeze_lower_layers`. Weights that the user froze stay frozen."""
    for weight in model.parameters():
        if vars(weight).pop(_FROZEN_HERE, False):
            weight.requires_grad_(True)


def frozen_copy(model: PreTrainedModel, trunk: Trunk | None) -> PreTrainedModel:
    """Return the reference model. It copies the trainable weights, shares the rest, and has empty trunk layers."""
    return _copy(model, trunk, {id(weight): _frozen(weight) for weight in model.parameters() if weight.requires_grad})


def _copy(model: PreTrainedModel, trunk: Trunk | None, new_weights: dict[int, nn.Parameter]) -> PreTrainedModel:
    """Copy the modules, and empty the trunk's layers. A weight is shared unless its id is in `new_weights`."""
    # As deepcopy's memo, this decides what takes the place of each object.
    configs = model.config, model.config.get_text_config()
    shared: dict[int, Any] = {id(each): each for each in (*configs, *model.parameters())}
    reference = copy.deepcopy(model, shared | new_weights)
    if trunk:
        for layer in trunk.layers(reference):
            for name, _ in [*layer.named_children(), *layer.named_parameters(recurse=False)]:
                delattr(layer, name)
    return reference.eval()


@torch.no_grad()
def trunk_can_be_replayed(model: PreTrainedModel, trunk: Trunk, vocab_size: int) -> bool:
    """Check on a few tokens that a copy with empty trunk layers, given the trunk's output, gives the policy's logits.

    It does not if layers pass on more than hidden states, such as shared keys or a router's state.
    """
    ids = some_tokens(vocab_size, model.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    outputs: list[Tensor] = []
    with trunk.recording(model, outputs):
        expected = model.eval()(**inputs).logits
    if len(outputs) != 1 or outputs[0].shape[:2] != ids.shape:
        return False
    reference = _copy(model, trunk, {})
    try:
        with trunk.replaying(reference, outputs[0]):
            return torch.allclose(reference(**inputs).logits, expected, atol=1e-6)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):  # The model needs more of the emptied layers.
        return False


def some_tokens(vocab_size: int, device: torch.device) -> Tensor:
    """Return token ids of shape (1, 4), for trying a shortcut before relying on it."""
    return torch.tensor([[5, 3, 7, 4]], device=device) % vocab_size


def _frozen(weight: nn.Parameter) -> nn.Parameter:
    """Copy one weight, and shard the copy like it. Going one by one, no process ever holds the full model."""
    with gathered([weight]):
        frozen = nn.Parameter(weight.detach().clone(), requires_grad=False)
    return shard_like(weight, frozen)


def _find_stack(model: PreTrainedModel) -> tuple[str, nn.ModuleList]:
    """Return the path and the module of the list of layers that has the most weights."""
    stacks = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList) and module}
    if not stacks:
        raise InputError(f"{type(model).__name__} has no list of layers to freeze. Set num_layers_unfrozen to -1.")
    name = max(stacks, key=lambda name: sum(full_shape(weight).numel() for weight in stacks[name].parameters()))
    return name, stacks[name]


class _ReachedLayer(Exception):
    """Ends a forward pass early, and carries the first layer's output."""


@torch.no_grad()
def _run_to_first_layer(model: PreTrainedModel, stack: nn.ModuleList) -> tuple[list[nn.Parameter], Any]:
    """Run the model through its first layer. Return the weights used before it, and its output."""
    used: list[nn.Parameter] = []
    in_stack, later = set(stack.parameters()), set(stack[1:].parameters()) - set(stack[0].parameters())

    def stop(module: nn.Module, inputs: Any, output: Any) -> None:
        raise _ReachedLayer(output)

    with contextlib.ExitStack() as context:
        context.enter_context(gathered(weight for weight in model.parameters() if weight not in later))
        for module in model.modules():
            context.enter_context(module.register_forward_pre_hook(lambda each, _: used.extend(each.parameters(False))))
        context.enter_context(stack[0].register_forward_hook(stop))
        ids = torch.zeros(1, 2, dtype=torch.long, device=model.device)
        try:
            model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
        except _ReachedLayer as reached:
            return [weight for weight in used if weight not in in_stack], reached.args[0]
    raise InputError(f"{type(model).__name__} does not run its layers in order. Set num_layers_unfrozen to -1.")
