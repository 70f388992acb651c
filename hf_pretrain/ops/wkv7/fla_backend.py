"""The "fla" back end: fla-core's chunked Triton kernels.

fla has no resets, but takes documents laid end to end in one row, each with an initial and a final state of its own.
Its states are indexed (key, value), which is ours transposed.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from fla.ops.rwkv7 import chunk_rwkv7
from torch import Tensor

from hf_pretrain.ops.devices import upload


class Documents(NamedTuple):
    """The documents of a batch whose rows are laid end to end. Only `host_bounds` is not on the device."""

    host_bounds: Tensor  # (documents + 1,)
    bounds: Tensor
    restarts: Tensor  # (documents, 1, 1, 1): true if it begins with a reset, false if it continues its row's state
    rows: Tensor  # (documents,)
    first: Tensor  # (batch,): each row's first document
    last: Tensor


def forward(inputs: Sequence[Tensor], reset: Tensor | None) -> list[Tensor]:
    """Return the output, the new state, and an empty tensor, since the backward pass needs only the inputs."""
    documents = _find_documents(reset, inputs[0].device)
    output, final_states = _run(_fla_inputs(inputs, documents), documents)
    new_state = final_states if documents is None else final_states[documents.last]
    return [output.view_as(inputs[0]), new_state.mT.contiguous(), output.new_empty(0)]


def backward(
    inputs: Sequence[Tensor], reset: Tensor | None, _: Tensor, grad_output: Tensor, grad_new_state: Tensor
) -> list[Tensor]:
    """Return the gradients of `inputs`.

    An operator cannot keep an autograd graph, so this runs forward again. That replaces fla's own recomputation.
    """
    documents = _find_documents(reset, inputs[0].device)
    leaves = [x.detach().requires_grad_() for x in _fla_inputs(inputs, documents)]
    with torch.enable_grad():
        output, final_states = _run(leaves, documents, disable_recompute=True)
    grad_final = grad_new_state.mT
    if documents is not None:
        grad_final = torch.zeros_like(final_states).index_copy_(0, documents.last, grad_final)
    *gradients, grad_initial = torch.autograd.grad(
        [output, final_states], leaves, [grad_output.view_as(output), grad_final]
    )

    grad_state, grad_start_state = grad_initial.mT, torch.zeros_like(inputs[-1])
    if documents is not None:
        grad_start_state = grad_state.where(documents.restarts, 0).sum(0)
        grad_state = grad_state.where(~documents.restarts, 0)[documents.first]
    return [*(x.view_as(grad_output) for x in gradients), grad_state.contiguous(), grad_start_state.contiguous()]


def _fla_inputs(inputs: Sequence[Tensor], documents: Documents | None) -> list[Tensor]:
    """Return the six vectors and the initial states, as fla takes them."""
    *tokens, state, start_state = inputs
    if documents is not None:
        tokens = [x.flatten(0, 1)[None] for x in tokens]
        state = start_state.where(documents.restarts, state[documents.rows])
    return [*tokens, state.mT.contiguous()]


def _run(fla_inputs: Sequence[Tensor], documents: Documents | None, **options: Any) -> tuple[Tensor, Tensor]:
    *tokens, states = fla_inputs
    if documents is not None:
        options |= {"cu_seqlens": documents.bounds, "cu_seqlens_cpu": documents.host_bounds}
    # No `safe_gate` or `lower_bound`. The kernels that those select invert by a product of powers, in fp16, and are
    # wrong by more than the gradients' own size when a key repeats.
    return chunk_rwkv7(*tokens, initial_state=states, output_final_state=True, **options)


def _find_documents(reset: Tensor | None, device: torch.device) -> Documents | None:
    """Return the documents that the host tensor `reset` marks, or None if it marks none."""
    if reset is None or not reset.any():
        return None
    return _documents_at(tuple(reset.flatten().nonzero()[:, 0].tolist()), *reset.shape, device)


# Every layer then gives fla the same tensors, by which it recognizes the tables of chunks that it has already built.
@functools.lru_cache(maxsize=4)
def _documents_at(resets: tuple[int, ...], batch: int, time: int, device: torch.device) -> Documents:
    with torch.inference_mode(False):  # A later call may need gradients.
        row_bounds, restarts = torch.arange(batch + 1) * time, torch.tensor(resets)
        bounds = torch.cat([row_bounds, restarts]).unique()
        first = torch.searchsorted(bounds, row_bounds)
        starts = bounds[:-1]
        tables = bounds, torch.isin(starts, restarts).view(-1, 1, 1, 1), starts // time, first[:-1], first[1:] - 1
        return Documents(bounds, *(upload(table, device) for table in tables))
