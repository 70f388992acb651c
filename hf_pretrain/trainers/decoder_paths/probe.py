"""Tries a model on a few tokens to learn what it computes, and leaves no trace in it."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_pretrain.errors import notify_once

PROBE_LENGTHS = (3, 5)
_HIGHEST_ID = 1000
_KERNEL_PACKAGES = ("hf_pretrain.ops.", "triton.", "liger_kernel.")


class Obstacle(Exception):
    """Why a fast path cannot be proved exact. The message goes on from the model's name."""


def obstacle_to(check: Callable[..., object], *args: Any) -> str | None:
    """Why `check` fails, if it does. A model may raise anything when it is run in a way that it does not expect.

    A failure of a kernel or of the device is raised as it is: a slower path would only hide it.
    """
    try:
        check(*args)
    except Obstacle as obstacle:
        return str(obstacle)
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError) or _arose_in_a_kernel(error):
            raise
        return f"fails in a trial with {type(error).__name__}: {error}"
    return None


def _arose_in_a_kernel(error: Exception) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith(_KERNEL_PACKAGES) for module in modules)


class Probe:
    """Two documents in one row.

    Args:
        model: What is called: the transformers model, or an adapter's wrapper around it.
        bare: The transformers model.
        dtype: The precision of matrix products, where it is lower than the weights'.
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
        return torch.randn(shape, generator=self._generator).to(self.device)

    @contextmanager
    def graph_from(self, module: nn.Module) -> Iterator[list[Tensor]]:
        """Inside, each output of `module` starts a new graph. Yields the list of those leaves."""
        leaves: list[Tensor] = []

        def start_graph(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            leaves.append(output.detach().requires_grad_())
            return leaves[-1].clone()

        with module.register_forward_hook(start_graph):
            yield leaves

    def gradient_by_token(self, value: Tensor, embedded: list[Tensor]) -> Tensor:
        """(rows, tokens, width): the gradient of `value` for the embeddings that `graph_from` has collected."""
        length = self.input_ids.shape[1]
        if not embedded or length not in embedded[0].shape[:2]:
            raise Obstacle("does not start from one embedding for each token")
        (gradient,) = torch.autograd.grad(value, embedded[0])
        return gradient if gradient.shape[1] == length else gradient.transpose(0, 1)  # Some models put time first.

    @contextmanager
    def conditions(self) -> Iterator[None]:
        """Dropout off, autograd on, and noise in place of zero weights, which would hide what training will bring."""
        with ExitStack() as stack:
            devices = [] if self.device.type == "cpu" else [self.device]
            stack.enter_context(torch.random.fork_rng(devices, device_type=self.device.type))
            stack.enter_context(torch.enable_grad())
            for module in self.model.modules():
                stack.callback(setattr, module, "training", module.training)
                module.training = False
            for whole in self.model.parameters():
                parameter = getattr(whole, "ds_tensor", whole)  # Under ZeRO-3, this process's shard.
                if _has_many_zeros(weights := parameter.data):
                    stack.callback(setattr, parameter, "data", weights)
                    parameter.data = torch.where(weights == 0, 0.02 * self.noise(*weights.shape).to(weights), weights)
            yield


def _ordinary_ids(model: PreTrainedModel) -> Tensor:
    """Ids of no special token, low enough to be labels: some heads predict only part of the vocabulary."""
    config = model.config.get_text_config()
    settings = vars(model.config) | vars(config)
    special = [value for name, value in settings.items() if name.endswith(("_token_id", "_token_index", "pad_index"))]
    count = min(config.vocab_size, getattr(model.get_output_embeddings(), "out_features", _HIGHEST_ID), _HIGHEST_ID)
    ordinary = [token for token in range(count) if token not in special]
    return torch.tensor(ordinary if len(ordinary) > 1 else range(count))


def _has_many_zeros(weights: Tensor) -> bool:
    ordinary = type(weights) is Tensor and weights.is_floating_point() and weights.element_size() > 1
    return ordinary and not weights.is_meta and bool(weights.count_nonzero() < 0.9 * weights.numel())


@contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of one object for a while. Its `__dict__` is put back, whatever a property made of the name."""
    before, absent = dict(vars(owner)), object()
    setattr(owner, name, value)
    changed = [key for key, now in vars(owner).items() if before.get(key, absent) is not now]
    try:
        yield
    finally:
        for key in changed:
            if key in before:
                vars(owner)[key] = before[key]
            else:
                del vars(owner)[key]


def stop_rescaling(model: PreTrainedModel) -> None:
    """In evaluation mode transformers' own RWKV divides its weights in place, and they would be saved that way."""
    if getattr(model.config, "rescale_every", 0) and hasattr(model.base_model, "_rescale_layers"):
        notify_once("rescale_every is set to 0, so that the weights which are saved are the true ones.")
        with swapped(model.base_model, "training", True):
            model.base_model._rescale_layers()
        model.config.rescale_every = 0
