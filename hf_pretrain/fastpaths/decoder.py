"""Runs any decoder on a batch with its documents kept apart, by the fastest path that the probe found exact."""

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
from hf_pretrain.fastpaths import batches
from hf_pretrain.fastpaths.attention import boundaries_for, examine_attention, per_document_attention
from hf_pretrain.fastpaths.expert_load import ExpertLoad
from hf_pretrain.fastpaths.fused_loss import FusedLoss, check_fused_loss
from hf_pretrain.fastpaths.internals import stop_rescaling
from hf_pretrain.fastpaths.own_loss import OwnLoss, examine_own_loss
from hf_pretrain.fastpaths.patching import faster_matmuls
from hf_pretrain.fastpaths.probe import Probe, as_input_errors, attempt, cannot_run_on_ids, require_causal
from hf_pretrain.models.decoder_masks import document_offsets
from hf_pretrain.ops import DocumentLayout
from hf_pretrain.ops.devices import host_copy, upload
from hf_pretrain.ops.linear_cross_entropy import summed_cross_entropy
from hf_pretrain.ops.varlen_attention import without_cudnn_attention

Inputs = dict[str, Any]
_KNOWN_COLUMNS = {"input_ids", "attention_mask", "labels", "shift_labels", "use_cache", *batches.PACKING_COLUMNS}


@dataclass(frozen=True)
class Objective:
    """What a forward pass should compute."""

    penalties: bool
    """Whether the loss has what the model adds to the cross-entropy, such as a z-loss or a router loss."""
    logits: bool
    """Whether the outputs must have logits, which rules out the fused loss."""
    label_smoothing: float = 0.0


