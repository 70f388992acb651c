"""Runs a stock BERT on a padded batch without its padding, and its last layer only where a result is wanted.

The real tokens of all rows go end to end through the model's own linear layers and norms. Each is called as a module,
so adapters apply, and whatever gathers a sharded weight around a forward pass still does. Nothing has to stay in place
for the backward pass. Lengths and positions come from the batch's copy on the host, so nothing is read from a GPU.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate.utils import is_compiled_module
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.bert import modeling_bert

from hf_pretrain.errors import notify_once
from hf_pretrain.fastpaths.attention import FLASH_WITH_DROPOUT
from hf_pretrain.fastpaths.compiling import Compiler
from hf_pretrain.fastpaths.patching import swapped
from hf_pretrain.models.decoder_masks import document_offsets
from hf_pretrain.ops.bidirectional_attention import SequenceLayout, bidirectional_attention
from hf_pretrain.ops.cpu_products import faster_linear_layers
from hf_pretrain.ops.dropout import dropout
from hf_pretrain.ops.precision import product_dtype
from hf_pretrain.ops.transfers import host_copy, true_positions
from hf_pretrain.ops.varlen_attention import without_cudnn_attention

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
# The compiler would make other graphs for sizes 0 and 1, so a batch with fewer labels computes some spare tokens.
_FEWEST_GPU_QUERIES = 2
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
    compiler: Compiler | None = None,
) -> Tensor:
    """A `BertModel`'s hidden states at the real tokens, row after row: (tokens, width).

    Args:
        wanted: (batch, length), true at the real tokens to return. By default all of them.
        num_layers: Stop after this many layers.
        compiler: Runs the layers in training on CUDA.
    """
    real, device = _real_tokens(input_ids, attention_mask), input_ids.device
    if attention_mask is None and position_ids is not None:  # transformers takes restarting positions for packed rows.
        lengths = document_offsets(host_copy(position_ids).expand_as(real)).diff().tolist()
    else:
        lengths = real.sum(1).tolist()
    if position_ids is None:
        position_ids = torch.arange(input_ids.shape[1], device=device)
    tokens = true_positions(real, device)
    columns = {"input_ids": input_ids, "token_type_ids": token_type_ids, "position_ids": position_ids}
    flat = {name: ids.expand_as(real).flatten()[tokens][None] for name, ids in columns.items() if ids is not None}
    with swapped(bert.embeddings.dropout, "forward", partial(_drop, bert.embeddings.dropout)):
        hidden = bert.embeddings(**flat)

    layers = bert.encoder.layer[:num_layers]
    layout = last_layout = SequenceLayout(lengths, device=hidden.device)
    rows = kept = None
    if wanted is not None:
        is_query = host_copy(wanted)[real]
        if hidden.is_cuda and layers and is_query.sum() < _FEWEST_GPU_QUERIES:
            is_wanted = is_query.clone()
            is_query[:_FEWEST_GPU_QUERIES] = True
            kept = true_positions(is_wanted[is_query], hidden.device)
        rows = true_positions(is_query, hidden.device)
        queries = [int(sequence.sum()) for sequence in is_query.split(lengths)]
        last_layout = SequenceLayout(lengths, queries, hidden.device)
    for layer in layers:
        arguments = (last_layout, rows) if layer is layers[-1] else (layout, None)
        with swapped(layer, "forward", partial(_run_layer, compiler, layer, *arguments)):
            hidden = layer(hidden)
    selection = kept if layers else rows
    return hidden[0] if selection is None else hidden[0, selection]


@contextmanager
def unpadded(
    bert: Any, *, wanted: Tensor | None = None, flat: bool = False, compiler: Compiler | None = None
) -> Iterator[None]:
    """Inside, a `BertModel` runs through `encode`, whichever model calls it. Ask the two obstacle functions first.

    Its hidden states are zero wherever they are not wanted. With `flat` they are (1, wanted tokens, width) instead.
    """

    def forward(input_ids: Tensor, **inputs: Any) -> BaseModelOutputWithPooling:
        columns = {name: inputs[name] for name in _INPUTS & inputs.keys()}
        hidden = encode(bert, input_ids, **columns, wanted=wanted, compiler=compiler)
        if flat:
            return BaseModelOutputWithPooling(last_hidden_state=hidden[None])
        real = _real_tokens(input_ids, inputs.get("attention_mask"))
        places = true_positions(real if wanted is None else real & host_copy(wanted), hidden.device)
        padded = hidden.new_zeros(real.numel(), hidden.shape[1]).index_copy(0, places, hidden).unflatten(0, real.shape)
        pooled = None if bert.pooler is None else bert.pooler(padded)
        return BaseModelOutputWithPooling(last_hidden_state=padded, pooler_output=pooled)

    with swapped(bert, "forward", forward):
        yield


@contextmanager
def calling_unpadded(model: nn.Module, bert: Any, compiler: Compiler | None, **options: Any) -> Iterator[None]:
    """`unpadded`, for a trainer that calls `model`. Only `compiler` may compile it, and only on a GPU."""
    with ExitStack() as stack:
        if any(is_compiled_module(part) or part._compiled_call_impl is not None for part in model.modules()):
            notify_once("The model's own torch.compile is ignored. Pass it uncompiled, and set torch_compile on a GPU.")
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            compiler = None
        elif compiler is not None and compiler.enabled and bert.device.type != "cuda":
            notify_once("torch_compile is ignored: unpadded BERT is compiled only on CUDA.")
        stack.enter_context(unpadded(bert, compiler=compiler, **options))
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
    if mask is not None and wanted is not None and (host_copy(wanted) & (host_copy(mask) == 0)).any():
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
    """(batch, length), on the host."""
    return torch.ones(input_ids.shape, dtype=torch.bool) if attention_mask is None else host_copy(attention_mask) != 0


def _run_layer(
    compiler: Compiler | None, layer: Any, layout: SequenceLayout, rows: Tensor | None, hidden: Tensor
) -> Tensor:
    """Run `_layer` with the attention that suits the device, and checkpointed and compiled as asked."""
    attention = layer.attention.self
    attend: Callable[..., Tensor] = partial(bidirectional_attention, layout=layout)
    if _keeps_chosen_attention(attention, hidden) and any(layout.queries):
        attend = partial(_chosen_attention, attention, _flash_boundaries(layout))
    elif hidden.is_cuda and any(layout.queries):
        like = hidden.new_empty(0, attention.attention_head_size, dtype=product_dtype(hidden))
        attend = layout.gpu_attention(like, _attention_dropout(attention))
    is_checkpointed = layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()
    checkpoint = layer._gradient_checkpointing_func if is_checkpointed else operator.call
    function, inputs = (_layer, (hidden,)) if rows is None else (_layer_at_rows, (hidden, rows))

    def call(run: Callable[..., Tensor], *arguments: Any) -> Tensor:
        return checkpoint(partial(_with_new_shapes, run), *arguments)

    if compiler is not None and hidden.is_cuda and layer.training:  # Evaluation is too short to pay for more graphs.
        return compiler.run(function, layer, attend, *inputs, checkpoint=call)
    return call(function, layer, attend, *inputs)


def _keeps_chosen_attention(attention: Any, hidden: Tensor) -> bool:
    """Whether the user chose a flash attention that can run here, and that will not leave out the dropout."""
    chosen = attention.config._attn_implementation
    if chosen in ("eager", "sdpa"):
        return False
    if "flash" not in chosen or not hidden.is_cuda or product_dtype(hidden).itemsize != 2:
        notify_once(f"{chosen} is ignored: unpadded BERT takes only a flash attention, on a GPU and in 16 bits.")
        return False
    if _attention_dropout(attention) and chosen != FLASH_WITH_DROPOUT:
        notify_once(f"{chosen} is ignored in training: it may leave out the model's attention dropout.")
        return False
    return True


def _flash_boundaries(layout: SequenceLayout) -> dict[str, Any]:
    queries, keys = layout.offsets
    longest = {"max_length_q": max(layout.queries), "max_length_k": max(layout.keys)}
    return {"cu_seq_lens_q": queries, "cu_seq_lens_k": keys, **longest}


def _chosen_attention(
    attention: Any, boundaries: dict[str, Any], *states: Tensor, scale: float, dropout: float
) -> Tensor:
    """Call transformers' attention function on queries, keys and values of (tokens, heads, head size), as one row."""
    attend = ALL_ATTENTION_FUNCTIONS[attention.config._attn_implementation]
    rows = [tensor.transpose(0, 1)[None] for tensor in states]
    output, _ = attend(attention, *rows, None, dropout=dropout, scaling=scale, is_causal=False, **boundaries)
    return output[0]


