"""Lays a batch's outputs out with one row for each example, as Trainer's `predict` returns them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_pretrain.data.rows import IGNORED_LABEL
from hf_pretrain.ops.transfers import upload


def by_example(values: Tensor, example_slots: Sequence[np.ndarray]) -> Tensor:
    """(rows, tokens, ...) -> (examples, the longest one's tokens, ...), padded on the right with -100 like Trainer's.

    Args:
        example_slots: For each example, the indices of its tokens in the flattened rows.
    """
    index = pad_sequence([torch.from_numpy(slots) for slots in example_slots], batch_first=True, padding_value=-1)
    if not index.shape[1]:
        index = index.new_full((len(index), 1), -1)
    taken = values.flatten(0, 1)[upload(index.clamp(min=0), values.device)]
    padding = (index < 0).view(*index.shape, *[1] * (values.ndim - 2))
    return taken.masked_fill_(upload(padding, values.device), IGNORED_LABEL)


def gather_over_replicas(accelerator: Accelerator, replicas: int, outputs: Any) -> Any:
    """`gather_for_metrics` for tensor parallelism, where the processes of one replica all hold the same rows."""
    state = accelerator.gradient_state

    def gather(rows: Tensor) -> Tensor:
        rows = accelerator.gather(rows).unflatten(0, (replicas, -1, len(rows)))[:, 0].flatten(0, 1)
        return rows[: state.remainder] if state.end_of_dataloader and state.remainder > 0 else rows

    return recursively_apply(gather, outputs)
