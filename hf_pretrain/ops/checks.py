"""Checks of the recurrences' arguments, which their kernels read without looking at bounds."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from hf_pretrain.errors import InputError, did_you_mean


def check_tensors(operator: str, key: Tensor, expected: Mapping[str, tuple[Tensor | None, Sequence[int]]]) -> None:
    """Raise an `InputError` for a wrong shape, device or dtype. `expected` maps each name to its tensor and shape."""
    for name, (tensor, shape) in {"key": (key, key.shape), **expected}.items():
        if tensor is None:
            continue
        if tensor.shape != shape:
            raise InputError(
                f"{operator}: {name} must have shape {tuple(shape)} to match key, not {tuple(tensor.shape)}."
            )
        if tensor.device != key.device:
            raise InputError(f"{operator}: {name} is on {tensor.device}, but key is on {key.device}.")
        if name in ("mask", "reset"):
            if tensor.dtype != torch.bool:
                raise InputError(f"{operator}: {name} must be boolean, not {tensor.dtype}; pass {name}.bool().")
        elif not tensor.is_floating_point():
            raise InputError(f"{operator}: {name} must be floating-point, not {tensor.dtype}.")


def check_backend(operator: str, backend: str, backends: Sequence[str]) -> None:
    """Raise an `InputError` unless `backend` is one of `backends`."""
    if backend not in backends:
        choices, hint = ", ".join(backends), did_you_mean(backend, backends)
        raise InputError(f"{operator}: unknown backend {backend!r}; choose from {choices}.{hint}")
