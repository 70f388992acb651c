"""Helpers for token ids: finding the BOS and EOS ids, detecting a repeated BOS, and counting bytes per token."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.rows import Batch
from hf_pretrain.errors import notify_once

_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")
_REPLACEMENT = "\ufffd"


def special_ids(name: str, *owners: Any) -> list[int]:
    """Return the `bos_token_id` or `eos_token_id`, as a list, of the first tokenizer or config that has one."""
    for owner in owners:
        if (ids := getattr(owner, name, None)) is not None:
            return list(ids) if isinstance(ids, list | tuple) else [ids]
    return []


def notify_of_repeated_bos(batch: Batch, bos_token_id: int) -> None:
    """Give a notice if a document starts with two BOS. Only text has the second one removed, and given ids do not."""
    is_bos, mask = batch["input_ids"] == bos_token_id, batch.get("attention_mask")
    if not is_bos.is_cpu:  # A notice is not worth synchronizing with the device.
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


class TokenBytes:
    """Counts the bytes of UTF-8 text that tokens stand for: the denominator of bits per byte.

    Special tokens count as no bytes, so their loss is charged to the text.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._sizes = dict.fromkeys(tokenizer.all_special_ids, 0)
        # Decoders strip the space before a text's first token, so each token is measured after another.
        self._prefix = tokenizer.encode("a", add_special_tokens=False)

    def total(self, token_ids: Iterable[int]) -> int:
        """Return the number of bytes that these tokens stand for."""
        counts = Counter(token_ids)
        self._sizes.update({token_id: self._measure(token_id) for token_id in counts if token_id not in self._sizes})
        return sum(self._sizes[token_id] * count for token_id, count in counts.items())

    def _measure(self, token_id: int) -> int:
        """Return the number of bytes of one token."""
        text = self._decode([*self._prefix, token_id]).removeprefix(self._decode(self._prefix))
        piece = self._tokenizer.convert_ids_to_tokens(token_id) or ""
        if _REPLACEMENT in text and _REPLACEMENT not in piece:
            # Part of a character: sentencepiece names the byte, and byte-level BPE spells one letter per byte.
            return 1 if _BYTE_PIECE.fullmatch(piece) else len(piece)
        return len(text.encode())

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
