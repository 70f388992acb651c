"""Tells DeepSpeed's tensor parallelism how to split a model's layers."""

from typing import Any

from torch import nn

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.models.configuration_decoder import DecoderConfig


def _split(partition_type: str, *layers: str, **options: Any) -> dict[str, Any]:
    return {"patterns": [rf".*\.{layer}\.weight$" for layer in layers], "partition_type": partition_type, **options}


def plan_tensor_parallelism(model: nn.Module, section: dict[str, Any]) -> None:
    """Complete the `tensor_parallel` section of a DeepSpeed file. DeepSpeed would guess at a model that has no plan."""
    section.setdefault("vocab_parallel_lm_head", False)  # Losses and sampling read whole logits.
    if section.keys() & {"partition_config", "preset_model"}:
        return
    if hasattr(model, "peft_config"):
        raise InputError("Tensor parallelism cannot split a model with adapters. Use ZeRO, as in --deepspeed zero3.")
    config: Any = getattr(model, "config", None)
    if not isinstance(config, DecoderConfig) and not getattr(config, "base_model_tp_plan", None):
        raise InputError(
            f"{type(model).__name__} has no plan for tensor parallelism. Use ZeRO, as in --deepspeed zero3."
        )
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % section["autotp_size"]:
        raise InputError(
            f"{section['autotp_size']} processes cannot share {heads} attention heads equally. Change autotp_size."
        )
    if not isinstance(config, DecoderConfig):
        return

    splits = [_split("column", "gate_proj", "up_proj"), _split("row", "down_proj")]
    if config.is_rotary:
        splits += [_split("column", "[qkv]_proj"), _split("column", "W_pack", shape=[3, -1]), _split("row", "o_proj")]
    else:
        notify_once("ALiBi ties each head to its number, so tensor parallelism splits only this model's MLPs.")
    section["partition_config"] = {"use_default_specs": False, "layer_specs": splits}
