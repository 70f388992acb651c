"""Tells DeepSpeed's tensor parallelism how to split a model's layers."""

from typing import Any

from torch import nn

from hf_pretrain.errors import InputError
from hf_pretrain.formats.families import family_of


def plan_tensor_parallelism(model: nn.Module, section: dict[str, Any]) -> None:
    """Complete the `tensor_parallel` section of a DeepSpeed config in place, with the plan of the model's family.

    Raises:
        InputError: The model has no plan, so DeepSpeed would guess one, or its heads do not divide evenly.
    """
    section.setdefault("vocab_parallel_lm_head", False)  # Losses and sampling need the full logits.
    if section.keys() & {"partition_config", "preset_model"}:  # The user's own plan.
        return
    if hasattr(model, "peft_config"):
        raise InputError("Tensor parallelism cannot split a model with adapters. Use ZeRO, as in --deepspeed zero3.")
    config: Any = getattr(model, "config", None)
    plan = family_of(model).tensor_parallel_plan
    if plan is None and not getattr(config, "base_model_tp_plan", None):
        raise InputError(
            f"{type(model).__name__} has no plan for tensor parallelism. Use ZeRO, as in --deepspeed zero3."
        )
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % section["autotp_size"]:
        raise InputError(
            f"{section['autotp_size']} processes cannot share {heads} attention heads equally. Change autotp_size."
        )
    if plan is not None:
        section["partition_config"] = {"use_default_specs": False, "layer_specs": plan(config)}
