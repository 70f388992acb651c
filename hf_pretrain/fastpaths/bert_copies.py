"""Runs a stock BERT for inference on sequences of one length, which may be edited copies of one sequence.

The first layer sees only tokens and their positions, so its projections and most of its attention are shared wherever
the rows agree. Every deeper state depends on the whole row.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import BertModel

from hf_pretrain.errors import notify_once
from hf_pretrain.fastpaths.patching import faster_matmuls
from hf_pretrain.fastpaths.unpadded_bert import model_fallback_reason
from hf_pretrain.ops.devices import matmul_dtype, true_positions, upload
from hf_pretrain.ops.varlen_attention import without_cudnn_attention

# Sharing attention stores its scores, which pays only for a few rows or more that differ in few columns.
_MIN_SHARING_ROWS, _MAX_VARYING_COLUMNS, _MAX_VARYING_SHARE = 3, 128, 0.25


class CopyEncoder:
    """Computes the hidden states after the first `depth` layers of a BERT in eval mode."""

    def __init__(self, bert: BertModel, depth: int) -> None:
        self.bert, self.depth = bert, depth
        self._fallback_reason = model_fallback_reason(bert)
        if self._fallback_reason:
            notify_once(f"The model runs through its own forward pass, which is slower: {self._fallback_reason}.")

    @torch.no_grad()
    def __call__(self, input_ids: Tensor, *, first_only: bool = False) -> Tensor:
        """Encode the host's (rows, length) ids as (rows, length, width), or (rows, 1, width) with `first_only`."""
        wanted = slice(1 if first_only else None)
        if self._fallback_reason:
            return self.plain(input_ids)[:, wanted]
        is_new = F.pad(input_ids[1:] != input_ids[:-1], (0, 0, 1, 0), value=True)
        tokens, positions, index = (upload(each, self.bert.device) for each in _distinct(input_ids, is_new))
        with without_cudnn_attention(), faster_matmuls(self.bert.encoder):
            distinct = self.bert.embeddings(input_ids=tokens[None], position_ids=positions[None])[0]
            hidden = F.embedding(index, distinct)
            for number, layer in enumerate(self.bert.encoder.layer[: self.depth], start=1):
                attention, queries = layer.attention.self, wanted if number == self.depth else slice(None)
                if number == 1:
                    context = _first_attention(attention, distinct, index, queries, is_new[1:].any(0))
                else:
                    query = attention.query(hidden[:, queries])
                    context = _attend(attention, query, attention.key(hidden), attention.value(hidden))
                hidden = layer.attention.output(context, hidden[:, queries])
                hidden = layer.output(layer.intermediate(hidden), hidden)
        return hidden[:, wanted]

    @torch.no_grad()
    def plain(self, input_ids: Tensor) -> Tensor:
        """The reference, which runs every layer through the model's own forward pass."""
        return self.bert(upload(input_ids, self.bert.device), output_hidden_states=True).hidden_states[self.depth]


def _distinct(input_ids: Tensor, is_new: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the tokens that differ from the one above, their positions, and every token's index among them."""
    numbers = is_new.flatten().cumsum(0).view_as(is_new) - 1
    return input_ids[is_new], is_new.nonzero()[:, 1], (numbers * is_new).cummax(0).values


def _attend(attention: Any, *states: Tensor) -> Tensor:
    """Attend without a mask. The query, the key, the value and the result are (rows, tokens, width)."""
    query, key, value = (_heads(attention, each) for each in states)
    return F.scaled_dot_product_attention(query, key, value, scale=attention.scaling).transpose(1, 2).flatten(2)


def _first_attention(attention: Any, distinct: Tensor, index: Tensor, queries: slice, varies: Tensor) -> Tensor:
    """Compute the first layer's attention as (rows, queries, width), from the embeddings of the distinct tokens.

    Each distinct query attends once to the columns that all rows share. The result then stands in for those columns,
    as one more key whose score is their log-sum-exp, in each row's softmax over the rest.

    Args:
        index: (rows, length): each token's place in `distinct`.
        varies: (length,), on the host: true at the columns in which the rows differ.
    """
    query, key, value = attention.query(distinct), attention.key(distinct), attention.value(distinct)
    asking, limit = index[:, queries], min(_MAX_VARYING_COLUMNS, _MAX_VARYING_SHARE * len(varies))
    is_exact = matmul_dtype(query).itemsize >= 4  # In 16 bits, a fused kernel keeps its scores more precisely.
    if not is_exact or len(index) < _MIN_SHARING_ROWS or asking.shape[1] == 1 or varies.sum() > limit:
        return _attend(attention, F.embedding(asking, query), F.embedding(index, key), F.embedding(index, value))

    query, shared = query * attention.scaling, true_positions(~varies, index.device)  # The first row comes first.
    outputs, log_totals = [], []
    for q, k, v in zip(*(_heads(attention, each) for each in (query, key[shared], value[shared])), strict=True):
        scores = q @ k.T
        peaks = scores.amax(1, keepdim=True)
        totals = scores.sub_(peaks).exp_().sum(1, keepdim=True)
        outputs.append(scores @ v / totals)
        log_totals.append(peaks + totals.log())

    def spread(values: Tensor, places: Tensor) -> Tensor:
        return _heads(attention, F.embedding(places, values))

    own = index[:, true_positions(varies, index.device)]
    scores = spread(query, asking) @ spread(key, own).mT
    weights = torch.cat([spread(torch.cat(log_totals, 1), asking), scores], -1).softmax(-1)
    context = spread(torch.cat(outputs, 1), asking).mul_(weights[..., :1]).add_(weights[..., 1:] @ spread(value, own))
    return context.transpose(1, 2).flatten(2)


def _heads(attention: Any, states: Tensor) -> Tensor:
    """(..., tokens, width) -> (..., heads, tokens, head size)."""
    return states.unflatten(-1, (attention.num_attention_heads, -1)).transpose(-3, -2)
