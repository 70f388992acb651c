"""Runs any decoder on a batch with its documents kept apart, by the fastest path that is proved exact for it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutput

from hf_pretrain.data.rows import IGNORED_LABEL
from hf_pretrain.errors import notify_once
from hf_pretrain.models.decoder_masks import document_offsets
from hf_pretrain.ops import DocumentLayout
from hf_pretrain.ops.linear_cross_entropy import summed_cross_entropy
from hf_pretrain.ops.transfers import host_copy, upload
from hf_pretrain.ops.varlen_attention import without_cudnn_attention
from hf_pretrain.trainers.decoder_paths.attention_switch import (
    boundaries_for,
    examine_attention,
    per_document_attention,
)
from hf_pretrain.trainers.decoder_paths.fused_loss import FusedLoss, check_fused_loss, check_shift_labels, next_labels
from hf_pretrain.trainers.decoder_paths.linear_layers import faster_products
from hf_pretrain.trainers.decoder_paths.probe import Probe, obstacle_to
from hf_pretrain.trainers.decoder_paths.separate_documents import PACKING_COLUMNS, buckets_of, repacked
from hf_pretrain.trainers.decoder_paths.targets import before_padding, has_own_pattern, mask_only_pads, targets_of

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
        self.has_router_loss = bool(getattr(self.bare.config.get_text_config(), "output_router_logits", False))
        self._step: ExitStack | None = None
        self._loss_findings: Any = None
        with probe.conditions(), without_cudnn_attention():
            # First, because tensor parallelism compares the first call's inputs, and a layout cannot be compared.
            self._reads_shift_labels = obstacle_to(check_shift_labels, probe) is None
            self._attention = examine_attention(probe)
            self._loss_obstacle = obstacle_to(self._examine_loss, probe)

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
        with ExitStack() as forward:
            switches = self._step or forward
            if not self._recomputes_unswitched:
                switches.enter_context(faster_products(self.bare))
            if not self._packed:
                switches.enter_context(without_cudnn_attention())
            return self._choose_and_run(model, {**batch, "use_cache": False}, objective, switches)

    @property
    def _recomputes_unswitched(self) -> bool:
        return self._step is None and torch.is_grad_enabled() and self.bare.is_activation_checkpointing

    def _choose_and_run(
        self, model: nn.Module, batch: Inputs, objective: Objective | None, switches: ExitStack
    ) -> tuple[Any, Any]:
        layout = _layout_of(batch, self._whole_rows)
        obstacle = self._attention_obstacle(batch, layout)
        # Every process must choose alike here, so a window counts whatever this batch's documents are.
        always_switched = obstacle is None and self._attention.window >= batch["input_ids"].shape[1]
        if "position_ids" in batch and not has_own_pattern(batch) and self._must_unpack(batch, layout, always_switched):
            switches.enter_context(without_cudnn_attention())
            return self._run_separately(model, batch, layout, objective)

        # transformers cannot both look for documents and keep padding out of a router's loss.
        keeps_own = self._attention.keeps_own and not self.has_router_loss
        if obstacle is None and not keeps_own:
            if self.has_router_loss and "attention_mask" not in batch:
                # Attention ignores this mask, and the router's loss does not.
                batch["attention_mask"] = upload(before_padding(batch), layout.device)
            switches.enter_context(per_document_attention(self.bare))
            return self._run(model, batch | {"document_layout": layout}, objective)
        if self._attention.attends and not self._attention.keeps_own:
            notify_once(f"Attention takes the model's own path, not the per-document one: {obstacle}.")
        if len(layout.lengths) > len(batch["input_ids"]) and mask_only_pads(batch):
            if "attention_mask" in batch and objective is not None:
                batch["shift_labels"] = upload(targets_of(batch), layout.device)
            batch.pop("attention_mask", None)  # With any mask, transformers does not look for documents.
        if "attention_mask" not in batch:
            batch |= boundaries_for(self.bare, layout)
        return self._run(model, batch, objective)

    def _must_unpack(self, batch: Inputs, layout: DocumentLayout, always_switched: bool) -> bool:
        needed = not (self._attention.isolates or always_switched)
        needed |= batch["input_ids"].shape[1] > self._attention.steady_length
        if "attention_mask" not in batch:
            return needed
        # A mask that has to stay hides the boundaries, and a collator's masks differ between the processes.
        needed |= len(layout.lengths) > len(batch["input_ids"]) and not mask_only_pads(batch)
        return bool(self._most_of_any_process(int(needed)))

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
        if len(layout.lengths) > len(batch["input_ids"]):
            notify_once(
                f"{self._name} does not treat these packed documents as it would separate ones, so they run as "
                "separate padded batches, which is slower."
            )
        targets = targets_of(batch)
        wants_logits = objective is None or objective.logits
        buckets = buckets_of(layout, (targets != IGNORED_LABEL) | wants_logits, self._attention.steady_length)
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
        if objective.penalties:
            mean, outputs = self._own_loss(model, inputs, labels, targets, objective.label_smoothing)
            return mean * num_labels, outputs
        outputs = model(**inputs)
        total = summed_cross_entropy(outputs.logits, targets, label_smoothing=objective.label_smoothing)
        return total * bool(num_labels), outputs

    def _own_loss(
        self, model: nn.Module, inputs: Inputs, labels: Tensor, targets: Tensor, label_smoothing: float
    ) -> tuple[Tensor, Any]:
        """The model's mean loss. Where its cross-entropy is not the one wanted, that part of it is exchanged."""
        if self._reads_shift_labels:
            outputs, used = model(**inputs, labels=labels, shift_labels=targets), targets
        else:
            if (host_copy(labels)[:, 1:] == IGNORED_LABEL).all():
                labels = inputs["input_ids"]
            outputs, used = model(**inputs, labels=labels), upload(next_labels(host_copy(labels)), labels.device)
        if not label_smoothing and torch.equal(host_copy(used), host_copy(targets)):
            return outputs.loss, outputs
        penalties = outputs.loss - _mean_cross_entropy(outputs.logits, used)
        return _mean_cross_entropy(outputs.logits, targets, label_smoothing) + penalties, outputs


def _mean_cross_entropy(logits: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
    return summed_cross_entropy(logits, targets, label_smoothing=label_smoothing) / (targets != IGNORED_LABEL).sum()


def _layout_of(batch: Inputs, whole_rows: bool) -> DocumentLayout:
    rows, length = batch["input_ids"].shape
    lengths = [length] * rows
    if "position_ids" in batch and batch["position_ids"].ndim == 2:
        lengths = document_offsets(host_copy(batch["position_ids"]).expand(rows, length)).diff().tolist()
    return DocumentLayout(lengths, batch["input_ids"].device, length, whole_rows)
