"""Runs any masked language model on a batch, by the shortest path that gives the same result."""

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
from hf_pretrain.errors import notify_once
from hf_pretrain.fastpaths.compiling import Compiler
from hf_pretrain.fastpaths.patching import swapped
from hf_pretrain.fastpaths.unpadded_bert import (
    batch_obstacle,
    calling_unpadded,
    changed_part,
    foreign_hook,
    model_obstacle,
)
from hf_pretrain.ops import linear_cross_entropy
from hf_pretrain.ops.cpu_memory import release_freed_memory
from hf_pretrain.ops.linear_cross_entropy import summed_cross_entropy
from hf_pretrain.ops.transfers import host_copy, true_positions, upload

_PARTS_OF_HEAD = {
    "": modeling_bert.BertOnlyMLMHead,
    "predictions": modeling_bert.BertLMPredictionHead,
    "predictions.transform": modeling_bert.BertPredictionHeadTransform,
}
_SCORED_AT_ONCE = 256  # On a CPU, these logits fit in memory that the layers have just freed.
_GPU_LOGITS_AT_ONCE = 2**27
_MANY_STATES = 2**22  # With fewer hidden values in all layers, the heap's holes are too small to matter.


class MaskedLM:
    """One batch's way through a model.

    Args:
        model: What is called: `bare` in all its wrappers.
        bare: The transformers model.
        compiler: The trainer's.
    """

    def __init__(
        self, model: nn.Module, bare: PreTrainedModel, batch: Mapping[str, Any], compiler: Compiler | None = None
    ) -> None:
        self.model, self.bare, self.compiler = model, bare, compiler
        self.inputs = {name: value for name, value in batch.items() if name != "labels"}
        self.labels = batch["labels"]
        host_labels = host_copy(self.labels)
        self.labelled = host_labels != IGNORED_LABEL  # On the host.
        self.targets = upload(host_labels[self.labelled], self.labels.device)
        obstacle = obstacle_in(bare) or batch_obstacle(self.inputs, self.labelled)
        self.is_fast = obstacle is None
        if obstacle:
            notify_once(f"{type(bare).__name__} runs on padded batches with full logits, which is slower: {obstacle}.")

    def outputs(self) -> Any:
        """The model's outputs, with logits at every position."""
        with self._unpadded() if self.is_fast else self._padded():
            return self.model(**self.inputs)

    def loss(self, label_smoothing: float = 0.0, keep_outputs: bool = False) -> tuple[Tensor, Any]:
        """The model's loss summed over the labels, and its outputs if they are wanted."""
        summed = partial(summed_cross_entropy, label_smoothing=label_smoothing)
        if not (self.is_fast or label_smoothing):
            return self._own_loss()
        if keep_outputs or not self.is_fast:
            outputs = self.outputs()
            return summed(_logits_of(outputs), self.labels), outputs

        config = self.bare.config
        if self.labels.is_cpu and self.labels.numel() * config.hidden_size * config.num_hidden_layers >= _MANY_STATES:
            release_freed_memory()

        def fused(head: nn.Linear, hidden: Tensor) -> Tensor:
            size = _SCORED_AT_ONCE if hidden.is_cpu else None
            return linear_cross_entropy(
                hidden, head.weight, self.targets, head.bias, label_smoothing=label_smoothing, chunk_size=size
            )

        return self._at_labels(fused, lambda logits: summed(logits, self.targets)), None

    def score(self, keep_logits: bool, has_own_loss: bool = True) -> tuple[Tensor, Tensor | None]:
        """The summed loss and the number of right guesses, as one tensor. Then the logits, if wanted."""
        if has_own_loss and not self.is_fast:
            total, outputs = self._own_loss()
            logits = outputs["logits"] if isinstance(outputs, Mapping) else outputs[1]
            right = (self._labelled_rows(logits).argmax(-1) == self.targets).sum()
            return torch.stack([total.float(), right.float()]), logits
        if keep_logits or not self.is_fast:
            logits = _logits_of(self.outputs())
            return _score(self._labelled_rows(logits), self.targets), logits

        def in_pieces(head: nn.Linear, hidden: Tensor) -> Tensor:
            size = _SCORED_AT_ONCE if hidden.is_cpu else max(_GPU_LOGITS_AT_ONCE // len(head.weight), 1)
            pieces = zip(hidden.split(size), self.targets.split(size), strict=True)
            scores = [_score(F.linear(rows, head.weight, head.bias), targets) for rows, targets in pieces]
            return torch.stack(scores).sum(0)

        return self._at_labels(in_pieces, lambda logits: _score(logits, self.targets)), None

    def _labelled_rows(self, logits: Tensor) -> Tensor:
        return logits.flatten(0, 1)[true_positions(self.labelled, logits.device)]

    def _own_loss(self) -> tuple[Tensor, Any]:
        """A model with another forward pass may have another loss, too."""
        # A mean of nothing is NaN, so a batch without labels gets stand-ins, which have no weight.
        labels = self.labels if len(self.targets) else self.inputs["input_ids"]
        with self._padded():
            outputs = self.model(**self.inputs, labels=labels)
        return (outputs["loss"] if isinstance(outputs, Mapping) else outputs[0]) * len(self.targets), outputs

    def _at_labels(
        self, of_hidden: Callable[[nn.Linear, Tensor], Tensor], of_logits: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """`of_hidden` stands in for the output layer, inside whose call a sharded weight is whole."""
        head = self.bare.get_output_embeddings()
        with self._unpadded(wanted=self.labelled, flat=True):
            if changed_part(head, {"": nn.Linear}) or foreign_hook(head) or type(head.weight.data) is not Tensor:
                notify_once("The output layer has a hook or is not a plain linear one. It gets the masked positions.")
                return of_logits(_logits_of(self.model(**self.inputs))[0])
            with swapped(head, "forward", lambda hidden: of_hidden(head, hidden.squeeze(0))):
                return _logits_of(self.model(**self.inputs))

    def _unpadded(self, **options: Any) -> AbstractContextManager[None]:
        return calling_unpadded(self.model, self.bare.bert, self.compiler, **options)

    def _padded(self) -> AbstractContextManager[None]:
        return nullcontext() if self.compiler is None else self.compiler.compiling_blocks(self.bare)


def obstacle_in(bare: PreTrainedModel) -> str | None:
    """Why a model cannot take the fast path."""
    if type(bare).forward is not modeling_bert.BertForMaskedLM.forward:
        return "it does not have BertForMaskedLM's forward pass"
    obstacle = model_obstacle(bare.bert) or changed_part(bare.cls, _PARTS_OF_HEAD)
    return obstacle or foreign_hook(bare.cls, apart_from=bare.get_output_embeddings())


def _logits_of(outputs: Any) -> Tensor:
    return outputs["logits"] if isinstance(outputs, Mapping) else outputs[0]


def _score(logits: Tensor, targets: Tensor) -> Tensor:
    nats = summed_cross_entropy(logits, targets)
    return torch.stack([nats, (logits.argmax(-1) == targets).sum().to(nats.dtype)])
