"""NEFTune's noise, scaled for each document by its own length.

Trainer scales it by the row's length, so packing or padding would weaken it.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hf_pretrain.fastpaths.batches import real_tokens
from hf_pretrain.ops.devices import host_copy, upload


@contextmanager
def noise_by_document(
    model: nn.Module, embeddings: nn.Module, alpha: float, batch: Mapping[str, Any]
) -> Iterator[None]:
    """Add noise of up to alpha / sqrt(document length x width) to the embeddings while `model` runs `batch`."""
    lengths = batch_lengths = document_lengths(batch)

    def measure(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        # A batch may run in several passes, with its documents unpacked into padded rows.
        nonlocal lengths
        ids = kwargs.get("input_ids")
        is_the_batch = ids is None or _same_but_for_padding(ids, batch["input_ids"], embeddings)
        lengths = batch_lengths if is_the_batch else document_lengths(kwargs)

    def add_noise(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        if not module.training:
            return output
        length = lengths[..., None] if lengths.shape == output.shape[:-1] else torch.tensor(output.shape[1])
        bound = (alpha * (length * output.shape[-1]).rsqrt()).to(output.dtype)
        return output + torch.empty_like(output).uniform_(-1, 1) * upload(bound, output.device)

    with model.register_forward_pre_hook(measure, with_kwargs=True), embeddings.register_forward_hook(add_noise):
        yield


def _same_but_for_padding(ids: Tensor, given: Tensor, embeddings: nn.Module) -> bool:
    """Whether `ids` are the `given` ones. The padding token may have been replaced by another."""
    if ids.shape != given.shape:
        return False
    changed = host_copy(given)[host_copy(ids) != host_copy(given)]
    return set(changed.tolist()) <= {getattr(embeddings, "padding_idx", None)}


def document_lengths(batch: Mapping[str, Any]) -> Tensor:
    """Return the number of real tokens in each token's document: (rows, tokens), on the host."""
    shape = batch["input_ids"].shape
    starts = torch.zeros(shape, dtype=torch.bool)
    starts[:, 0] = True
    if (given := getattr(batch, "document_starts", None)) is not None:
        starts |= torch.from_numpy(given)
    elif (position_ids := batch.get("position_ids")) is not None and position_ids.ndim == 2:
        starts |= host_copy(position_ids) == 0
    documents = starts.flatten().cumsum(0) - 1
    real = real_tokens(batch)
    lengths = documents.bincount(None if real is None else real.flatten().float())
    return lengths[documents].view(shape).clamp(min=1)
