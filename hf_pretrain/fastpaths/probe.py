"""Runs a model on a few tokens to learn what it computes, such as whether it is causal, and leaves it unchanged."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_pretrain.distributed.shards import is_row_sharded, is_sharded, local_shard
from hf_pretrain.errors import InputError

PROBE_LENGTHS = (3, 5)  # The probe's two documents.
_HIGHEST_ID = 1000
_KERNEL_PACKAGES = ("hf_pretrain.ops.", "triton.", "liger_kernel.")
_PREFIX = PROBE_LENGTHS[0]  # The tokens whose logits must not depend on the rest.
_LEAK_TOLERANCE = 1e-5  # A causal convolution by FFT leaves this much. Attention and recurrences leave exactly zero.
# Each setting that makes some model causal, with the value that does.
_CAUSAL_SETTINGS = {"is_decoder": True, "is_causal": True, "causal": True, "use_bidirectional_attention": False}


class FallbackNeeded(Exception):
    """Raised by a check when a fast path cannot be shown exact. The message reads on from the model's name."""


def attempt(check: Callable[..., Any], *args: Any) -> tuple[Any, str | None]:
    """Run `check(*args)`, and return its result and None, or else None and why it failed.

    Any exception counts as a reason, since a model may raise anything when it is run in a way that it does not expect.
    A failure of a kernel or of the device is raised instead, because falling back would hide it.
    """
    try:
        return check(*args), None
    except FallbackNeeded as reason:
        return None, str(reason)
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError) or _arose_in_a_kernel(error):
            raise
        return None, f"fails in a trial with {type(error).__name__}: {error}"


def find_fallback_reason(check: Callable[..., object], *args: Any) -> str | None:
    """Return why `check(*args)` fails, or None if it passes."""
    return attempt(check, *args)[1]


def _arose_in_a_kernel(error: Exception) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith(_KERNEL_PACKAGES) for module in modules)


