"""Counts the useful FLOPs of a forward and backward pass, from a model's weights and config."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import nn

from hf_pretrain.distributed.shards import full_shape
from hf_pretrain.distributed.wrappers import without_adapter
from hf_pretrain.errors import notify_once
from hf_pretrain.formats.families import family_of

# The values of `layer_types` that score no pairs of tokens, and the config fields that limit how far others see.
_WITHOUT_PAIRS = ("linear_attention", "mamba", "conv", "mlp", "moe", "recurrent")
_WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


class FlopCounter:
    """Counts matmuls. Recomputation, padding and the experts that a token skips are not useful work.

    The count is only reported, so a model that cannot be read gets a notice and a count of 0.
    """

    def __init__(self, model: nn.Module, causal: bool) -> None:
        self._per_pair = 6 if causal else 12  # For each column of attention. A causal token sees half of its document.
        try:
            self._per_token = (family_of(model).flops_per_token or _flops_per_token)(model)
            self._widths = _attention_widths(getattr(model, "config", None))
        except Exception as error:  # A config may raise anything for a field that it does not have.
            notify_once(f"FLOPs and MFU are not reported for this model: {type(error).__name__}: {error}")
            self._per_token, self._widths = 0, Counter()

    def __call__(self, lengths: Sequence[int]) -> int:
        total = self._per_token * sum(lengths)
        for window, width in self._widths.items():
            # A window cuts a triangle off the square's corner.
            squares = sum(length**2 - max(length - (window or length), 0) ** 2 for length in lengths)
            total += self._per_pair * width * squares
        return total


def _flops_per_token(model: nn.Module) -> int:
    lookups = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    lookups -= {module.weight for module in model.modules() if isinstance(module, nn.Linear)}  # A tied head.
    shares = _expert_shares(model)
    # Two FLOPs for each weight in the forward pass, two for the input's gradient, and two for its own unless frozen.
    return sum(
        round((6 if weight.requires_grad else 4) * full_shape(weight).numel() * shares.get(weight, 1))
        for weight in model.parameters()
        if weight not in lookups
    )


def _expert_shares(model: nn.Module) -> dict[nn.Parameter, float]:
    """For each weight of routed experts, the share of it that one token goes through."""
    shares: dict[nn.Parameter, float] = {}
    for block in model.modules():
        if without_adapter(block) is not block:
            continue
        for name, child in block.named_children():
            experts = without_adapter(child)
            if name == "experts" or (type(experts).__name__.endswith("Experts") and "shared" not in name):
                share = min(_experts_per_token(block) / _number_of(experts), 1)
                shares = dict.fromkeys(experts.parameters(), share) | shares  # The outermost has the router.
    return shares


def _experts_per_token(block: nn.Module) -> int:
    """Find how many experts a token takes: in the block, its router, or a config that one of them holds."""
    owners: list[Any] = [block, *map(without_adapter, block.children())]
    owners += [owner.config for owner in owners if hasattr(owner, "config")]
    for owner in owners:
        for name in ("top_k", "num_experts_per_tok", "top_k_experts"):
            if isinstance(count := getattr(owner, name, None), int):
                return count
    raise ValueError(f"{type(block).__name__} does not say how many experts a token takes")


def _number_of(experts: Any) -> int:
    if isinstance(experts, nn.ModuleList | nn.ModuleDict):
        return len(experts)
    if count := getattr(experts, "num_experts", None):
        return count
    stacked = next(experts.parameters())
    return full_shape(stacked)[0]


def _attention_widths(config: Any) -> Counter[int | None]:
    """Map each attention window, or None for no window, to the total width of its layers' heads."""
    widths: Counter[int | None] = Counter()
    if config is None:
        return widths
    config = config.get_text_config()
    if not config.is_heterogeneous and not getattr(config, "num_attention_heads", None):
        return widths
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    for kind, layer in zip(kinds, config.per_layer_config, strict=False):
        if kind not in _WITHOUT_PAIRS:
            heads = layer.num_attention_heads
            window = getattr(layer, _WINDOWS[kind], None) if kind in _WINDOWS else None
            widths[window] += heads * (getattr(layer, "head_dim", None) or layer.hidden_size // heads)
    return widths
