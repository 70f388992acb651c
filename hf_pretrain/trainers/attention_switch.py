"""Per-document attention in a stock model, through the attention interface, and the proof that it is exact."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask

from hf_pretrain.ops import DocumentLayout, document_attention
from hf_pretrain.trainers.probe import PROBE_LENGTHS, Obstacle, Probe, swapped

IMPLEMENTATION = "per_document"
# Models hand their own keywords down to the attention function. These ask nothing of it.
_BYSTANDERS = {
    "position_ids",
    "cache_position",
    "use_cache",
    "return_dict",
    "output_hidden_states",
    "output_router_logits",
}


@contextmanager
def per_document_attention(model: PreTrainedModel) -> Iterator[None]:
    """While this lasts, the model is called with `document_layout=`, and builds no mask."""
    with ExitStack() as stack:
        for config in (model.config, model.config.get_text_config()):
            stack.enter_context(swapped(config, "_attn_implementation", {"": IMPLEMENTATION}))  # Not its sub-configs.
        yield


@dataclass(frozen=True)
class AttentionFindings:
    isolates: bool
    """Whether the model as it is treats packed documents as separate ones, given their positions."""
    attends: bool
    """False for a recurrent model, which has no attention to replace."""
    obstacle: str | None
    window: float
    """Per-document attention is exact for documents up to this length."""


def examine_attention(probe: Probe) -> AttentionFindings:
    requests, obstacle = _Requests(), None
    token = _requests.set(requests)
    try:
        layout = DocumentLayout(PROBE_LENGTHS, probe.device)
        _check_isolation(probe, per_document_attention(probe.bare), document_layout=layout)
    except Obstacle as error:
        obstacle = str(error)
    finally:
        _requests.reset(token)
    if not requests.attention_calls and (requests.masks or obstacle is None):
        obstacle = "does not use transformers' attention interface"
    try:
        _check_isolation(probe, ExitStack())
        isolates = True
    except Obstacle:
        isolates = False
    return AttentionFindings(isolates, bool(requests.masks or requests.attention_calls), obstacle, requests.window)


def _check_isolation(probe: Probe, setting: Any, **inputs: Any) -> None:
    """Packed under `setting`, the second document must have its own logits, and no gradient for the first.

    The gradient is exactly zero or it is not, so it shows a leak that is smaller than rounding.
    """
    first = PROBE_LENGTHS[0]
    embedded = []

    def start_graph(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with setting, probe.bare.get_input_embeddings().register_forward_hook(start_graph):
        packed = probe(position_ids=probe.position_ids, **inputs).logits[:, first:]
    if not embedded or not packed.requires_grad:
        raise Obstacle("does not use its input embeddings")
    try:
        (gradient,) = torch.autograd.grad((packed * probe.noise(*packed.shape)).mean(-1).sum(), embedded[0])
    except RuntimeError as error:
        raise Obstacle(f"has no backward pass in eval mode: {error}") from error
    if gradient[:, :first].any():
        raise Obstacle("mixes tokens outside its attention function")
    with torch.no_grad():
        if not probe.agree(packed, probe(input_ids=probe.input_ids[:, first:]).logits):
            raise Obstacle("gives a packed document other logits than it has alone")


@dataclass
class _Requests:
    """What a model asks of the two functions during the probe."""

    masks: int = 0
    attention_calls: int = 0
    windows: list[int] = field(default_factory=list)

    @property
    def window(self) -> float:
        return min(self.windows, default=math.inf)

    def check_mask(self, request: dict[str, Any]) -> None:
        self.masks += 1
        self._add_window(request.get("local_size"))
        last = PROBE_LENGTHS[-1]
        mask = sdpa_mask(**request | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
        mask = mask[..., -last:, -last:]
        if request.get("use_vmap") or not torch.equal(mask, torch.ones_like(mask).tril()):
            raise Obstacle("asks for a mask that is not plainly causal")

    def check_attention(self, module: nn.Module, mask: Any, options: dict[str, Any]) -> None:
        self.attention_calls += 1
        self._add_window(options.pop("sliding_window", None))
        if mask is not None:
            raise Obstacle("makes its own attention mask or bias")
        is_causal = options.pop("is_causal", None)
        if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
            raise Obstacle("has attention that is not causal")
        asked = {name for name, value in options.items() if value is not None and value is not False} - _BYSTANDERS
        if asked:
            raise Obstacle(f"passes {', '.join(sorted(asked))} to its attention")

    def _add_window(self, size: int | None) -> None:
        if size is not None:
            self.windows.append(size)
            if size < max(PROBE_LENGTHS):
                raise Obstacle(f"has an attention window of {size} tokens")


_requests: ContextVar[_Requests | None] = ContextVar("requests", default=None)


def _mask(**request: Any) -> None:
    if not torch.compiler.is_compiling() and (requests := _requests.get()):
        requests.check_mask(request)


@torch.compiler.disable
def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    alibi_slopes: Tensor | None = None,
    document_layout: DocumentLayout | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if requests := _requests.get():
        requests.check_attention(module, attention_mask, options)
    if document_layout is None:
        raise Obstacle(f"was called with {IMPLEMENTATION} attention, but no document_layout reached that attention")
    batch, _, time, _ = query.shape
    query, key, value = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    output = document_attention(
        query, key, value, document_layout, scale=scaling, dropout=dropout, alibi_slopes=alibi_slopes
    )
    return output.unflatten(0, (batch, time)), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
