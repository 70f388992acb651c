"""Next-token cross-entropy from a model's own `loss`, so that the penalties which it adds are kept.

Models disagree on what `labels` means, and on whether a penalty covers the padding. Both are found by probing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn

from hf_pretrain.data.rows import IGNORED_LABEL
from hf_pretrain.fastpaths.batches import mask_for_loss_only
from hf_pretrain.fastpaths.fused_loss import check_shift_labels, next_labels
from hf_pretrain.fastpaths.internals import has_assigned_loss_function
from hf_pretrain.fastpaths.probe import PROBE_LENGTHS, FallbackNeeded, Probe, attempt, find_fallback_reason
from hf_pretrain.ops.devices import host_copy, upload
from hf_pretrain.ops.linear_cross_entropy import summed_cross_entropy


class LabelConvention(Enum):
    """How a model is told what each position predicts."""

    SHIFT_LABELS = auto()  # It takes the targets as `shift_labels`.
    SHIFTED_BY_MODEL = auto()  # Position t predicts `labels[t + 1]`.
    UNSHIFTED = auto()  # Position t predicts `labels[t]`, as in the decoder of BART.


@dataclass(frozen=True)
class OwnLoss:
    """What `examine_own_loss` found out about a model's `loss`."""

    labels: LabelConvention | None = LabelConvention.SHIFTED_BY_MODEL
    """None if the model's loss is not the cross-entropy of its logits, and so cannot be used."""
    needs_mask: bool = False
    """Whether a penalty covers the padding unless `attention_mask` marks it, as a router loss does."""
    covers_padding: bool = False
    """Whether a penalty covers the padding even where `attention_mask` marks it."""

    def mean(
        self, model: Callable[..., Any], inputs: dict[str, Any], labels: Tensor, targets: Tensor, label_smoothing: float
    ) -> tuple[Tensor, Any]:
        """Return the mean cross-entropy of `targets` (rows, length) plus the model's penalties, and its outputs.

        If the model used other targets, or smoothing is asked for, its cross-entropy is replaced and its penalties
        kept.
        """
        if self.labels is LabelConvention.SHIFT_LABELS:
            outputs, used = model(**inputs, labels=labels, shift_labels=targets), targets
        elif self.labels is LabelConvention.UNSHIFTED:
            outputs, used = model(**inputs, labels=targets), targets
        else:
            if (host_copy(labels)[:, 1:] == IGNORED_LABEL).all():  # A mean of nothing is NaN.
                labels = inputs["input_ids"]
            outputs, used = model(**inputs, labels=labels), upload(next_labels(host_copy(labels)), labels.device)
        if not label_smoothing and torch.equal(host_copy(used), host_copy(targets)):
            return outputs.loss, outputs
        penalties = outputs.loss - _mean_cross_entropy(outputs.logits, used)
        return _mean_cross_entropy(outputs.logits, targets, label_smoothing) + penalties, outputs


def _mean_cross_entropy(logits: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
    return summed_cross_entropy(logits, targets, label_smoothing=label_smoothing) / (targets != IGNORED_LABEL).sum()


def examine_own_loss(probe: Probe) -> OwnLoss:
    """Probe how the model takes its labels, and whether its loss depends on padding."""
    # The config is read as well, since a small router loss has a gradient that fp16 rounds to zero.
    has_router_loss = bool(getattr(probe.bare.config.get_text_config(), "output_router_logits", False))
    labels = _find_label_convention(probe)
    if labels is None:
        return OwnLoss(None, has_router_loss)
    if labels is LabelConvention.SHIFTED_BY_MODEL and find_fallback_reason(check_shift_labels, probe) is None:
        labels = LabelConvention.SHIFT_LABELS
    needs_mask, _ = attempt(_padding_has_gradient, probe, OwnLoss(labels), False)
    if not needs_mask:
        return OwnLoss(labels, has_router_loss)
    with mask_for_loss_only(probe.bare, packed=False):
        covers_padding, _ = attempt(_padding_has_gradient, probe, OwnLoss(labels), True)
    return OwnLoss(labels, needs_mask=True, covers_padding=bool(covers_padding))


def _find_label_convention(probe: Probe) -> LabelConvention | None:
    """Return how the model aligns `labels` with its logits, or None if its loss is not their cross-entropy."""
    # The input embeddings are tried for a model that uses its head's weight without calling the head.
    for start in (probe.bare.get_output_embeddings(), probe.bare.get_input_embeddings()):
        for convention in (LabelConvention.SHIFTED_BY_MODEL, LabelConvention.UNSHIFTED):
            if find_fallback_reason(_check_label_convention, probe, start, convention) is None:
                return convention
    # A function that the user has assigned to `loss_function` is the objective that they want.
    return LabelConvention.SHIFTED_BY_MODEL if has_assigned_loss_function(probe.bare) else None


def _check_label_convention(probe: Probe, start: nn.Module, convention: LabelConvention) -> None:
    """Check that new labels change the model's loss as they change the cross-entropy. Penalties cancel out of that.

    It compares gradients at the output of `start`, since a new model has about the same loss for any labels.
    """
    first, second = probe.input_ids, probe.input_ids.roll(2, 1)
    mask = torch.ones_like(first)
    with probe.graph_from(start) as leaves:
        loss_change = probe(labels=first, attention_mask=mask).loss - probe(labels=second, attention_mask=mask).loss
    actual = sum(torch.autograd.grad(loss_change, leaves))

    if convention is LabelConvention.SHIFTED_BY_MODEL:
        first, second = next_labels(first), next_labels(second)
    with probe.graph_from(start) as leaves:
        logits = probe(attention_mask=mask).logits
    cross_entropy_change = _mean_cross_entropy(logits, first) - _mean_cross_entropy(logits, second)
    expected = sum(torch.autograd.grad(cross_entropy_change, leaves))
    if not probe.agree(torch.as_tensor(actual), torch.as_tensor(expected)):
        raise FallbackNeeded("has another loss")


def _padding_has_gradient(probe: Probe, loss: OwnLoss, masked: bool) -> bool:
    """Whether the loss depends on the probe's second document when that is padding, which a mask marks if `masked`."""
    length = PROBE_LENGTHS[0]
    real = torch.arange(sum(PROBE_LENGTHS), device=probe.device)[None] < length
    labels = probe.input_ids.masked_fill(~real, IGNORED_LABEL)
    inputs = {"attention_mask": real.long()} if masked else {}
    with probe.graph_from(probe.bare.get_input_embeddings()) as embedded:
        mean, _ = loss.mean(probe, inputs, labels, next_labels(labels), label_smoothing=0.0)
    return bool(probe.gradient_by_token(mean, embedded)[:, length:].any())
