"""Runs a stock BERT on a padded batch without its padding, and its last layer only at the tokens that are wanted.

The real tokens of all rows go end to end through the model's own linear layers and norms. Each is called as a module,
so adapters apply, and whatever gathers a sharded weight around a forward pass still does. Nothing has to stay in place
for the backward pass. Lengths and positions come from the batch's copy on the host, so nothing is read from a GPU.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.bert import modeling_bert

from hf_pretrain.distributed.shards import is_sharded
from hf_pretrain.errors import notify_once
from hf_pretrain.fastpaths.attention import FLASH_WITH_DROPOUT
from hf_pretrain.fastpaths.batches import FLASH_KEYWORDS
from hf_pretrain.fastpaths.compiling import Compiler
from hf_pretrain.fastpaths.internals import attention_name, checkpoint_function, forward_hooks, is_compiled
from hf_pretrain.fastpaths.patching import faster_matmuls, swapped
from hf_pretrain.models.decoder_masks import document_offsets
from hf_pretrain.ops.bidirectional_attention import SequenceLayout, bidirectional_attention
from hf_pretrain.ops.devices import host_copy, matmul_dtype, true_positions
from hf_pretrain.ops.dropout import dropout
from hf_pretrain.ops.varlen_attention import without_cudnn_attention

# The submodules whose forward pass `encode` replaces or relies on, and the class that each must run as.
_PARTS_OF_MODEL = {
    "": modeling_bert.BertModel,
    "embeddings": modeling_bert.BertEmbeddings,
    "embeddings.dropout": nn.Dropout,
    "encoder": modeling_bert.BertEncoder,
}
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
_MIN_GPU_QUERIES = 2
# Hooks from these packages gather weights, or do nothing that depends on a tensor's shape.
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
    """Return a `BertModel`'s hidden states at the real tokens, row after row: (tokens, width).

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
    rows = kept = None  # The last layer's queries among all tokens, and the wanted ones among its queries.
    if wanted is not None:
        is_query = host_copy(wanted)[real]
        if hidden.is_cuda and layers and is_query.sum() < _MIN_GPU_QUERIES:
            is_wanted = is_query.clone()
            is_query[:_MIN_GPU_QUERIES] = True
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
    """Run a `BertModel` through `encode` for a `with` block, whichever model calls it.

    First check that neither the model nor the batch has a fallback reason. The hidden states are (batch, length,
    width), and zero wherever they are not wanted. With `flat` they are (1, wanted tokens, width) instead.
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
    """Apply `unpadded` for a trainer that calls `model`. Only `compiler` may compile it, and only on a GPU."""
    with ExitStack() as stack:
        if any(is_compiled(part) for part in model.modules()):
            notify_once("The model's own torch.compile is ignored. Pass it uncompiled, and set torch_compile on a GPU.")
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            compiler = None
        elif compiler is not None and compiler.enabled and bert.device.type != "cuda":
            notify_once("torch_compile is ignored: unpadded BERT is compiled only on CUDA.")
        stack.enter_context(unpadded(bert, compiler=compiler, **options))
        yield


def model_fallback_reason(bert: Any) -> str | None:
    """Return why `encode` might not compute what this `BertModel` does, or None if it will."""
    if reason := changed_part(bert, _PARTS_OF_MODEL):
        return reason
    config = bert.config
    if config.is_decoder or getattr(config, "is_causal", False):
        return "its attention is causal"
    if config.output_hidden_states or config.output_attentions:
        return "its config asks for every layer's states or attention weights"
    name = attention_name(config)
    if name not in ("eager", "sdpa", "flex_attention") and "flash" not in name:
        return f"its attention is {name}"
    for layer in bert.encoder.layer:
        if reason := changed_part(layer, _PARTS_OF_LAYER):
            return reason
    return foreign_hook(bert)


def batch_fallback_reason(inputs: Mapping[str, Any], wanted: Tensor | None = None) -> str | None:
    """Return why `encode` cannot take these inputs, which hold no labels, or None if it can."""
    if unknown := inputs.keys() - _INPUTS:
        return f"the batch has {', '.join(sorted(unknown))}"
    mask = inputs.get("attention_mask")
    if mask is not None and mask.shape != inputs["input_ids"].shape:
        return "the batch's attention_mask does not have one value for each token"
    if mask is not None and wanted is not None and (host_copy(wanted) & (host_copy(mask) == 0)).any():
        return "the batch has labels on padding"
    return None


def changed_part(module: nn.Module, parts: Mapping[str, type[nn.Module]]) -> str | None:
    """Return a fallback reason for the first of `parts` whose forward pass is not its stock class's, or else None."""
    for name, stock in parts.items():
        part = module.get_submodule(name)
        # FSDP shards a module by giving it a subclass of its class.
        own: Any = next(kind for kind in type(part).__mro__ if not kind.__module__.startswith("torch.distributed."))
        is_stock = own is stock or (isinstance(part, stock) and own.forward is stock.forward)
        if not is_stock or "forward" in vars(part):
            return f"its {type(part).__name__} does not run as a stock {stock.__name__}"
    return None


