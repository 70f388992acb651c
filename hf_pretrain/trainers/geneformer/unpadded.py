"""Runs a stock BERT on a padded batch without its padding, and its last layer only where a result is wanted.

The real tokens of all rows go end to end through the model's own linear layers and norms. Each is called as a module,
so adapters apply, and whatever gathers a sharded weight around a forward pass still does. Nothing has to stay in place
for the backward pass.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.bert import modeling_bert

from hf_pretrain.ops import DocumentLayout
from hf_pretrain.ops.bidirectional_attention import SequenceLayout, bidirectional_attention
from hf_pretrain.ops.cpu_products import faster_linear_layers
from hf_pretrain.ops.dropout import dropout
from hf_pretrain.trainers.decoder_paths.probe import swapped

_PARTS_OF_LAYER = {
    "": modeling_bert.BertLayer,
    "attention": modeling_bert.BertAttention,
    "attention.self": modeling_bert.BertSelfAttention,
    "attention.self.dropout": nn.Dropout,
    "attention.output": modeling_bert.BertSelfOutput,
    "attention.output.dropout": nn.Dropout,
    "intermediate": modeling_bert.BertIntermediate,
    "output": modeling_bert.BertOutput,
    "output.dropout": nn.Dropout,
}
_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}
# Their hooks gather weights, or do nothing that depends on a tensor's shape.
_KNOWN_HOOKS = ("deepspeed.", "peft.", "torch.distributed.", "transformers.modeling_utils", "transformers.utils.")


def encode(
    bert: Any,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    wanted: Tensor | None = None,
    num_layers: int | None = None,
) -> Tensor:
    """A `BertModel`'s hidden states at the real tokens, row after row: (tokens, width).

    Args:
        wanted: (batch, length), true at the real tokens to return. By default all of them.
        num_layers: Stop after this many layers.
    """
    real = _real_tokens(input_ids, attention_mask)
    if attention_mask is None and position_ids is not None:  # transformers takes restarting positions for packed rows.
        lengths = DocumentLayout.from_position_ids(position_ids.expand_as(input_ids)).lengths
    else:
        lengths = real.sum(1).tolist()
    if position_ids is None:
        position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)
    tokens = real.nonzero(as_tuple=True)
    columns = {"input_ids": input_ids, "token_type_ids": token_type_ids, "position_ids": position_ids}
    flat = {name: column.expand_as(real)[tokens][None] for name, column in columns.items() if column is not None}
    with swapped(bert.embeddings.dropout, "forward", partial(_drop, bert.embeddings.dropout)):
        hidden = bert.embeddings(**flat)

    layers = bert.encoder.layer[:num_layers]
    layout = last_layout = SequenceLayout(lengths, device=hidden.device)
    rows = None
    if wanted is not None:
        rows = wanted[tokens].nonzero().squeeze(1)
        last_layout = SequenceLayout(lengths, torch.searchsorted(rows, layout.offsets[1]).diff().tolist(), rows.device)
    for layer in layers:
        arguments = (last_layout, rows) if layer is layers[-1] else (layout, None)
        with swapped(layer, "forward", partial(_checkpointed_layer, layer, *arguments)):
            hidden = layer(hidden)
    return hidden[0] if rows is None or layers else hidden[0, rows]


@contextmanager
def unpadded(bert: Any, *, wanted: Tensor | None = None, flat: bool = False) -> Iterator[None]:
    """Inside, a `BertModel` runs through `encode`, whichever model calls it. Ask the two obstacle functions first.

    Its hidden states are zero wherever they are not wanted. With `flat` they are (1, wanted tokens, width) instead.
    """

    def forward(input_ids: Tensor, **inputs: Any) -> BaseModelOutputWithPooling:
        hidden = encode(bert, input_ids, **{name: inputs[name] for name in _INPUTS & inputs.keys()}, wanted=wanted)
        if flat:
            return BaseModelOutputWithPooling(last_hidden_state=hidden[None])
        real = _real_tokens(input_ids, inputs.get("attention_mask"))
        padded = hidden.new_zeros(*real.shape, hidden.shape[1]).index_put(
            (real if wanted is None else real & wanted,), hidden
        )
        pooled = None if bert.pooler is None else bert.pooler(padded)
        return BaseModelOutputWithPooling(last_hidden_state=padded, pooler_output=pooled)

    with swapped(bert, "forward", forward):
        yield


def model_obstacle(bert: Any) -> str | None:
    """Why `encode` might not compute what this model does."""
    parts = {"": modeling_bert.BertModel, "embeddings": modeling_bert.BertEmbeddings}
    parts |= {"embeddings.dropout": nn.Dropout, "encoder": modeling_bert.BertEncoder}
    if obstacle := changed_part(bert, parts):
        return obstacle
    config = bert.config
    if config.is_decoder or getattr(config, "is_causal", False):
        return "its attention is causal"
    if config.output_hidden_states or config.output_attentions:
        return "its config asks for every layer's states or attention weights"
    if config._attn_implementation not in ("eager", "sdpa", "flex_attention") and "flash" not in str(
        config._attn_implementation
    ):
        return f"its attention is {config._attn_implementation}"
    return next(
        filter(None, (changed_part(layer, _PARTS_OF_LAYER) for layer in bert.encoder.layer)), foreign_hook(bert)
    )


def batch_obstacle(inputs: Mapping[str, Any], wanted: Tensor | None = None) -> str | None:
    """Why `encode` cannot take these inputs, which hold no labels."""
    if unknown := inputs.keys() - _INPUTS:
        return f"the batch has {', '.join(sorted(unknown))}"
    mask = inputs.get("attention_mask")
    if mask is not None and mask.shape != inputs["input_ids"].shape:
        return "the batch's attention_mask has not one value for each token"
    if mask is not None and wanted is not None and (wanted & (mask == 0)).any():
        return "the batch has labels on padding"
    return None


def changed_part(module: nn.Module, parts: Mapping[str, type[nn.Module]]) -> str | None:
    """The first of the named submodules whose forward pass is not that of its stock class."""
    for name, stock in parts.items():
        part = module.get_submodule(name)
        # FSDP shards a module by giving it a subclass of its class.
        own: Any = next(kind for kind in type(part).__mro__ if not kind.__module__.startswith("torch.distributed."))
        is_stock = own is stock or (isinstance(part, stock) and own.forward is stock.forward)
        if not is_stock or "forward" in vars(part):
            return f"its {type(part).__name__} does not run as a stock {stock.__name__}"
    return None


def foreign_hook(module: nn.Module, apart_from: nn.Module | None = None) -> str | None:
    """A hook would see other shapes than it expects, or not be called."""
    for part in (part for part in module.modules() if part is not apart_from):
        for hook in (*part._forward_pre_hooks.values(), *part._forward_hooks.values()):
            if not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(_KNOWN_HOOKS):
                return f"its {type(part).__name__} has a forward hook"
    return None


def _real_tokens(input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    return torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask != 0


def _checkpointed_layer(layer: Any, layout: SequenceLayout, rows: Tensor | None, hidden: Tensor) -> Tensor:
    run = partial(_layer, layer, layout, rows)
    if layer.gradient_checkpointing and layer.training and torch.is_grad_enabled():
        return layer._gradient_checkpointing_func(run, hidden)
    return run(hidden)


def _layer(layer: Any, layout: SequenceLayout, rows: Tensor | None, hidden: Tensor) -> Tensor:
    """A `BertLayer` on (1, tokens, width). All tokens are keys, and those at `rows` are queries."""
    attention = layer.attention.self
    asking = hidden if rows is None else hidden.index_select(1, rows)
    with faster_linear_layers(hidden):
        projected = attention.query(asking), attention.key(hidden), attention.value(hidden)
    query, key, value = (states.squeeze(0).unflatten(1, (-1, attention.attention_head_size)) for states in projected)
    rate = attention.dropout.p if attention.training else 0.0
    context = bidirectional_attention(query, key, value, layout, scale=attention.scaling, dropout=rate)
    with faster_linear_layers(hidden):
        hidden = _add_and_norm(layer.attention.output, context.flatten(1)[None], asking)
        return _add_and_norm(layer.output, layer.intermediate(hidden), hidden)


def _add_and_norm(output: Any, update: Tensor, residual: Tensor) -> Tensor:
    return output.LayerNorm(_drop(output.dropout, output.dense(update)) + residual)


def _drop(module: nn.Dropout, values: Tensor) -> Tensor:
    return dropout(values, module.p) if module.training else values
