"""Unpacks rows, for a model that cannot keep packed documents apart: each document gets a right-padded row."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_pretrain.data.rows import IGNORED_LABEL
from hf_pretrain.ops import DocumentLayout
from hf_pretrain.ops.transfers import host_copy, upload

# The ways in which a collator marks packed documents.
PACKING_COLUMNS = {"position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}


@dataclass
class Bucket:
    """Documents of similar length. Both fields are (documents, the longest one's length), on the host."""

    index: Tensor
    """Each token's place in the flattened rows."""
    real: Tensor

    def take(self, batch: dict[str, Any]) -> dict[str, Any]:
        rows = batch["input_ids"]
        taken = {}
        for name, column in ({"attention_mask": torch.ones_like(rows, device="cpu")} | batch).items():
            if name in PACKING_COLUMNS:
                continue
            if isinstance(column, Tensor) and column.shape == rows.shape:
                padding = IGNORED_LABEL if name.endswith("labels") else 0
                column = upload(host_copy(column).flatten()[self.index].masked_fill(~self.real, padding), rows.device)
            taken[name] = column
        return taken


def buckets_of(
    layout: DocumentLayout, wanted: Tensor, steady_length: float, real_tokens: Tensor | None = None
) -> list[Bucket]:
    """The documents that have a `wanted` token, shortest first. Padding at most doubles a document.

    A document over `steady_length` is not padded, since the model would notice. Padding that it came with, which
    `real_tokens` tells, is cut off.
    """
    offsets = host_copy(layout.offsets).long()
    starts, lengths = offsets[:-1], offsets.diff()
    document_of = torch.repeat_interleave(lengths)
    if real_tokens is not None:
        wanted = wanted & real_tokens
        ends = (torch.arange(len(document_of)) - starts[document_of] + 1) * real_tokens.flatten()
        lengths = torch.ones_like(lengths).scatter_reduce(0, document_of, ends, "amax")
    owners = document_of[wanted.flatten()].unique().tolist()
    by_size = defaultdict(list)
    for document in owners or [int(lengths.argmin())]:  # A backward pass needs something to go through.
        length = int(lengths[document])
        by_size[length if length > steady_length else min(1 << (length - 1).bit_length(), steady_length)].append(
            document
        )

    buckets = []
    for _, documents in sorted(by_size.items()):
        steps = torch.arange(max(int(lengths[documents].max()), 2))  # A loss takes two tokens.
        real = steps < lengths[documents, None]
        buckets.append(Bucket(starts[documents, None] + steps * real, real))
    return buckets


def repacked(buckets: list[Bucket], logits: list[Tensor], shape: torch.Size) -> Tensor:
    """The buckets' logits, at the places of their tokens in rows of `shape`."""
    rows = logits[0].new_zeros(shape.numel(), logits[0].shape[-1])
    for bucket, values in zip(buckets, logits, strict=True):
        sources, places = bucket.real.flatten().nonzero().squeeze(1), bucket.index[bucket.real]
        rows[upload(places, rows.device)] = values.flatten(0, 1)[upload(sources, rows.device)]
    return rows.unflatten(0, shape)
