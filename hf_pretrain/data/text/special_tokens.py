"""Which ids begin and end a document, and the notice for token ids that begin with two BOS."""

from typing import Any

import torch

from hf_pretrain.data.rows import Batch
from hf_pretrain.errors import notify_once


def special_ids(name: str, *owners: Any) -> list[int]:
    """The `bos_token_id` or `eos_token_id` of the first tokenizer or config that has one. A config may list several."""
    for owner in owners:
        if (ids := getattr(owner, name, None)) is not None:
            return list(ids) if isinstance(ids, list | tuple) else [ids]
    return []


def notify_of_repeated_bos(batch: Batch, bos_token_id: int) -> None:
    """Text loses a second BOS when it is tokenized. Ids are taken as they are, so their owner is told."""
    is_bos, mask = batch["input_ids"] == bos_token_id, batch.get("attention_mask")
    if not is_bos.is_cpu:  # A notice is not worth a wait for the device.
        return
    starts = torch.zeros_like(is_bos)
    starts[:, 0] = True
    if mask is not None and mask.shape == is_bos.shape:
        is_bos &= mask != 0
        starts[:, 1:] = mask[:, :-1] == 0
    if batch.document_starts is not None:
        starts |= torch.from_numpy(batch.document_starts)
    elif "position_ids" in batch and batch["position_ids"].shape == is_bos.shape:
        starts |= batch["position_ids"] == 0
    # Exactly two, both in one document: a longer run is padding, which may have the same id.
    if (starts[:, :-2] & is_bos[:, :-2] & is_bos[:, 1:-1] & ~starts[:, 1:-1] & ~is_bos[:, 2:]).any():
        notify_once(
            "Some documents start with two BOS tokens, and are trained on as they are. If a chat template wrote the "
            "first, tokenize its text with add_special_tokens=False."
        )
