"""A cache of keys and values that is allocated once for a batch, and written in place."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from hf_pretrain.ops.devices import matmul_dtype
from hf_pretrain.trainers.rl.samplers.attention import Seating, SplitStates


@dataclass
class Cursor:
    """The part of the cache that is in use, which all layers share.

    A step reads only tensors from it, so that a compiled or recorded step stays valid as the text grows.
    """

    column: Tensor  # (1,): where the next token's key goes.
    rows: Tensor  # (rows,): 0, 1, 2 and so on, for the rows still in the batch.
    columns: Tensor  # (visible,): likewise, for the columns that attention reads. The mask hides the unused ones.
    seating: Seating | None = None  # If prompts are shared.


class PreallocatedLayer(DynamicLayer):
    """One layer's keys and values, (rows, heads, capacity, head size). Columns that are not visible hold garbage.

    Args:
        prefilled: The layer of the model's own cache that holds the prompts, whose last token is in column `start - 1`.
        sources: (rows,), each row's prompt.
    """

    is_compileable = True
    _start = 0  # The column at which `keys` and `values` begin.

    def __init__(self, prefilled: Any, sources: Tensor, start: int, capacity: int, cursor: Cursor) -> None:
        self.cursor, self.is_initialized, self.is_sliding = cursor, True, prefilled.is_sliding
        self.keys, self.values = (
            _spread(states, sources, start, capacity) for states in (prefilled.keys, prefilled.values)
        )

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Store one token for each row, (rows, heads, 1, head size), and return the visible keys and values."""
        cursor, rows, visible = self.cursor, key_states.shape[0], self.cursor.columns.shape[0]
        self.keys[cursor.rows, :, cursor.column] = key_states[:, :, 0].to(self.keys.dtype)
        self.values[cursor.rows, :, cursor.column] = value_states[:, :, 0].to(self.values.dtype)
        return self.keys[:rows, :, :visible], self.values[:rows, :, :visible]

    def get_seq_length(self) -> Any:
        return self.cursor.column[0]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return len(self.cursor.columns), 0

    def clear(self, first: int, end: int) -> None:
        """Zero these columns before they become visible. A mask does not hide a NaN."""
        for states in (self.keys, self.values):
            states[: len(self.cursor.rows), :, first - self._start : end - self._start] = 0

    def move(self, sources: Tensor, targets: Tensor) -> None:
        """Copy some rows over others."""
        for states in (self.keys, self.values):
            visible = states[:, :, : len(self.cursor.columns) - self._start]
            visible[targets] = visible[sources]


class SharedPromptLayer(PreallocatedLayer):
    """A layer that keeps each prompt's keys and values once, for all of its rows. Only our attention can read it.

    Its own `keys` and `values` start at the column after the prompts.
    """

    def __init__(self, prefilled: Any, sources: Tensor, start: int, capacity: int, cursor: Cursor) -> None:
        self.cursor, self.is_initialized, self.is_sliding, self._start = cursor, True, prefilled.is_sliding, start
        states = prefilled.keys, prefilled.values
        self._prompts = [F.pad(each.to(matmul_dtype(each)), (0, 0, start - each.shape[2], 0)) for each in states]
        self.keys, self.values = (
            each.new_empty(len(sources), each.shape[1], capacity - start, each.shape[3]) for each in self._prompts
        )

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        column, visible = int(self.cursor.column) - self._start, self.cursor.columns.shape[0] - self._start
        results = []
        for prompts, own, new in zip(self._prompts, (self.keys, self.values), (key_states, value_states), strict=True):
            own = own[: new.shape[0], :, :visible]
            own.narrow(2, column, 1).copy_(new)
            results.append(SplitStates(prompts, own, self.cursor.seating))
        return tuple(results)


class SingleLayerCache(Cache):
    """Shows a block only its own layer, so that all blocks look alike to the compiler and share one graph."""

    def __init__(self, layer: PreallocatedLayer) -> None:
        super().__init__(layers=[layer])

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self.layers[0].update(key_states, value_states)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.layers[0].get_seq_length()


def _spread(states: Tensor, sources: Tensor, start: int, capacity: int) -> Tensor:
    """Copy the prompts' keys or values into a new buffer, in the dtype in which attention reads them."""
    _, heads, kept, size = states.shape  # A sliding window has kept only the last tokens.
    buffer = torch.empty(len(sources), heads, capacity, size, dtype=matmul_dtype(states), device=states.device)
    buffer[:, :, : start - kept] = 0
    buffer[:, :, start - kept : start] = states.to(buffer.dtype)[sources]
    return buffer
