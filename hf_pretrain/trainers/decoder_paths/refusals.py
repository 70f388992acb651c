"""Refuses, with the cause, a model that cannot learn to predict the next token."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from hf_pretrain.errors import InputError
from hf_pretrain.trainers.decoder_paths.probe import PROBE_LENGTHS, Probe, obstacle_to

_PREFIX = PROBE_LENGTHS[0]
_ROUNDING = 1e-5  # A causal convolution by FFT leaves this much. Attention and recurrences leave exactly zero.
# Each setting that makes some model causal, with the value that does.
_CURES = {
    "is_decoder": True,
    "is_causal": True,
    "causal": True,
    "use_bidirectional_attention": False,
}


def require_causal(probe: Probe) -> str | None:
    """Raise an `InputError` if later tokens affect earlier logits. Call it under `probe.conditions()`.

    Returns:
        Why the model cannot run on token ids alone, if so. Nothing is known of it then.
    """
    leaks: list[bool] = []
    failure = obstacle_to(lambda: leaks.append(_gradient_leaks(probe)))
    if failure is not None:
        failure = obstacle_to(lambda: leaks.append(_values_leak(probe)))
    if any(leaks):
        cure = _cure(probe.bare.config.get_text_config())
        raise InputError(f"{type(probe.bare).__name__} is not causal: its predictions depend on later tokens. {cure}")
    return failure


def cannot_run_on_ids(model: PreTrainedModel, failure: str) -> str:
    """The start of an error message, for the `failure` that `require_causal` returned."""
    name = type(model).__name__
    return f"{name} cannot run on a batch of token ids: it {failure.rstrip('.')}. Choose a text decoder"


@contextmanager
def objections_as_input_errors(model: PreTrainedModel, cure: str) -> Iterator[None]:
    """Reports a failed check in a model's own code. No probe meets those that apply only in training."""
    try:
        yield
    except (AssertionError, ValueError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith("transformers.models."):
            raise
        objection = str(error).rstrip(".")
        raise InputError(f"{type(model).__name__} rejects the way that it is run: {objection}. {cure}") from error


def _early_logits(probe: Probe, ids: Tensor) -> Tensor:
    rows = ids.repeat(2, 1)  # Some models fail only in a batch.
    return probe(input_ids=rows, attention_mask=torch.ones_like(rows)).logits[:, :_PREFIX]


def _gradient_leaks(probe: Probe) -> bool:
    with probe.graph_from(probe.bare.get_input_embeddings()) as embedded:
        logits = _early_logits(probe, probe.input_ids)
    gradient = probe.gradient_by_token((logits * probe.noise(*logits.shape)).mean(-1).sum(), embedded).float()
    return bool(gradient[:, _PREFIX:].norm() > _ROUNDING * gradient[:, :_PREFIX].norm())


@torch.no_grad()
def _values_leak(probe: Probe) -> bool:
    """The coarser test, for a model whose gradient cannot be followed to its tokens."""
    ids = probe.input_ids
    other_ids = ids.clone()
    other_ids[:, _PREFIX:] = ids[:, :1]
    original, changed = _early_logits(probe, ids), _early_logits(probe, other_ids)
    return bool(original.isfinite().all()) and not probe.agree(changed, original)


def _cure(config: PreTrainedConfig) -> str:
    for name, value in _CURES.items():
        current = getattr(config, name, None)
        if current is not None and current != value:
            return f"Build or load it with {name}={value!r} in its config."
    return "Choose a decoder, since next-token training would teach this one to copy its input."
