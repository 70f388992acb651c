"""Runs any masked language model on a batch. A stock BERT runs without padding, and computes logits only at labels."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.bert import modeling_bert

from hf_pretrain.data.rows import IGNORED_LABEL
from hf_pretrain.distributed.shards import is_plain_when_called
from hf_pretrain.errors import notify_once
from hf_pretrain.fastpaths import unpadded_bert
from hf_pretrain.fastpaths.compiling import Compiler
from hf_pretrain.fastpaths.patching import swapped
from hf_pretrain.ops import linear_cross_entropy
from hf_pretrain.ops.devices import host_copy, true_positions, upload
from hf_pretrain.ops.linear_cross_entropy import summed_cross_entropy

_PARTS_OF_HEAD = {
    "": modeling_bert.BertOnlyMLMHead,
    "predictions": modeling_bert.BertLMPredictionHead,
    "predictions.transform": modeling_bert.BertPredictionHeadTransform,
}
_CPU_ROWS_PER_CHUNK = 256  # On a CPU, these logits fit in memory that the layers have just freed.
_GPU_LOGITS_PER_CHUNK = 2**27


class MaskedLM:
    """Runs one batch through a model, on the fast path if both allow it.

    Args:
        model: What is called: `bare` in all its wrappers.
        bare: The transformers model.
        batch: Columns of (rows, length), including `labels`.
        compiler: The trainer's compiler.
        averaged: A boolean (rows, length) on the host, true at the real tokens that go into `mean_states`.
    """

    mean_states: Tensor
    """After a pass, given `averaged`: each row's mean state in the layer before the last, as fp32 (rows, width)."""

    def __init__(
        self,
        model: nn.Module,
        bare: PreTrainedModel,
        batch: Mapping[str, Any],
        compiler: Compiler | None = None,
        averaged: Tensor | None = None,
    ) -> None:
        self.model, self.bare, self.compiler, self.averaged = model, bare, compiler, averaged
        self.inputs = {name: value for name, value in batch.items() if name != "labels"}
        self.labels = batch["labels"]
        host_labels = host_copy(self.labels)
        self.labelled = host_labels != IGNORED_LABEL  # On the host.
        self.targets = upload(host_labels[self.labelled], self.labels.device)
        reason = masked_lm_fallback_reason(bare) or unpadded_bert.batch_fallback_reason(self.inputs, self.labelled)
        self.is_fast = reason is None
        if reason:
            notify_once(f"{type(bare).__name__} runs on padded batches with full logits, which is slower: {reason}.")

    def outputs(self) -> Any:
        """Return the model's outputs, with logits of (rows, length, vocabulary)."""
        with self._unpadded() if self.is_fast else self._padded():
            return self._call()

    def loss(self, label_smoothing: float = 0.0, keep_outputs: bool = False) -> tuple[Tensor, Any]:
        """Return the loss summed over the labels, and the outputs, which may be None without `keep_outputs`."""
        summed = partial(summed_cross_entropy, label_smoothing=label_smoothing)
        if not (self.is_fast or label_smoothing):
            return self._own_loss()
        if keep_outputs or not self.is_fast:
            outputs = self.outputs()
            return summed(_logits_of(outputs), self.labels), outputs

        def fused(head: nn.Linear, hidden: Tensor) -> Tensor:
            size = _CPU_ROWS_PER_CHUNK if hidden.is_cpu else None
            return linear_cross_entropy(
                hidden, head.weight, self.targets, head.bias, label_smoothing=label_smoothing, chunk_size=size
            )

        return self._at_labels(fused, lambda logits: summed(logits, self.targets)), None

    def score(self, keep_logits: bool, has_own_loss: bool = True) -> tuple[Tensor, Tensor | None]:
        """Return a tensor of the summed loss and the number of correct predictions, and the logits if there are any.

        Args:
            keep_logits: Compute the logits at every position, even on the fast path.
            has_own_loss: Whether a model off the fast path computes its loss itself, given `labels`.
        """
        if has_own_loss and not self.is_fast:
            total, outputs = self._own_loss()
            logits = outputs["logits"] if isinstance(outputs, Mapping) else outputs[1]
            correct = (self._labelled_rows(logits).argmax(-1) == self.targets).sum()
            return torch.stack([total.float(), correct.float()]), logits
        if keep_logits or not self.is_fast:
            logits = _logits_of(self.outputs())
            return _score(self._labelled_rows(logits), self.targets), logits

        def in_chunks(head: nn.Linear, hidden: Tensor) -> Tensor:
            size = _CPU_ROWS_PER_CHUNK if hidden.is_cpu else max(_GPU_LOGITS_PER_CHUNK // len(head.weight), 1)
            chunks = zip(hidden.split(size), self.targets.split(size), strict=True)
            scores = [_score(F.linear(rows, head.weight, head.bias), targets) for rows, targets in chunks]
            return torch.stack(scores).sum(0)

        return self._at_labels(in_chunks, lambda logits: _score(logits, self.targets)), None

    def _call(self, **labels: Tensor) -> Any:
        """Call the model once, and set `mean_states` if they are wanted."""
        if self.averaged is None:
            return self.model(**self.inputs, **labels)
        if self.is_fast:
            given: list[Tensor] = []
            with self.bare.bert.encoder.layer[-1].register_forward_pre_hook(lambda _, args: given.append(args[0])):
                outputs = self.model(**self.inputs, **labels)
            states, is_real = given[0], host_copy(self.inputs["attention_mask"]) != 0
        else:
            outputs = self.model(**self.inputs, **labels, output_hidden_states=True, return_dict=True)
            states, is_real = outputs["hidden_states"][-2], torch.ones_like(self.averaged)
        chosen = states.flatten(0, 1).index_select(0, true_positions(self.averaged[is_real], states.device))
        self.mean_states = _row_means(chosen.float(), self.averaged)
        return outputs

    def _labelled_rows(self, logits: Tensor) -> Tensor:
        """Select (labels, vocabulary) from logits of (rows, length, vocabulary)."""
        return logits.flatten(0, 1)[true_positions(self.labelled, logits.device)]

    def _own_loss(self) -> tuple[Tensor, Any]:
        """Return the model's own loss, summed, and its outputs. Off the fast path it may not be plain cross-entropy."""
        # A mean over no labels is NaN, so a batch without any gets dummy labels, weighted by 0.
        labels = self.labels if len(self.targets) else self.inputs["input_ids"]
        with self._padded():
            outputs = self._call(labels=labels)
        return (outputs["loss"] if isinstance(outputs, Mapping) else outputs[0]) * len(self.targets), outputs

    def _at_labels(
        self, from_hidden: Callable[[nn.Linear, Tensor], Tensor], from_logits: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Run the model with `from_hidden(head, hidden)` as its output layer, on the labelled tokens' hidden states.

        It runs inside that layer's call, where a sharded weight is gathered. If the layer is not a plain linear one, it
        runs unchanged, and the result is `from_logits(logits)`.
        """
        head = self.bare.get_output_embeddings()
        with self._unpadded(wanted=self.labelled, flat=True):
            reason = unpadded_bert.changed_part(head, {"": nn.Linear}) or unpadded_bert.foreign_hook(head)
            if reason or not is_plain_when_called(head.weight):
                notify_once("The output layer has a hook or is not a plain linear one. It gets the masked positions.")
                return from_logits(_logits_of(self._call())[0])
            with swapped(head, "forward", lambda hidden: from_hidden(head, hidden.squeeze(0))):
                return _logits_of(self._call())

    def _unpadded(self, **options: Any) -> AbstractContextManager[None]:
        return unpadded_bert.calling_unpadded(self.model, self.bare.bert, self.compiler, **options)

    def _padded(self) -> AbstractContextManager[None]:
        return nullcontext() if self.compiler is None else self.compiler.compiling_blocks(self.bare)


def masked_lm_fallback_reason(bare: PreTrainedModel) -> str | None:
    """Return why a model cannot take the fast path, or None if it can."""
    if type(bare).forward is not modeling_bert.BertForMaskedLM.forward:
        return "it does not have BertForMaskedLM's forward pass"
    reason = unpadded_bert.model_fallback_reason(bare.bert) or unpadded_bert.changed_part(bare.cls, _PARTS_OF_HEAD)
    return reason or unpadded_bert.foreign_hook(bare.cls, apart_from=bare.get_output_embeddings())


def _row_means(states: Tensor, places: Tensor) -> Tensor:
    """Average (tokens, width) by row, where the host's boolean `places` of (rows, length) is true at each token."""
    # Padding again is cheap, and `index_add` would sum in another order each time on a GPU.
    padded = states.new_zeros(places.numel(), states.shape[1])
    padded = padded.index_copy(0, true_positions(places, states.device), states).unflatten(0, places.shape)
    return padded.sum(1) / upload(places.sum(1, keepdim=True).clamp(min=1), states.device)


def _logits_of(outputs: Any) -> Tensor:
    return outputs["logits"] if isinstance(outputs, Mapping) else outputs[0]


def _score(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the summed cross-entropy and the number of correct predictions, for logits of (labels, vocabulary)."""
    nats = summed_cross_entropy(logits, targets)
    return torch.stack([nats, (logits.argmax(-1) == targets).sum().to(nats.dtype)])
