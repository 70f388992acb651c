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
from hf_pretrain.fastpaths.batches import mask_for_the_loss_alone
from hf_pretrain.fastpaths.fused_loss import check_shift_labels, next_labels
from hf_pretrain.fastpaths.probe import PROBE_LENGTHS, Obstacle, Probe, obstacle_to
from hf_pretrain.ops.linear_cross_entropy import summed_cross_entropy
from hf_pretrain.ops.transfers import host_copy, upload


class Labels(Enum):
    """How a model is told what each position predicts."""

    SHIFT_LABELS = auto()  # It takes the targets as `shift_labels`.
    SHIFTED_BY_MODEL = auto()  # Position t predicts `labels[t + 1]`.
    UNSHIFTED = auto()  # Position t predicts `labels[t]`, as in the decoder of BART.


@dataclass(frozen=True)
class OwnLoss:
    labels: Labels | None = Labels.SHIFTED_BY_MODEL
    """None if the loss is no cross-entropy of the model's logits, and so is of no use."""
    needs_mask: bool = False
    """Whether a penalty covers the padding unless `attention_mask` marks it, as a router loss does."""
    covers_padding: bool = False
    """Whether one does so even then."""

    def mean(
        self, model: Callable[..., Any], inputs: dict[str, Any], labels: Tensor, targets: Tensor, label_smoothing: float
    ) -> tuple[Tensor, Any]:
        """The mean cross-entropy of `targets` plus the model's penalties, and the model's outputs.

        Where the model's cross-entropy is not the one wanted, that part of its loss is exchanged.
        """
        if self.labels is Labels.SHIFT_LABELS:
            outputs, used = model(**inputs, labels=labels, shift_labels=targets), targets
        elif self.labels is Labels.UNSHIFTED:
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
    # The config is read as well, since a small router loss has a gradient that fp16 rounds to zero.
    has_router_loss = bool(getattr(probe.bare.config.get_text_config(), "output_router_logits", False))
    labels = _meaning_of_labels(probe)
    if labels is None:
        return OwnLoss(None, has_router_loss)
    if labels is Labels.SHIFTED_BY_MODEL and obstacle_to(check_shift_labels, probe) is None:
        labels = Labels.SHIFT_LABELS
    needs_mask = _padding_has_gradient(probe, OwnLoss(labels), masked=False)
    with mask_for_the_loss_alone(probe.bare, packed=False):
        covers_padding = needs_mask and _padding_has_gradient(probe, OwnLoss(labels), masked=True)
    return OwnLoss(labels, needs_mask or has_router_loss, covers_padding)


def _meaning_of_labels(probe: Probe) -> Labels | None:
    # The embeddings serve for a model that uses its head's weight without calling the head.
    for start in (probe.bare.get_output_embeddings(), probe.bare.get_input_embeddings()):
        for meaning in (Labels.SHIFTED_BY_MODEL, Labels.UNSHIFTED):
            if obstacle_to(_check_meaning, probe, start, meaning) is None:
                return meaning
    # A function that the user has assigned to `loss_function` is the objective that they want.
    return Labels.SHIFTED_BY_MODEL if "_loss_function" in vars(probe.bare) else None


def _check_meaning(probe: Probe, start: nn.Module, meaning: Labels) -> None:
    """Other labels must change the model's loss as they change the cross-entropy. Penalties cancel out of that.

    Gradients are compared, since in a new model every choice of labels has about the same loss.
    """
    first, second = probe.input_ids, probe.input_ids.roll(2, 1)
    mask = torch.ones_like(first)
    with probe.graph_from(start) as leaves:
        theirs = probe(labels=first, attention_mask=mask).loss - probe(labels=second, attention_mask=mask).loss
    actual = sum(torch.autograd.grad(theirs, leaves))

    if meaning is Labels.SHIFTED_BY_MODEL:
        first, second = next_labels(first), next_labels(second)
    with probe.graph_from(start) as leaves:
        logits = probe(attention_mask=mask).logits
    ours = _mean_cross_entropy(logits, first) - _mean_cross_entropy(logits, second)
    expected = sum(torch.autograd.grad(ours, leaves))
    if not probe.agree(torch.as_tensor(actual), torch.as_tensor(expected)):
        raise Obstacle("has another loss")


def _padding_has_gradient(probe: Probe, loss: OwnLoss, masked: bool) -> bool:
    """Whether the loss depends on the probe's second document, when that is made the padding."""
    length, found = PROBE_LENGTHS[0], []

    def differentiate() -> None:
        real = torch.arange(sum(PROBE_LENGTHS), device=probe.device)[None] < length
        labels = probe.input_ids.masked_fill(~real, IGNORED_LABEL)
        inputs = {"attention_mask": real.long()} if masked else {}
        with probe.graph_from(probe.bare.get_input_embeddings()) as embedded:
            mean, _ = loss.mean(probe, inputs, labels, next_labels(labels), label_smoothing=0.0)
        gradient = probe.gradient_by_token(mean, embedded)
        found.append(bool(gradient[:, length:].any()))

    obstacle_to(differentiate)
    return any(found)
