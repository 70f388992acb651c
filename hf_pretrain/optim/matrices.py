"""Finds the weights that Muon suits, and the separate matrices inside each.

Muon orthogonalizes the update of a linear map between hidden states. That leaves out embeddings, heads, routers, norms
and low-rank factors, and it takes apart a weight that stores several maps: fused projections, and stacked experts.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_pretrain.distributed.wrappers import without_adapter

_ROUTER_CLASS = re.compile(r"Router|Gat(e|ing)$")
_GATE_AND_UP = ("gate_up_proj", "input_linear")


@dataclass(frozen=True)
class Block:
    """Some of a weight's outputs, which form one matrix, or one for each expert.

    Args:
        start, stop: The range of outputs, within each of `groups`.
        groups: The outputs are this many equal runs, such as one for each head. The block has a part of each.
        transposed: Whether the weight is stored as (..., inputs, outputs).
    """

    start: int = 0
    stop: int | None = None
    groups: int = 1
    transposed: bool = False

    def view(self, tensor: Tensor) -> Tensor:
        """Return the block of a tensor with the weight's shape, without a copy: (matrices, groups, outputs, inputs)."""
        stacked = tensor if tensor.ndim == 3 else tensor[None]
        stacked = stacked.mT if self.transposed else stacked
        return stacked.unflatten(1, (self.groups, -1))[:, :, self.start : self.stop]


def muon_blocks(model: nn.Module) -> dict[nn.Parameter, list[Block]]:
    """Map each weight that Muon should update to its blocks."""
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    found: dict[nn.Parameter, list[Block]] = {}
    for stack in _stacks_of_layers(model):
        found |= dict(_blocks_under(stack, config))
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    return {weight: blocks for weight, blocks in found.items() if weight not in tables}


def _stacks_of_layers(module: nn.Module) -> list[nn.Module]:
    """Return the outermost lists of layers. Whatever is outside them reads the input or makes the output."""
    if isinstance(module, nn.ModuleList):
        return [module]
    return [stack for child in module.children() for stack in _stacks_of_layers(child)]


def _blocks_under(parent: Any, config: Any) -> Iterator[tuple[Any, list[Block]]]:
    if "Experts" in type(parent).__name__:
        for name, weight in parent.named_parameters(recurse=False):
            if weight.ndim == 3:
                yield weight, _expert_blocks(parent, name, weight)
    for name, child in parent.named_children():
        # Of an adapted layer, take only the original. Orthogonal steps of two factors are none for their product.
        layer = without_adapter(child)
        if _is_router(parent, name, layer) or type(layer).__name__ == "LowRank":
            continue
        if not isinstance(layer, nn.Linear | Conv1D):
            yield from _blocks_under(layer, config)
        elif layer.weight.ndim == 2 and min(layer.weight.shape) > 1:
            yield layer.weight, _linear_blocks(parent, name, layer, config)


def _is_router(parent: nn.Module, name: str, layer: nn.Module) -> bool:
    has_experts = isinstance(getattr(parent, "experts", None), nn.Module)
    return bool(_ROUTER_CLASS.search(type(layer).__name__)) or (has_experts and name in ("gate", "router"))


def _linear_blocks(parent: nn.Module, name: str, layer: Any, config: Any) -> list[Block]:
    transposed = isinstance(layer, Conv1D)
    outputs = layer.weight.shape[1 if transposed else 0]
    if name in _GATE_AND_UP and outputs % 2 == 0:
        return _side_by_side([outputs // 2] * 2, 1, transposed)
    if "Attention" in type(parent).__name__ and (layout := _qkv_layout(parent, name, outputs, config)):
        return _side_by_side(*layout, transposed)
    return [Block(transposed=transposed)]


def _qkv_layout(attention: nn.Module, name: str, outputs: int, config: Any) -> tuple[list[int], int] | None:
    """Return the widths of queries, keys and values in each group of a fused layer, and the number of groups.

    A layer is fused if it is as wide as the three together, in an attention module with only an output layer beside it.
    """
    heads = getattr(config, "num_attention_heads", None)
    layers = [child for child in attention.children() if getattr(getattr(child, "weight", None), "ndim", 0) == 2]
    if not isinstance(heads, int) or len(layers) > 2:
        return None
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    shared_heads, remainder = divmod(outputs - heads * size, 2 * size)
    if remainder or shared_heads < 1 or heads % shared_heads or outputs <= config.hidden_size:
        return None
    if name == "query_key_value":  # GPT-NeoX, BLOOM and Falcon keep each key and value beside their queries.
        return [heads // shared_heads * size, size, size], shared_heads
    return [heads * size, shared_heads * size, shared_heads * size], 1


def _expert_blocks(experts: Any, name: str, weight: Tensor) -> list[Block]:
    """Return the blocks of experts' weights, stacked as (experts, outputs, inputs) or its transpose."""
    transposed = getattr(experts, "is_transposed", None)
    if transposed is None:  # Older classes do not say. The layer that leads back has the hidden size as its outputs.
        down = getattr(experts, "down_proj", None)
        transposed = isinstance(down, Tensor) and down.shape[1] != getattr(experts, "hidden_size", down.shape[1])
    if name not in _GATE_AND_UP:
        return [Block(transposed=transposed)]
    half = weight.shape[2 if transposed else 1] // 2
    if getattr(experts, "is_concatenated", True):
        return _side_by_side([half, half], 1, transposed)
    return _side_by_side([1, 1], half, transposed)  # The two alternate, output by output.


def _side_by_side(widths: list[int], groups: int, transposed: bool) -> list[Block]:
    starts = [sum(widths[:index]) for index in range(len(widths))]
    return [Block(start, start + width, groups, transposed) for start, width in zip(starts, widths, strict=True)]
