"""The forward pass of sampling, which computes logits for each row's last position only."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from transformers.generation.utils import ALL_CACHE_NAMES

from hf_pretrain.distributed.shards import has_sharded_layers, is_sharded
from hf_pretrain.fastpaths.patching import faster_forward, run_inside
from hf_pretrain.trainers.rl.language_model import LanguageModel
from hf_pretrain.trainers.rl.precision import accurate_head
from hf_pretrain.trainers.rl.reference import Trunk
from hf_pretrain.trainers.rl.samplers.llama_blocks import LlamaBlocks
from hf_pretrain.trainers.rl.samplers.weights import weights_cast_once, weights_packed_once

T = TypeVar("T")


class Step(NamedTuple):
    """What a pass gives for the position after each row's last token."""

    logits: Tensor  # (rows, vocab)
    values: Tensor | None  # (rows,), if there is a value head.
    trunk: Tensor | None  # (rows, tokens read, hidden): the frozen layers' output, if there are any.

    def select(self, rows: Tensor) -> "Step":
        return Step(self.logits[rows], *(None if part is None else part[rows] for part in self[1:]))


class SamplingModel(LanguageModel):
    """A causal LM as sampling calls it. It serves one round, whose passes run inside `prepared`.

    Args:
        wrapper: The engine's module around the model, if it has one.
    """

    def __init__(
        self,
        model: Any,
        device: torch.device,
        wrapper: nn.Module | None = None,
        value_head: nn.Module | None = None,
        trunk: Trunk | None = None,
    ) -> None:
        super().__init__(model)
        self.device = device
        self._wrapper, self._value_head, self._trunk = model if wrapper is None else wrapper, value_head, trunk
        self.body = self.base.base_model  # Without the output layer, and the reference, which may hang on `base`.
        self.is_sharded = has_sharded_layers(self.base) or has_sharded_layers(model)
        self.is_sharded |= any(map(is_sharded, model.parameters()))
        self._hidden: list[Tensor] = []
        self._trunk_outputs: list[Tensor] = []

    @contextmanager
    def prepared(self, packs: bool) -> Iterator[None]:
        """Set the model up for a series of passes, during which its weights must not change.

        Args:
            packs: Pack the weights on a CPU, which repays only many uncompiled passes.
        """
        self.model.eval()
        with ExitStack() as stack:
            head = self.base.get_output_embeddings()
            stack.enter_context(head.register_forward_pre_hook(self._select_last, prepend=True))
            if self._trunk:
                stack.enter_context(self._trunk.recording(self.base, self._trunk_outputs))
            # Each of these leaves alone the layers that an earlier one has taken over.
            stack.enter_context(accurate_head(self.base))
            for part in () if self.is_sharded else (self.body, head):
                stack.enter_context(weights_cast_once(part))
                if packs:
                    stack.enter_context(weights_packed_once(part))
            stack.enter_context(faster_forward(self.base))
            # These look up the layers' forward passes, so they come last.
            self.llama_blocks = LlamaBlocks(() if self.is_sharded else self.body.modules(), packs)
            yield

    def inside_engine(self, work: Callable[[], T]) -> T:
        """Run `work`, which makes one call of `forward`, where the engine gathers the weights."""
        return run_inside(self._wrapper, self.model, work)

    def forward(self, inputs: dict[str, Any]) -> tuple[Step, dict[str, Any]]:
        """Run the model. Also return its cache, keyed by the model's own name for it, or {} if it has none."""
        if self.selects_logits:
            inputs = inputs | {"logits_to_keep": 1}
        try:
            output = self.model.forward(**inputs, return_dict=True)  # Its hooks have run, in `inside_engine`.
            values = None if self._value_head is None else self._value_head(self._hidden[0])
            trunk = self._trunk_outputs[-1] if self._trunk_outputs else None
        finally:
            self._hidden.clear()
            self._trunk_outputs.clear()
        caches = {name: output[name] for name in ALL_CACHE_NAMES if name in output.keys()}  # noqa: SIM118
        return Step(output.logits.flatten(0, -2), values, trunk), caches

    def _select_last(self, head: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden = arguments[0] if self.selects_logits else arguments[0][:, -1:]
        self._hidden.append(hidden.flatten(0, -2))
        return hidden, *arguments[1:]
