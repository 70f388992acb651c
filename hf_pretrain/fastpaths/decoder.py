"""Runs any decoder on a batch with its documents kept apart, by the fastest path that is proved exact for it."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

from hf_pretrain.data.rows import IGNORED_LABEL
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.fastpaths.attention import boundaries_for, examine_attention, per_document_attention
from hf_pretrain.fastpaths.batches import (
    PACKING_COLUMNS,
    RightPadding,
    before_padding,
    buckets_of,
    has_only_token_columns,
    has_own_pattern,
    mask_for_the_loss_alone,
    mask_only_pads,
    real_tokens,
    repacked,
    targets_of,
    with_filled_padding,
)
from hf_pretrain.fastpaths.fused_loss import FusedLoss, check_fused_loss
from hf_pretrain.fastpaths.own_loss import OwnLoss, examine_own_loss
from hf_pretrain.fastpaths.patching import faster_products
from hf_pretrain.fastpaths.probe import (
    Probe,
    cannot_run_on_ids,
    objections_as_input_errors,
    obstacle_to,
    require_causal,
    stop_rescaling,
)
from hf_pretrain.models.decoder_masks import document_offsets
from hf_pretrain.ops import DocumentLayout
from hf_pretrain.ops.linear_cross_entropy import summed_cross_entropy
from hf_pretrain.ops.transfers import host_copy, upload
from hf_pretrain.ops.varlen_attention import without_cudnn_attention

Inputs = dict[str, Any]
_KNOWN_COLUMNS = {"input_ids", "attention_mask", "labels", "shift_labels", "use_cache", *PACKING_COLUMNS}


@dataclass(frozen=True)
class Objective:
    """What is wanted of a forward pass."""

    penalties: bool
    """Whether the loss has what the model adds to the cross-entropy, such as a z-loss or a router loss."""
    logits: bool
    label_smoothing: float = 0.0


class Decoder:
    """Probes a model once, and then chooses the path for each batch.

    Args:
        most_of_any_process: The largest of the numbers that the processes give it.
        packed: Whether every batch has the same shape, as packed rows and windows do.
        whole_rows: Whether, besides, each row is one document.
    """

    def __init__(
        self, probe: Probe, most_of_any_process: Callable[[int], int], packed: bool = False, whole_rows: bool = False
    ) -> None:
        self._packed, self._whole_rows = packed, whole_rows
        self.bare = probe.bare
        self._name = type(self.bare).__name__
        self._most_of_any_process = most_of_any_process
        self._padding_id = getattr(self.bare.get_input_embeddings(), "padding_idx", None)
        self._filler_id = int(probe.input_ids[0, 0])
        self._step: ExitStack | None = None
        self._loss_findings: Any = None
        stop_rescaling(self.bare)
        with probe.conditions(), without_cudnn_attention():
            # First, because tensor parallelism compares the first call's inputs, and a layout cannot be compared.
            self._failure_on_ids = require_causal(probe)
            self._own_loss = OwnLoss() if self._failure_on_ids else examine_own_loss(probe)
            self._attention = examine_attention(probe, self._own_loss.needs_mask)
            self._loss_obstacle = obstacle_to(self._examine_loss, probe)
        self.has_router_loss = self._own_loss.needs_mask and not self._own_loss.covers_padding

    def _examine_loss(self, probe: Probe) -> None:
        self._loss_findings = check_fused_loss(probe)

    @contextmanager
    def through_backward(self) -> Iterator[None]:
        """Keeps the model switched until the end, since checkpointed layers run again in the backward pass."""
        try:
            with ExitStack() as self._step:
                yield
        finally:
            self._step = None

    def run(self, model: nn.Module, batch: Inputs, objective: Objective | None) -> tuple[Any, Any]:
        """The loss summed over the labels (0 without an objective), and the model's outputs.

        `model` is the probed one in all its wrappers. The outputs have logits unless the objective declines them.
        """
        if self._failure_on_ids and batch.keys() <= _KNOWN_COLUMNS:
            cause = cannot_run_on_ids(self.bare, self._failure_on_ids)
            raise InputError(f"{cause}, or pass a data_collator that adds the inputs which this model needs.")
        moved = RightPadding.of(batch)
        batch = {**(batch if moved is None else moved.apply(batch)), "use_cache": False}
        cure = "Pass a data_collator that makes the batches which it needs, or choose another model."
        with objections_as_input_errors(self.bare, cure), ExitStack() as forward:
            switches = self._step or forward
            if not self._recomputes_unswitched:
                switches.enter_context(faster_products(self.bare))
            if not self._packed:
                switches.enter_context(without_cudnn_attention())
            total, outputs = self._choose_and_run(model, batch, objective, switches)
        if moved is not None and (objective is None or objective.logits):
            moved.undo(outputs)
        return total, outputs

    @property
    def _recomputes_unswitched(self) -> bool:
        return self._step is None and torch.is_grad_enabled() and self.bare.is_activation_checkpointing

    def _choose_and_run(
        self, model: nn.Module, batch: Inputs, objective: Objective | None, switches: ExitStack
    ) -> tuple[Any, Any]:
        if self._own_loss.needs_mask and (real := real_tokens(batch)) is not None and not real.any():
            batch |= _mask_from_labels(batch)  # A router's mean over no token at all is NaN.
        layout = _layout_of(batch, self._whole_rows)
        obstacle = self._attention_obstacle(batch, layout)
        # Every process must choose alike here, so a window counts whatever this batch's documents are.
        always_switched = obstacle is None and self._attention.window >= batch["input_ids"].shape[1]
        if self._must_unpack(batch, layout, always_switched, self._steady_length(objective)):
            switches.enter_context(without_cudnn_attention())
            with self._hiding_right_padding(batch):
                return self._run_separately(model, batch, layout, objective)

        has_mask = "attention_mask" in batch
        if self._own_loss.needs_mask and not has_mask:
            batch |= _mask_from_labels(batch)
        if obstacle is None and not self._attention.keeps_own:
            switches.enter_context(per_document_attention(self.bare, self._attention.masked_windows))
            return self._run(model, batch | {"document_layout": layout}, objective)

        if self._attention.attends and not self._attention.keeps_own:
            notify_once(f"Attention takes the model's own path, not the per-document one: {obstacle}.")
        if has_mask and not (len(layout.lengths) > len(batch["input_ids"]) and mask_only_pads(batch)):
            with self._hiding_right_padding(batch):
                return self._run(model, batch, objective)
        # With any mask, transformers does not look for documents.
        batch |= boundaries_for(self.bare, layout)
        if self._own_loss.needs_mask:
            with mask_for_the_loss_alone(self.bare, packed=True):
                return self._run(model, batch, objective)
        if has_mask:
            if objective is not None:
                batch["shift_labels"] = upload(targets_of(batch), layout.device)
            del batch["attention_mask"]
        return self._run(model, batch, objective)

    def _hiding_right_padding(self, batch: Inputs) -> AbstractContextManager[None]:
        # Further inputs, such as images, may make tokens see later ones.
        if mask_only_pads(batch) and batch.keys() <= _KNOWN_COLUMNS:
            return mask_for_the_loss_alone(self.bare, packed=False)
        return nullcontext()

    def _steady_length(self, objective: Objective | None) -> float:
        """In a longer row, neither padding nor another document may be beside a document."""
        if self._own_loss.covers_padding and objective is not None and objective.penalties:
            return 0
        return self._attention.steady_length

    def _must_unpack(self, batch: Inputs, layout: DocumentLayout, always_switched: bool, steady_length: float) -> bool:
        if has_own_pattern(batch):
            return False
        needed = batch["input_ids"].shape[1] > steady_length
        if "position_ids" not in batch:  # Each row is one document, so only its padding can be in the way.
            if "attention_mask" not in batch or steady_length == math.inf or not has_only_token_columns(batch):
                return False
            needed &= not host_copy(batch["attention_mask"]).all()
        else:
            needed |= not (self._attention.isolates or always_switched)
            if "attention_mask" not in batch and (self._packed or steady_length == math.inf):
                return needed
            # A mask that has to stay hides the boundaries.
            needed |= len(layout.lengths) > len(batch["input_ids"]) and not mask_only_pads(batch)
        return bool(self._most_of_any_process(int(needed)))  # A collator's batches differ between the processes.

    def _attention_obstacle(self, batch: Inputs, layout: DocumentLayout) -> str | None:
        findings = self._attention
        if findings.obstacle:
            return f"{self._name} {findings.obstacle}"
        if layout.longest > findings.window:
            return f"{self._name} has a window of {findings.window} tokens, and a document or its padding is longer"
        if unknown := batch.keys() - _KNOWN_COLUMNS:
            return f"the batch has {', '.join(sorted(unknown))}"
        if not mask_only_pads(batch):
            return "the batch's attention_mask hides more than padding on the right"
        if self._recomputes_unswitched:
            return "checkpointed layers would run again outside training_step"
        return None

    def _run_separately(
        self, model: nn.Module, batch: Inputs, layout: DocumentLayout, objective: Objective | None
    ) -> tuple[Any, Any]:
        steady_length = self._steady_length(objective)
        if steady_length == 0:
            notify_once(
                f"Padding would change {self._name}'s loss, so only documents of one length share a batch, which is "
                "slower."
            )
        elif len(layout.lengths) > len(batch["input_ids"]):
            notify_once(
                f"{self._name} does not treat these packed documents as it would separate ones, so they run as "
                "separate padded batches, which is slower."
            )
        targets = targets_of(batch)
        wants_logits = objective is None or objective.logits
        real = before_padding(batch) if self._whole_rows and not wants_logits else real_tokens(batch)
        buckets = buckets_of(layout, (targets != IGNORED_LABEL) | wants_logits, steady_length, real)
        batch = batch | {"shift_labels": targets}
        # A wrapped model's passes are collective, so a process with fewer buckets makes up the number.
        missing = self._most_of_any_process(len(buckets)) - len(buckets)
        results = [self._run(model, bucket.take(batch), objective) for bucket in buckets]
        total = sum(loss for loss, _ in results)
        for _ in range(missing):
            total = total + 0 * self._run(model, buckets[0].take(batch), objective or Objective(False, True))[0]
        logits = repacked(buckets, [outputs.logits for _, outputs in results], targets.shape) if wants_logits else None
        return total, CausalLMOutput(logits=logits)

    def _run(self, model: nn.Module, batch: Inputs, objective: Objective | None) -> tuple[Any, Any]:
        inputs = {name: value for name, value in batch.items() if not name.endswith("labels")}
        if self._padding_id is not None and torch.is_grad_enabled():
            inputs["input_ids"] = with_filled_padding(batch, self._padding_id, self._filler_id)
        if objective is None:
            return 0, model(**inputs)
        labels, targets = batch["labels"], targets_of(batch)
        num_labels = int((targets != IGNORED_LABEL).sum())
        if num_labels == 0:  # A mean of nothing is NaN. These stand-ins get no weight.
            labels, targets = inputs["input_ids"], host_copy(inputs["input_ids"])
        targets = upload(targets, labels.device)

        if not objective.logits and self._loss_obstacle is None:
            fused = FusedLoss(self.bare, targets, objective.label_smoothing, objective.penalties, self._loss_findings)
            with fused.installed():
                outputs = model(**inputs, labels=labels)
            return (outputs.loss * num_labels if objective.penalties else fused.total * bool(num_labels)), outputs

        if not objective.logits:
            notify_once(f"The loss is computed from full logits, not fused: {self._name} {self._loss_obstacle}.")
        if objective.penalties and self._own_loss.labels is not None:
            mean, outputs = self._own_loss.mean(model, inputs, labels, targets, objective.label_smoothing)
            return mean * num_labels, outputs
        if objective.penalties:
            notify_once(
                f"{self._name}'s own loss is not the cross-entropy of its logits, so it is not used. Training "
                "minimizes next-token cross-entropy alone."
            )
        outputs = model(**inputs)
        total = summed_cross_entropy(outputs.logits, targets, label_smoothing=objective.label_smoothing)
        return total * bool(num_labels), outputs


def _mask_from_labels(batch: Inputs) -> Inputs:
    """An `attention_mask` that ends at each row's last label, with the targets that it must leave as they are."""
    device = batch["input_ids"].device
    return {"attention_mask": upload(before_padding(batch), device), "shift_labels": upload(targets_of(batch), device)}


def _layout_of(batch: Inputs, whole_rows: bool) -> DocumentLayout:
    rows, length = batch["input_ids"].shape
    lengths = [length] * rows
    if "position_ids" in batch and batch["position_ids"].ndim == 2:
        lengths = document_offsets(host_copy(batch["position_ids"]).expand(rows, length)).diff().tolist()
    return DocumentLayout(lengths, batch["input_ids"].device, length, whole_rows)
