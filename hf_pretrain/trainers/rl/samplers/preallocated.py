"""Decodes with a preallocated cache, in steps of few shapes that can be compiled and replayed as CUDA graphs."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hf_pretrain.fastpaths.internals import call_compiled, using_attention
from hf_pretrain.fastpaths.probe import FallbackNeeded
from hf_pretrain.ops.devices import upload
from hf_pretrain.trainers.rl.samplers.attention import IMPLEMENTATION, Seating
from hf_pretrain.trainers.rl.samplers.cache import Cursor, PreallocatedLayer, SharedPromptLayer
from hf_pretrain.trainers.rl.samplers.compiling import BlockCompiler
from hf_pretrain.trainers.rl.samplers.decoders import PlainDecoder
from hf_pretrain.trainers.rl.samplers.forward import SamplingModel, Step
from hf_pretrain.trainers.rl.samplers.graphs import Replayed

# How many columns become visible at once, and how many leading binary digits the number of rows has. A CPU pays for
# every unused row and column. A GPU hardly does, but each new shape costs a recording.
_CPU_SHAPES, _GPU_SHAPES, _RECORDED_SHAPES = (16, 3), (64, 2), (256, 1)
_KEY_VALUE_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


class PreallocatedDecoder:
    """Takes over from a `PlainDecoder` that has read the prompts.

    It advances inside `decoding`. A step reads its tokens and its place from tensors that are changed in place,
    and never waits for the device.

    Args:
        prefilled: It cannot be used afterwards.
        sources: Each row's prompt, as a row of `prefilled`.
        steps: The most calls of `advance`.
        share_prompts: Keep a prompt's keys once, and not in each of its rows. This is for a CPU, uncompiled.
    """

    def __init__(
        self,
        model: SamplingModel,
        prefilled: PlainDecoder,
        sources: Sequence[int],
        steps: int,
        compiler: BlockCompiler | None = None,
        cuda_graphs: bool = False,
        share_prompts: bool = False,
    ) -> None:
        if [type(cache) for cache in prefilled.caches.values()] != [DynamicCache]:
            raise FallbackNeeded("has a cache of its own kind")
        ((self._cache_name, own_cache),) = prefilled.caches.items()
        if not all(type(layer) in _KEY_VALUE_LAYERS and layer.is_initialized for layer in own_cache.layers):
            raise FallbackNeeded("caches something other than keys and values")
        self._model, self._compiler, self._cuda_graphs = model, compiler, cuda_graphs
        self._shortcuts = prefilled.shortcuts
        device_shapes = _CPU_SHAPES if model.device.type == "cpu" else _GPU_SHAPES
        self._block, self._row_digits = _RECORDED_SHAPES if cuda_graphs else device_shapes
        self._windows = _windows(model.base.config.get_text_config(), own_cache)

        indices = upload(torch.tensor(sources), model.device)
        self._length = start = prefilled.mask.shape[1]
        capacity = _round_up(start + steps, self._block)
        self._is_real = F.pad(prefilled.mask.bool(), (0, capacity - start), value=True)[indices]
        self._positions = prefilled.mask.sum(1, keepdim=True)[indices]
        self._tokens = torch.zeros_like(self._positions)
        self._cursor = Cursor(indices.new_full((1,), start), self._range(len(sources)), self._range(start))
        self._cursor.seating = Seating.of(sources, len(prefilled.mask)) if share_prompts else None
        layer_class = SharedPromptLayer if share_prompts else PreallocatedLayer
        self._layers: list[PreallocatedLayer] = []
        while own_cache.layers:  # Each is freed as soon as it is copied.
            self._layers.append(layer_class(own_cache.layers.pop(0), indices, start, capacity, self._cursor))
        self._cache = Cache(layers=list(self._layers))
        self._replayed: Replayed[Step] | None = None

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Set the model up for steps with this cache."""
        base = self._model.base
        with ExitStack() as stack:
            if self._shortcuts.own_attention:
                stack.enter_context(using_attention(base.config.get_text_config(), IMPLEMENTATION))
            if self._compiler:
                stack.enter_context(self._compiler.compiling(self._model.body, self._cache))
            elif self._shortcuts.llama_blocks:
                stack.enter_context(self._model.llama_blocks.installed())
            yield

    def advance(self, tokens: Tensor) -> Step:
        if self._length == len(self._cursor.columns):
            self._reveal_columns()
        self._tokens.copy_(tokens[:, None])
        if self._cuda_graphs and self._replayed is None:
            self._replayed = Replayed(self._model.device)
        run = self._step if self._replayed is None else functools.partial(self._replayed, self._step)
        step = self._model.inside_engine(run)
        self._length += 1
        self._cursor.column += 1
        self._positions += 1
        return step

    def rows_for(self, unfinished: int) -> int:
        rows = _round_up(unfinished, 1 << max(unfinished.bit_length() - self._row_digits, 0))
        # The compiler would make another graph for a single row.
        return min(max(rows, 2 if self._compiler else 1), len(self._tokens))

    def select(self, rows: Sequence[int]) -> None:
        """Keep these rows, in this order. Only those that change their place are copied."""
        device = self._model.device
        if moves := [(source, target) for target, source in enumerate(rows) if source != target]:
            sources, targets = upload(torch.tensor(moves).T, device)
            for layer in self._layers:
                layer.move(sources, targets)
        indices = upload(torch.tensor(rows), device)
        self._is_real, self._positions = self._is_real[indices], self._positions[indices]
        self._tokens, self._cursor.rows = self._tokens[indices], self._range(len(rows))
        if self._cursor.seating is not None:
            self._cursor.seating = self._cursor.seating.keeping(indices)
        self._replayed = None

    def _reveal_columns(self) -> None:
        end = _round_up(self._length + 1, self._block)
        for layer in self._layers:
            layer.clear(self._length, end)
        self._cursor.columns = self._range(end)
        self._replayed = None

    def _step(self) -> Step:
        """Run the model on the current tokens. Doing so again changes nothing."""
        masks = {kind: self._mask(window) for kind, window in self._windows.items()}
        inputs = {
            "input_ids": self._tokens,
            "position_ids": self._positions,
            "attention_mask": masks if len(masks) > 1 else next(iter(masks.values())),
            "use_cache": True,
            self._cache_name: self._cache,
        }
        step, _ = call_compiled(self._model.forward, inputs) if self._compiler else self._model.forward(inputs)
        return step

    def _mask(self, window: int | None) -> Tensor:
        """Return the additive mask (rows, 1, 1, visible columns), which transformers hands on as it is."""
        columns, column = self._cursor.columns, self._cursor.column
        seen = self._is_real[:, : len(columns)] & (columns <= column)
        if window is not None:
            seen &= columns > column - window
        dtype = self._layers[0].keys.dtype
        return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)[:, None, None]

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, device=self._model.device)


def _windows(config: Any, cache: Cache) -> dict[str, int | None]:
    """Return the sliding window, or None, of each kind of layer, by transformers' name for the kind."""
    windows = {getattr(layer, "sliding_window", None) for layer in cache.layers}
    if len(windows - {None}) > 1 or (windows != {None} and getattr(config, "attention_chunk_size", None)):
        raise FallbackNeeded("has local attention that is not one sliding window")
    return {"full_attention" if window is None else "sliding_attention": window for window in windows}


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