def _with_new_shapes(run: Callable[..., Tensor], layer: Any, attend: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Call `run`, having told the compiler and SDPA that the numbers of tokens change with every batch."""
    for tensor, dimension in zip(inputs, (1, 0), strict=False):  # The hidden states, and perhaps the rows.
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)
    with without_cudnn_attention():
        return run(layer, attend, *inputs)


def _layer_at_rows(layer: Any, attend: Callable[..., Tensor], hidden: Tensor, rows: Tensor) -> Tensor:
    """`_layer` for the tokens at `rows` alone."""
    return _layer(layer, attend, hidden, hidden.index_select(1, rows))


def _layer(layer: Any, attend: Callable[..., Tensor], hidden: Tensor, asking: Tensor | None = None) -> Tensor:
    """A `BertLayer` on (1, tokens, width). All tokens are keys. The queries are `asking`, or else all tokens too."""
    attention = layer.attention.self
    asking = hidden if asking is None else asking
    with faster_linear_layers(hidden):
        projected = attention.query(asking), attention.key(hidden), attention.value(hidden)
    query, key, value = (states.squeeze(0).unflatten(1, (-1, attention.attention_head_size)) for states in projected)
    context = attend(query, key, value, scale=attention.scaling, dropout=_attention_dropout(attention))
    with faster_linear_layers(hidden):
        hidden = _add_and_norm(layer.attention.output, context.flatten(1)[None], asking)
        return _add_and_norm(layer.output, layer.intermediate(hidden), hidden)


def _attention_dropout(attention: Any) -> float:
    return attention.dropout.p if attention.training else 0.0


def _add_and_norm(output: Any, update: Tensor, residual: Tensor) -> Tensor:
    return output.LayerNorm(_drop(output.dropout, output.dense(update)) + residual)


def _drop(module: nn.Dropout, values: Tensor) -> Tensor:
    return dropout(values, module.p) if module.training else values
