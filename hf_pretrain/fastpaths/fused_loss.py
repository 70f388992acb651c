"""The fused output layer and loss in a stock model, and the check that it is exact.

The model's forward pass runs as usual, but its head only records the hidden states. When the model calls
`loss_function`, the head is called again and computes the fused loss. So hooks that gather a sharded weight around the
head still run, and whatever the model adds to the loss is kept.

Between its head and its loss a model may add a sparse term to the logits, in a method `add_sparse_logits(logits, term)`
where the term is ids and values, then scale them, and then cap them with a tanh. The fused loss does the same.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_pretrain.data.rows import IGNORED_LABEL
from hf_pretrain.distributed.shards import is_plain_when_called
from hf_pretrain.fastpaths.patching import swapped
from hf_pretrain.fastpaths.probe import FallbackNeeded, Probe
from hf_pretrain.ops import linear_cross_entropy
from hf_pretrain.ops.linear_cross_entropy import adjusted_logits, summed_cross_entropy

_SPARSE_HOOK = "add_sparse_logits"
_TINY, _HUGE = 2.0**-30, 2.0**60  # A logit that no cap changes, and one that reaches any cap.


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its logits before the loss: `cap * tanh(scale * logits / cap)`, or the scale alone."""

    scale: float = 1.0
    cap: float | None = None


def next_labels(labels: Tensor) -> Tensor:
    """Shift `labels` (rows, length) one place to the left, ending each row with -100."""
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)


class FusedLoss:
    """Replaces a model's head and loss function during one forward pass.

    Args:
        shift_labels: The batch's own targets (rows, length), which not every model passes to its loss function.
        penalties: Whether to add the z-loss that the model asks for.
        transform: What `check_fused_loss` returned for this model.
    """

    total: Tensor
    """The sum over the labels, before the model adds anything to it."""

    def __init__(
        self,
        model: PreTrainedModel,
        shift_labels: Tensor | None = None,
        label_smoothing: float = 0.0,
        penalties: bool = True,
        transform: LogitTransform | None = None,
    ) -> None:
        self.model, self.head = model, model.get_output_embeddings()
        self.shift_labels, self.label_smoothing, self.penalties = shift_labels, label_smoothing, penalties
        self.transform = transform or LogitTransform()
        self._hidden: Tensor | None = None
        self._added: tuple[Tensor, Tensor] | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Patch the model for a `with` block."""
        with ExitStack() as stack:
            stack.enter_context(swapped(self.head, "forward", self._head))
            stack.enter_context(swapped(self.model, "loss_function", self._loss_function))
            if hasattr(self.model, _SPARSE_HOOK):
                stack.enter_context(swapped(self.model, _SPARSE_HOOK, self._note_sparse_term))
            yield

    def _head(self, hidden: Tensor, targets: Tensor | None = None, **options: Any) -> Tensor:
        """Record the hidden states when the model calls its head. With `targets`, return the summed fused loss."""
        if targets is None:
            self._hidden = hidden
            # The model goes on to scale or cap what it gets here, perhaps in place.
            return hidden if self.transform == LogitTransform() else hidden.new_empty(*hidden.shape[:-1], 0)
        weight = self.head.effective_weight() if hasattr(self.head, "effective_weight") else self.head.weight
        options |= {"added_logits": self._added, "logit_scale": self.transform.scale, "logit_cap": self.transform.cap}
        return linear_cross_entropy(hidden, weight, targets, self.head.bias, **options)

    def _note_sparse_term(self, logits: Tensor, term: tuple[Tensor, Tensor]) -> Tensor:
        self._added = term
        return logits

    def _loss_function(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return the mean loss, as the model's `loss_function` does, and keep the sum in `total`."""
        hidden, targets, z_loss = _read_loss_call(*args, **kwargs)
        if self.transform != LogitTransform() and self._hidden is not None:
            hidden = self._hidden
        if self.shift_labels is not None:
            targets = self.shift_labels
        self.total = self.head(
            hidden, targets, label_smoothing=self.label_smoothing, **z_loss if self.penalties else {}
        )
        self._hidden = self._added = None
        return self.total / (targets != IGNORED_LABEL).sum().clamp(min=1).to(self.total.device)


