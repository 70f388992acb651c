"""Runs a stock BERT for inference on sequences of one length, which may be edited copies of one sequence.

The first layer sees only a token and its position, so its work is shared wherever a row agrees with the row above.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import BertModel

from hf_pretrain.errors import notify_once
from hf_pretrain.fastpaths.patching import faster_matmuls
from hf_pretrain.fastpaths.unpadded_bert import model_fallback_reason
from hf_pretrain.ops.devices import upload
from hf_pretrain.ops.varlen_attention import without_cudnn_attention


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
        queries = slice(1 if first_only else None)
        if self._fallback_reason or not self.depth:
            return self.plain(input_ids)[:, queries]
        tokens, positions, index = (upload(each, self.bert.device) for each in _distinct(input_ids))
        with without_cudnn_attention(), faster_matmuls(self.bert.encoder):
            distinct = self.bert.embeddings(input_ids=tokens[None], position_ids=positions[None])[0]
            hidden = F.embedding(index, distinct)
            for number, layer in enumerate(self.bert.encoder.layer[: self.depth], start=1):
                attention, rows = layer.attention.self, queries if number == self.depth else slice(None)
                if number == 1:
                    query = F.embedding(index[:, rows], attention.query(distinct))
                    key, value = (F.embedding(index, linear(distinct)) for linear in (attention.key, attention.value))
                else:
                    query, key, value = attention.query(hidden[:, rows]), attention.key(hidden), attention.value(hidden)
                hidden = layer.attention.output(_attend(attention, query, key, value), hidden[:, rows])
                hidden = layer.output(layer.intermediate(hidden), hidden)
        return hidden

    @torch.no_grad()
    def plain(self, input_ids: Tensor) -> Tensor:
        """The reference, which runs every layer through the model's own forward pass."""
        return self.bert(upload(input_ids, self.bert.device), output_hidden_states=True).hidden_states[self.depth]


def _distinct(input_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the tokens that differ from the one above, their positions, and each token's index among them."""
    is_new = F.pad(input_ids[1:] != input_ids[:-1], (0, 0, 1, 0), value=True)
    numbers = is_new.flatten().cumsum(0).view_as(is_new) - 1
    return input_ids[is_new], is_new.nonzero()[:, 1], (numbers * is_new).cummax(0).values


def _attend(attention: nn.Module, *states: Tensor) -> Tensor:
    """Attend without a mask. The query, the key, the value and the result are (rows, tokens, width)."""
    query, key, value = (each.unflatten(2, (attention.num_attention_heads, -1)).transpose(1, 2) for each in states)
    return F.scaled_dot_product_attention(query, key, value, scale=attention.scaling).transpose(1, 2).flatten(2)
