"""Per-document attention in a stock model, through the attention interface, and the proof that it is exact."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import sdpa_mask

from hf_pretrain.models.decoder_masks import flash_boundaries
from hf_pretrain.ops import DocumentLayout, document_attention
from hf_pretrain.trainers.decoder_paths.probe import PROBE_LENGTHS, Obstacle, Probe, obstacle_to, swapped

IMPLEMENTATION = "per_document"
_PROBE_ROWS = 2  # Flash attention treats a single row specially.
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
    steady_length: float
    """In longer rows the model treats a token differently for the row's length, or for its place in the row."""


def examine_attention(probe: Probe) -> AttentionFindings:
    requests = _Requests()
    token = _requests.set(requests)
    try:
        layout = {"document_layout": DocumentLayout(PROBE_LENGTHS * _PROBE_ROWS, probe.device)}
        obstacle = obstacle_to(_check_isolation, probe, per_document_attention(probe.bare), layout)
    finally:
        _requests.reset(token)
    boundaries = boundaries_for(probe.bare, probe.position_ids.repeat(_PROBE_ROWS, 1))
    return AttentionFindings(
        isolates=obstacle_to(_check_isolation, probe, nullcontext(), boundaries) is None,
        attends=requests.masked or requests.attended,
        obstacle=requests.obstacle or obstacle,
        window=requests.window,
        steady_length=_steady_length(probe.bare.config.get_text_config()),
    )


def boundaries_for(model: PreTrainedModel, position_ids: Tensor) -> dict[str, Any]:
    """What the model's own attention needs besides the positions, to keep documents apart."""
    return flash_boundaries(position_ids) if "flash" in str(model.config._attn_implementation) else {}


def _steady_length(config: PreTrainedConfig) -> float:
    """The probe is too short to see these, so they are read from the config."""
    limits = [config.floor_scale - 1] if getattr(config, "attn_temperature_tuning", False) else []
    rope = getattr(config, "rope_parameters", None) or {}
    for kind in [rope] if "rope_type" in rope else filter(None, rope.values()):  # One, or one for each type of layer.
        if isinstance(kind, dict) and kind.get("rope_type") == "longrope":
            limits.append(kind.get("original_max_position_embeddings") or config.max_position_embeddings)
        elif isinstance(kind, dict) and "dynamic" in kind.get("rope_type", ""):
            limits.append(config.max_position_embeddings)
    return min(limits, default=math.inf)


def _check_isolation(probe: Probe, setting: AbstractContextManager[None], inputs: dict[str, Any]) -> None:
    """Packed under `setting`, the second document must have its own logits, and no gradient for the first.

    The gradient is exactly zero or it is not, so it shows a leak that is smaller than rounding.
    """
    first = PROBE_LENGTHS[0]
    embedded = []

    def start_graph(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with setting, probe.bare.get_input_embeddings().register_forward_hook(start_graph):
        ids, positions = (row.repeat(_PROBE_ROWS, 1) for row in (probe.input_ids, probe.position_ids))
        packed = probe(input_ids=ids, position_ids=positions, **inputs).logits[:, first:]
    (gradient,) = torch.autograd.grad((packed * probe.noise(*packed.shape)).mean(-1).sum(), embedded[0])
    if gradient[:, :first].any():
        raise Obstacle("mixes tokens outside its attention function")
    with torch.no_grad():
        if not probe.agree(packed, probe(input_ids=ids[:, first:]).logits):
            raise Obstacle("gives a packed document other logits than it has alone")


@dataclass
class _Requests:
    """What a model asks of the two functions during the probe."""

    masked: bool = False
    odd_mask: bool = False
    attended: bool = False
    window: float = math.inf

    @property
    def obstacle(self) -> str | None:
        if not self.attended:
            return "does not use transformers' attention interface"
        if self.window < max(PROBE_LENGTHS):
            return f"has a window of {self.window} tokens"
        return "asks for a mask that is not plainly causal" if self.odd_mask else None

    def check_mask(self, request: dict[str, Any]) -> None:
        self.masked = True
        if request.get("local_size") == 0:  # Built by a model whose window is off, and never used.
            return
        self.window = min(self.window, request.get("local_size") or math.inf)
        last = PROBE_LENGTHS[-1]
        mask = sdpa_mask(**request | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
        mask = mask[..., -last:, -last:]
        has_overlay = request.get("use_vmap", False)  # The model's own rule, which may act only at greater lengths.
        self.odd_mask |= has_overlay or not torch.equal(mask, torch.ones_like(mask).tril())

    def check_attention(self, module: nn.Module, mask: Any, layout: Any, options: dict[str, Any]) -> None:
        self.attended = True
        self.window = min(self.window, options.pop("sliding_window", None) or math.inf)
        if layout is None:
            raise Obstacle("does not hand its keywords down to its attention")
        if mask is not None:
            raise Obstacle("makes its own attention mask or bias")
        is_causal = options.pop("is_causal", None)
        if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
            raise Obstacle("has attention that is not causal")
        asked = {name for name, value in options.items() if value is not None and value is not False} - _BYSTANDERS
        if asked:
            raise Obstacle(f"passes {', '.join(sorted(asked))} to its attention")


_requests: ContextVar[_Requests | None] = ContextVar("requests", default=None)


def _mask(**request: Any) -> None:
    if not torch.compiler.is_compiling() and (requests := _requests.get()):
        requests.check_mask(request)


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
    if not torch.compiler.is_compiling() and (requests := _requests.get()):
        requests.check_attention(module, attention_mask, document_layout, options)
    if document_layout is None:
        raise RuntimeError("Inside a training step the model attends per document, so it needs `document_layout=`.")
    batch, _, time, _ = query.shape
    query, key, value = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    output = document_attention(
        query, key, value, document_layout, scale=scaling, dropout=dropout, alibi_slopes=alibi_slopes
    )
    return output.unflatten(0, (batch, time)), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