def _read_loss_call(
    logits: Tensor, labels: Any = None, *_: Any, shift_labels: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Return the logits, the targets and the z-loss options from the arguments of a `loss_function` call."""
    z_loss = {name: options[name] for name in ("z_loss_weight", "report_z_loss") if options.get(name) is not None}
    return logits, next_labels(labels) if shift_labels is None else shift_labels, z_loss


def check_fused_loss(probe: Probe) -> LogitTransform:
    """Find the model's logit scale and cap, and raise `FallbackNeeded` unless the fused loss is then exact."""
    head = probe.bare.get_output_embeddings()
    _check_head(head)
    transform = _measure_transform(probe, head)
    _check_path_of_logits(probe, head, transform)
    # The model's own forward may treat logits differently in training. Its layers stay free of dropout.
    with swapped(probe.bare, "training", True):
        _check_path_of_logits(probe, head, transform)
        with torch.no_grad():
            plain = probe(labels=probe.input_ids).loss
            with FusedLoss(probe.bare, transform=transform).installed():
                fused = probe(labels=probe.input_ids).loss
    if not probe.agree(fused, plain):
        raise FallbackNeeded("gives another loss when fused")
    return transform


@torch.no_grad()
def check_shift_labels(probe: Probe) -> None:
    """Check that the model reads `shift_labels`: making them all -100 must change its loss."""
    empty = torch.full_like(probe.input_ids, IGNORED_LABEL)
    if probe.agree(probe(labels=probe.input_ids, shift_labels=empty).loss, probe(labels=probe.input_ids).loss):
        raise FallbackNeeded("ignores shift_labels")


def _check_head(head: Any) -> None:
    """Check that the head is a plain linear layer, or one that gives its `effective_weight()`."""
    linear = isinstance(head, nn.Linear) and (
        type(head).forward is nn.Linear.forward or hasattr(head, "effective_weight")
    )
    if not linear or "forward" in vars(head) or not is_plain_when_called(head.weight):
        raise FallbackNeeded("has an output layer that is not a plain linear one")


class _Trial(NamedTuple):
    """A forward pass in which the head returned given logits."""

    logits: Tensor  # As `loss_function` received them, with `args` and `kwargs`.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss: Tensor  # What the model made of a loss function that returned 0.
    added: tuple[Tensor, Tensor] | None


def _run_with_logits(probe: Probe, head: nn.Linear, injected: Tensor, sparse_size: float) -> _Trial:
    """Run the model with `injected` as its head's output, and noise of `sparse_size` as any sparse term's values."""
    calls, terms, outputs = [], [], []
    add_term: Any = getattr(probe.bare, _SPARSE_HOOK, None)

    def record(*args: Any, **kwargs: Any) -> Tensor:
        calls.append((kwargs.pop("logits"), args, kwargs) if "logits" in kwargs else (args[0], args[1:], kwargs))
        return torch.zeros((), device=probe.device)

    def add_noise(logits: Tensor, term: Any) -> Tensor:
        noise = sparse_size * probe.noise(*term.values.shape).to(injected)
        terms.append(term._replace(values=noise.requires_grad_()))
        return add_term(logits, terms[-1])

    with ExitStack() as stack:
        stack.enter_context(swapped(head, "forward", lambda hidden: injected.clone()))
        stack.enter_context(head.register_forward_hook(lambda _, __, output: outputs.append(output.detach().clone())))
        stack.enter_context(swapped(probe.bare, "loss_function", record))
        if add_term is not None:
            stack.enter_context(swapped(probe.bare, _SPARSE_HOOK, add_noise))
        loss = probe(labels=probe.input_ids).loss
    if len(calls) != 1:
        raise FallbackNeeded("does not compute its loss in one call of loss_function")
    if len(outputs) != 1:
        raise FallbackNeeded("does not call its output layer exactly once")
    if not torch.equal(outputs[0], injected):  # The fused loss leaves through the head, so the hook would change it.
        raise FallbackNeeded("changes its logits in a hook on the output layer")
    if calls[0][0].shape != injected.shape:
        raise FallbackNeeded("changes its logits after the output layer")
    return _Trial(*calls[0], loss, terms[0] if terms else None)


@torch.no_grad()
def _measure_transform(probe: Probe, head: nn.Linear) -> LogitTransform:
    """Measure the scale with a tiny logit, and the cap with a huge one. Their names in configs vary too much."""
    dtype = torch.promote_types(head.weight.dtype, torch.float32)
    injected = torch.full((*probe.input_ids.shape, head.out_features), _TINY, dtype=dtype, device=probe.device)
    injected[:, 1:] = _HUGE
    tiny, huge = _run_with_logits(probe, head, injected, sparse_size=0).logits[0, :2, 0].tolist()
    scale = tiny / _TINY
    if not (0 < scale < math.inf and 0 < huge < math.inf):
        raise FallbackNeeded("changes its logits after the output layer")
    return LogitTransform(scale, huge if huge < scale * _HUGE / 2 else None)


def _check_path_of_logits(probe: Probe, head: nn.Linear, transform: LogitTransform) -> None:
    """Check that injected logits reach the loss function changed only by `transform`, and the loss in no other way."""
    length = probe.input_ids.shape[1]
    moderate = probe.noise(1, length, head.out_features)
    # The small ones show a shift, and the large ones the shape of a cap.
    injected = (moderate * torch.logspace(-2, 5, length, device=probe.device)[:, None]).requires_grad_()
    trial = _run_with_logits(probe, head, injected, sparse_size=0.01)
    leaves = [injected] if trial.added is None else [injected, trial.added[1]]
    expected = adjusted_logits(injected, trial.added, transform.scale, transform.cap)
    if _leaf_ids(trial.logits) != set(map(id, leaves)) or not _same_function(trial.logits, expected, leaves, transform):
        raise FallbackNeeded("changes its logits after the output layer, by more than a constant scale and a tanh cap")
    if _leaf_ids(trial.loss) & set(map(id, leaves)):
        raise FallbackNeeded("uses its logits for a second loss")
    _check_loss_function(probe.bare.loss_function, (3 * moderate).requires_grad_(), trial.args, trial.kwargs)


def _same_function(actual: Tensor, expected: Tensor, leaves: list[Tensor], transform: LogitTransform) -> bool:
    """Whether values and gradients agree to fp32's rounding."""
    if not torch.allclose(actual.to(expected), expected, rtol=1e-5, atol=1e-7 * transform.scale):
        return False
    direction = expected.detach().cos()
    model_result, our_result = (
        torch.autograd.grad((logits * direction).sum(), leaves) for logits in (actual, expected)
    )
    return all(
        torch.allclose(a, b, rtol=0, atol=1e-5 * transform.scale) for a, b in zip(model_result, our_result, strict=True)
    )


def _check_loss_function(function: Any, logits: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Check that `function` has the value and the gradient of the mean cross-entropy."""
    _, targets, z_loss = _read_loss_call(logits, *args, **kwargs)
    model_result = function(logits, *args, **kwargs)
    our_result = summed_cross_entropy(logits, targets, **z_loss) / (targets != IGNORED_LABEL).sum()
    gradients = [torch.autograd.grad(loss, logits)[0] for loss in (model_result, our_result)]
    if not (
        torch.allclose(model_result, our_result) and torch.allclose(gradients[0], gradients[1], rtol=1e-4, atol=1e-7)
    ):
        raise FallbackNeeded("has a loss function that is not the mean cross-entropy")


def _leaf_ids(tensor: Tensor) -> set[int]:
    """Return the `id` of each leaf tensor that a gradient of `tensor` would reach."""
    seen: set[Any] = set()
    pending = [tensor.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
