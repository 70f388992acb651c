"""Decoders, which feed a batch to the model one token after another, and the plain one that any causal LM can use."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from hf_pretrain.fastpaths.internals import attention_name
from hf_pretrain.ops.devices import upload
from hf_pretrain.trainers.rl.precision import low_precision_cache
from hf_pretrain.trainers.rl.samplers.forward import SamplingModel, Step

_WORTH_SHRINKING = 0.75  # Dropping rows copies the model's own cache, so wait until only this share is unfinished.


@dataclass(frozen=True)
class Shortcuts:
    """Which shortcuts leave a model's logits unchanged."""

    cache: bool = False
    padding: bool = False  # On the left, so that prompts of any lengths can be in one batch.
    selecting_rows: bool = False  # The cache's rows can be repeated and dropped.
    preallocation: bool = False
    own_attention: bool = False  # With that cache, our attention for one token can replace the model's.
    llama_blocks: bool = False  # So can our shorter form of Llama's block.
    sharing_prompts: bool = False  # The preallocated cache can hold a prompt's keys once for all of its rows.


class Decoder(Protocol):
    """Holds what the model remembers of each row of a batch."""

    def decoding(self) -> AbstractContextManager[None]:
        """Set the model up for calls of `advance`."""

    def advance(self, tokens: Tensor) -> Step:
        """Append `tokens` (rows,), and predict the next. The result is valid until the next call."""

    def rows_for(self, unfinished: int) -> int:
        """Return how many rows to keep, when this many are still needed."""

    def select(self, rows: Sequence[int]) -> None:
        """Keep these rows, in this order."""


class PlainDecoder:
    """Decodes with the model's own cache, be it keys and values or a recurrent state, or else rereads the text."""

    def __init__(self, model: SamplingModel, shortcuts: Shortcuts) -> None:
        self._model, self.shortcuts = model, shortcuts
        self.caches: dict[str, Any] = {}

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Step:
        """Read the prompts, padded on the left, and predict the first token after each."""
        rows = [torch.tensor(prompt) for prompt in prompts]
        self._lengths = [len(prompt) for prompt in prompts]
        self._width = max(self._lengths)
        self._ids, self.mask = (
            upload(pad_sequence(each, batch_first=True, padding_side="left"), self._model.device)
            for each in (rows, [torch.ones_like(row) for row in rows])
        )
        return self._pass()

    def decoding(self) -> AbstractContextManager[None]:
        return nullcontext()

    def advance(self, tokens: Tensor) -> Step:
        self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        return self._pass()

    def rows_for(self, unfinished: int) -> int:
        rows = len(self._lengths)
        return unfinished if self.shortcuts.selecting_rows and unfinished <= _WORTH_SHRINKING * rows else rows

    def select(self, rows: Sequence[int]) -> None:
        indices = upload(torch.tensor(rows), self._model.device)
        for cache in self.caches.values():
            cache.reorder_cache(indices)
        self._ids, self.mask = self._ids[indices], self.mask[indices]
        self._lengths = [self._lengths[row] for row in rows]

    def _pass(self) -> Step:
        model, is_first = self._model, not self.caches
        inputs = {"attention_mask": self.mask, "use_cache": self.shortcuts.cache, **self.caches}
        if model.takes_positions and self.shortcuts.padding:
            inputs["position_ids"] = (self.mask.cumsum(1) - 1).clamp(min=0)
        setting: AbstractContextManager[None] = nullcontext()
        if (cache := self._gpu_cache()) is not None:
            setting = low_precision_cache(cache)
            if model.is_maintained and model.takes_positions and min(self._lengths) == self._width:
                inputs["attention_mask"] = None  # transformers would wait for the device to learn that it is all ones.
        if self.shortcuts.cache:
            inputs = model.base.prepare_inputs_for_generation(
                self._ids, next_sequence_length=None if is_first else 1, is_first_iteration=is_first, **inputs
            )
        else:  # Exactly the pass that training makes. Some models add tokens of their own for generation.
            inputs["input_ids"] = self._ids

        def work() -> Step:
            step, caches = model.forward(inputs)
            self.caches = caches if self.shortcuts.cache else {}
            return step

        with setting:
            return model.inside_engine(work)

    def _gpu_cache(self) -> DynamicCache | None:
        """Return the model's cache if it is a plain `DynamicCache` on a GPU and attention is SDPA, or else None."""
        if not self._ids.is_cuda or attention_name(self._model.base.config) != "sdpa":
            return None
        return next((cache for cache in self.caches.values() if type(cache) is DynamicCache), None)