def foreign_hook(module: nn.Module, apart_from: nn.Module | None = None) -> str | None:
    """Return a fallback reason if a submodule has an unknown forward hook, which would see other shapes or not run."""
    for part in module.modules():
        for hook in forward_hooks(part):
            function = getattr(hook, "func", hook)  # Inside a `functools.partial`.
            if part is not apart_from and not (getattr(function, "__module__", None) or "").startswith(_KNOWN_HOOKS):
                return f"its {type(part).__name__} has a forward hook"
    return None


def _real_tokens(input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    """Return the (batch, length) mask on the host, false at padding."""
    return torch.ones(input_ids.shape, dtype=torch.bool) if attention_mask is None else host_copy(attention_mask) != 0


def _run_layer(
    compiler: Compiler | None, layer: Any, layout: SequenceLayout, rows: Tensor | None, hidden: Tensor
) -> Tensor:
    """Run `_layer` with the attention that suits the device, and checkpointed and compiled as asked."""
    attention = layer.attention.self
    attend: Callable[..., Tensor] = partial(bidirectional_attention, layout=layout)
    if _keeps_chosen_attention(attention, hidden) and any(layout.queries):
        boundaries = *layout.offsets, max(layout.queries), max(layout.keys)
        attend = partial(_chosen_attention, attention, dict(zip(FLASH_KEYWORDS, boundaries, strict=True)))
    elif hidden.is_cuda and any(layout.queries):
        like = hidden.new_empty(0, attention.attention_head_size, dtype=matmul_dtype(hidden))
        attend = layout.gpu_attention(like, _attention_dropout(attention))
    checkpoint = checkpoint_function(layer)
    function, inputs = (_layer, (hidden,)) if rows is None else (_layer_at_rows, (hidden, rows))

    def call(run: Callable[..., Tensor], *arguments: Any) -> Tensor:
        return checkpoint(partial(_call_layer, run), *arguments)

    if compiler is not None and hidden.is_cuda and layer.training:  # Evaluation is too short to pay for more graphs.
        return compiler.run(function, layer, attend, *inputs, checkpoint=call)
    return call(function, layer, attend, *inputs)


def _keeps_chosen_attention(attention: Any, hidden: Tensor) -> bool:
    """Whether the user chose a flash attention that can run here, and that will not leave out the dropout."""
    chosen = attention_name(attention.config)
    if chosen in ("eager", "sdpa"):
        return False
    if "flash" not in chosen or not hidden.is_cuda or matmul_dtype(hidden).itemsize != 2:
        notify_once(f"{chosen} is ignored: unpadded BERT takes only a flash attention, on a GPU and in 16 bits.")
        return False
    if _attention_dropout(attention) and chosen != FLASH_WITH_DROPOUT:
        notify_once(f"{chosen} is ignored in training: it may leave out the model's attention dropout.")
        return False
    return True


def _chosen_attention(
    attention: Any, boundaries: dict[str, Any], *states: Tensor, scale: float, dropout: float
) -> Tensor:
    """Call transformers' attention function on queries, keys and values of (tokens, heads, head size), as one row."""
    attend = ALL_ATTENTION_FUNCTIONS[attention_name(attention.config)]
    rows = [tensor.transpose(0, 1)[None] for tensor in states]
    output, _ = attend(attention, *rows, None, dropout=dropout, scaling=scale, is_causal=False, **boundaries)
    return output[0]


def _call_layer(run: Callable[..., Tensor], layer: Any, attend: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Call `run` with faster CPU matmuls, after telling the compiler and SDPA that token counts change every batch.

    This runs inside the checkpoint, so the recomputation gets the same settings.
    """
    for tensor, dimension in zip(inputs, (1, 0), strict=False):  # The hidden states, and perhaps the rows.
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)
    # The matmul is chosen by the token count. ZeRO-3 fails if processes that chose differently reduce in another order.
    matmuls = nullcontext() if is_sharded(next(layer.parameters())) else faster_matmuls(layer)
    with without_cudnn_attention(), matmuls:
        return run(layer, attend, *inputs)


def _layer_at_rows(layer: Any, attend: Callable[..., Tensor], hidden: Tensor, rows: Tensor) -> Tensor:
    """Compute `_layer` with only the tokens at `rows` as queries."""
    return _layer(layer, attend, hidden, hidden.index_select(1, rows))


def _layer(layer: Any, attend: Callable[..., Tensor], hidden: Tensor, query_states: Tensor | None = None) -> Tensor:
    """Compute a `BertLayer` on (1, tokens, width). All tokens are keys, and by default also queries."""
    attention = layer.attention.self
    query_states = hidden if query_states is None else query_states
    projected = attention.query(query_states), attention.key(hidden), attention.value(hidden)
    query, key, value = (states.squeeze(0).unflatten(1, (-1, attention.attention_head_size)) for states in projected)
    context = attend(query, key, value, scale=attention.scaling, dropout=_attention_dropout(attention))
    hidden = _add_and_norm(layer.attention.output, context.flatten(1)[None], query_states)
    return _add_and_norm(layer.output, layer.intermediate(hidden), hidden)


def _attention_dropout(attention: Any) -> float:
    return attention.dropout.p if attention.training else 0.0


def _add_and_norm(output: Any, update: Tensor, residual: Tensor) -> Tensor:
    """Compute a `BertSelfOutput` or `BertOutput`, with the faster dropout."""
    return output.LayerNorm(_drop(output.dropout, output.dense(update)) + residual)


def _drop(module: nn.Dropout, values: Tensor) -> Tensor:
    return dropout(values, module.p) if module.training else values
