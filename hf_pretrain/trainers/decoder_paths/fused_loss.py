"""The fused output layer and loss in a stock model, and the proof that it is exact.

The model's forward runs as usual, but its head hands on the hidden states in place of logits. They arrive at
`loss_function` with the labels and options, and go from there through the head once more, now for the fused loss. So
whatever gathers a sharded weight around the head's forward still does, and what the model adds to the loss stays.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_pretrain.data.rows import IGNORED_LABEL
from hf_pretrain.ops import linear_cross_entropy
from hf_pretrain.ops.linear_cross_entropy import summed_cross_entropy
from hf_pretrain.trainers.decoder_paths.probe import Obstacle, Probe, swapped


def next_labels(labels: Tensor) -> Tensor:
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)


class FusedLoss:
    """Stands in for a model's head and loss function during one forward pass.

    Args:
        shift_labels: The batch's own targets, which not every model hands to its loss function.
        penalties: Whether to add the z-loss that the model asks for.
        findings: What `check_fused_loss` returned for this model.
    """

    total: Tensor
    """The sum over the labels, before the model adds anything to it."""

    def __init__(
        self,
        model: PreTrainedModel,
        shift_labels: Tensor | None = None,
        label_smoothing: float = 0.0,
        penalties: bool = True,
        findings: Any = None,
    ) -> None:
        self.model, self.head = model, model.get_output_embeddings()
        self.shift_labels, self.label_smoothing, self.penalties = shift_labels, label_smoothing, penalties

    @contextmanager
    def installed(self) -> Iterator[None]:
        with swapped(self.head, "forward", self._head), swapped(self.model, "loss_function", self._loss_function):
            yield

    def _head(self, hidden: Tensor, targets: Tensor | None = None, **options: Any) -> Tensor:
        if targets is None:
            return hidden
        weight = self.head.effective_weight() if hasattr(self.head, "effective_weight") else self.head.weight
        return linear_cross_entropy(hidden, weight, targets, self.head.bias, **options)

    def _loss_function(self, *args: Any, **kwargs: Any) -> Tensor:
        hidden, targets, z_loss = _read_loss_call(*args, **kwargs)
        if self.shift_labels is not None:
            targets = self.shift_labels
        self.total = self.head(
            hidden, targets, label_smoothing=self.label_smoothing, **z_loss if self.penalties else {}
        )
        return self.total / (targets != IGNORED_LABEL).sum().clamp(min=1).to(self.total.device)


def _read_loss_call(
    logits: Tensor, labels: Any = None, *_: Any, shift_labels: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    z_loss = {name: options[name] for name in ("z_loss_weight", "report_z_loss") if options.get(name) is not None}
    return logits, next_labels(labels) if shift_labels is None else shift_labels, z_loss


def check_fused_loss(probe: Probe) -> Any:
    head = probe.bare.get_output_embeddings()
    _check_head(head)
    # The model's own forward may treat logits differently in training. Its layers stay free of dropout.
    with swapped(probe.bare, "training", True):
        _check_path_of_logits(probe, head)
        with torch.no_grad():
            plain = probe(labels=probe.input_ids).loss
            with FusedLoss(probe.bare).installed():
                fused = probe(labels=probe.input_ids).loss
    if not probe.agree(fused, plain):
        raise Obstacle("gives another loss when fused")


@torch.no_grad()
def check_shift_labels(probe: Probe) -> None:
    """With no target at all, a model that reads them has a loss of NaN, or of its penalties alone."""
    empty = torch.full_like(probe.input_ids, IGNORED_LABEL)
    if probe.agree(probe(labels=probe.input_ids, shift_labels=empty).loss, probe(labels=probe.input_ids).loss):
        raise Obstacle("ignores shift_labels")


def _check_head(head: Any) -> None:
    linear = isinstance(head, nn.Linear) and (
        type(head).forward is nn.Linear.forward or hasattr(head, "effective_weight")
    )
    if not linear or "forward" in vars(head) or type(head.weight.data) is not Tensor:
        raise Obstacle("has an output layer that is not a plain linear one")


def _check_path_of_logits(probe: Probe, head: nn.Linear) -> None:
    """Logits that the head is made to return must reach the loss function untouched, and the loss by no other way."""
    length = probe.input_ids.shape[1]
    moderate = probe.noise(1, length, head.out_features)
    # The small ones show a shift, and the huge ones a cap.
    injected = (moderate * torch.logspace(-2, 5, length, device=probe.device)[:, None]).requires_grad_()
    calls = []

    def record(*args: Any, **kwargs: Any) -> Tensor:
        calls.append((kwargs.pop("logits"), args, kwargs) if "logits" in kwargs else (args[0], args[1:], kwargs))
        return torch.zeros((), device=probe.device)

    with swapped(head, "forward", lambda hidden: injected.clone()), swapped(probe.bare, "loss_function", record):
        loss = probe(labels=probe.input_ids).loss
    if len(calls) != 1:
        raise Obstacle("does not compute its loss in one call of loss_function")
    ((logits, args, kwargs),) = calls
    if not torch.equal(logits, injected) or _sources(logits) != {id(injected)}:
        raise Obstacle("changes its logits after the output layer")
    if id(injected) in _sources(loss):
        raise Obstacle("uses its logits for a second loss")
    _check_loss_function(probe.bare.loss_function, (3 * moderate).requires_grad_(), args, kwargs)


def _check_loss_function(function: Any, logits: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    _, targets, z_loss = _read_loss_call(logits, *args, **kwargs)
    theirs = function(logits, *args, **kwargs)
    ours = summed_cross_entropy(logits, targets, **z_loss) / (targets != IGNORED_LABEL).sum()
    gradients = [torch.autograd.grad(loss, logits)[0] for loss in (theirs, ours)]
    if not (torch.allclose(theirs, ours) and torch.allclose(gradients[0], gradients[1], rtol=1e-4, atol=1e-7)):
        raise Obstacle("has a loss function that is not the mean cross-entropy")


def _sources(tensor: Tensor) -> set[int]:
    """The ids of the leaves that a gradient of `tensor` would reach."""
    seen: set[Any] = set()
    pending = [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
