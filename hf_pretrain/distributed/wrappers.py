"""Recognizes peft's wrapper around a model, without importing peft."""

from typing import Any


def is_peft_wrapper(model: Any) -> bool:
    """Return whether `model` is peft's wrapper, and not a transformers model that holds an adapter itself."""
    return hasattr(model, "active_peft_config")


def without_peft_wrapper(model: Any) -> Any:
    """Return the model inside peft's wrapper, with its adapters still in place, or `model` itself if it is none."""
    return model.get_base_model() if is_peft_wrapper(model) else model
