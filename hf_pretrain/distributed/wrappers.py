"""Sees through peft's wrappers around a model and its layers, without importing peft."""

from typing import Any

PEFT_PREFIX = "base_model.model."  # What peft's wrapper puts before the names of the model's weights.


def is_peft_wrapper(model: Any) -> bool:
    """Return whether `model` is peft's wrapper, and not a transformers model that holds an adapter itself."""
    return hasattr(model, "active_peft_config")


def without_peft_wrapper(model: Any) -> Any:
    """Return the model inside peft's wrapper, with its adapters still in place, or `model` itself if it is none."""
    return model.get_base_model() if is_peft_wrapper(model) else model


def without_adapter(layer: Any) -> Any:
    """Return the original layer inside one that peft has adapted, or `layer` itself if it is none."""
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer
