"""Per-document attention in a stock model, through the attention interface, and the check that it is exact."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import sdpa_mask

from hf_pretrain.errors import notify_once
from hf_pretrain.fastpaths.batches import FLASH_KEYWORDS, mask_for_loss_only
from hf_pretrain.fastpaths.internals import attention_name, registered_mask_function, using_attention
from hf_pretrain.fastpaths.patching import swapped
from hf_pretrain.fastpaths.probe import PROBE_LENGTHS, FallbackNeeded, Probe, find_fallback_reason
from hf_pretrain.ops import DocumentLayout, document_attention
from hf_pretrain.ops.shared_prefix_attention import SharedPrefixLayout, shared_prefix_attention

IMPLEMENTATION = "per_document"
FLASH_WITH_DROPOUT = "flash_attention_2"
_MASKED_WINDOW = "_masked_window"
_PROBE_ROWS = 2  # Flash attention treats a single row specially.
_DEFAULT_IMPLEMENTATIONS = ("None", "eager", "sdpa")
# Config fields for the number of keys that a sparse attention selects.
_KEY_BUDGETS = ("keep_window_size", "index_topk", "indexer_budget")
_ATTENTION_DROPOUT = re.compile("(attention|attn).*drop")
# Models pass their own keywords down to the attention function. These do not affect its result.
_OUTPUT_KEYWORDS = {"return_dict", "output_hidden_states", "output_router_logits"}
_HARMLESS_KEYWORDS = {"position_ids", "cache_position", "use_cache", *_OUTPUT_KEYWORDS}


@contextmanager
def per_document_attention(model: PreTrainedModel, windows: Mapping[nn.Module, int] | None = None) -> Iterator[None]:
    """Switch the model to per-document attention for a `with` block. Call it with `document_layout=` there.

    Args:
        windows: The sliding window of each attention layer that otherwise gets it only through its mask.
    """
    with ExitStack() as stack:
        for layer, window in (windows or {}).items():
            stack.enter_context(swapped(layer, _MASKED_WINDOW, window))
        for config in (model.config, model.config.get_text_config()):
            stack.enter_context(using_attention(config, IMPLEMENTATION))
        yield


@dataclass(frozen=True)
class AttentionFindings:
    """What `examine_attention` found out about a model."""

    isolates: bool
    """Whether the unchanged model treats packed documents as separate ones, given their positions."""
    keeps_own: bool
    """Whether the user chose an attention implementation, which is exact and is therefore not replaced."""
    attends: bool
    """False for a recurrent model, which has no attention to replace."""
    fallback_reason: str | None
    """Why per-document attention is not exact for the model, or None if it is."""
    window: float
    """Per-document attention is exact for documents up to this length. A sliding window that it applies is no limit."""
    max_packed_length: float
    """In longer rows, a token's result depends on the row's length or on its place in the row."""
    masked_windows: Mapping[nn.Module, int]
    """The `windows` to pass to `per_document_attention`."""


def examine_attention(probe: Probe, loss_needs_mask: bool = False) -> AttentionFindings:
    """Probe whether the model keeps packed documents apart, with per-document attention and with its own.

    Args:
        loss_needs_mask: Whether the model will be given an `attention_mask` for the sake of its loss.
    """
    layout = DocumentLayout(PROBE_LENGTHS * _PROBE_ROWS, probe.device, row_length=sum(PROBE_LENGTHS))
    requests = _Requests()
    reason = find_fallback_reason(_record_requests, probe, layout, requests)
    masked_windows = {layer: window for layer, window in requests.masked_windows.items() if window is not None}
    per_document = per_document_attention(probe.bare, masked_windows)
    reason = requests.fallback_reason or reason
    reason = reason or find_fallback_reason(_check_isolation, probe, per_document, {"document_layout": layout})

    setting: AbstractContextManager[None] = nullcontext()
    inputs = boundaries_for(probe.bare, layout)
    if loss_needs_mask:
        setting = mask_for_loss_only(probe.bare, packed=True)
        inputs["attention_mask"] = torch.ones_like(probe.input_ids).repeat(_PROBE_ROWS, 1)
    isolates = find_fallback_reason(_check_isolation, probe, setting, inputs) is None
    return AttentionFindings(
        isolates=isolates,
        keeps_own=_keeps_own_attention(probe.bare.config, isolates, can_replace=reason is None),
        attends=requests.masked or requests.attended,
        fallback_reason=reason,
        window=requests.window,
        max_packed_length=_max_packed_length(probe.bare.config.get_text_config()),
        masked_windows=masked_windows,
    )


def boundaries_for(model: PreTrainedModel, layout: DocumentLayout) -> dict[str, Any]:
    """Return the keywords that the model's own attention needs, besides the positions, to keep documents apart."""
    if "flash" not in attention_name(model.config):
        return {}
    return dict(zip(FLASH_KEYWORDS, (layout.offsets, layout.offsets, layout.longest, layout.longest), strict=True))


def _keeps_own_attention(config: PreTrainedConfig, isolates: bool, can_replace: bool) -> bool:
    """Whether to keep an attention implementation that the user chose. Gives a notice if it is replaced."""
    name = attention_name(config)
    if name in _DEFAULT_IMPLEMENTATIONS:
        return False
    settings = config.get_text_config().to_dict()
    has_dropout = any(value for key, value in settings.items() if _ATTENTION_DROPOUT.search(key))
    # The probe runs without dropout, and transformers silently leaves it out for a kernel that has none.
    if isolates and (name == FLASH_WITH_DROPOUT or not has_dropout):
        return True
    if can_replace:
        reason = "may leave out the model's attention dropout" if isolates else "does not keep packed documents apart"
        notify_once(f"Attention takes the per-document path, and not {name}, which {reason}.")
    return False


@torch.no_grad()
def _record_requests(probe: Probe, layout: DocumentLayout, requests: "_Requests") -> None:
    """Run the model once, and record in `requests` what it asks of the mask and attention functions.

    No mask function is registered at other times, since transformers would then search the positions on the device.
    """
    token = _requests.set(requests)
    try:
        with registered_mask_function(IMPLEMENTATION, requests.make_mask), per_document_attention(probe.bare):
            probe(**_packed_rows(probe), document_layout=layout)
    finally:
        _requests.reset(token)


def _packed_rows(probe: Probe) -> dict[str, Tensor]:
    """Return the probe's two documents, packed into each of `_PROBE_ROWS` rows."""
    rows = {"input_ids": probe.input_ids, "position_ids": probe.position_ids}
    return {name: row.repeat(_PROBE_ROWS, 1) for name, row in rows.items()}


def _max_packed_length(config: PreTrainedConfig) -> float:
    """Return the longest row in which a document is unaffected by its neighbors and padding.

    The probe is too short to find this, so it is read from the config.
    """
    limits = [config.floor_scale - 1] if getattr(config, "attn_temperature_tuning", False) else []
    # Sparse top-k attention breaks ties, and forms its blocks, by a token's place in the row.
    limits += [getattr(config, name) for name in _KEY_BUDGETS if getattr(config, name, None)]
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [rope] if "rope_type" in rope else rope.values()  # One, or one for each type of layer.
    for kind in kinds:
        rope_type = kind.get("rope_type", "") if isinstance(kind, dict) else ""
        if rope_type == "longrope":
            limits.append(kind.get("original_max_position_embeddings") or config.max_position_embeddings)
        elif "dynamic" in rope_type:
            limits.append(config.max_position_embeddings)
    return min(limits, default=math.inf)


def _check_isolation(probe: Probe, setting: AbstractContextManager[None], inputs: dict[str, Any]) -> None:
    """Check under `setting` that a packed document has the logits it has alone, and no gradient for its neighbor.

    That gradient is exactly zero when nothing leaks, so it reveals a leak that is smaller than rounding.
    """
    first, rows = PROBE_LENGTHS[0], _packed_rows(probe)
    with setting, probe.graph_from(probe.bare.get_input_embeddings()) as embedded:
        packed = probe(**rows, **inputs).logits[:, first:]
    gradient = probe.gradient_by_token((packed * probe.noise(*packed.shape)).mean(-1).sum(), embedded)
    if gradient[:, :first].any():
        raise FallbackNeeded("mixes tokens outside its attention function")
    with torch.no_grad():
        if not probe.agree(packed, probe(input_ids=rows["input_ids"][:, first:]).logits):
            raise FallbackNeeded("gives a packed document other logits than it has alone")


@dataclass
class _Requests:
    """What a model asks of the mask and attention functions during the probe."""

    masked: bool = False
    has_custom_mask: bool = False
    attended: bool = False
    window: float = math.inf
    local_masks: list[tuple[Tensor, int]] = field(default_factory=list)
    sliding_sizes: set[int] = field(default_factory=set)
    masked_windows: dict[nn.Module, int | None] = field(default_factory=dict)

    @property
    def fallback_reason(self) -> str | None:
        if not self.attended:
            return "does not use transformers' attention interface"
        if self.window < max(PROBE_LENGTHS):
            return f"has a window of {self.window} tokens"
        return "asks for a mask that is not plainly causal" if self.has_custom_mask else None

    def make_mask(self, **request: Any) -> Tensor | None:
        """Record a request for a mask. Return a real mask only for a window, to see which layers receive it."""
        self.masked = True
        size = request.get("local_size")
        if size == 0:  # Built by a model whose window is off, and never used.
            return None
        mask = sdpa_mask(**request | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
        last = PROBE_LENGTHS[-1]
        last_document = mask[..., -last:, -last:]
        expected = torch.ones_like(last_document).tril().triu(1 - min(size or last, last))
        has_overlay = request.get("use_vmap", False)  # The model's own rule, which may act only at greater lengths.
        self.has_custom_mask |= has_overlay or not torch.equal(last_document, expected)
        if size is None:
            return None
        self.local_masks.append((mask, size))
        config = request.get("config")
        if size == getattr(config, "sliding_window", None) and size != getattr(config, "attention_chunk_size", None):
            self.sliding_sizes.add(size)
        return mask

    def check_attention(
        self, module: nn.Module, states: tuple[Tensor, ...], mask: Any, window: int | None, layout: Any,
        options: dict[str, Any],
    ) -> None:  # fmt: skip
        """Record a layer's window, and raise `FallbackNeeded` if it needs more than `document_attention` has."""
        self.attended = True
        masked_window = next((size for known, size in self.local_masks if known is mask), None)
        only_masked = masked_window if window is None and masked_window in self.sliding_sizes else None
        if self.masked_windows.setdefault(module, only_masked) != only_masked:
            raise FallbackNeeded("runs one attention layer with different windows")
        if masked_window != window and only_masked is None:  # Such as chunked attention.
            self.window = min(self.window, masked_window or math.inf, window or math.inf)
        if layout is None:
            raise FallbackNeeded("does not hand its keywords down to its attention")
        if mask is not None and masked_window is None:
            raise FallbackNeeded("makes its own attention mask or bias")
        if any(each.ndim != 4 or (len(each), each.shape[2]) != (_PROBE_ROWS, sum(PROBE_LENGTHS)) for each in states):
            raise FallbackNeeded("attends over something other than its tokens")
        is_causal = options.pop("is_causal", None)
        if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
            raise FallbackNeeded("has attention that is not causal")
        asked = {
            name for name, value in options.items() if value is not None and value is not False
        } - _HARMLESS_KEYWORDS
        if asked:
            raise FallbackNeeded(f"passes {', '.join(sorted(asked))} to its attention")


_requests: ContextVar[_Requests | None] = ContextVar("requests", default=None)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None,
    dropout: float = 0.0, scaling: float | None = None, alibi_slopes: Tensor | None = None,
    sliding_window: int | None = None, document_layout: DocumentLayout | None = None, **options: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """Run `document_attention` with the signature of transformers' attention interface.

    It takes states of (batch, heads, time, head size), and returns (batch, time, heads, head size) and no weights.
    """
    window = sliding_window or getattr(module, _MASKED_WINDOW, None)
    requests = None if torch.compiler.is_compiling() else _requests.get()
    if requests is not None:
        requests.check_attention(module, (query, key, value), attention_mask, window, document_layout, options)
    if document_layout is None:
        raise RuntimeError("Inside a training step the model attends per document, so it needs `document_layout=`.")
    batch, _, time, _ = query.shape
    query, key, value = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    attend: Any = shared_prefix_attention if isinstance(document_layout, SharedPrefixLayout) else document_attention
    output = attend(
        query, key, value, document_layout, scale=scaling, dropout=dropout, alibi_slopes=alibi_slopes, window=window
    )
    return output.unflatten(0, (batch, time)), None


AttentionInterface.register(IMPLEMENTATION, _attention)
