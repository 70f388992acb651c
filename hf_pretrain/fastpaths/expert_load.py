"""Counts the tokens that each expert of a mixture receives, without waiting for the device."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hf_pretrain.ops.devices import upload


class _Layer:
    """One layer's experts, and the router's choice in its latest forward pass: (tokens, experts per token)."""

    def __init__(self, experts: Any) -> None:
        self.experts = experts
        self.chosen: Tensor | None = None

    def note_choice(self, experts: nn.Module, args: tuple[Any, ...]) -> None:
        # Only a reference is kept, which compiles without a graph break and does no harm when a layer is recomputed.
        if len(args) > 1 and isinstance(args[1], Tensor) and not args[1].is_floating_point():
            self.chosen = args[1]


class ExpertLoad:
    """The load of a model's experts since the last report.

    It finds the experts that transformers stacks in one module, called as `experts(states, chosen, weights)`.
    """

    def __init__(self, model: nn.Module) -> None:
        self._layers = [
            _Layer(module)
            for module in model.modules()
            if type(module).__name__.endswith(("Experts", "NaiveMoe")) and hasattr(module, "num_experts")
        ]
        self._sizes: list[int] = [layer.experts.num_experts for layer in self._layers]
        self._counts: Tensor | None = None

    def __bool__(self) -> bool:
        return bool(self._layers)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note the routers' choices, for a `with` block."""
        with ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(layer.experts.register_forward_pre_hook(layer.note_choice))
            yield

    def forget_choices(self) -> None:
        for layer in self._layers:
            layer.chosen = None

    def count(self, real: Tensor, device: torch.device) -> None:
        """Add the latest forward pass. `real` is (rows, length) on the host, and false at padding."""
        if self._counts is None:  # The last column takes any index that stands for no expert.
            self._counts = torch.zeros(len(self._layers), max(self._sizes) + 1, dtype=torch.long, device=device)
        weights = upload(real.reshape(-1, 1).long(), device)
        for counts, layer, size in zip(self._counts, self._layers, self._sizes, strict=True):
            if layer.chosen is not None and len(layer.chosen) == len(weights):
                chosen = layer.chosen.to(device).reshape(len(weights), -1).clamp(max=size)
                counts.index_add_(0, chosen.flatten(), weights.expand_as(chosen).flatten())

    def report(self, gather: Callable[[Tensor], Tensor]) -> dict[str, float]:
        """Return the balance since the last report, and start again. Every process must call this.

        `expert_imbalance` is the busiest expert's load over the mean of its layer, in the worst layer, so 1 is even.
        `idle_experts` is the share of all experts that got no token.

        Args:
            gather: Stacks a tensor from all processes: (...) -> (processes, ...).
        """
        if self._counts is None:
            return {}
        totals, self._counts = gather(self._counts).sum(0).cpu().double(), None
        loads = [load[:size] for load, size in zip(totals, self._sizes, strict=True) if load[:size].any()]
        if not loads:
            return {}
        return {
            "expert_imbalance": max(float(load.max() / load.mean()) for load in loads),
            "idle_experts": float((torch.cat(loads) == 0).double().mean()),
        }
