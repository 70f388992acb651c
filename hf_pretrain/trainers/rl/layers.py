"""Finds a model's stack of layers, freezes its lower part, and replays what that part computed.

No architecture is named. The stack is the largest list of modules, and what lies beneath it is whatever runs before it.
"""

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedModel

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.fastpaths.patching import swapped

_FROZEN_HERE = "_frozen_for_ppo"


@dataclass(frozen=True)
class Trunk:
    """The frozen layers. It holds no modules, and so serves the policy and its reference alike."""

    stack: str
    depth: int
    tuple_length: int | None  # Of what a layer returns. None where that is a bare tensor.

    def layers(self, model: nn.Module) -> list[nn.Module]:
        return list(model.get_submodule(self.stack).children())[: self.depth]

    @contextlib.contextmanager
    def recording(self, model: nn.Module, outputs: list[Tensor]) -> Iterator[None]:
        def record(module: nn.Module, inputs: Any, output: Any) -> None:
            outputs.append((output if isinstance(output, Tensor) else output[0]).clone())

        with self.layers(model)[-1].register_forward_hook(record):
            yield

    @contextlib.contextmanager
    def replaying(self, model: nn.Module, hidden: Tensor) -> Iterator[None]:
        def replay(*args: Any, **kwargs: Any) -> Any:
            return hidden if self.tuple_length is None else (hidden, *[None] * (self.tuple_length - 1))

        with contextlib.ExitStack() as stack:
            for layer in self.layers(model):
                stack.enter_context(swapped(layer, "forward", replay))
            yield


def freeze_lower_layers(model: PreTrainedModel, unfrozen: int) -> Trunk | None:
    """Leaves the top layers to train, with the final norm and the output layer, unless that is tied to the input."""
    name, stack = _find_stack(model)
    if unfrozen > len(stack):
        notify_once(
            f"num_layers_unfrozen is {unfrozen}, and the model has {len(stack)}. Only its embeddings are frozen."
        )
    depth = max(len(stack) - unfrozen, 0)
    beneath, output = _run_to_first_layer(model, stack)
    for weight in (*beneath, *stack[:depth].parameters()):
        if weight.requires_grad:
            setattr(weight.requires_grad_(False), _FROZEN_HERE, True)
    return Trunk(name, depth, None if isinstance(output, Tensor) else len(output)) if depth else None


def thaw(model: nn.Module) -> None:
    """Undoes `freeze_lower_layers`. What the user froze stays frozen."""
    for weight in model.parameters():
        if vars(weight).pop(_FROZEN_HERE, False):
            weight.requires_grad_(True)


@contextlib.contextmanager
def checkpointing_without_dropout(model: nn.Module) -> Iterator[None]:
    """transformers checkpoints a layer only in training mode, and PPO keeps the model in evaluation mode."""

    def checkpointed(layer: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
        if args and args[0].is_leaf:  # Or the reentrant kind would give the layer's weights no gradient.
            args = args[0].detach().requires_grad_(), *args[1:]
        return layer._gradient_checkpointing_func(functools.partial(forward, **kwargs), *args)

    with contextlib.ExitStack() as stack:
        for layer in model.modules() if torch.is_grad_enabled() else ():
            if getattr(layer, "gradient_checkpointing", False) and isinstance(layer, GradientCheckpointingLayer):
                stack.enter_context(swapped(layer, "forward", functools.partial(checkpointed, layer, layer.forward)))
        yield


def gathered(weights: Iterable[nn.Parameter]) -> contextlib.AbstractContextManager[Any]:
    """Makes weights whole that ZeRO-3 sharded as they were built."""
    if not (sharded := [weight for weight in weights if hasattr(weight, "ds_id")]):
        return contextlib.nullcontext()
    from deepspeed.runtime.zero import GatheredParameters

    return GatheredParameters(sharded)


def _find_stack(model: PreTrainedModel) -> tuple[str, nn.ModuleList]:
    stacks = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList) and module}
    if not stacks:
        raise InputError(f"{type(model).__name__} has no list of layers to freeze. Set num_layers_unfrozen to -1.")
    name = max(stacks, key=lambda name: sum(getattr(w, "ds_numel", w.numel()) for w in stacks[name].parameters()))
    return name, stacks[name]


class _ReachedLayer(Exception):
    pass


@torch.no_grad()
def _run_to_first_layer(model: PreTrainedModel, stack: nn.ModuleList) -> tuple[list[nn.Parameter], Any]:
    """The weights outside the stack that have been used by then, and what the layer returns."""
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
    raise InputError(f"{type(model).__name__} does not run its layers in turn. Set num_layers_unfrozen to -1.")


# The frozen model that the KL penalty measures against.


def frozen_copy(model: PreTrainedModel, trunk: Trunk | None) -> PreTrainedModel:
    """Only weights that will train are copied. The others are shared, and the trunk's layers are left empty."""
    replacements: dict[int, Any] = {id(model.config): model.config}
    for weight in model.parameters():
        replacements[id(weight)] = _frozen(weight) if weight.requires_grad else weight
    reference = copy.deepcopy(model, replacements)
    for layer in trunk.layers(reference) if trunk else ():
        for name, _ in [*layer.named_children(), *layer.named_parameters(recurse=False)]:
            delattr(layer, name)
    return reference.eval()


def _frozen(weight: Any) -> nn.Parameter:
    with gathered([weight]):
        frozen = nn.Parameter(weight.detach().clone(), requires_grad=False)
    if hasattr(weight, "ds_id"):  # Sharded one by one, so that no process ever holds the whole model.
        weight.convert_to_zero_parameters(param_list=[frozen])
    return frozen


# Two shortcuts suit nearly every architecture. Each is tried on a few tokens before it is trusted.


def some_tokens(vocab_size: int, device: torch.device) -> Tensor:
    return torch.tensor([[5, 3, 7, 4]], device=device) % vocab_size


def agree(logits: Tensor, expected: Tensor, low_precision: bool) -> bool:
    logits, expected = (each.float() - each.float().mean(-1, keepdim=True) for each in (logits, expected))
    return bool((logits - expected).norm() <= (0.1 if low_precision else 0.005) * expected.norm())


@torch.no_grad()
def trunk_can_be_replayed(model: PreTrainedModel, reference: PreTrainedModel, trunk: Trunk, vocab_size: int) -> bool:
    """Not where layers hand on more than their hidden states, such as shared keys or a router's state."""
    ids = some_tokens(vocab_size, model.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    outputs: list[Tensor] = []
    with trunk.recording(model, outputs):
        expected = model.eval()(**inputs).logits
    if len(outputs) != 1 or outputs[0].shape[:2] != ids.shape:
        return False
    try:
        with trunk.replaying(reference, outputs[0]):
            return torch.allclose(reference(**inputs).logits, expected, atol=1e-6)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):  # It missed what an empty layer lacks.
        return False