class Probe:
    """Calls a model on fixed test input: two short documents in one row, with `input_ids` of (1, 8).

    Args:
        model: What is called: the transformers model, or an adapter's wrapper around it.
        bare: The transformers model.
        dtype: The precision of matmuls, where it is lower than the weights'.
    """

    def __init__(self, model: nn.Module, bare: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> None:
        self.model, self.bare, self.device = model, bare, device
        if device.type == "cuda" and dtype == torch.float32:
            dtype = torch.float16  # TF32 may be on, and is as coarse.
        self._epsilon = max(torch.finfo(dtype).eps, torch.finfo(bare.dtype).eps)
        self._generator = torch.Generator().manual_seed(0)
        ordinary = _ordinary_ids(bare)
        shuffled = ordinary[torch.randperm(len(ordinary), generator=self._generator)]
        self.input_ids = shuffled[torch.arange(sum(PROBE_LENGTHS)) % len(shuffled)][None].to(device)
        self.position_ids = torch.cat([torch.arange(length) for length in PROBE_LENGTHS])[None].to(device)

    def __call__(self, **inputs: Any) -> Any:
        return self.model(**{"input_ids": self.input_ids, "use_cache": False} | inputs)

    def agree(self, actual: Tensor, expected: Tensor) -> bool:
        """Whether two of the model's results differ by no more than rounding."""
        error = (actual.float() - expected.float()).norm()
        return bool(error <= max(8 * self._epsilon, 1e-4) * expected.float().norm())

    def noise(self, *shape: int) -> Tensor:
        """Return standard normal noise from the probe's own generator."""
        return torch.randn(shape, generator=self._generator).to(self.device)

    @contextmanager
    def graph_from(self, module: nn.Module) -> Iterator[list[Tensor]]:
        """Make each output of `module` a leaf of a new graph, for a `with` block. Yields the list of leaves."""
        leaves: list[Tensor] = []

        def start_graph(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            leaves.append(output.detach().requires_grad_())
            return leaves[-1].clone()

        with module.register_forward_hook(start_graph):
            yield leaves

    def gradient_by_token(self, value: Tensor, embedded: list[Tensor]) -> Tensor:
        """Return the gradient of `value`, (rows, tokens, width), for the embeddings that `graph_from` collected."""
        length = self.input_ids.shape[1]
        if not embedded or length not in embedded[0].shape[:2]:
            raise FallbackNeeded("does not start from one embedding for each token")
        (gradient,) = torch.autograd.grad(value, embedded[0])
        return gradient if gradient.shape[1] == length else gradient.transpose(0, 1)  # Some models put time first.

    @contextmanager
    def conditions(self) -> Iterator[None]:
        """Turn dropout off and autograd on, and replace zero weights with noise, for a `with` block.

        Weights that start at zero would hide connections that appear once they are trained.
        """
        with ExitStack() as stack:
            devices = [] if self.device.type == "cpu" else [self.device]
            stack.enter_context(torch.random.fork_rng(devices, device_type=self.device.type))
            stack.enter_context(torch.enable_grad())
            for module in self.model.modules():
                stack.callback(setattr, module, "training", module.training)
                module.training = False
            for weight in self.model.parameters():
                parameter = local_shard(weight) if is_sharded(weight) else weight
                weights = parameter.data
                if not _has_many_zeros(weights):
                    continue
                noisy = torch.where(weights == 0, 0.02 * self.noise(*weights.shape).to(weights), weights)
                if is_row_sharded(weight):  # FSDP gathers from a view of this memory.
                    stack.callback(weights.copy_, weights.clone())
                    weights.copy_(noisy)
                else:
                    stack.callback(setattr, parameter, "data", weights)
                    parameter.data = noisy
            yield


def _ordinary_ids(model: PreTrainedModel) -> Tensor:
    """Return ids that are not special tokens, and low enough to be labels: some heads cover only part of the ids."""
    config = model.config.get_text_config()
    settings = vars(model.config) | vars(config)
    special = [value for name, value in settings.items() if name.endswith(("_token_id", "_token_index", "pad_index"))]
    count = min(config.vocab_size, getattr(model.get_output_embeddings(), "out_features", _HIGHEST_ID), _HIGHEST_ID)
    ordinary = [token for token in range(count) if token not in special]
    return torch.tensor(ordinary if len(ordinary) > 1 else range(count))


def _has_many_zeros(weights: Tensor) -> bool:
    """Whether over a tenth of a plain, unquantized floating-point tensor is zero."""
    ordinary = type(weights) is Tensor and weights.is_floating_point() and weights.element_size() > 1
    return ordinary and not weights.is_meta and bool(weights.count_nonzero() < 0.9 * weights.numel())


def require_causal(probe: Probe) -> str | None:
    """Raise an `InputError` if later tokens affect earlier logits. Call it under `probe.conditions()`.

    Returns:
        Why the model cannot run on token ids alone, in which case it was not checked, or else None.
    """
    leaks, failure = attempt(_gradient_leaks, probe)
    if failure is not None:
        leaks, failure = attempt(_values_leak, probe)
    if leaks:
        advice = _how_to_make_causal(probe.bare.config.get_text_config())
        raise InputError(f"{type(probe.bare).__name__} is not causal: its predictions depend on later tokens. {advice}")
    return failure


def cannot_run_on_ids(model: PreTrainedModel, failure: str) -> str:
    """Return the start of an error message, for the `failure` that `require_causal` returned."""
    name = type(model).__name__
    return f"{name} cannot run on a batch of token ids: it {failure.rstrip('.')}. Choose a text decoder"


@contextmanager
def as_input_errors(model: PreTrainedModel, advice: str) -> Iterator[None]:
    """Turn a failed check in a transformers model's own code into an `InputError` that ends with `advice`.

    The probe runs in evaluation mode, so it misses the checks that apply only in training.
    """
    try:
        yield
    except (AssertionError, ValueError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith("transformers.models."):
            raise
        message = str(error).rstrip(".")
        raise InputError(f"{type(model).__name__} rejects the way that it is run: {message}. {advice}") from error


def _early_logits(probe: Probe, ids: Tensor) -> Tensor:
    """Return the logits of the first `_PREFIX` tokens."""
    rows = ids.repeat(2, 1)  # Some models fail only in a batch.
    return probe(input_ids=rows, attention_mask=torch.ones_like(rows)).logits[:, :_PREFIX]


def _gradient_leaks(probe: Probe) -> bool:
    """Whether the early logits have a gradient for later tokens."""
    with probe.graph_from(probe.bare.get_input_embeddings()) as embedded:
        logits = _early_logits(probe, probe.input_ids)
    gradient = probe.gradient_by_token((logits * probe.noise(*logits.shape)).mean(-1).sum(), embedded).float()
    return bool(gradient[:, _PREFIX:].norm() > _LEAK_TOLERANCE * gradient[:, :_PREFIX].norm())


@torch.no_grad()
def _values_leak(probe: Probe) -> bool:
    """Whether the early logits change with later tokens. A coarser test, for when gradients cannot be traced."""
    ids = probe.input_ids
    other_ids = ids.clone()
    other_ids[:, _PREFIX:] = ids[:, :1]
    original, changed = _early_logits(probe, ids), _early_logits(probe, other_ids)
    return bool(original.isfinite().all()) and not probe.agree(changed, original)


def _how_to_make_causal(config: PreTrainedConfig) -> str:
    """Return advice for a model that is not causal: the config field to set, if it has one."""
    for name, value in _CAUSAL_SETTINGS.items():
        current = getattr(config, name, None)
        if current is not None and current != value:
            return f"Build or load it with {name}={value!r} in its config."
    return "Choose a decoder, since next-token training would teach this one to copy its input."