class Decoder:
    """Probes a model once, and then chooses the path for each batch.

    Args:
        max_over_processes: Returns the largest of its argument over all processes.
        packed: Whether every batch has the same shape, as packed rows and windows do.
        whole_rows: Whether each row is also exactly one document.
    """

    def __init__(
        self, probe: Probe, max_over_processes: Callable[[int], int], packed: bool = False, whole_rows: bool = False
    ) -> None:
        self._packed, self._whole_rows = packed, whole_rows
        self.bare = probe.bare
        self._name = type(self.bare).__name__
        self._max_over_processes = max_over_processes
        self._padding_id = getattr(self.bare.get_input_embeddings(), "padding_idx", None)
        self._filler_id = int(probe.input_ids[0, 0])
        self._step: ExitStack | None = None
        self.expert_load = ExpertLoad(self.bare)
        stop_rescaling(self.bare)
        with probe.conditions(), without_cudnn_attention():
            # First, because tensor parallelism compares the first call's inputs, and a layout cannot be compared.
            self._failure_on_ids = require_causal(probe)
            self._own_loss = OwnLoss() if self._failure_on_ids else examine_own_loss(probe)
            self._attention = examine_attention(probe, self._own_loss.needs_mask)
            self._logit_transform, self._loss_fallback_reason = attempt(check_fused_loss, probe)
        self.has_router_loss = self._own_loss.needs_mask and not self._own_loss.covers_padding

    @contextmanager
    def through_backward(self) -> Iterator[None]:
        """Keep `run`'s patches until the `with` block ends, since the backward pass reruns checkpointed layers."""
        try:
            with ExitStack() as self._step:
                yield
        finally:
            self._step = None

    def run(self, model: nn.Module, batch: Inputs, objective: Objective | None) -> tuple[Any, Any]:
        """Return the loss summed over the labels (0 without an objective), and the model's outputs.

        Args:
            model: The probed model, in all its wrappers.
            batch: Columns of (rows, length). With `shift_labels`, the targets are not derived from `labels` again.
            objective: None to compute only the logits.
        """
        if self._failure_on_ids and batch.keys() <= _KNOWN_COLUMNS:
            cause = cannot_run_on_ids(self.bare, self._failure_on_ids)
            raise InputError(f"{cause}, or pass a data_collator that adds the inputs which this model needs.")
        moved = batches.RightPadding.of(batch)
        batch = {**(batch if moved is None else moved.apply(batch)), "use_cache": False}
        advice = "Pass a data_collator that makes the batches which it needs, or choose another model."
        with as_input_errors(self.bare, advice), ExitStack() as forward:
            patches = self._step or forward
            if not self._recomputes_unpatched:
                patches.enter_context(faster_matmuls(self.bare))
            if not self._packed:
                patches.enter_context(without_cudnn_attention())
            if self._step is not None and self.expert_load:
                patches.enter_context(self.expert_load.watching())
            total, outputs = self._choose_and_run(model, batch, objective, patches)
        if moved is not None and (objective is None or objective.logits):
            moved.undo(outputs)
        return total, outputs

    @property
    def _recomputes_unpatched(self) -> bool:
        """Whether checkpointed layers will be recomputed after `run` has removed its patches."""
        return self._step is None and torch.is_grad_enabled() and self.bare.is_activation_checkpointing

    def _choose_and_run(
        self, model: nn.Module, batch: Inputs, objective: Objective | None, patches: ExitStack
    ) -> tuple[Any, Any]:
        """Run the batch as separate documents, with per-document attention, or with the model's own attention."""
        real = batches.real_tokens(batch) if self._own_loss.needs_mask else None
        if real is not None and not real.any():
            batch |= _mask_from_labels(batch)  # A router loss over no tokens is NaN.
        layout = _layout_of(batch, self._whole_rows)
        reason = self._attention_fallback_reason(batch, layout)
        # All processes must make the same choice, so this compares the window with the row, not with its documents.
        always_per_document = reason is None and self._attention.window >= batch["input_ids"].shape[1]
        if self._must_unpack(batch, layout, always_per_document, self._max_packed_length(objective)):
            patches.enter_context(without_cudnn_attention())
            with self._hiding_right_padding(batch):
                return self._run_separately(model, batch, layout, objective)

        has_mask = "attention_mask" in batch
        if self._own_loss.needs_mask and not has_mask:
            batch |= _mask_from_labels(batch)
        if reason is None and not self._attention.keeps_own:
            patches.enter_context(per_document_attention(self.bare, self._attention.masked_windows))
            return self._run(model, batch | {"document_layout": layout}, objective)

        if self._attention.attends and not self._attention.keeps_own:
            notify_once(f"Attention takes the model's own path, not the per-document one: {reason}.")
        if has_mask and not (_is_packed(batch, layout) and batches.mask_only_pads(batch)):
            with self._hiding_right_padding(batch):
                return self._run(model, batch, objective)
        # transformers looks for packed documents only when it gets no mask, so the layers must not get one.
        batch |= boundaries_for(self.bare, layout)
        if self._own_loss.needs_mask:
            with batches.mask_for_loss_only(self.bare, packed=True):
                return self._run(model, batch, objective)
        if has_mask:
            if objective is not None:
                batch["shift_labels"] = upload(batches.targets_of(batch), layout.device)
            del batch["attention_mask"]
        return self._run(model, batch, objective)

    def _hiding_right_padding(self, batch: Inputs) -> AbstractContextManager[None]:
        """Keep a mask of right padding from the layers, unless other inputs, such as images, may break causality."""
        if batches.mask_only_pads(batch) and batch.keys() <= _KNOWN_COLUMNS:
            return batches.mask_for_loss_only(self.bare, packed=False)
        return nullcontext()

    def _max_packed_length(self, objective: Objective | None) -> float:
        """Return the longest row in which a document may sit beside padding or another document."""
        if self._own_loss.covers_padding and objective is not None and objective.penalties:
            return 0
        return self._attention.max_packed_length

    def _must_unpack(
        self, batch: Inputs, layout: DocumentLayout, always_per_document: bool, max_packed_length: float
    ) -> bool:
        """Whether the documents must run as separate batches. All processes get the same answer."""
        if batches.has_pairwise_mask(batch):
            return False
        needed = batch["input_ids"].shape[1] > max_packed_length
        if "position_ids" not in batch:  # Each row is one document, so only its padding can matter.
            may_matter = "attention_mask" in batch and max_packed_length < math.inf
            if not (may_matter and batches.has_only_token_columns(batch)):
                return False
            needed &= not host_copy(batch["attention_mask"]).all()
        else:
            needed |= not (self._attention.isolates or always_per_document)
            if "attention_mask" not in batch and (self._packed or max_packed_length == math.inf):
                return needed
            # A mask that cannot be dropped keeps transformers from finding the documents.
            needed |= _is_packed(batch, layout) and not batches.mask_only_pads(batch)
        return bool(self._max_over_processes(int(needed)))  # A collator's batches differ between the processes.

    def _attention_fallback_reason(self, batch: Inputs, layout: DocumentLayout) -> str | None:
        """Return why this batch cannot use per-document attention, or None if it can."""
        findings = self._attention
        if findings.fallback_reason:
            return f"{self._name} {findings.fallback_reason}"
        if layout.longest > findings.window:
            return f"{self._name} has a window of {findings.window} tokens, and a document or its padding is longer"
        if unknown := batch.keys() - _KNOWN_COLUMNS:
            return f"the batch has {', '.join(sorted(unknown))}"
        if not batches.mask_only_pads(batch):
            return "the batch's attention_mask hides more than padding on the right"
        if self._recomputes_unpatched:
            return "checkpointed layers would run again outside training_step"
        return None

    def _run_separately(
        self, model: nn.Module, batch: Inputs, layout: DocumentLayout, objective: Objective | None
    ) -> tuple[Any, Any]:
        """Unpack the rows into buckets of similar length, run each, and combine their losses and logits."""
        max_packed_length = self._max_packed_length(objective)
        if max_packed_length == 0:
            notify_once(
                f"Padding would change {self._name}'s loss, so only documents of one length share a batch, which is "
                "slower."
            )
        elif _is_packed(batch, layout):
            notify_once(
                f"{self._name} does not treat these packed documents as it would separate ones, so they run as "
                "separate padded batches, which is slower."
            )
        targets = batches.targets_of(batch)
        wants_logits = objective is None or objective.logits
        real = batches.before_padding(batch) if self._whole_rows and not wants_logits else batches.real_tokens(batch)
        buckets = batches.buckets_of(layout, (targets != IGNORED_LABEL) | wants_logits, max_packed_length, real)
        batch = batch | {"shift_labels": targets}
        # A wrapped model's passes are collective, so a process with fewer buckets adds passes of weight 0.
        missing = self._max_over_processes(len(buckets)) - len(buckets)
        results = [self._run(model, bucket.take(batch), objective) for bucket in buckets]
        total = sum(loss for loss, _ in results)
        for _ in range(missing):
            total = total + 0 * self._forward(model, buckets[0].take(batch), objective or Objective(False, True))[0]
        if not wants_logits:
            return total, CausalLMOutput()
        logits = batches.repacked(buckets, [outputs.logits for _, outputs in results], targets.shape)
        return total, CausalLMOutput(logits=logits)

    def _run(self, model: nn.Module, batch: Inputs, objective: Objective | None) -> tuple[Any, Any]:
        """Run one forward pass. In a training step, count the real tokens that each expert receives in it."""
        if self._step is None or not self.expert_load:
            return self._forward(model, batch, objective)
        self.expert_load.forget_choices()
        results = self._forward(model, batch, objective)
        real = batches.real_tokens(batch)
        if real is None:
            real = batches.before_padding(batch)
        self.expert_load.count(real & bool(batches.count_labels(batch)), batch["input_ids"].device)
        return results

    def _forward(self, model: nn.Module, batch: Inputs, objective: Objective | None) -> tuple[Any, Any]:
        """Run one forward pass, with the fused loss, or else the model's own loss, or else plain cross-entropy."""
        inputs = {name: value for name, value in batch.items() if not name.endswith("labels")}
        if self._padding_id is not None and torch.is_grad_enabled():
            inputs["input_ids"] = batches.with_filled_padding(batch, self._padding_id, self._filler_id)
        if objective is None:
            return 0, model(**inputs)
        labels, targets = batch["labels"], batches.targets_of(batch)
        num_labels = int((targets != IGNORED_LABEL).sum())
        if num_labels == 0:  # A mean over no labels is NaN, so use dummy labels, weighted by 0.
            labels, targets = inputs["input_ids"], host_copy(inputs["input_ids"])
        targets = upload(targets, labels.device)

        if not objective.logits and self._loss_fallback_reason is None:
            fused = FusedLoss(self.bare, targets, objective.label_smoothing, objective.penalties, self._logit_transform)
            with fused.installed():
                outputs = model(**inputs, labels=labels)
            total = outputs.loss * num_labels if objective.penalties else fused.total * bool(num_labels)
            return total, outputs

        if not objective.logits:
            notify_once(f"The loss is computed from full logits, not fused: {self._name} {self._loss_fallback_reason}.")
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


def _is_packed(batch: Inputs, layout: DocumentLayout) -> bool:
    """Whether any row holds more than one document."""
    return len(layout.lengths) > len(batch["input_ids"])


def _mask_from_labels(batch: Inputs) -> Inputs:
    """Return an `attention_mask` that ends at each row's last label, and `shift_labels`, so that no target changes."""
    columns = {"attention_mask": batches.before_padding(batch), "shift_labels": batches.targets_of(batch)}
    return {name: upload(column, batch["input_ids"].device) for name, column in columns.items()}


def _layout_of(batch: Inputs, whole_rows: bool) -> DocumentLayout:
    """Return the batch's documents, by its `position_ids`. Without them, each row is one document."""
    rows, length = batch["input_ids"].shape
    lengths = [length] * rows
    if "position_ids" in batch and batch["position_ids"].ndim == 2:
        lengths = document_offsets(host_copy(batch["position_ids"]).expand(rows, length)).diff().tolist()
    return DocumentLayout(lengths, batch["input_ids"].device, length, whole_rows)
