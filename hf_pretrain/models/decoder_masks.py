"""Attention masks that keep packed documents apart, and ALiBi's bias on top of them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import Cache, PreTrainedConfig
from transformers.masking_utils import create_causal_mask


def document_mask(
    config: PreTrainedConfig,
    inputs_embeds: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    cache: Cache | None,
    **options: Any,
) -> Any:
    """Build Llama's causal mask, and keep packed documents apart even if there is a cache or a padding mask."""
    documents = overlooked_documents(position_ids, attention_mask, cache)
    # Flash attention reads the boundaries from the positions, unless there is padding.
    is_flash = documents is not None and "flash" in config._attn_implementation
    if documents is not None and not (is_flash and (attention_mask is None or attention_mask.all())):
        documents, last = documents.expand(len(inputs_embeds), -1), documents.shape[1] - 1
        # A static cache has keys past the input, which causality hides anyway.
        options["and_mask_function"] = lambda row, _head, query, key: (
            documents[row, query] == documents[row, key.clamp(max=last)]
        )
    return create_causal_mask(config, inputs_embeds, attention_mask, cache, position_ids=position_ids, **options)


def overlooked_documents(
    position_ids: Tensor | None, attention_mask: Tensor | None, cache: Cache | None
) -> Tensor | None:
    """Number each token's document, (batch, time). Return None if rows are not packed, or transformers handles it.

    transformers detects packed rows only when there is neither a cache nor a padding mask.
    """
    if position_ids is None or position_ids.shape[1] == 1 or (attention_mask is None and cache is None):
        return None
    has_custom_mask = attention_mask is not None and len(attention_mask.shape) != 2
    if has_custom_mask or (cache is not None and cache.get_seq_length() > 0):
        return None
    real = torch.ones_like(position_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
    real = real[:, : position_ids.shape[1]]
    # The position given to padding is arbitrary, so after padding only a 0 starts a document.
    jumps = F.pad((position_ids.diff() != 1) & real[:, :-1], (1, 0))
    starts = (jumps | (position_ids == 0)) & real & (real.cumsum(-1) > 1)
    return starts.cumsum(-1) if torch.compiler.is_compiling() or starts.any() else None


def document_offsets(position_ids: Tensor) -> Tensor:
    """Return where each document starts in the flattened rows, and where the last one ends: (documents + 1,).

    A document starts with each row, and wherever a position is not one more than the last.
    """
    starts = F.pad(position_ids.diff() != 1, (1, 0), value=True).flatten()
    return F.pad(starts, (0, 1), value=True).nonzero().squeeze(1)


def flash_boundaries(position_ids: Tensor) -> dict[str, Any]:
    """Return the keywords that give flash attention the document boundaries. It infers them only for a single row."""
    offsets = document_offsets(position_ids).int()
    longest = int(offsets.diff().max())
    return {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": longest, "max_length_k": longest}


def alibi_slopes(heads: int, device: torch.device | None = None) -> Tensor:
    """Return each head's slope, (heads,): a geometric series for a power of two of heads, then values in between."""
    power_of_two = 1 << (heads.bit_length() - 1)
    steps = torch.arange(1, power_of_two + 1, dtype=torch.float32, device=device)
    return torch.exp2(torch.cat([steps, steps[: heads - power_of_two] - 0.5]) * (-8 / power_of_two))


def with_alibi(mask: Tensor, slopes: Tensor, padding_mask: Tensor | None, past: int, dtype: torch.dtype) -> Tensor:
    """Turn a boolean or additive mask (batch, 1, queries, keys) into an ALiBi bias (batch, heads, queries, keys).

    The bias is minus the slope times the distance. Slope times the key's position has the same softmax, but in half
    precision it blurs the nearest keys of a long row, which matter most.
    """
    queries, keys = mask.shape[-2:]
    if padding_mask is not None and padding_mask.ndim == 2:
        key_places = F.pad(padding_mask.long(), (0, keys - padding_mask.shape[1])).cumsum(-1)
    else:
        key_places = torch.arange(keys, device=mask.device)[None]
    query_places = key_places[:, torch.arange(queries, device=mask.device) + past]
    distance = (query_places[:, None, :, None] - key_places[:, None, None, :]).abs()
    bias, lowest = (distance * -slopes[:, None, None]).to(dtype), torch.finfo(dtype).min
    return torch.where(mask, bias, lowest) if mask.dtype == torch.bool else (bias + mask).clamp(min=lowest)
